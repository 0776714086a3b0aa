"""What goes on each chart: whole calls of every contender, or the loops of one call."""

from eaves._bench.machine import threads_text
from eaves._bench.roofline.loops import Profile
from eaves._bench.roofline.survey import Survey
from eaves.cli.drawing.labels import shortened
from eaves.cli.roofline.chart import Dot, chart
from eaves.cli.roofline.findings import share_text


def calls_chart(cpu: str, survey: Survey) -> str:
    ceilings, results = survey.ceilings[-1], survey.results
    dots = [
        Dot(library, f"{shortened(library, 24)} {w.name}", w.flops() / w.least_bytes(), result.gflops(entry))
        for result in results
        for w in [result.workload]
        for library, entry in result.best_forms().items()
    ]
    title = f"Attention on {cpu}, {threads_text(ceilings.threads)}"
    if survey.failed_checks:  # the chart may travel without the page
        title = f"UNRELIABLE, the machine was too busy. {title}"
    peaks = {result.products for result in results if result.timings}
    return chart(title, "FLOP per byte of inputs and outputs (counted)", ceilings, dots, bold=peaks)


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
    peaks = {loop.arithmetic for loop in profile.loops}
    return chart(title, axis, profile.ceilings, dots, names={"eaves": key}, height=500, bold=peaks)
