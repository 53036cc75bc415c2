"""Check the way from pictures to predictions on a whole published data set.

The set is written out as PNG folders, which must load to the same pixels and labels. Then
`nplayers predict` on the test PNGs must give the accuracy that `nplayers evaluate` reports, both on
those folders and on the official files.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

from nplayers import cli, datasets
from nplayers.cli.errors import exit_status
from nplayers.datasets.catalogue import NAMES


def main() -> None:
    """Compare pixels, labels and accuracies, and fail at a difference."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL.h5", help="an artifact trained on the set")
    parser.add_argument("--dataset", default="cifar10", choices=NAMES)
    parser.add_argument("--data", metavar="PATH")
    args = parser.parse_args()
    official = {split: datasets.load(args.dataset, args.data, split) for split in ("train", "test")}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = ["--dataset", args.dataset, *(["--data", args.data] if args.data else [])]
        accuracies = {"evaluate, official files": evaluated(args.model, source, scratch)}

        os.environ["NPLAYERS_CACHE"] = str(scratch / "cache")
        pictures = scratch / "pictures"
        for split, data in official.items():
            write_pictures(data, pictures / split)
        (pictures / "classes.txt").write_text("\n".join(official["train"].classes), "utf-8")
        for split, data in official.items():
            loaded = datasets.load("folder", pictures, split, channels=data.sample_shape[0])
            order = np.argsort(np.array(data.classes)[data.labels], kind="stable")
            if not np.array_equal(loaded.labels, data.labels[order]):
                raise SystemExit(f"the labels of {split} differ")
            if not np.array_equal(loaded.images, data.take(order)):
                raise SystemExit(f"the pixels of {split} differ")
            print(f"{split}: all {len(data):,} images and labels are the same")

        source = ["--dataset", "folder", "--data", str(pictures)]
        accuracies["evaluate, PNG folders"] = evaluated(args.model, source, scratch)
        rows = json.loads(run("predict", args.model, str(pictures / "test"), "--format", "json"))
    right = [Path(row["file"]).parent.name == row["predictions"][0]["class"] for row in rows]
    accuracies["predict, PNG files"] = sum(right) / len(right)
    for way, accuracy in accuracies.items():
        print(f"{way}: {accuracy:.2%}")
    if len(set(accuracies.values())) > 1:
        raise SystemExit("the accuracies differ")


def write_pictures(data: datasets.Dataset, folder: Path) -> None:
    """Write `data` as PNG files, one folder a class."""
    for name in data.classes:
        (folder / name).mkdir(parents=True)
    for number, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        picture = PIL.Image.fromarray(image.transpose(1, 2, 0).squeeze())
        picture.save(folder / data.classes[label] / f"{number:07}.png", compress_level=1)


def evaluated(model: str, source: list[str], out: Path) -> float:
    """The accuracy that `nplayers evaluate` reports on the data that `source` names."""
    run("evaluate", model, *source, "--out", str(out))
    return float(json.loads((out / "evaluation.json").read_bytes())["accuracy"])


def run(*command: str) -> str:
    """What an nplayers command prints. A failure ends the script."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := cli.main(command):
            raise SystemExit(status)
    return printed.getvalue()


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
