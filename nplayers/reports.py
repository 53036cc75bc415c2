"""Figures as text: tables, and the files that hold them."""

import hashlib
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nplayers.files import FileKind, check_replaceable, locked, printable, replace, writing

# Only what would act as markup, since a report is also read as it is: `top_left` and `<=50K` stay.
_MARKUP = re.compile(
    r"""[*`~|$] | \\(?![^\W_]) | (?<![^\W_])_ | _(?![^\W_]) | (?<=\])[(:]
    | ^[#>] | ^[-+](?=\ |$) | (?<=^\d)[.)](?=\ ) | (?<=^\d\d)[.)](?=\ )""",
    re.VERBOSE,
)


def percent(fraction: float | None, decimals: int = 1) -> str:
    """A fraction as a number of per cent."""
    return "undefined" if fraction is None else f"{100 * fraction:.{decimals}f}"


def markdown(text: str) -> str:
    """`text` on one line, in a form that Markdown shows as it is."""
    text = re.sub(r"&(?=#?\w+;)", "&amp;", printable(text))
    return _MARKUP.sub(r"\\\g<0>", re.sub(r"<(?![\d\s=])", "&lt;", text))


def relative(path: str | os.PathLike[str], start: Path = Path()) -> str:
    """`path` as seen from `start`, so that a report does not name the user's home folder."""
    try:
        return os.path.relpath(path, start)
    except ValueError:  # It is on another drive of Windows.
        return os.fspath(path)


def command_line(words: Iterable[str]) -> str:
    """`words` as they are typed into this system's shell: a POSIX one, cmd.exe or PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)

    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w+:./\\-]+", word):
            return word
        # Backslashes are escapes only before a quote.
        return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'

    return " ".join(map(quoted, words))


def next_line(words: Iterable[str]) -> str:
    """The line that suggests running `nplayers` with these `words`."""
    return f"next: {command_line(['nplayers', *words])}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that also lines up in a terminal: names, then columns of figures."""
    cells = [list(map(markdown, row)) for row in (header, *rows)]
    first, *others = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    lines = ([name.ljust(first), *map(str.rjust, figures, others)] for name, *figures in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain_table(rows: Sequence[Sequence[str]], texts: int = 2) -> str:
    """Rows as aligned lines without rules: `texts` columns of text, then numbers."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            [*map(str.ljust, row[:texts], widths), *map(str.rjust, row[texts:], widths[texts:])]
        )
        for row in rows
    )


def name_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Short names for model files: the run's folder, or the file's stem, or else the whole path."""
    files = list({path.resolve(): path for path in paths}.values())
    names = [
        path.absolute().parent.name if path.stem in ("model", "checkpoint") else path.stem
        for path in files
    ]
    wholes = [relative(path) if path.is_relative_to(Path.cwd()) else str(path) for path in files]
    return {
        name if names.count(name) == 1 else whole: path
        for name, whole, path in zip(names, wholes, files, strict=True)
    }


def name_outputs(classes: list[str], outputs: int) -> list[str]:
    """`classes`, then numbers: the data may know of fewer classes than a model has outputs."""
    return classes + [str(number) for number in range(len(classes), outputs)]


def save_text(path: Path, text: str, kind: FileKind = "text") -> None:
    """Write `text` and a last newline as UTF-8, atomically."""
    with writing(path, kind) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def save_json(path: Path, data: Any, kind: FileKind = "text") -> None:
    """Write JSON, atomically."""
    save_text(path, json.dumps(data, indent=1), kind)


def publish(stem: Path, paragraphs: Iterable[str], data: Any, kind: FileKind = "text") -> None:
    """Write `stem`.json and `stem`.md, and print the latter."""
    text = "\n\n".join(paragraphs)
    save_json(stem.with_suffix(".json"), data, kind)
    save_text(stem.with_suffix(".md"), text, kind)
    print(text)


@dataclass(frozen=True)
class Report:
    """The files in which a command reports on `models`: `name`.json, `name`.md and `plots`.png.

    The first models to be reported on in `folder` keep these names, and others get `name`-2.json
    and so on. A report that a different one on the same models supersedes moves to earlier/N/.
    """

    folder: Path
    name: str
    plots: Sequence[str]
    models: Sequence[Path]

    def paths(self) -> list[Path]:
        """Where the JSON, the Markdown and the plots go. Refuses other kinds of file there."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file, but --out needs a folder")
        numbers = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
        number = next(n for n in numbers if self._is_ours(self.folder / f"{self.name}{n}.json"))
        texts = [self.folder / f"{self.name}{number}.{suffix}" for suffix in ("json", "md")]
        plots = [self.folder / f"{plot}{number}.png" for plot in self.plots]
        for path in texts + plots:
            check_replaceable(path, "report" if path in texts else "plot")
        return texts + plots

    @contextmanager
    def publishing(self, paragraphs: Iterable[str], data: dict[str, Any]) -> Iterator[list[Path]]:
        """Write the report and print it, then yield the paths for its plots."""
        data = data | {"models_id": self._identify(self.models)}
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / self.name):
            record, text, *plots = self.paths()
            same = (
                record.exists() and record.read_text("utf-8") == json.dumps(data, indent=1) + "\n"
            )
            # The JSON goes last: after a kill, it still says whose the others are.
            earlier = None if same else self._set_aside([*plots, text, record])
            publish(record, paragraphs, data, "report")
            if record.stem != self.name:
                first = self.folder / f"{self.name}.md"
                print("\n" + printable(f"This report is in {text}, as {first} is on other models"))
            if earlier is not None:
                print("\n" + printable(f"The previous report has moved to {earlier}"))
            yield plots
            written = (str(path) for path in (text, record, *plots) if path.exists())
            print("\n" + printable(f"saved {', '.join(written)}"))

    def _is_ours(self, path: Path) -> bool:
        """Whether `path` is free, or holds a report on these models."""
        check_replaceable(path, "report")
        if not path.exists() or not path.stat().st_size:
            return True
        old = json.loads(path.read_bytes())
        named = old["files"].values() if "files" in old else [old["model"]]
        return bool(old.get("models_id", self._identify(named)) == self._identify(self.models))

    def _identify(self, models: Iterable[str | Path]) -> str:
        """A hash of where `models` lie, which does not depend on the working directory."""
        places = sorted({Path(relative(model, self.folder)).as_posix() for model in models})
        return hashlib.sha256(json.dumps(places).encode()).hexdigest()[:16]

    def _set_aside(self, paths: Iterable[Path]) -> Path | None:
        if not (found := [path for path in paths if path.exists()]):
            return None
        folders = (self.folder / "earlier" / str(number) for number in itertools.count(1))
        folder = next(each for each in folders if not each.exists())
        folder.mkdir(parents=True, exist_ok=True)
        for path in found:
            replace(path, folder / path.name)
        return folder
