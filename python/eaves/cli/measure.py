"""Verifies and times every contender on one workload, beside the machine's roof."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from eaves.cli.arrays import as_float64
from eaves.cli.contenders import installed_peers
from eaves.cli.contenders.forms import Call
from eaves.cli.contenders.ours import eaves_call
from eaves.cli.errors import UsageError, one_line
from eaves.cli.inputs import make_inputs, obstacle
from eaves.cli.memory import with_peak_growth
from eaves.cli.probes import multiply_probe, read_probe
from eaves.cli.progress import progress
from eaves.cli.reference import Exact, arrays_of, exact_answer, relative_error
from eaves.cli.timing import Timer, Timing, in_turns, timer_of
from eaves.cli.workloads import Workload

# Relative RMS errors that tell a rounded answer from a wrong one.
_LIMITS = {"f32": 1e-4, "int16": 2e-3, "f16": 2e-2, "bf16": 2e-2}


@dataclass(frozen=True)
class Entry:
    """One form of one library, with a right answer."""

    library: str
    form: str
    error: float
    extra_bytes: int | None


@dataclass
class Measurement:
    workload: Workload
    timings: dict[Entry, Timing] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    ok: bool = True  # false if an answer of eaves was wrong
    roof: float = 0.0  # seconds
    bound: str = ""
    plain: Timing | None = None  # eaves on `workload.plain()`

    def best_forms(self) -> dict[str, Entry]:
        """Each library's fastest form, eaves first."""
        forms: dict[str, list[Entry]] = {}
        for entry in self.timings:
            forms.setdefault(entry.library, []).append(entry)
        return {library: min(entries, key=self.seconds) for library, entries in forms.items()}

    def seconds(self, entry: Entry) -> float:
        return self.timings[entry].median

    def gflops(self, entry: Entry) -> float:
        return self.workload.flops() / self.seconds(entry) / 1e9

    def roof_share(self, entry: Entry) -> float:
        return self.roof / self.seconds(entry)

    def speedup(self, entry: Entry) -> float | None:
        """How many times as fast as this peer eaves is."""
        ours = self.best_forms().get("eaves")
        return None if ours in (None, entry) else self.seconds(entry) / self.seconds(ours)

    def to_dict(self) -> dict[str, object]:
        best = self.best_forms().values()
        contenders = [
            {
                **asdict(entry),
                **timing.to_dict(),
                "best_form": entry in best,
                "gflops": self.gflops(entry),
                "roof_share": self.roof_share(entry),
                "eaves_speedup": self.speedup(entry),
            }
            for entry, timing in self.timings.items()
        ]
        return {
            "workload": asdict(self.workload),
            "flops": self.workload.flops(),
            "bytes": self.workload.least_bytes(),
            "roof": {"seconds": self.roof, "bound": self.bound} if self.timings else None,
            "contenders": contenders,
            "plain": self.plain and self.plain.to_dict(),
            "left_out": self.left_out,
        }


class _WrongAnswerError(Exception):
    pass


def measure_all(workloads: Sequence[Workload], threads: int, rounds: int) -> list[Measurement]:
    """A workload that cannot run here is reported as left out, unless that leaves nothing to time."""
    obstacles = [obstacle(w) for w in workloads]
    if all(obstacles):
        raise UsageError(f"{workloads[0].name}: {obstacles[0]}")
    results = []
    with progress(rounds * obstacles.count(None)) as bar:
        for w, reason in zip(workloads, obstacles, strict=True):
            bar.start(w.name)
            skipped = Measurement(w, left_out=[f"not run: {reason}"])
            results.append(skipped if reason else _measure(w, threads, rounds, bar.advance))
    return results


def _measure(w: Workload, threads: int, rounds: int, after_round: Callable[[], None]) -> Measurement:
    result, inputs = Measurement(w), make_inputs(w)
    expected = exact_answer(w, inputs)
    timers: dict[Entry | str, Timer] = {}

    try:
        form, ours = eaves_call(w, inputs, threads)
        timers[_verified("eaves", form, ours, w, expected)] = timer_of(ours)
        if w.plain() != w:
            timers["plain"] = _plain_timer(w.plain(), threads)
    except _WrongAnswerError as error:
        result.ok = False
        result.left_out.append(f"eaves gave a WRONG ANSWER: {error}")

    for peer in installed_peers():
        for form, make in peer.all_forms():
            try:
                if call := make(w, inputs, threads):
                    timers[_verified(peer.name, form, call, w, expected)] = timer_of(call)
            except Exception as error:  # a peer may refuse a shape with any exception of its own
                reason = error if isinstance(error, _WrongAnswerError) else one_line(error)
                result.left_out.append(f"{peer.name} ({form}) is left out: {reason}")

    multiply, read = multiply_probe("f32", threads), read_probe(inputs.k, inputs.v, threads)
    timings = in_turns(timers | {"multiply": multiply.timer, "read": read.timer}, rounds, after_round)
    result.roof, result.bound = max(
        (w.flops() / multiply.amount * timings["multiply"].fastest, "compute"),
        (timings["read"].fastest, "memory"),
    )
    result.timings = {key: timing for key, timing in timings.items() if isinstance(key, Entry)}
    result.plain = timings.get("plain")
    return result


def _plain_timer(w: Workload, threads: int) -> Timer:
    inputs = make_inputs(w)
    form, call = eaves_call(w, inputs, threads)
    _verified("eaves", form, call, w, exact_answer(w, inputs))
    return timer_of(call)


def _verified(library: str, form: str, call: Call, w: Workload, expected: list[Exact]) -> Entry:
    """Makes the first call, which also shows the memory that later ones keep or allocate again."""
    answer, growth = with_peak_growth(call)
    got = arrays_of(answer)
    extra_bytes = None if growth is None else max(0, growth - sum(x.nbytes for x in got))
    if library != "eaves" and not w.train:
        # Libraries disagree on a query that sees no key, and nobody reads that row.
        first, end = w.key_range()
        got = [np.where(first < end, as_float64(x), 0) for x in got]
    error = relative_error(got, expected)
    limit = max(_LIMITS[w.dtype], _LIMITS.get(w.compute, 0) if library == "eaves" else 0)
    # Each library drops other weights, so dropout is judged by the noise that it should add.
    noise = (w.dropout / (1 - w.dropout)) ** 0.5
    if not noise / 2 <= error <= limit + 2 * noise:
        raise _WrongAnswerError(f"its relative error against float64 is {error:.1e}")
    return Entry(library, form, error, extra_bytes)
