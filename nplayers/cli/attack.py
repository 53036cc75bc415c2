"""Attack checkpoints with FGSM and PGD, and report accuracy against ε.

Each model is attacked with its own gradients (white-box), and with --source also by transfer
(black-box). Writes attack.md, attack.json, attack.png and examples.png into --out.

examples:
  nplayers attack run/checkpoint.h5 --dataset cifar10 --epsilons 0 2/255 4/255 8/255
  nplayers attack a/checkpoint.h5 b/checkpoint.h5 --source c/checkpoint.h5 --dataset mnist
"""

import argparse
from dataclasses import asdict
from fractions import Fraction
from itertools import product
from pathlib import Path

from nplayers.autograd.backend import resolve_device
from nplayers.layers import Module
from nplayers.plotting import optional_plots
from nplayers.reports import Report, markdown, relative
from nplayers.robustness import AttackCurve, attack_curves
from nplayers.robustness import attack_report as report
from nplayers.robustness.attacks import Attack, MaskedGradientError
from nplayers.training import Checkpoint, read_checkpoint
from nplayers.training.checkpoint import load_model

from .arguments import add_device_argument, positive
from .scoring import add_comparison_arguments, load_shared_data, name_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("checkpoints", nargs="+", type=Path, metavar="CHECKPOINT.h5")
    parser.add_argument(
        "--epsilons",
        nargs="+",
        type=_epsilon,
        default=[0, 0.01, 0.03, 0.1, 0.3],
        metavar="EPSILON",
        help="the most that a pixel in 0 to 1 may change, such as 0.1 or 8/255 "
        "(default: 0 0.01 0.03 0.1 0.3)",
    )
    parser.add_argument(
        "--attacks",
        nargs="+",
        choices=("fgsm", "pgd"),
        default=["fgsm", "pgd"],
        help="(default: both)",
    )
    parser.add_argument("--steps", type=positive, default=20, help="of PGD (default: 20)")
    parser.add_argument(
        "--source",
        type=Path,
        metavar="CHECKPOINT.h5",
        help="also attack with the images that this model's gradients give",
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="for a checkpoint with your own layers, the --model that it was trained with; "
        "may be repeated",
    )
    add_comparison_arguments(parser, out="attack")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    device = resolve_device(args.device)
    files = name_files(args.checkpoints + ([args.source] if args.source else []))
    checkpoints = {name: read_checkpoint(path) for name, path in files.items()}
    models = {
        name: _load(path, checkpoints[name], args.model).to(device) for name, path in files.items()
    }
    targets = {n: models[n] for n in files if any(map(files[n].samefile, args.checkpoints))}
    sources = [name for name in files if args.source and files[name].samefile(args.source)]
    if sources == list(targets):
        raise ValueError("--source is the only model: give another to transfer the attack to")
    saved = Report(args.out, "attack", ["attack", "examples"], list(files.values()))
    saved.paths()
    data = load_shared_data(args, checkpoints, files)
    epsilons = sorted(set(args.epsilons))
    args.out.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, AttackCurve]] = {}
    records, masked = [], []
    # A model's own gradients are no black-box attack on it.
    rounds = [(None, [name]) for name in targets]
    transfers = [(source, [name for name in targets if name != source]) for source in sources]
    for group in (rounds, transfers):
        for attack, (source, names) in product(dict.fromkeys(args.attacks), group):
            try:
                curves = attack_curves(
                    {name: targets[name] for name in names},
                    data,
                    epsilons,
                    attack,
                    source=None if source is None else models[source],
                    steps=args.steps,
                    seed=args.seed,
                    batch_size=args.batch_size,
                    progress=not args.quiet,
                )
            except MaskedGradientError as error:
                if source is not None or not sources:
                    raise ValueError(f"{source or names[0]}: {error}") from error
                masked += names
                continue
            results.setdefault(report.title(attack, args.steps, source), {}).update(curves)
            facts = {"attack": attack, "source": source}
            records += [{"model": name} | facts | asdict(c) for name, c in curves.items()]
    settings = {key: getattr(args, key) for key in ("dataset", "split", "seed", "steps")}
    settings["files"] = {name: relative(path) for name, path in files.items()}
    paragraphs = [f"{args.dataset}, {args.split} split.", *report.accuracy_tables(results)]
    paragraphs += [
        markdown(f"{name} hides its gradient, so a white-box attack on it has no score.")
        for name in dict.fromkeys(masked)
    ]
    with saved.publishing(paragraphs, settings | {"curves": records}) as plots, optional_plots():
        report.plot_curves(plots[0], results)
        name, attack = next((n for n in targets if n not in masked), None), args.attacks[0]
        if name is not None and len(data.sample_shape) == 3:
            attacks = [Attack.named(attack, e, args.steps, args.seed) for e in epsilons]
            title = f"{name}: {report.title(attack, args.steps, None)}"
            report.plot_examples(plots[1], title, targets[name], data, attacks)


def _load(path: Path, checkpoint: Checkpoint, given: list[str]) -> Module:
    """A checkpoint's model. The file only chooses among the --model code that the user named."""
    trained_with = str(checkpoint.settings.get("model"))
    if trained_with in given:
        return load_model(path, trained_with)
    try:
        return load_model(path)
    except ValueError:  # It has the user's own layers.
        if len(given) != 1:
            raise
        return load_model(path, given[0])


def _epsilon(text: str) -> float:
    try:
        value = Fraction(text)
    except (ValueError, ZeroDivisionError):
        value = None
    if value is None or not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"expected 0 to 1, such as 0.1 or 8/255, not {text!r}")
    return float(value)
