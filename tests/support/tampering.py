"""Changing a saved file behind the library's back, with plain h5py."""

import hashlib
import json
import shutil
from pathlib import Path

import h5py
import numpy as np

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "v1"
SAMPLES = {"artifact": FIXTURES / "model.h5", "checkpoint": FIXTURES / "checkpoint.h5"}
GRAPH_SAMPLES = {kind: FIXTURES.with_name("v2") / path.name for kind, path in SAMPLES.items()}
INT8_SAMPLES = {kind: FIXTURES.with_name("v3") / path.name for kind, path in SAMPLES.items()}


def copy_sample(kind, path):
    """Put a sound file of this kind at `path`."""
    return shutil.copyfile(SAMPLES[kind], path)


def description(path):
    """The file's JSON, with references in place of arrays."""
    with h5py.File(path) as file:
        return json.loads(file["description"][()].tobytes())


def rewrite_description(path, text):
    """Replace the file's JSON, and give the file the checksum that matches."""
    with h5py.File(path, "r+") as file:
        del file["description"]
        file["description"] = np.frombuffer(text.encode(), np.uint8)
        digest = hashlib.sha256(text.encode())
        for index in range(len(file["arrays"])):
            digest.update(file[f"arrays/{index}"][()].tobytes())
        file.attrs["checksum"] = np.bytes_(digest.hexdigest())


def places(node):
    """The container and the key of every value in a tree of dicts and lists."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])
