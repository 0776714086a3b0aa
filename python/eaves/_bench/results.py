"""What was measured on one workload, and the figures that follow from it."""

from dataclasses import asdict, dataclass, field

from eaves._bench.errors import ContenderError
from eaves._bench.timing import Comparison, Timing, comparison_fields
from eaves._bench.workloads import Workload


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
    peaks: dict[str, float] = field(default_factory=dict)  # GFLOP/s of each type of product that is allowed
    read_seconds: float = 0.0  # for one read of the keys and values that are seen
    plain: Timing | None = None  # eaves on `workload.plain()`

    @property
    def products(self) -> str:
        """The fastest type: on some CPUs, bf16 products are slower than f32's."""
        return max(self.peaks, key=self.peaks.__getitem__)

    @property
    def roof(self) -> float:
        """The least possible time, in seconds."""
        return max(self.workload.flops() / self.peaks[self.products] / 1e9, self.read_seconds)

    @property
    def bound(self) -> str:
        return "compute" if self.roof > self.read_seconds else "memory"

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

    def comparison(self, entry: Entry) -> Comparison | None:
        """Compares eaves with this peer. It is None for eaves itself, or if eaves was left out."""
        ours = self.best_forms().get("eaves")
        return None if ours in (None, entry) else Comparison(self.timings[ours], self.timings[entry])

    def to_dict(self) -> dict[str, object]:
        best = self.best_forms().values()
        contenders = [
            {
                **asdict(entry),
                **timing.to_dict(),
                "best_form": entry in best,
                "gflops": self.gflops(entry),
                "roof_share": self.roof_share(entry),
                **comparison_fields(self.comparison(entry)),
            }
            for entry, timing in self.timings.items()
        ]
        return {
            "workload": asdict(self.workload),
            "flops": self.workload.flops(),
            "bytes": self.workload.least_bytes(),
            "roof": self._roof_fields() if self.timings else None,
            "contenders": contenders,
            "plain": self.plain and self.plain.to_dict(),
            "left_out": self.left_out,
            "failures": self.failures,
        }

    def _roof_fields(self) -> dict[str, object]:
        return {"seconds": self.roof, "bound": self.bound, "products": self.products, "peaks": self.peaks}
