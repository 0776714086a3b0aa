"""Replays the planner's tasks on more cores than this machine has.

Each call is planned for the simulated threads, and its tasks then run one by one on this thread, which times
them and the serial stretches between them, while another core does the same call. The replay hands them out
as eaves does, with this machine's costs for waking, stealing and joining. All cores share one memory of a
stated bandwidth.

It knows nothing of NUMA, of clocks that fall as more cores work, or of what a larger cache would hold.
"""

import argparse
import heapq
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from eaves import _native
from eaves._bench.inputs import make_inputs, obstacle
from eaves._bench.peers.ours import attention_arguments
from eaves._bench.timing import seconds_of
from eaves._bench.workloads import WORKLOADS, Workload

SLOW_SPEED = 0.4  # of an efficiency core, beside a performance core
LONG_SECONDS = 0.005
ASLEEP_MICROSECONDS = 2000
IDLE_SECONDS = 0.01  # lets torch's threads stop spinning
LOADS_AT_ONCE = 8  # of cache lines that do not depend on each other


@dataclass(frozen=True)
class Costs:
    """In seconds, between two threads; see `probe::SharingCosts`."""

    fork: float
    wake: float
    join: float
    steal: float
    task: float

    @classmethod
    def measure(cls, idle_microseconds: int) -> "Costs":
        samples = [_native.sharing_costs(idle_microseconds) for _ in range(201)]
        return cls(*map(statistics.median, zip(*samples, strict=True)))

    def __str__(self) -> str:
        return ", ".join(f"{name} {seconds * 1e6:.2f}" for name, seconds in vars(self).items()) + " us"


@dataclass(frozen=True)
class Region:
    """See `probe::TracedRegion`."""

    serial_seconds: float
    workers: int
    ranges: Sequence[Sequence[int]]
    seconds: Sequence[float]
    after: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Machine:
    speeds: Sequence[float]  # of each core, beside this one
    bytes_per_second: float
    spinning: Costs
    asleep: Costs | None = None  # if the workers sleep when a call begins

    def ideal(self, one_thread_seconds: float, size: int) -> float:
        return max(one_thread_seconds / sum(self.speeds), size / self.bytes_per_second)

    def replay(self, regions: Sequence[Region], size: int) -> float:
        """The seconds of a call that moves `size` bytes, of which each task has a share by its time."""
        memory_share = size / self.bytes_per_second / sum(sum(region.seconds) for region in regions)
        total, asleep = 0.0, self.asleep
        for region in regions:
            total += region.serial_seconds
            if region.workers > 1:
                total += self._share(region, self._starts(region.workers, asleep), memory_share)
                asleep = None
            else:
                total += sum(region.seconds)
        return total

    def _starts(self, workers: int, asleep: Costs | None) -> list[float]:
        """The system wakes sleepers one by one. Spinning ones get the ticket from each other's caches."""
        if asleep:
            return [asleep.fork * (workers - 1), *(asleep.wake + asleep.fork * i for i in range(workers - 1))]
        costs = self.spinning
        return [costs.fork, *(costs.wake + costs.steal * math.log2(i) for i in range(1, workers))]

    def _share(self, region: Region, starts: Sequence[float], memory_share: float) -> float:
        """Follows `Queue::take`: a worker's own next task, or else the nearest one that can start."""
        costs, queues = self.spinning, [deque(tasks) for tasks in region.ranges]
        free = sorted((start, worker) for worker, start in enumerate(starts))
        ends, memory_free, last = [math.inf] * len(region.seconds), 0.0, 0.0
        line_free: dict[int, float] = {}

        def can_start(task: int, now: float) -> bool:
            return not region.after or all(ends[x] <= now for x in region.after[task] if x < len(ends))

        while free:
            now, worker = heapq.heappop(free)
            own = worker * len(queues) // region.workers
            in_order = enumerate(queues[own:] + queues[:own])
            distance, queue = next(((i, x) for i, x in in_order if x and can_start(x[0], now)), (0, None))
            if queue:
                task = queue.popleft()
                now += costs.task + costs.steal * distance / LOADS_AT_ONCE
                if distance or len(queues) < region.workers:  # its line comes from another core, in turns
                    now = line_free[id(queue)] = max(now, line_free.get(id(queue), 0)) + costs.steal
                now += 2 * costs.steal * bool(region.after)
                memory_free = max(memory_free, now) + region.seconds[task] * memory_share
                ends[task] = max(now + region.seconds[task] / self.speeds[worker], memory_free)
                heapq.heappush(free, (ends[task], worker))
            elif any(queues):
                heapq.heappush(free, (min(end for end in ends if end > now), worker))
            else:
                last = now if worker == 0 or now > starts[worker] else last  # none waits for a late one
        # The last worker looks at every range, and the caller at every worker's mark.
        return last + costs.join + costs.steal * (len(queues) + region.workers - 2) / LOADS_AT_ONCE


