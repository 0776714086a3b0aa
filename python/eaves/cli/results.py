"""What was measured on one workload, and the figures that follow from it."""

from dataclasses import asdict, dataclass, field

from eaves.cli.errors import ContenderError
from eaves.cli.timing import Timing
from eaves.cli.workloads import Workload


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
    failures: list[dict[str, str]] = field(default_factory=list)
    ok: bool = True  # false if an answer of eaves was wrong
    roof: float = 0.0  # seconds
    bound: str = ""
    plain: Timing | None = None  # eaves on `workload.plain()`

    def leave_out(self, library: str, form: str, error: ContenderError) -> None:
        self.failures.append({"library": library, "form": form, "kind": error.kind, "reason": error.reason})
        self.left_out.append(f"{library} ({form}) is left out: {error.reason}")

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
            "failures": self.failures,
        }
