"""Running exported modules under Node, and exported pages in headless Chromium."""

import json
import math
import os
import shutil
import subprocess

import pytest

import nplayers as nl
from nplayers.artifact.info import ModelInfo
from nplayers.native import BuildError
from nplayers.runtime import Reshape
from nplayers.web import wasm

_QUIET = (
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
)
_PRELUDE = """
import {{ readFileSync }} from "node:fs";
import {{ load }} from "./{name}";
const model = await load();
const given = JSON.parse(readFileSync(0, "utf8"));
const file = (path) => new Blob([readFileSync(path)]);
const failure = (call) => Promise.resolve().then(call).then(() => null, String);
console.log(JSON.stringify(await ({expression})));
"""


def need_wasm():
    try:
        wasm.compiler()
    except BuildError as error:
        pytest.skip(str(error))


def program_of(stages, shape, **info):
    """A program that says of itself what a trained one would."""
    return nl.Program(stages, shape, report={"trained_on": ModelInfo(**info).to_json()})


def mirror(shape, **info):
    """A regression whose values are its sample, to show how that was prepared."""
    return program_of([Reshape((math.prod(shape),))], shape, task="regression", **info)


def in_node(module, expression, given=None):
    """The value of an expression of `model`, `given`, `file(path)` and `failure(call)`."""
    if not shutil.which("node"):
        pytest.skip("needs Node")
    script = _PRELUDE.format(name=module.name, expression=expression)
    done = subprocess.run(
        ["node", "--input-type=module", "--eval", script],
        cwd=module.parent,
        input=json.dumps(given),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def chromium():
    """Yield a running browser, for a fixture."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs Chromium, on PATH or in CHROMIUM")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()
