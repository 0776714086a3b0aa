"""What goes on each chart: whole calls of every contender, or the loops of one call."""

from collections.abc import Sequence

from eaves.cli.results import Measurement
from eaves.cli.roofline.ceilings import Ceilings, threads_text
from eaves.cli.roofline.chart import Dot, chart
from eaves.cli.roofline.findings import share_text
from eaves.cli.roofline.labels import shortened
from eaves.cli.roofline.loops import Profile


def calls_chart(cpu: str, ceilings: Ceilings, results: Sequence[Measurement]) -> str:
    dots = [
        Dot(library, f"{shortened(library, 24)} {w.name}", w.flops() / w.least_bytes(), result.gflops(entry))
        for result in results
        for w in [result.workload]
        for library, entry in result.best_forms().items()
    ]
    title = f"Attention on {cpu}, {threads_text(ceilings.threads)}"
    return chart(title, "FLOP per byte of inputs and outputs (counted)", ceilings, dots)


def loops_chart(cpu: str, profile: Profile) -> str:
    dots = [
        Dot(
            "eaves",
            f"{loop.name} {share_text(loop.share)}",
            loop.intensity,
            loop.gflops,
            radius=3 + 7 * loop.share**0.5,
            roof=loop.gflops / loop.roof_share,
        )
        for loop in profile.loops
    ]
    title = (
        f"The loops of eaves in {profile.workload.name}, on {cpu}, {threads_text(profile.ceilings.threads)}"
    )
    key = "a loop and its share of the time; the dotted line leads to the roof that binds it"
    axis = "FLOP per byte of the loop's slower traffic (counted)"
    return chart(title, axis, profile.ceilings, dots, names={"eaves": key}, height=500)
