"""Small files that declare huge sizes are refused, in a process with little memory and time."""

import json
import subprocess
import sys

import h5py
import pytest

from nplayers.artifact import hdf5
from tests.support import tampering

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

OPEN_ALL = """
import json, pathlib, resource, sys
import nplayers as nl

used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
outcomes = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        (nl.load if path.suffix == ".artifact" else nl.load_checkpoint)(path)
        outcomes[path.name] = "opened"
    except Exception as error:
        outcomes[path.name] = f"{type(error).__name__}: {error}"
        if isinstance(error.__cause__, MemoryError):
            outcomes[path.name] = "refused only after it tried to allocate"
print(json.dumps(outcomes))
"""


def one_dataset(path, kind):
    with h5py.File(path, "r+") as file:
        del file["arrays/0"]
        file.create_dataset("arrays/0", (2**40,), "f4")


def one_chunked_dataset(path, kind):
    with h5py.File(path, "r+") as file:
        del file["arrays/0"]
        file.create_dataset("arrays/0", (2**40,), "f4", chunks=(16,))[:16] = 1


def many_datasets(path, kind):
    with h5py.File(path, "r+") as file:
        for _ in range(300):
            file["arrays"].create_dataset(str(len(file["arrays"])), (2**30 - 1,), "f4")


def one_dataset_under_many_names(path, kind):
    with h5py.File(path, "r+") as file:
        arrays = file["arrays"]
        array = arrays.create_dataset(str(len(arrays)), data=bytearray(2**20))
        for _ in range(300):
            arrays[str(len(arrays))] = array


def the_description(path, kind):
    with h5py.File(path, "r+") as file:
        del file["description"]
        file.create_dataset("description", (2**40,), "u1")


def a_reference(path, kind):
    tree = tampering.description(path)
    next(node for node, key in tampering.places(tree) if key == "$array")["shape"] = [2**40]
    tampering.rewrite_description(path, json.dumps(tree))


def the_input_shape(path, kind):
    tree = hdf5.read(path, kind) | {"input_shape": [3, 2**20, 2**20]}
    hdf5.write(path, kind, tree | {"stages": [], "classes": None} if kind == "artifact" else tree)


def describing(content):
    """A change that makes `content` the file's only stage, or its model."""

    def change(path, kind):
        tree = hdf5.read(path, kind)
        if kind == "artifact":
            weight = {"weight": tree["stages"][0]["scale"].reshape(3, 1, 1, 1), "groups": 3}
            stage = content | weight if "convolution" in content["kind"] else content
            hdf5.write(path, kind, tree | {"stages": [stage], "classes": None})
        else:
            hdf5.write(path, kind, tree | {"config": content})

    return change


HUGE = [2**20, 2**20]
LINEAR = {"type": "Linear", "in_features": 2**11, "out_features": 2**11}
STAGES = {
    "padding": {"kind": "convolution", "padding": HUGE},
    "padding_with_a_small_output": {"kind": "convolution", "padding": HUGE, "stride": HUGE},
    "transposed_stride": {"kind": "transposed_convolution", "stride": HUGE},
    "pool": {"kind": "average_pool", "kernel_size": [2**21, 2**21], "padding": HUGE},
    "reshape": {"kind": "reshape", "shape": HUGE},
}
LAYERS = {
    "linear": LINEAR | {"in_features": 2**30},
    "many_layers": {"type": "Sequential", "layers": [LINEAR] * 1000},
    "kernel": {"type": "Conv2d", "in_channels": 1, "out_channels": 1, "kernel_size": HUGE},
    "batch_norm": {"type": "BatchNorm", "num_features": 2**40},
    "prelu": {"type": "PReLU", "num_parameters": 2**40},
}
STORAGE = [
    *(one_dataset, one_chunked_dataset, many_datasets, one_dataset_under_many_names),
    *(the_description, a_reference, the_input_shape),
]
CASES = {f"{change.__name__}.{kind}": change for change in STORAGE for kind in tampering.SAMPLES}
CASES |= {f"{name}.artifact": describing(stage) for name, stage in STAGES.items()}
CASES |= {f"{name}.checkpoint": describing(layer) for name, layer in LAYERS.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oversize")
    for name, change in CASES.items():
        kind = name.partition(".")[2]
        change(tampering.copy_sample(kind, folder / name), kind)
    command = [sys.executable, "-c", OPEN_ALL, folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", CASES)
def test_refused_before_any_allocation(name, outcomes):
    assert outcomes[name].startswith("ArtifactError"), outcomes[name]