def fastest(traces: Sequence[Sequence[Region]]) -> list[Region]:
    """The least of each time in several traces of one call: on a shared machine, noise only adds."""
    return [
        replace(
            alike[0],
            serial_seconds=min(region.serial_seconds for region in alike),
            seconds=[min(x) for x in zip(*(region.seconds for region in alike), strict=True)],
        )
        for alike in zip(*traces, strict=True)
    ]


class Call:
    """A workload on arrays of its own."""

    def __init__(self, w: Workload) -> None:
        *self.qkv, self.options = attention_arguments(w, make_inputs(w), 1)
        self.gradients = [x.detach().clone() for x in self.qkv] if w.train else None

    def run(self, threads: int) -> None:
        q, k, v = self.qkv
        _native.profile(q, k, v, self.options | {"seed": 0, "threads": threads}, False, self.gradients)

    def trace(self, threads: int) -> list[Region]:
        q, k, v = self.qkv
        regions = _native.trace(q, k, v, self.options | {"seed": 0, "threads": threads}, self.gradients)
        return [Region(*fields) for fields in regions]


@contextmanager
def beside(call: Call) -> Iterator[None]:
    """Keeps another core as busy as it would be within a call."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.is_set():
            call.run(1)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def row(w: Workload, machine: Machine, rounds: int) -> list[str] | None:
    (call, other), count, size = (Call(w), Call(w)), len(machine.speeds), w.least_bytes()
    awake = replace(machine, asleep=None)
    if min(seconds_of(lambda: call.run(1)) for _ in range(5)) < LONG_SECONDS:
        return None
    ones, manys, errors = [], [], []
    for _ in range(rounds):
        real = statistics.median(seconds_of(lambda: call.run(2)) for _ in range(3))
        time.sleep(IDLE_SECONDS)
        with beside(other):
            two, one, many = (call.trace(threads) for threads in (2, 1, count))
        ones.append(one)
        manys.append(many)
        errors.append(awake.replay(two, size) / real - 1)
    alone, many = awake.replay(fastest(ones), size), fastest(manys)
    mixed = replace(awake, speeds=[1.0] * (count // 2) + [SLOW_SPEED] * (count - count // 2))
    return [
        w.name,
        f"{alone * 1e3:.1f} ms",
        f"{statistics.median(errors):+.0%}",
        str(sum(len(region.seconds) for region in many)),
        f"{sum(region.serial_seconds for region in many) * 1e6:.0f} us",
        f"{sum(sum(region.seconds) for region in many) / alone:.2f}",
        *(f"{x.ideal(alone, size) / x.replay(many, size):.0%}" for x in (awake, mixed, machine)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="of `eaves bench --list`; default: all")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--bandwidth", type=float, default=400, help="of the memory, in GB/s")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    known = {name: w for name, w in WORKLOADS.items() if not w.flex and not obstacle(w)}
    if unknown := set(args.names) - set(known):
        parser.error(f"cannot simulate {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if min(args.threads, args.bandwidth, args.rounds) <= 0:
        parser.error("--threads, --bandwidth and --rounds must be positive")

    spinning, asleep = Costs.measure(0), Costs.measure(ASLEEP_MICROSECONDS)
    machine = Machine([1.0] * args.threads, args.bandwidth * 1e9, spinning, asleep)
    print(f"Simulated: {args.threads} threads, {args.bandwidth:g} GB/s")
    print(f"spinning: {spinning}\nasleep: {asleep}\n")
    columns = ["one thread", "error on two", "tasks", "serial", "work", "of ideal", "half slow", "from sleep"]
    print("| workload |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    for name in args.names or known:
        if cells := row(known[name], machine, args.rounds):
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
