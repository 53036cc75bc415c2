"""The C files, joined into one text."""

import re
from collections.abc import Iterable
from pathlib import Path

from nplayers.autograd.elementwise import FUNCTIONS

FOLDER = Path(__file__).resolve().parent

FUNCTION_KERNELS = {row: f"function_{name}" for name, row in FUNCTIONS.items() if row.c_slope}
"""The rows of the element-wise table that the training engine has, and their kernels."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def amalgamate(names: Iterable[str]) -> str:
    """These files, each after the ones that it includes, and every file once."""
    texts: dict[Path, str] = {}

    def add(path: Path) -> None:
        if path not in texts:
            text = path.read_text(encoding="utf-8")
            for name in _INCLUDE.findall(text):
                add((path.parent / name).resolve())
            texts[path] = _INCLUDE.sub("", text).replace("\n\n\n", "\n\n")

    for name in names:
        add(FOLDER / name)
    return "\n".join(texts.values())


def vectorisable(expression: str) -> str:
    """A C expression with the functions of exponential.h in place of libm's."""
    return re.sub(r"\b(exp|tanh|erfc)f\(", r"inline_\1(", expression)


def training_source() -> str:
    """The library of the training engine."""
    files = amalgamate(sorted(f"training/{path.name}" for path in FOLDER.glob("training/*.c")))
    rows = (
        f"FUNCTION({kernel}, {vectorisable(row.c)}, {vectorisable(row.c_slope or '')})\n"
        for row, kernel in FUNCTION_KERNELS.items()
    )
    return "".join([files, *rows])
