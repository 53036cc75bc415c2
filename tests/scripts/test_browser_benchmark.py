"""The benchmark of exported modules, at the smallest size. No timing is asserted."""

import json
import os
import subprocess
import sys

import browser
import pytest

import nplayers as nl
from tests.support.browser import need_wasm


def test_both_types_are_timed_beside_onnxruntime_web(tmp_path):
    pytest.importorskip("onnxruntime")
    if not (modules := os.environ.get("NPLAYERS_TEST_NODE_MODULES")):
        pytest.skip("NPLAYERS_TEST_NODE_MODULES names no folder with onnxruntime-web")
    need_wasm()
    model = nl.Sequential(nl.Linear(8, 16), nl.ReLU(), nl.Linear(16, 4))
    nl.fold(model, (8,)).save(path := tmp_path / "small.h5")
    flags = ["--node-modules", modules, "--rounds", "2", "--seconds", "0.01", "--out", tmp_path]
    subprocess.run([sys.executable, browser.__file__, path, *flags], check=True)
    (rows,) = json.loads((tmp_path / "browser.json").read_text(encoding="utf-8"))["tables"].values()
    best = min(row["onnxruntime-web"] for row in rows)
    assert [row["Lead"] for row in rows] == pytest.approx([best / row["Ours"] for row in rows])
    assert all(row["Our download"] < row["Its download"] for row in rows)
