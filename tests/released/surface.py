"""All that a program may use of the library: names, members, arguments, recipes and flags.

To record a release, run this file with that release's checkout on PYTHONPATH:

    PYTHONPATH=CHECKOUT python tests/released/surface.py > tests/released/VERSION.json

A record is never written again, since it is the promise that later versions keep.
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import nplayers
from nplayers.cli import main

ROOT = Path(nplayers.__file__).resolve().parent.parent
PACKAGES = """
    nplayers nplayers.autograd nplayers.autograd.optim nplayers.autograd.schedules nplayers.cli
    nplayers.datasets nplayers.datasets.corruptions nplayers.export nplayers.folding
    nplayers.kernels nplayers.layers nplayers.models nplayers.robustness nplayers.runtime
    nplayers.storage nplayers.training
"""
# The primitives' hooks, which are for the library's own folding rules.
HOOKS = {"scaled", "unbiased", "map_inner", "map_arrays"}
# Flags whose defaults depend on the machine.
LOCAL = {"--mpiexec", "--ranks", "--threads"}


def plain(value):
    """`value` as text that is the same in any process, folder and version of Python."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if isinstance(value, Path):
        value = value.as_posix()
    text = repr(value).replace(ROOT.as_posix(), "ROOT")
    return re.sub(r" at 0x\w+", "", text)


def arguments(function):
    """Each argument as "name" or "name=default", with a "*" before the keywords."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception, whose constructor is Python's.
        return []
    written = []
    for each in parameters:
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.kind is each.KEYWORD_ONLY and not any(name[0] == "*" for name in written):
            written.append("*")
        default = "" if each.default is each.empty else f"={plain(each.default)}"
        written.append(stars + each.name + default)
    return written


@functools.cache
def classes_in(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def assigned(cls):
    """The attributes that a class's body annotates, or that its methods give to `self`."""
    if tree := classes_in(cls.__module__).get(cls.__name__):
        yield from (node.target.id for node in tree.body if isinstance(node, ast.AnnAssign))
        for node in ast.walk(tree):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and getattr(node.value, "id", None) == "self":
                yield node.attr


def members(cls):
    """Each public method with its arguments, and each public attribute and operator with None."""
    found = {}
    for base in (each for each in cls.__mro__ if each.__module__.startswith("nplayers")):
        found |= dict.fromkeys(name for name in assigned(base) if name[0] != "_")
        for name, value in vars(base).items():
            if name[0] != "_" or (name.endswith("__") and inspect.isfunction(value)):
                found[name] = None
    for name in found:
        method = getattr(cls, name, None)
        if name[0] != "_" and (inspect.isfunction(method) or inspect.ismethod(method)):
            found[name] = arguments(method)
    unused = {"__init__", "__post_init__", "__replace__", "__repr__", "__annotate_func__"}
    return {name: found[name] for name in sorted(found.keys() - HOOKS - unused)}


def exported():
    """Each name in the `__all__` of a package, with its value."""
    for package in PACKAGES.split():
        module = importlib.import_module(package)
        yield from ((f"{package}.{name}", getattr(module, name)) for name in module.__all__)


class Parsing(BaseException):
    """Stops a program as it begins to parse its command line, and carries the parser."""


def parser_of(program):
    def stop(parser, *_):
        raise Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            program()
        except Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"{program} parses no command line")


def command_lines():
    """The parser of each command and each script."""
    (commands,) = parser_of(lambda: main([]))._subparsers._group_actions
    yield from ((f"nplayers {name}", parser) for name, parser in commands.choices.items())
    for script in sorted(ROOT.glob("scripts/*.py")):
        if "parse_args(" in script.read_text(encoding="utf-8"):
            with mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
                run = functools.partial(runpy.run_path, str(script), run_name="__main__")
                yield f"scripts/{script.name}", parser_of(run)


def flags(parser):
    """Each flag, and each positional argument by its place, with what it takes."""
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for flag in action.option_strings or [f"#{positional.index(action) + 1}"]:
            if flag not in ("-h", "--help"):
                default = None if flag in LOCAL else plain(action.default)
                takes = {"default": default, "count": action.nargs}
                choices = action.choices and sorted(action.choices)
                yield flag, takes | {"required": action.required, "choices": choices}


def surface():
    """The whole, as JSON would give it back. A class is described under the first of its names."""
    calls, classes = {}, {}
    for name, value in exported():
        calls[name] = arguments(value) if callable(value) else None
        if inspect.isclass(value):
            classes.setdefault(value, name)
    whole = {
        "names": calls,
        "members": {name: members(cls) for cls, name in classes.items()},
        "presets": {
            name: {key: value for key, value in vars(preset).items() if key != "layers"}
            | {"recipe": dataclasses.asdict(preset.recipe), "options": preset.options}
            for name, preset in nplayers.models.PRESETS.items()
        },
        "flags": {name: dict(flags(parser)) for name, parser in command_lines()},
        "scripts": {file.name: None for file in sorted(ROOT.glob("scripts/*")) if file.is_file()},
    }
    return json.loads(json.dumps(whole, default=plain))


def written(whole):
    """JSON with a line for each name."""

    def lines(part):
        return ",\n".join(
            f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items()
        )

    return "{" + ",\n".join(f'"{key}": {{\n{lines(part)}\n}}' for key, part in whole.items()) + "}"


if __name__ == "__main__":
    print(written(surface()))
