"""A program as one ES module, or as one page. Their sources are in `module/` and `page/`."""

import base64
import json
import os
import re
import string
import zlib
from pathlib import Path
from typing import Any

from nplayers.artifact import Program
from nplayers.artifact.program import check_program
from nplayers.files import HTML_MARK, JS_MARK, check_replaceable, printable, writing
from nplayers.native.building import amalgamate

from . import wasm
from .description import describe

_FOLDER = Path(__file__).resolve().parent
_IMPORT = re.compile(r'^import .* from "(.+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def to_mjs(program: Program, path: str | os.PathLike[str]) -> None:
    """Write a program as the ES module `path`, which is NAME.mjs, and its types as NAME.d.mts.

    The module holds the program as WebAssembly, and runs in browsers, workers and Node with no
    dependency. Building it takes Clang or the extra `compiler`.
    """
    module = _checked(program, path, ".mjs")
    declarations = module.with_suffix(".d.mts")
    for file in (module, declarations):
        check_replaceable(file, "module")
    model = describe(program)
    script = _script(program, model, "module/model.js")
    source = (
        "BrowserImage | Blob | Pixels | " if model["image"] else "Row | " * bool(model["columns"])
    )
    answer = f"{model['task'].capitalize()}Answer" if model["names"] else "never"
    types = (
        f"{JS_MARK}\n\n{_read('module/model.d.mts')}\n"
        f"export type Source = {source}Float32Array;\n"
        f"export type Answer = {answer};\n"
    )
    with writing(declarations, "module") as new_types, writing(module, "module") as new_module:
        _write(new_types, types)
        _write(new_module, f"{JS_MARK}\n\n{script}\nexport {{ load }};\n")


def to_html(program: Program, path: str | os.PathLike[str]) -> None:
    """Write a program as the page `path`, which is NAME.html, and has the title NAME.

    The page works offline and sends nothing. It takes images, a table's row, CSV files of signals
    or WAV files, whichever the model was trained on. Building it takes what `to_mjs` takes.
    """
    import html  # Its table of entities would slow the import of nplayers.

    page = _checked(program, path, ".html")
    check_replaceable(page, "page")
    model = describe(program)
    _check_page(model)
    text = string.Template(_read("page/page.html")).substitute(
        mark=HTML_MARK,
        title=html.escape(printable(page.stem)),
        style=_read("page/page.css"),
        script=_script(program, model, "page/page.js"),
    )
    with writing(page, "page") as new_page:
        _write(new_page, text)


def _checked(program: Program, path: str | os.PathLike[str], suffix: str) -> Path:
    check_program(program)
    if Path(path).suffix.lower() != suffix:
        raise ValueError(f"the file's name must end in {suffix}, unlike {Path(path).name!r}")
    return Path(path)


def _check_page(model: dict[str, Any]) -> None:
    instead = "export NAME.mjs, and call its run from a page of your own"
    if model["names"] is None:
        raise ValueError(
            "a page shows one row of numbers for a sample, and this model outputs "
            f"{model['outputShape']}: {instead}"
        )
    if not any(model[kind] for kind in ("image", "audio", "columns", "csv")):
        raise ValueError(
            "a page takes images with their channels first, rows, signals or sound, and this model "
            f"takes arrays of shape {model['inputShape']}: {instead}"
        )
    if problem := (model["image"] or {}).get("problem"):
        raise ValueError(f"a page cannot give images to this model: {problem}")


def _script(program: Program, model: dict[str, Any], entry: str) -> str:
    # With "<" escaped, no name can end a <script> element or open a comment in it.
    description = json.dumps(model).replace("<", r"\u003c")
    binary = base64.b64encode(zlib.compress(wasm.build(program))).decode()
    # The files share one scope, so no two may define the same name.
    code = _EXPORT.sub("", amalgamate([entry], _FOLDER, _IMPORT))
    return f'const MODEL = {description};\nconst WASM = "{binary}";\n\n{code}'


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
