"""A program that was written against a release finds all that it used, with the same meaning."""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.released import surface

RECORDS = sorted(Path(__file__).parent.glob("*.json"))
# The flags whose defaults are not the recorded ones, and why no released command line minds.
OTHER_DEFAULTS = {
    "nplayers predict --top": "it is still 1, but for the tasks that the release lacks",
}


@pytest.fixture(scope="module")
def today():
    return surface.surface()


@pytest.fixture(params=RECORDS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def parts(arguments):
    """The positional arguments in order, each default by name (None for none), and the stars."""
    starred = [index for index, each in enumerate(arguments) if each[0] == "*"]
    positional = [each.partition("=")[0] for each in arguments[: min(starred, default=None)]]
    named = [each.partition("=") for each in arguments if each[0] != "*"]
    stars = {arguments[index].count("*") for index in starred if arguments[index] != "*"}
    return positional, {name: default or None for name, _, default in named}, stars


def takes_every_call(new, old):
    if old is None or new is None:
        return old is None
    (old_order, old_defaults, old_stars), (order, defaults, stars) = parts(old), parts(new)
    required = {name for name, default in defaults.items() if default is None}
    return (
        order[: len(old_order)] == old_order
        and (1 not in old_stars or order == old_order)
        and old_stars <= stars
        and required <= old_defaults.keys()
        and all(
            key in defaults and old_defaults[key] in (None, defaults[key]) for key in old_defaults
        )
    )


def broken_calls(old, new):
    return {
        name: (arguments, new.get(name, "absent"))
        for name, arguments in old.items()
        if name not in new or not takes_every_call(new[name], arguments)
    }


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("a b=1 d=0 * c=2 e=0", True),
        ("a=0 b=1 c=2", True),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("z b=1 * c=2", False),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 e", False),
    ],
)
def test_what_counts_as_a_break(new, kept):
    assert takes_every_call(new.split(), ["a", "b=1", "*", "c=2"]) == kept


def test_names_and_their_arguments(released, today):
    assert broken_calls(released["names"], today["names"]) == {}


def test_members_and_their_arguments(released):
    broken = {
        name: broken_calls(members, surface.members(pkgutil.resolve_name(name)))
        for name, members in released["members"].items()
    }
    assert {name: calls for name, calls in broken.items() if calls} == {}


def test_presets_and_their_recipes(released, today):
    for name, old in released["presets"].items():
        new = today["presets"][name]
        kept = {part: {key: new[part][key] for key in old[part]} for part in ("recipe", "options")}
        assert {key: new[key] for key in old} | kept == old, name


def test_scripts_and_flags(released, today):
    assert released["scripts"].keys() <= today["scripts"].keys()
    for program, flags in released["flags"].items():
        now = today["flags"][program]
        assert flags.keys() <= now.keys(), program
        assert {flag for flag in now if now[flag]["required"]} <= {
            flag for flag in flags if flags[flag]["required"]
        }, program
        for flag, old in flags.items():
            new, name = now[flag], f"{program} {flag}"
            assert name in OTHER_DEFAULTS or new["default"] == old["default"], name
            assert new["count"] == old["count"], name
            if new["choices"]:
                assert old["choices"], name
                assert set(old["choices"]) <= set(new["choices"]), name
