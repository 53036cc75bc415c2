"""Check that each part imports only the parts below it, itself relatively, and never in a cycle."""

import ast
import graphlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

ORDER = [
    "version",
    "extras",
    "files",
    "autograd",
    "datasets",
    "native",
    "kernels",
    "plotting",
    "reports",
    "runtime",
    "codegen",
    "artifact",
    "tracing",
    "layers",
    "functional",
    "folding",
    "onnx",
    "export",
    "models",
    "training",
    "estimators",
    "robustness",
    "cli",
    "__init__",
    "__main__",
]
BESIDE_THE_PACKAGE = ("autograd", "datasets")
ARRAYS_ONLY = ("kernels", "runtime", "codegen", "artifact")
WITHOUT_TENSORS = ("backend", "dispatch", "elementwise", "updates")


def imports(source: Path, package: str) -> Iterator[tuple[int, str, bool]]:
    """Each import in `source`: its line, its absolute name, and whether it is relative."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (
                (node.lineno, f"{module}.{alias.name}", node.level > 0) for alias in node.names
            )


def objection(part: str, name: str, relative: bool) -> str | None:
    """Why `part` may not import `name`, if it may not."""
    top, other, module, *_ = [*name.split("."), "", ""]
    if top in BESIDE_THE_PACKAGE:
        return f"the bare name {top} belongs to another project"
    if top != "nplayers":
        return None
    if other == part:
        return None if relative else "within a part, imports are relative"
    if part in BESIDE_THE_PACKAGE and other not in ("files", "extras"):
        return f"{part} imports no part but files and extras"
    if other not in ORDER[: ORDER.index(part)]:
        return f"{part} imports only the parts before it in {Path(__file__).name}"
    if part in ARRAYS_ONLY and other == "autograd" and module not in WITHOUT_TENSORS:
        return f"{part} works on arrays, so of autograd it takes only {', '.join(WITHOUT_TENSORS)}"
    return None


def cycles(imported: dict[str, set[str]]) -> Iterator[str]:
    """A line for a cycle among modules, given the names that each imports, if there is one."""

    def module_of(name: str) -> str:
        return name if name in imported or "." not in name else module_of(name.rpartition(".")[0])

    edges = {module: set(map(module_of, names)) - {module} for module, names in imported.items()}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        yield f"these modules import each other: {' <- '.join(error.args[1])}"


def faults() -> Iterator[str]:
    """One line for each import that goes the wrong way."""
    imported: dict[str, set[str]] = {}
    for folder in ("nplayers", *BESIDE_THE_PACKAGE):
        for source in sorted((ROOT / folder).rglob("*.py")):
            path = source.relative_to(ROOT)
            inside = path.with_suffix("").parts[folder == "nplayers" :]
            if inside[0] not in ORDER:
                yield f"{path}: give {inside[0]} a place in {Path(__file__).name}"
                continue
            names = imported[".".join(["nplayers", *inside]).removesuffix(".__init__")] = set()
            for line, name, relative in imports(source, ".".join(["nplayers", *inside[:-1]])):
                names.add(name)
                if reason := objection(inside[0], name, relative):
                    yield f"{path}:{line}: {name}: {reason}"
    yield from cycles(imported)


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
