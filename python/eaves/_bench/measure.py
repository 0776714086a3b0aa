"""Verifies and times every contender on one workload, beside the machine's roof."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eaves._bench.errors import ContenderError, UsageError
from eaves._bench.guard import stage
from eaves._bench.guard.hosts import Host, hosts
from eaves._bench.inputs import Inputs, make_inputs, obstacle
from eaves._bench.peers import Lineup
from eaves._bench.peers.forms import Contender
from eaves._bench.peers.ours import eaves_call
from eaves._bench.probes import keys_probe, multiply_probe, product_types
from eaves._bench.progress import progress
from eaves._bench.reference import Exact, exact_answer
from eaves._bench.results import Entry, Measurement
from eaves._bench.timing import Turn, take_turns, timer_of, turn_of
from eaves._bench.verify import answer_of, checked_error
from eaves._bench.workloads import Workload

# A contender has hung after this many seconds, or this many times as long as eaves took, if that is more.
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 60, 200
_COMPILE_SECONDS = 600


def measure_all(
    workloads: Sequence[Workload], threads: int, rounds: int, lineup: Lineup
) -> list[Measurement]:
    """A workload that cannot run here is reported as left out, unless that leaves nothing to time."""
    obstacles = [obstacle(w) for w in workloads]
    if all(obstacles):
        raise UsageError(f"{workloads[0].name}: {obstacles[0]}")
    results = []
    with hosts(lineup) as others, progress(rounds * obstacles.count(None)) as bar:
        for w, reason in zip(workloads, obstacles, strict=True):
            bar.start(w.name)
            if reason:
                results.append(Measurement(w, left_out=[f"not run: {reason}"]))
                continue
            with contextlib.ExitStack() as staged:
                for host in others:
                    staged.enter_context(host.staging(w, threads))
                results.append(_measure(w, threads, rounds, others, lineup.timeout, bar.advance))
    return results


@dataclass(frozen=True)
class _Referee:
    """Deals with the contenders in workers. One that fails is left out of `result`, and gives None."""

    result: Measurement
    expected: list[Exact]
    timeout: float

    def loaded(self, host: Host) -> Sequence[Contender]:
        try:
            return host.contenders(self.timeout)
        except ContenderError as failure:
            self.result.leave_out(host.library, host.form, failure)
            return []

    def verified(self, host: Host, contender: Contender) -> Entry | None:
        try:
            if contender.compiles:  # which has a time limit of its own
                host.ask(max(self.timeout, _COMPILE_SECONDS), stage.build, contender)
            if answer := host.ask(self.timeout, stage.answer, contender):
                error = checked_error(answer, self.expected, self.result.workload, is_ours=False)
                return Entry(contender.library, contender.form, error, answer.extra_bytes)
        except ContenderError as failure:
            self.result.leave_out(contender.library, contender.form, failure)
        return None

    def turn(self, host: Host, contender: Contender, seconds: float) -> float | None:
        try:
            return host.ask(self.timeout, stage.burst, contender, seconds)
        except ContenderError as failure:
            self.result.leave_out(contender.library, contender.form, failure)
            return None


def _measure(
    w: Workload,
    threads: int,
    rounds: int,
    others: Sequence[Host],
    timeout: float | None,
    after_round: Callable[[], None],
) -> Measurement:
    result, inputs = Measurement(w), make_inputs(w)
    expected = exact_answer(w, inputs)
    turns: dict[Entry | str, Turn] = {}

    start = time.perf_counter()
    if ours := _ours(result, w, inputs, expected, threads):
        turns[ours[0]] = ours[1]
    patience = max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * (time.perf_counter() - start))
    if ours and (plain := w.plain()) != w:
        plain_inputs = make_inputs(plain)
        if found := _ours(result, plain, plain_inputs, exact_answer(plain, plain_inputs), threads):
            turns["plain"] = found[1]

    referee = _Referee(result, expected, timeout or patience)
    guests = {
        entry: (host, contender)
        for host in others
        for contender in referee.loaded(host)
        if (entry := referee.verified(host, contender))
    }
    for entry, guest in guests.items():
        turns[entry] = functools.partial(referee.turn, *guest)

    products = [kind for kind in w.allowed_products() if kind in product_types()]
    probes = {kind: multiply_probe(kind, threads) for kind in products}
    probes["read"] = keys_probe(w, inputs, threads)
    turns.update((name, turn_of(probe.timer)) for name, probe in probes.items())
    timings = take_turns(turns, rounds, after_round)
    # A kernel under development may be right only on its first call.
    for entry, (host, contender) in guests.items():
        if contender.is_users and entry in timings and not referee.verified(host, contender):
            del timings[entry]

    rates = {name: probe.amount / timings[name].fastest for name, probe in probes.items()}
    result.peaks = {kind: rates[kind] / 1e9 for kind in products}
    result.read_seconds = w.seen_bytes() / rates["read"]
    result.timings = {key: timing for key, timing in timings.items() if isinstance(key, Entry)}
    result.plain = timings.get("plain")
    return result


def _ours(
    result: Measurement, w: Workload, inputs: Inputs, expected: list[Exact], threads: int
) -> tuple[Entry, Turn] | None:
    form, call = eaves_call(w, inputs, threads)
    try:
        answer = answer_of(call)
        error = checked_error(answer, expected, w, is_ours=True)
    except ContenderError as failure:
        result.ok = False
        result.leave_out("eaves", form, failure)
        return None
    return Entry("eaves", form, error, answer.extra_bytes), turn_of(timer_of(call))
