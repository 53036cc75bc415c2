"""Train a model, fold it into an artifact, and test that.

Writes model.h5, checkpoint.h5, metrics.json and curves.png into --out. A setting that is not given
comes from the preset's recipe, or with --resume, from the checkpoint. Under mpiexec, the processes
share each batch.

examples:
  nplayers train --data photos
  nplayers train --model lenet-cl --dataset shapes --epochs 3 --out run
  nplayers train --model mine.py:build --data photos --image-size 64 --out mine
  nplayers train --model resnet18 --pretrained --data photos --out tuned
  nplayers train --data houses.csv --target price --task regression --out prices
  nplayers train --out run --resume --epochs 6
"""

import argparse
import difflib
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from nplayers.files import printable
from nplayers.models import PRESETS
from nplayers.training import Settings, mpi_group, run_experiment
from nplayers.training.objective import LOSSES
from nplayers.training.optimizers import OPTIMIZERS, SCHEDULES
from nplayers.training.run import CHECKPOINT
from nplayers.training.settings import DEFAULT_MODEL

from .arguments import add_data_arguments, add_device_argument, data_options, key_value, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--out", type=Path, default="run", metavar="DIR", help="(default: run)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, if any")
    recipe = add_run_arguments(parser)
    recipe.add_argument("--optimizer", choices=OPTIMIZERS)
    recipe.add_argument("--lr", type=float, help="the learning rate, or a schedule's highest")
    recipe.add_argument("--batch-size", type=positive, metavar="N", help="over all processes")
    recipe.add_argument(
        "--momentum", type=float, help="for sgd (default: 0.9), rmsprop (0) or muon (0.6)"
    )
    recipe.add_argument(
        "--optimizer-option",
        type=key_value,
        action="append",
        metavar="KEY=VALUE",
        help="another argument of the optimiser, such as ns_steps=5; may be repeated",
    )
    recipe.add_argument(
        "--max-steps",
        type=positive,
        metavar="N",
        help="stop at this step, and print the loss by step; --resume continues exactly",
    )


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    checkpoint, given = args.out / CHECKPOINT, given_settings(args)
    with mpi_group() as group:
        settings = None
        if group.rank == 0 and args.resume and checkpoint.exists():
            settings = Settings.from_checkpoint(checkpoint, **given)
        elif group.rank == 0:
            if args.resume and args.model is None:
                refuse_a_mistyped_run(args.out, names_data=bool(args.data or args.dataset))
            settings = new_settings(given, args.quiet)
        settings = group.broadcast(settings)
        assert settings is not None
        try:
            run_experiment(
                settings,
                args.out,
                resume=args.resume,
                device=args.device,
                threads=args.threads,
                progress=not args.quiet,
                group=group,
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted: add --resume to continue") from None


def add_run_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags that a sweep takes too, and return the group of the recipe's."""
    add_device_argument(parser)
    parser.add_argument(
        "--threads",
        type=positive,
        metavar="N",
        help="for each process (default: its share of the cores)",
    )
    parser.add_argument("--quiet", action="store_true", help="print no progress")
    model = parser.add_argument_group("model")
    model.add_argument(
        "--model",
        metavar="NAME",
        help=f"{', '.join(PRESETS)}; or your own, as file.py:function (default: mlp for rows, "
        f"cnn-1d for signals, cnn-fast for your images, {DEFAULT_MODEL} for a published set)",
    )
    model.add_argument(
        "--option",
        type=key_value,
        action="append",
        metavar="KEY=VALUE",
        help="an argument of the preset or the function, such as depth=8; may be repeated",
    )
    model.add_argument(
        "--pretrained",
        nargs="?",
        const=True,
        metavar="FILE",
        help="train a new head on published weights, or on those of this .safetensors file",
    )
    switch = argparse.BooleanOptionalAction
    model.add_argument("--unfreeze", action=switch, help="with --pretrained, train every layer")
    add_data_arguments(parser)
    recipe = parser.add_argument_group("recipe")
    recipe.add_argument("--epochs", type=positive, metavar="N", help="in all, also on resuming")
    recipe.add_argument("--min-steps", type=int, metavar="N", help="add epochs to reach this many")
    recipe.add_argument("--loss", choices=LOSSES, help="(default: the task's usual one)")
    recipe.add_argument("--label-smoothing", type=float, metavar="SHARE", help="for cross-entropy")
    recipe.add_argument(
        "--class-weights",
        metavar="WEIGHTS",
        help="balanced, so that rare classes count as much as common ones; or such as 1,2.5,1",
    )
    recipe.add_argument(
        "--clip-grad-norm", type=float, metavar="X", help="the gradients' largest norm"
    )
    recipe.add_argument("--schedule", choices=SCHEDULES, help="of the learning rate")
    recipe.add_argument("--weight-decay", type=float, metavar="X")
    recipe.add_argument(
        "--validation",
        type=_validation,
        metavar="SIZE",
        help="a count or a fraction of the training set to hold out, 0 for none; auto (default): "
        "the data's own validation split, or else a fifth; test: train on everything and watch "
        "the test set, which makes the test accuracy optimistic",
    )
    recipe.add_argument(
        "--patience",
        type=positive,
        metavar="N",
        help="stop after N epochs without a new lowest validation loss, and keep the best weights",
    )
    recipe.add_argument("--normalize", action=switch, help="standardise each input channel")
    recipe.add_argument("--crop", type=int, metavar="PIXELS", help="shift images by up to this")
    recipe.add_argument(
        "--flip",
        action=switch,
        help="mirror half of the training images (a recipe does so only for published photographs)",
    )
    recipe.add_argument("--reflect", action=switch, help="--crop fills with a mirror image, not 0")
    recipe.add_argument("--alternate", action=switch, help="--flip goes by turns, not at random")
    recipe.add_argument(
        "--scales",
        type=float,
        nargs="+",
        metavar="X",
        help="factors for the images' sides in equal parts of the run, such as 0.75 1",
    )
    recipe.add_argument("--full-batches", action=switch, help="merge an epoch's short last batch")
    recipe.add_argument(
        "--keep",
        type=float,
        metavar="SHARE",
        help="for masked layers: train, keep this share of the weights, rewind and train again",
    )
    recipe.add_argument("--seed", type=int, metavar="N", help="(default: 0)")
    return recipe


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Settings` that the command line sets."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    given |= {
        "options": dict(args.option or []) or None,
        "optimizer_options": dict(getattr(args, "optimizer_option", None) or []) or None,
        "data_options": data_options(args) or None,
    }
    return {key: value for key, value in given.items() if value is not None}


def new_settings(given: dict[str, Any], quiet: bool) -> Settings:
    """The settings of a new run or sweep. Says which flags the data has filled in."""
    settings = Settings.from_recipe(**given)
    keys = [key for key in ("dataset", "model") if key in settings.chosen]
    if keys and settings.data is not None and not quiet:
        flags = " ".join(f"--{key} {getattr(settings, key)}" for key in keys)
        print(printable(f"chosen for {settings.data}: {flags}"), flush=True)
    return settings


def refuse_a_mistyped_run(out: Path, names_data: bool) -> None:
    """With nothing to resume and no model named, a new run starts only if the command means one."""
    # Runs that differ only in a number are a series.
    others = [path.parent.name for path in out.parent.glob(f"*/{CHECKPOINT}")]
    others = [name for name in others if re.sub(r"\d", "", name) != re.sub(r"\d", "", out.name)]
    similar = difflib.get_close_matches(out.name, others, 1, cutoff=0.7)
    if similar or not names_data:
        guess = f", but {out.with_name(similar[0])} does" if similar else ""
        raise FileNotFoundError(
            f"{out} holds no run to resume{guess}: correct --out, or to start a new run, name its "
            "--model or leave out --resume"
        )


def _validation(text: str) -> float | str:
    if text in ("auto", "test"):
        return text
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        message = f"expected a count, a fraction, auto or test, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None
