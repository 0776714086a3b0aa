"""Verifies and times every contender on one workload, beside the machine's roof."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eaves._bench.errors import ContenderError, UsageError
from eaves._bench.guard import tasks
from eaves._bench.guard.runners import Runner, runners
from eaves._bench.inputs import Inputs, make_inputs, obstacle
from eaves._bench.peers import PeerOptions
from eaves._bench.peers.forms import Contender
from eaves._bench.peers.ours import eaves_call, products_of
from eaves._bench.probes import keys_probe, multiply_probe, product_types
from eaves._bench.progress import progress
from eaves._bench.reference import Exact, exact_answer
from eaves._bench.results import Entry, Measurement
from eaves._bench.timing import Burst, burst_of, interleave_bursts, timer_of
from eaves._bench.verify import answer_of, checked_error
from eaves._bench.workloads import Workload

# A contender has hung after this many seconds, or this many times as long as eaves took, if that is more.
_HANG_SECONDS, _HANG_FACTOR = 60, 200
_COMPILE_SECONDS = 600


def measure_all(
    workloads: Sequence[Workload], threads: int, rounds: int, peer_options: PeerOptions, suffix: str = ""
) -> list[Measurement]:
    """A workload that cannot run here is reported as left out, unless that leaves nothing to time.

    `suffix` follows its name on the progress bar.
    """
    obstacles = [obstacle(w) for w in workloads]
    if all(obstacles):
        raise UsageError(f"{workloads[0].name}: {obstacles[0]}")
    results = []
    with runners(peer_options) as others, progress(rounds * obstacles.count(None)) as bar:
        for w, reason in zip(workloads, obstacles, strict=True):
            bar.start(w.name + suffix)
            if reason:
                results.append(Measurement(w, left_out=[f"not run: {reason}"]))
                continue
            with contextlib.ExitStack() as cleanup:
                for runner in others:
                    cleanup.enter_context(runner.prepared(w, threads))
                results.append(_measure(w, threads, rounds, others, peer_options.timeout, bar.advance))
    return results


@dataclass(frozen=True)
class _Workers:
    """Loads, verifies and times the contenders in workers. One that fails is left out of `result`."""

    result: Measurement
    expected: list[Exact]
    timeout: float

    def loaded(self, runner: Runner) -> Sequence[Contender]:
        try:
            return runner.contenders(self.timeout)
        except ContenderError as failure:
            self.result.leave_out(runner.library, runner.form, failure)
            return []

    def verified(self, runner: Runner, contender: Contender) -> Entry | None:
        try:
            if contender.compiles:  # which has a time limit of its own
                runner.ask(max(self.timeout, _COMPILE_SECONDS), tasks.build, contender)
            if answer := runner.ask(self.timeout, tasks.answer, contender):
                error = checked_error(answer, self.expected, self.result.workload, is_ours=False)
                return Entry(contender.library, contender.form, error, answer.extra_bytes)
        except ContenderError as failure:
            self.result.leave_out(contender.library, contender.form, failure)
        return None

    def burst(self, runner: Runner, contender: Contender, seconds: float) -> float | None:
        try:
            return runner.ask(self.timeout, tasks.burst, contender, seconds)
        except ContenderError as failure:
            self.result.leave_out(contender.library, contender.form, failure)
            return None


def _measure(
    w: Workload,
    threads: int,
    rounds: int,
    others: Sequence[Runner],
    timeout: float | None,
    after_round: Callable[[], None],
) -> Measurement:
    result, inputs = Measurement(w), make_inputs(w)
    expected = exact_answer(w, inputs)
    bursts: dict[Entry | str, Burst] = {}

    start = time.perf_counter()
    if ours := _ours(result, w, inputs, expected, threads):
        our_entry, burst = ours
        bursts[our_entry] = burst
    hang_seconds = max(_HANG_SECONDS, _HANG_FACTOR * (time.perf_counter() - start))
    if ours and (plain := w.plain()) != w:
        plain_inputs = make_inputs(plain)
        if found := _ours(result, plain, plain_inputs, exact_answer(plain, plain_inputs), threads):
            _, bursts["plain"] = found

    workers = _Workers(result, expected, timeout or hang_seconds)
    verified = {
        entry: (runner, contender)
        for runner in others
        for contender in workers.loaded(runner)
        if (entry := workers.verified(runner, contender))
    }
    for entry, (runner, contender) in verified.items():
        bursts[entry] = functools.partial(workers.burst, runner, contender)

    products = [kind for kind in w.allowed_products(products_of(w, inputs)) if kind in product_types()]
    probes = {kind: multiply_probe(kind, threads) for kind in products}
    probes["read"] = keys_probe(w, inputs, threads)
    bursts.update((name, burst_of(probe.timer)) for name, probe in probes.items())
    timings = interleave_bursts(bursts, rounds, after_round)
    # A kernel under development may be right only on its first call.
    for entry, (runner, contender) in verified.items():
        if contender.is_users and entry in timings and not workers.verified(runner, contender):
            del timings[entry]

    rates = {name: probe.amount / timings[name].fastest for name, probe in probes.items()}
    result.peaks = {kind: rates[kind] / 1e9 for kind in products}
    if "int8" in products:  # which serves QK alone
        result.peaks["int8"] = statistics.harmonic_mean([result.peaks["int8"], result.peaks["int16"]])
    result.read_seconds = w.seen_bytes() / rates["read"]
    result.timings = {key: timing for key, timing in timings.items() if isinstance(key, Entry)}
    result.plain = timings.get("plain")
    return result


def _ours(
    result: Measurement, w: Workload, inputs: Inputs, expected: list[Exact], threads: int
) -> tuple[Entry, Burst] | None:
    form, call = eaves_call(w, inputs, threads)
    try:
        answer = answer_of(call)
        error = checked_error(answer, expected, w, is_ours=True)
    except ContenderError as failure:
        result.ok = False
        result.leave_out("eaves", form, failure)
        return None
    return Entry("eaves", form, error, answer.extra_bytes), burst_of(timer_of(call))
