"""The C files, joined into one text."""

import re
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).resolve().parent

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


def training_source() -> str:
    """The library of the training engine."""
    return amalgamate(sorted(f"training/{path.name}" for path in FOLDER.glob("training/*.c")))
