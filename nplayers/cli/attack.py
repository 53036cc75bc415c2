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
from pathlib import Path

from nplayers.autograd.backend import resolve_device
from nplayers.models import PRESETS
from nplayers.plotting import optional_plots
from nplayers.reports import publish
from nplayers.robustness import attack_curves
from nplayers.robustness import attack_report as report
from nplayers.robustness.attacks import Attack
from nplayers.training import Checkpoint, read_checkpoint

from .arguments import add_device_argument, load_model, positive
from .comparison import add_comparison_arguments, load_shared_data, name_files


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
        name: load_model(path, _builder(args.model, checkpoints[name])).to(device)
        for name, path in files.items()
    }
    targets = {n: models[n] for n in files if any(map(files[n].samefile, args.checkpoints))}
    sources = [name for name in files if args.source and files[name].samefile(args.source)]
    if sources == list(targets):
        raise ValueError("--source is the only model: give another to transfer the attack to")
    data = load_shared_data(args, checkpoints)
    epsilons = sorted(set(args.epsilons))
    args.out.mkdir(parents=True, exist_ok=True)

    results, records = {}, []
    for source in [None, *sources]:
        # A model's own gradients are no black-box attack on it.
        shown = {name: model for name, model in targets.items() if name != source}
        for attack in dict.fromkeys(args.attacks):
            curves = results[report.title(attack, args.steps, source)] = attack_curves(
                shown,
                data,
                epsilons,
                attack,
                source=None if source is None else models[source],
                steps=args.steps,
                seed=args.seed,
                batch_size=args.batch_size,
                progress=not args.quiet,
            )
            facts = {"attack": attack, "source": source}
            records += [{"model": name} | facts | asdict(c) for name, c in curves.items()]
    settings = {key: getattr(args, key) for key in ("dataset", "split", "seed", "steps")}
    paths = {name: str(path) for name, path in files.items()}
    paragraphs = [f"{args.dataset}, {args.split} split.", *report.accuracy_tables(results)]
    publish(args.out / "attack", paragraphs, settings | {"files": paths, "curves": records})
    with optional_plots():
        report.plot_curves(args.out / "attack.png", results)
        if len(data.sample_shape) == 3:
            name, attack = next(iter(targets)), args.attacks[0]
            attacks = [Attack.named(attack, e, args.steps, args.seed) for e in epsilons]
            title = f"{name}: {report.title(attack, args.steps, None)}"
            report.plot_examples(args.out / "examples.png", title, targets[name], data, attacks)


def _builder(given: list[str], checkpoint: Checkpoint) -> str | None:
    """Which --model is a checkpoint's. The file only chooses among code that the user named."""
    trained_with = str(checkpoint.settings.get("model"))
    if trained_with in given:
        return trained_with
    return given[0] if len(given) == 1 and trained_with not in PRESETS else None


def _epsilon(text: str) -> float:
    try:
        value = Fraction(text)
    except (ValueError, ZeroDivisionError):
        value = None
    if value is None or not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"expected 0 to 1, such as 0.1 or 8/255, not {text!r}")
    return float(value)
