"""`nplayers export MODEL.h5 NAME.c`: its header and the manual are enough to use it."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nplayers as nl
from nplayers.artifact.info import ModelInfo
from nplayers.cli import main
from nplayers.datasets.images.preprocessing import read_image
from nplayers.runtime import Reshape
from tests.support.c_programs import shell

PAGE = (Path(__file__).parents[2] / "docs" / "c.md").read_text(encoding="utf-8")
PICTURES = {"shape": [3, 2, 2], "resize": "pad"}


def export(program, path):
    program.save(path.with_suffix(".h5"))
    assert main(["export", str(path.with_suffix(".h5")), str(path)]) == 0


@pytest.mark.parametrize(
    ("record", "preprocessing", "said", "unsaid"),
    [
        (ModelInfo(), PICTURES, "padded with white", "converted"),
        (ModelInfo(), None, "the largest wins", "proportions"),
        (ModelInfo(guessed_scale=True), None, "as for the file", "255"),
        (ModelInfo("multilabel"), None, "applies if it is above 0.", "largest"),
        (ModelInfo("regression"), None, "the values that it predicts", "largest"),
    ],
)
def test_the_header_says_how_to_feed_and_read_the_model(
    record, preprocessing, said, unsaid, tmp_path
):
    facts = {"preprocessing": preprocessing, "report": {"trained_on": record.to_json()}}
    export(nl.Program([Reshape((12,))], (3, 2, 2), **facts), tmp_path / "net.c")
    comment = (tmp_path / "net.h").read_text().partition("*/")[0].replace("\n *", "")
    assert said in comment
    assert unsaid not in comment
    assert "-O3 -march=native -ffp-contract=fast -fno-trapping-math" in comment


def test_the_manual_prepares_a_picture_as_predict_does(tmp_path, rng):
    Image.fromarray(rng.integers(256, size=(50, 70, 3), dtype=np.uint8)).save(tmp_path / "cat.jpg")
    shell(tmp_path, sys.executable, "-c", re.search(r'python -c "(.*?)"\n', PAGE, re.DOTALL)[1])
    crop = {"shape": [3, 32, 32], "resize": "crop"}
    np.testing.assert_array_equal(
        *(read_image(tmp_path / f"cat.{s}", crop) for s in ("ppm", "jpg"))
    )
