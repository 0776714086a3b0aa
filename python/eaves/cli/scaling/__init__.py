"""`eaves bench` with several thread counts."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from eaves._bench import machine
from eaves._bench.errors import UsageError
from eaves._bench.guard.runners import start_peers
from eaves._bench.peers import PeerOptions
from eaves._bench.scaling import measure_scaling
from eaves._bench.workloads import Workload
from eaves.cli import destination, figures
from eaves.cli.report import Report, Table
from eaves.cli.scaling import text
from eaves.cli.scaling.chart import chart


def run(
    workloads: Sequence[Workload],
    counts: Sequence[int],
    rounds: int,
    peer_options: PeerOptions,
    svg: Path | None,
) -> Report:
    # eaves would run fewer without a word, and the peers would not.
    if max(counts) > (most := machine.most_threads()):
        raise UsageError(
            f"--threads asks for {max(counts)}, but eaves runs at most {machine.threads_text(most)} here; "
            "EAVES_NUM_THREADS lowers its limit"
        )
    if svg:
        destination.check(svg)
    start_peers()
    here = machine.set_up(counts[0])
    curves = measure_scaling(workloads, counts, rounds, peer_options)

    blocks: list[Table | str] = [here.describe(counts), text.table(curves), *text.bars(curves)]
    blocks += [text.legend(counts[0]), *figures.changed_workloads(workloads)]
    blocks += [*text.left_out(curves), *figures.absent_peers()]
    if svg:
        destination.write(svg, chart(here.cpu, counts, curves))
        blocks.append(f"Wrote {svg}.")
    data: dict[str, object] = {
        "machine": asdict(here),
        "results": [curve.points[0].result.to_dict() for curve in curves],
        "thread_counts": list(counts),
        "scaling": [curve.to_dict() for curve in curves],
        "files": [str(svg)] if svg else [],
    }
    return Report(data, blocks, ok=all(point.result.ok for curve in curves for point in curve.points))
