"""A prefix that a release took for a flag still means that flag."""

import json
from pathlib import Path

import pytest

from nplayers.cli import main
from tests.released import surface

RECORDS = sorted(Path(surface.__file__).parent.glob("*.json"))


def abbreviations(flags):
    """Each prefix that fits only one of `flags`, with that flag."""
    for flag in flags:
        for prefix in (flag[:end] for end in range(3, len(flag))):
            if sum(each.startswith(prefix) for each in flags) == 1:
                yield prefix, flag


def meanings(parser, prefix):
    """The flags that argparse would take `prefix` for."""
    if prefix in parser._option_string_actions:
        return [prefix]
    return [match[1] for match in parser._get_option_tuples(prefix)]


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_abbreviation_keeps_its_meaning(record):
    today = dict(surface.command_lines())
    changed = {
        f"{program} {prefix}": found
        for program, flags in json.loads(record.read_text(encoding="utf-8"))["flags"].items()
        for prefix, flag in abbreviations([*flags, "--help"])
        if (found := meanings(today[program], prefix)) != [flag]
    }
    assert changed == {}


def test_abbreviations_on_a_command_line():
    parser = surface.parser_of(lambda: main(["train"]))
    line = "train --optim sgd --label=coarse --no-f --e 3 --label-s 0.1 --eng numpy"
    args = parser.parse_args(line.split())
    assert (args.optimizer, args.labels, args.flip, args.epochs) == ("sgd", "coarse", False, 3)
    assert (args.label_smoothing, args.engine, args.full_batches) == (0.1, "numpy", None)


@pytest.mark.parametrize("prefix", ["--l", "--en"])
def test_a_prefix_of_two_older_or_two_newer_flags_is_refused(prefix, capsys):
    assert main(["train", prefix, "1"]) == 2
    assert "ambiguous" in capsys.readouterr().err
