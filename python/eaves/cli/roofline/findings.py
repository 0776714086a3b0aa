"""The ceilings and the loops, as tables and sentences."""

from collections.abc import Sequence

from eaves._bench.machine import threads_text
from eaves._bench.roofline.caches import size_text
from eaves._bench.roofline.ceilings import Ceilings, rate_text
from eaves._bench.roofline.loops import Loop, Profile
from eaves._bench.roofline.survey import Survey
from eaves._bench.timing import seconds_text
from eaves.cli.report import Cell, Table

LOOPS_LEGEND = (
    "Measured: the ceilings, and each loop's time. Counted: its operations and bytes, so GFLOP/s is a count "
    "over a measurement. A loop's roof is the slowest of three: its operations at their peak, its bytes of "
    "the caller's arrays from the level that holds them, and its scratch bytes from L1. "
    "Left is the share of all loops' time that would go if that loop ran at its roof."
)
_MOST_SHOWN = 4
_ARITHMETIC = {"scalar": "scalar f32", "f32": "vector f32"}


def ceilings_table(measured: Sequence[Ceilings]) -> Table:
    table = Table(["ceiling (measured)", *(threads_text(x.threads) for x in measured)])
    table.add_section(
        [
            [
                f"{_ARITHMETIC.get(kind, kind)} products",
                *(rate_text(kind, x.gflops[kind]) for x in measured),
            ]
            for kind in measured[0].gflops
        ]
    )

    def read(x: Ceilings, level: str) -> str:
        return f"{rate_text(level, x.gigabytes_per_second[level])} on {size_text(x.working_bytes[level])}"

    levels = measured[0].gigabytes_per_second
    table.add_section([[f"{level} reads", *(read(x, level) for x in measured)] for level in levels])
    return table


def warnings(survey: Survey) -> list[str]:
    if not survey.failed_checks:
        return []
    more = len(survey.failed_checks) - _MOST_SHOWN
    shown = "; ".join(survey.failed_checks[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")
    return [
        f"THE MACHINE WAS TOO BUSY: the figures failed their checks {survey.attempts} times ({shown}). "
        "There is no diagnosis of the loops, and the ceilings and times are not to be trusted. "
        "Run again on an idle machine, or with fewer --threads or more --rounds."
    ]


def loops_table(profile: Profile) -> Table:
    table = Table(["loop", "bound by", "share", "time", "GFLOP/s", "FLOP/byte", "of roof", "left"], 2)
    most = max(profile.loops, key=lambda loop: loop.left, default=None)
    table.add_section(
        [
            [
                loop.name,
                roof_text(loop, profile.ceilings),
                share_text(loop.share),
                seconds_text(loop.seconds),
                f"{loop.gflops:.1f}",
                f"{loop.intensity:.2f}",
                share_text(loop.roof_share),
                Cell(share_text(loop.left), "strong" if loop is most else ""),
            ]
            for loop in profile.loops
        ]
    )
    return table


def verdict(profile: Profile) -> str:
    w, loops = profile.workload, profile.loops
    sentences = [
        f"{w.name} runs on {threads_text(profile.ceilings.threads)}, with its arrays in {profile.level}."
    ]
    if loops:
        longest, most = max(loops, key=lambda loop: loop.share), max(loops, key=lambda loop: loop.left)
        sentences.append(
            f"{longest.name} takes the most time, {share_text(longest.share)}: "
            f"{roof_text(longest, profile.ceilings)} binds it, and it reaches "
            f"{share_text(longest.roof_share)} of that."
        )
        if most.left:
            sentences.append(
                f"With every loop at its roof, {share_text(sum(loop.left for loop in loops))} of their time "
                f"would go, the most in {most.name}."
            )
        if passed := [loop.name for loop in loops if loop.roof_share > 1]:
            sentences.append(
                f"Above the roof: {', '.join(passed)}. A nearer cache served some of the data, or the "
                "ceiling was measured a little low."
            )
    sentences.append(f"{share_text(profile.outside_loops)} of the call is set-up and waiting for threads.")
    if profile.timer_cost >= 0.001:
        sentences.append(f"The timers slowed the call by {profile.timer_cost:.1%}.")
    else:
        sentences.append(f"The timers' cost was lost in the noise ({profile.timer_cost:+.1%}).")
    return " ".join(sentences)


def roof_text(loop: Loop, ceilings: Ceilings) -> str:
    return f"{loop.roof} {'peak' if loop.roof in ceilings.gflops else 'bandwidth'}"


def share_text(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
