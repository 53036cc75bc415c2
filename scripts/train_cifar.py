"""Train `lenet-cl` on CIFAR-10 and fold it: `nplayers train` with those two as its defaults.

python scripts/train_cifar.py --data DIR --epochs 10 --out run

A --data that holds other data is trained on in place of CIFAR-10.
"""

import argparse
import sys
from pathlib import Path

from nplayers import cli, datasets
from nplayers.cli.errors import exit_status
from nplayers.training.run import refuse_a_mistyped_run
from nplayers.training.run_folder import CHECKPOINT


def main() -> None:
    """Run the command with the defaults in front, where a flag that is given overrides them."""
    parser = argparse.ArgumentParser(add_help=False)
    for flag in ("--model", "--dataset", "--data"):
        parser.add_argument(flag)
    parser.add_argument("--out", type=Path, default="run")
    parser.add_argument("--resume", action="store_true")
    args, _ = parser.parse_known_args()
    defaults = []
    if not (args.resume and (args.out / CHECKPOINT).exists()):
        dataset = datasets.detect(args.data, "cifar10") if args.data and not args.dataset else None
        defaults = ["--model", "lenet-cl", "--dataset", dataset or "cifar10"]
        if args.resume and args.model is None:
            refuse_a_mistyped_run(args.out, names_data=True)
    sys.exit(cli.main(["train", *defaults, *sys.argv[1:]]))


if __name__ == "__main__":
    sys.exit(exit_status(main))
