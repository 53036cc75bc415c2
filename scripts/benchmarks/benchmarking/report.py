"""Results as Markdown, printed as they come, and saved with JSON beside it."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import math
import os
import platform
import shlex
import sys
from pathlib import Path
from typing import Any

from nplayers.autograd.backend import resolve_device
from nplayers.extras import require
from nplayers.reports import save_text

_PACKAGES = "nplayers numpy torch jax onnxruntime codecarbon cupy cupy-cuda12x cupy-cuda13x"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that shows its defaults, with --out."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows's cp1252 lacks some of our characters.
        sys.stdout.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default="runs/benchmarks", help="folder for results")
    return parser


class Report:
    """Tables and notes, kept up to date in `name`.md and `name`.json, so a stop loses nothing."""

    def __init__(self, folder: Path, name: str, device: str = "cpu") -> None:
        self.path = folder / (name if device == "cpu" else f"{name}-{device}")
        self._lines: list[str] = []
        self._rows: list[dict[str, Any]] = []
        machine = _describe_machine(device)
        command = shlex.join(["python", *sys.argv])
        self._data: dict[str, Any] = {"command": command, "machine": machine, "notes": []}
        folder.mkdir(parents=True, exist_ok=True)
        self._write(f"`{command}`", "", ", ".join(f"{k} {v}" for k, v in machine.items()))

    def table(self, title: str) -> None:
        """Start a table. Its first row's keys become its header."""
        self._rows = self._data.setdefault("tables", {})[title] = []
        self._write("", f"## {title}", "")

    def row(self, cells: dict[str, Any], **details: Any) -> None:
        """Add a row. `details` go into the JSON only."""
        header = [] if self._rows else [list(cells), ["---"] * len(cells)]
        self._rows.append(cells | details)
        lines = [*header, [_format(cell) for cell in cells.values()]]
        self._write(*(f"| {' | '.join(line)} |" for line in lines))

    def note(self, text: str) -> None:
        """Add a paragraph."""
        self._data["notes"].append(text)
        self._write("", text)

    def _write(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self._lines += lines
        save_text(self.path.with_suffix(".md"), "\n".join(self._lines))
        save_text(
            self.path.with_suffix(".json"), json.dumps(self._data, indent=1, ensure_ascii=False)
        )


def _format(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "n/a"
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return str(cell)


def _describe_machine(device: str) -> dict[str, Any]:
    machine: dict[str, Any] = {"CPU": _processor(), "cores": os.cpu_count()}
    if hasattr(os, "getloadavg"):
        machine["load average at the start"] = round(os.getloadavg()[0], 2)
    if resolve_device(device) == "cuda":
        runtime = require("cupy", "cuda12").cuda.runtime
        machine["GPU"] = runtime.getDeviceProperties(0)["name"].decode()
        machine["GPU memory in GB"] = round(runtime.memGetInfo()[1] / 1e9, 1)
        versions = {"driver": runtime.driverGetVersion(), "runtime": runtime.runtimeGetVersion()}
        machine |= {f"CUDA {k}": f"{v // 1000}.{v % 1000 // 10}" for k, v in versions.items()}
    machine |= {"system": platform.system(), "Python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
