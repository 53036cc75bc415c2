"""Count what one inference of a compact export costs on a Cortex-M4, emulated by QEMU.

Instructions are counted from QEMU's trace. Cycles are modelled from them, with the timings in Arm's
reference manual and no flash wait states: no board is used. Flash is the code and the constants
that the inference reaches. RAM is its workspace, its sample, its output and its deepest stack.
It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import argparse
import collections
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarking.report import Report, make_parser

import nplayers as nl
from nplayers.cli.errors import exit_status
from nplayers.export import c_memory

COMPILER, EMULATOR = "arm-none-eabi-gcc", "qemu-system-arm"
TARGET = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
BOARD = ["-machine", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]

MAIN = """
#include <stdio.h>
#include "net.h"

extern void _start(void);
static void reset(void)
{
    *(volatile unsigned *)0xe000ed88 |= 0xf << 20; /* The FPU is off at first. */
    __asm__ volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used)) static void *const table[] = {(void *)0x20400000, reset};

static _Alignas(64) unsigned char workspace[NET_WORKSPACE_BYTES];
static float output[NET_OUTPUT_SIZE];

int main(void)
{
    volatile unsigned *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    volatile unsigned *deepest = top - 8192;
    for (volatile unsigned *word = deepest; word < top; word++) *word = 0xa5c3e187;
#ifdef NET_RAW_BYTES
    net_run_raw(output, workspace);
#else
    static float input[NET_INPUT_SIZE];
    net_run(input, output, workspace);
#endif
    while (*deepest == 0xa5c3e187) deepest++;
    printf("%d", 4 * (int)(top - deepest));
}
"""

INSTRUCTION = re.compile(r"0x([0-9a-f]+):  ((?:[0-9a-f]{4} ){1,2}) *(\S+) *(.*)")
EXECUTED = re.compile(r"Trace \d+: (\S+) \[\w+/(\w+)/.*\] ?(.*)")
# Refilling the pipeline after a branch takes from one to three cycles.
BRANCH_CYCLES = 2
SLOW = {"vdiv": 14, "vsqr": 14, "sdiv": 7, "udiv": 7, "ldrd": 3, "strd": 3}
SLOW |= dict.fromkeys(["vfma", "vfms", "vfnm", "vmla", "vmls", "vnml"], 3)


class Block(NamedTuple):
    """Instructions that run together, and the address that follows them."""

    instructions: int
    cycles: int
    end: int


def main() -> None:
    """One row for each model."""
    args = parse_arguments()
    if missing := [name for name in (COMPILER, EMULATOR) if not shutil.which(name)]:
        raise FileNotFoundError(f"install {' and '.join(missing)}: --help names the packages")
    report, profiles = Report(args.out, "cortex_m4"), {}
    report.table("One inference on a Cortex-M4")
    for path in args.models:
        with tempfile.TemporaryDirectory() as folder:
            row, profiles[path.name] = measure(nl.load(path), Path(folder), shlex.split(args.flags))
        report.row({"Model": path.name, **row})
    for name, profile in profiles.items() if args.functions else ():
        report.table(f"The functions of {name}")
        for row in profile:
            report.row(row)
    report.note("Cycles are modelled, with no flash wait states. No board was used.")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL.h5", help="artifacts, float or quantized")
    add("--flags", default="-O2 -ffp-contract=fast -fno-trapping-math", help="for the compiler")
    add("--functions", action="store_true", help="also list what each function costs")
    return parser.parse_args()


def measure(
    program: nl.Program, folder: Path, flags: list[str]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The model's row, and one for each of its functions. The sample is zeros."""

    def run(*command: str) -> str:
        return subprocess.check_output(command, cwd=folder, text=True)

    nl.export.to_c(program, folder / "net.c", compact=True)
    (folder / "main.c").write_text(MAIN)
    entry = "net_run_raw" if "NET_RAW_BYTES" in (folder / "net.h").read_text() else "net_run"
    run(COMPILER, *TARGET, *flags, "-ffunction-sections", "-fdata-sections", "-c", "net.c")
    hosted = "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"
    run(COMPILER, *TARGET, "-O2", "main.c", "net.o", *hosted, "-lm", "-o", "whole.elf")
    alone = "-nostartfiles", f"-Wl,--gc-sections,--entry={entry}"
    run(COMPILER, *TARGET, "net.o", *alone, "-lm", "-o", "alone.elf")
    code, data, zeroed = map(
        int, run("arm-none-eabi-size", "alone.elf").splitlines()[1].split()[:3]
    )
    symbols = map(str.split, run("arm-none-eabi-nm", "-S", "alone.elf").splitlines())
    sizes = {fields[3]: int(fields[1], 16) for fields in symbols if len(fields) == 4}

    traced = "-d", "in_asm,exec,nochain", "-D", "trace.txt"
    stack = int(run(EMULATOR, *BOARD, *traced, "-kernel", "whole.elf"))
    with (folder / "trace.txt").open() as trace:
        instructions, cycles = count(trace, entry)
    row = {
        "Million instructions": instructions.total() / 1e6,
        "Million modelled cycles": cycles.total() / 1e6,
        "Flash kB": (code + data) / 1e3,
        "RAM kB": (c_memory(program)[1] + data + zeroed + stack) / 1e3,
    }
    return row, [
        {"Function": name, "Instructions": n, "Cycles": cycles[name], "Bytes": sizes.get(name)}
        for name, n in instructions.most_common()
    ]


def count(
    trace: Iterable[str], entry: str
) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """The instructions and cycles of each function, from the call of `entry` to its return."""
    instructions, cycles = collections.Counter[str](), collections.Counter[str]()
    blocks, listed, expected = dict[str, Block](), list[re.Match[str]](), None
    for line in trace:
        if executed := EXECUTED.match(line):
            key, address, function = executed.groups()
            if listed:  # A block is listed just before it first runs.
                blocks[key], listed = as_block(listed), []
            if expected is not None and function == "main":
                return instructions, cycles
            if expected is not None or function == entry:
                block = blocks[key]
                instructions[function] += block.instructions
                cycles[function] += block.cycles + BRANCH_CYCLES * (int(address, 16) != expected)
                expected = block.end
        elif instruction := INSTRUCTION.match(line):
            listed.append(instruction)
        elif line.startswith("OBJD"):
            raise ValueError("this QEMU cannot disassemble: use one that was built with Capstone")
    raise ValueError(f"QEMU's trace holds no whole call of {entry}")


def as_block(listed: list[re.Match[str]]) -> Block:
    """A load takes two cycles, or one straight after another; several registers, one more each."""
    cycles, loaded = 0, False
    for _, _, name, operands in (each.groups() for each in listed):
        is_load = name.startswith(("ldr", "vldr")) and not name.startswith("ldrd")
        if "{" in operands:
            registers = operands.partition("{")[2].split(",")
            cycles += 1 + sum(1 + each.strip().startswith("d") for each in registers)
        else:
            cycles += 2 if is_load and not loaded else SLOW.get(name[:4], 1)
        loaded = is_load
    address, encoding = listed[-1].group(1, 2)
    return Block(len(listed), cycles, int(address, 16) + 2 * len(encoding.split()))


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
