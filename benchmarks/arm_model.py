"""Models the Arm kernels on cores that this machine lacks, with llvm-mca.

QEMU traces the instructions of one whole call, and llvm-mca schedules them. It takes every load to hit L1 and
every branch to be foreseen, so these are not timings. Needs x86-64 Debian, root and micromamba.
"""

import argparse
import functools
import os
import random
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("EMULATE_HOME", Path.home() / ".cache/eaves-emulate"))
PROGRAM = HOME / "model/aarch64-unknown-linux-gnu/release/one-call"
LLVM = HOME / "llvm/bin"
CORES = ("neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m2")
FLOATS = "neon-f32"
KEYS, WIDTH = 512, 128
SAMPLES, SAMPLE = 60, 500
BRANCH = re.compile(r"(b|bl|br|blr|ret|b\.\w+|cbn?z|tbn?z)\b")
# llvm-mca would charge a call 100 cycles, and some models lack the atomics.
STAND_INS = {
    r"^bl(r?)\b": r"b\1",
    r"^ret$": "br x30",
    r"^(cas|swp|ld(add|clr|set)).*": "nop",
    r"0x\w+ <.*>$": "0",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    instruction: str
    dtypes: tuple[str, ...]
    rows: tuple[int, ...]
    on_n1: bool = False


KERNELS = (
    Kernel("sdot-int16", "sdot", ("q8_0", "q4_0"), (1, 4, 64), on_n1=True),
    Kernel("smmla-int16", "smmla", ("q8_0", "q4_0"), (1, 4, 64)),
    Kernel("neon-bf16", "bfdot", ("bf16",), (4, 64)),
    Kernel("bfmmla-bf16", "bfmmla", ("bf16",), (64,)),
    Kernel("fmlal-f16", "fmlal", ("f16",), (1, 4)),
)


def output_of(*command: object, stdin: str | None = None) -> str:
    return subprocess.run(
        list(map(str, command)), input=stdin, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def build() -> None:
    if not LLVM.exists():
        output_of("micromamba", "create", "-yq", "-p", LLVM.parent, "-c", "conda-forge", "llvm-tools=22")
    # All code then lies in one file, at its own addresses.
    os.environ["RUSTFLAGS"] = "-C target-feature=+crt-static -C relocation-model=static"
    os.environ["CARGO_TARGET_DIR"] = str(HOME / "model")
    os.chdir(ROOT)
    output_of("tools/emulate/cargo-on", "neon", "build", "--release", "-p", "eaves-bench")


@functools.cache
def instructions() -> dict[int, str]:
    """By address, in a form that assembles anywhere."""
    text = output_of(LLVM / "llvm-objdump", "-d", "--no-show-raw-insn", "--mattr=+all", PROGRAM)
    found = {}
    for address, line in re.findall(r"^ +(\w+):\s+(.*)$", text, re.MULTILINE):
        own = line.split("//")[0].strip()
        for pattern, stand_in in STAND_INS.items():
            own = re.sub(pattern, stand_in, own)
        found[int(address, 16)] = own
    return found


@functools.cache
def trace(kernel: str, dtype: str, rows: int) -> list[int]:
    """The address of each instruction that the call runs."""
    [mark] = re.findall(r"^(\w+) . mark$", output_of(LLVM / "llvm-nm", PROGRAM), re.MULTILINE)
    emulator = ("qemu-aarch64", "-cpu", "max,sve=off", "-d", "in_asm,exec,nochain", "-D", "/dev/stdout")
    log = output_of("env", f"EAVES_KERNEL={kernel}", *emulator, PROGRAM, dtype, rows, KEYS, WIDTH)
    if f"\n{kernel}\n" not in log:
        raise SystemExit(f"{kernel} did not take {rows} rows of {dtype}")
    # The log has each block of code once, and then a line for each time that it runs.
    listings = (re.findall(r"^0x(\w+):", text, re.MULTILINE) for text in re.findall(r"(?:\n0x.*)+", log))
    blocks = {int(listing[0], 16): [int(address, 16) for address in listing] for listing in listings}
    addresses = [at for first in re.findall(r"\nTrace .*?\[\w+/(\w+)/", log) for at in blocks[int(first, 16)]]
    start = addresses.index(int(mark, 16))
    return addresses[start : addresses.index(int(mark, 16), start + 1)]


def cycles(lines: Iterable[str], core: str, iterations: int = 1) -> float:
    options = (f"-mcpu={core}", f"-iterations={iterations}", "-all-views=false", "-summary-view")
    report = output_of(LLVM / "llvm-mca", "-mtriple=aarch64", *options, stdin="\n".join(lines))
    [total] = re.findall(r"Total Cycles: +(\d+)", report)
    return int(total) / iterations


@functools.cache
def call_cycles(kernel: str, dtype: str, rows: int, core: str) -> float:
    """A long call is sampled, by one run of instructions from each of its equal parts."""
    sample = addresses = trace(kernel, dtype, rows)
    part, draw = len(addresses) // SAMPLES, random.Random(0).randrange
    if part > SAMPLE:
        starts = (index * part + draw(part - SAMPLE) for index in range(SAMPLES))
        sample = [address for start in starts for address in addresses[start : start + SAMPLE]]
    return cycles(map(instructions().__getitem__, sample), core) * len(addresses) / len(sample)


def inner_loops(addresses: Sequence[int], instruction: str) -> list[list[str]]:
    """The straight runs of code that have most of the products, in the order of their first use."""
    runs: Counter[range] = Counter()
    start = addresses[0]
    for address, following in pairwise(addresses):
        if BRANCH.match(instructions()[address]):
            runs[range(start, address + 4, 4)] += 1
            start = following
    work = {
        run: count * len(products([instructions()[at] for at in run], instruction))
        for run, count in runs.items()
    }
    return [[instructions()[at] for at in run] for run, own in work.items() if own > sum(work.values()) / 4]


def products(loop: Sequence[str], instruction: str) -> list[str]:
    return [line for line in loop if line.startswith(instruction)]


def share_of_peak(loop: Sequence[str], instruction: str, core: str) -> float:
    """The peak is that instruction by itself, on sums that do not wait for each other."""
    own = products(loop, instruction)
    alone = re.sub(r"v\d+", "v0", own[0])
    peak = cycles((alone.replace("v0", f"v{register}", 1) for register in range(1, 32)), core, 100) / 31
    return len(own) * peak / cycles(loop, core, 100)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*columns: str, cores: Sequence[str]) -> None:
    print_row(*columns, *cores)
    print("|" + "---|" * len(columns) + "---:|" * len(cores))


def has(core: str, kernel: Kernel) -> bool:
    return kernel.on_n1 or core != "neoverse-n1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=[kernel.name for kernel in KERNELS])
    parser.add_argument("--cores", nargs="+", default=CORES, help="as llvm-mca names them")
    parser.add_argument("--loops", action="store_true", help="prints the inner loops too")
    arguments = parser.parse_args()
    kernels = [kernel for kernel in KERNELS if kernel.name in (arguments.kernels or [kernel.name])]
    build()

    print(f"The speed-up of a whole call over {FLOATS}, with {KEYS} keys of width {WIDTH}:\n")
    print_head("kernel", "keys and values", "rows", cores=arguments.cores)
    for kernel in kernels:
        for dtype, rows in ((dtype, rows) for dtype in kernel.dtypes for rows in kernel.rows):
            gains = (
                f"{call_cycles(FLOATS, dtype, rows, core) / call_cycles(kernel.name, dtype, rows, core):.1f}x"
                if has(core, kernel)
                else ""
                for core in arguments.cores
            )
            print_row(kernel.name, dtype, str(rows), *gains)

    print("\nThe inner loops at the most rows, as shares of their instruction's peak:\n")
    print_head("kernel", "loop", cores=arguments.cores)
    for kernel in kernels:
        loops = inner_loops(trace(kernel.name, kernel.dtypes[0], kernel.rows[-1]), kernel.instruction)
        for name, loop in zip(("QK", "PV") if len(loops) == 2 else ("both",), loops, strict=True):
            shares = (
                f"{share_of_peak(loop, kernel.instruction, core):.0%}" if has(core, kernel) else ""
                for core in arguments.cores
            )
            print_row(kernel.name, name, *shares)
            if arguments.loops:
                print(*loop, sep="\n")


if __name__ == "__main__":
    main()
