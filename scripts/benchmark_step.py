"""Time one training step (forward, loss, backward, Adam) in nplayers and in PyTorch.

Both sides start from the same weights and batch. PyTorch runs eagerly and channels-last, with
tensor networks lowered to ordinary convolutions. Run it on an idle machine.
"""

import statistics

import numpy as np
from benchmarking.presets import SPEC_HELP, build_preset, random_images
from benchmarking.report import Report, make_parser
from benchmarking.timing import MEMORY_NOTE, Sides, add_timing_arguments
from benchmarking.workloads import NplayersStep, TorchStep

from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status


def main() -> None:
    """Time each model on both sides, and report."""
    parser = make_parser(__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=["lenet", "lenet-cl", "base-relu", "dk:depth=4", "tcnn0"],
        help=SPEC_HELP,
    )
    parser.add_argument("--batch-size", type=positive, default=64, help="images in a step")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for both sides")
    add_timing_arguments(parser, rounds=5, seconds=0.4)
    args = parser.parse_args()

    presets = {name: build_preset(name) for name in args.models}
    report = Report(args.out, "step", args.device)
    report.table(f"One training step at batch {args.batch_size}")
    with Sides(args.rounds, args.seconds) as sides:
        for name, (model, shape) in presets.items():
            (classes,) = model.output_shape(shape)
            step = {
                "config": model.config(),
                "state": model.state_dict(),
                "inputs": random_images(args.batch_size, shape),
                "labels": np.arange(args.batch_size) % classes,
                "device": args.device,
            }
            workloads = {"nplayers": NplayersStep(**step), "PyTorch": TorchStep(**step)}
            ours, theirs = sides.compare(workloads).values()
            ratios = [a / b for a, b in zip(ours.seconds, theirs.seconds, strict=True)]
            report.row(
                {
                    "Model": name,
                    "nplayers ms": ours.ms,
                    "PyTorch ms": theirs.ms,
                    "Time over PyTorch's": statistics.median(ratios),
                    "Range over rounds": f"{min(ratios):.2f} to {max(ratios):.2f}",
                    "nplayers MB": ours.mb,
                    "PyTorch MB": theirs.mb,
                    "First losses": f"{ours.result:.4f}, {theirs.result:.4f}",
                },
                seconds={"nplayers": ours.seconds, "PyTorch": theirs.seconds},
            )
    report.note(MEMORY_NOTE)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
