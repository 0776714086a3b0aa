"""Takes all the roofline's measurements, and takes again those that fail their checks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from eaves._bench.measure import measure_all
from eaves._bench.peers import PeerOptions
from eaves._bench.probes import core_share
from eaves._bench.progress import progress
from eaves._bench.results import Measurement
from eaves._bench.roofline import checks
from eaves._bench.roofline.caches import Caches
from eaves._bench.roofline.ceilings import Ceilings, measure_ceilings
from eaves._bench.roofline.loops import Profile, profile
from eaves._bench.workloads import Workload

ATTEMPTS = 3


@dataclass(frozen=True)
class Survey:
    results: list[Measurement]
    ceilings: list[Ceilings]
    profiles: dict[str, Profile]  # of the workloads that eaves got right; none if a check failed
    failed_checks: list[str]
    attempts: int


def take_survey(
    workloads: Sequence[Workload], threads: int, rounds: int, peer_options: PeerOptions, caches: Caches
) -> Survey:
    results: dict[str, Measurement] = {}
    profiles: dict[str, Profile] = {}
    stale: set[str | None] = {None, *(w.name for w in workloads)}  # as in `FailedCheck.workload`
    attempts = 0
    while stale and attempts < ATTEMPTS:
        attempts += 1
        if again := [w for w in workloads if w.name in stale]:
            results |= {x.workload.name: x for x in measure_all(again, threads, rounds, peer_options)}
        if None in stale:
            measured = measure_ceilings(caches, threads, rounds)
            # Noise can only lower a peak, so the highest that was seen stands.
            ceilings = [*measured[:-1], measured[-1].raised_to([x.peaks for x in results.values()])]
        right = [x.workload for x in results.values() if "eaves" in x.best_forms() and not x.workload.flex]
        profiles |= _profiles([w for w in right if stale & {None, w.name}], ceilings, caches, rounds)
        profiles = {w.name: profiles[w.name] for w in right}

        share = core_share(threads)
        failed_checks = list(checks.of_machine(share, measured[-1], list(results.values())))
        failed_checks += [
            failed for name, x in profiles.items() for failed in checks.of_workload(results[name], x)
        ]
        stale = {failed.workload for failed in failed_checks}
        if share < checks.LEAST_CORE_SHARE:  # timing the peers again is slow, and would be in vain
            stale = {None}
    texts = [failed.text for failed in failed_checks]
    final = [_under(ceilings[-1], result) for result in results.values()]
    return Survey(final, ceilings, {} if failed_checks else profiles, texts, attempts)


def _under(ceilings: Ceilings, result: Measurement) -> Measurement:
    """The table's shares then agree with the chart's lines."""
    return replace(result, peaks={kind: max(x, ceilings.gflops[kind]) for kind, x in result.peaks.items()})


def _profiles(
    workloads: Sequence[Workload], ceilings: Sequence[Ceilings], caches: Caches, rounds: int
) -> dict[str, Profile]:
    with progress(rounds * len(workloads)) as bar:
        bar.start("loops")
        return {w.name: profile(w, ceilings, caches, rounds, bar.advance) for w in workloads}
