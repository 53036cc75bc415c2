"""Random damage ends in ArtifactError or in the right content, never in wrong numbers."""

import copy
import re

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import hdf5
from tests.support import tampering

KINDS = ("artifact", "checkpoint")
ODD_VALUES = [None, True, -1, 0, 2, 2.5, 10**400, float("nan"), "x", [], [0], [3, 3], [[1]], {}]


def mutated(data, rng):
    """`data` with a bit flipped, a run overwritten, a run removed, or its end cut off."""
    data, way = bytearray(data), rng.integers(5)
    place, length = rng.integers(len(data)), rng.integers(1, 64)
    if way == 0:  # Aim at the sizes in HDF5's headers, which it uses before their checksums.
        headers = [m.start() for m in re.finditer(rb"\x89HDF|OHDR|OCHK|FRHP|FHDB|BT[HL]", data)]
        data[rng.choice(headers) + rng.integers(4, 16)] ^= 1 << rng.integers(8)
    elif way == 1:
        data[place] ^= 1 << rng.integers(8)
    elif way == 2:
        data[place : place + length] = [rng.choice([0, 255, rng.integers(256)])] * length
    elif way == 3:
        del data[place : place + length]
    else:
        del data[place:]
    return data


@pytest.fixture(
    params=[tampering.SAMPLES, tampering.GRAPH_SAMPLES, tampering.INT8_SAMPLES],
    ids=["chains", "graphs", "int8"],
)
def samples(request):
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_bytes(kind, samples, rng, tmp_path):
    path, sound = tmp_path / "file.h5", samples[kind]
    data, tree, refusals = sound.read_bytes(), hdf5.read(sound, kind), 0
    for _ in range(300):
        path.write_bytes(mutated(data, rng))
        try:
            found = hdf5.read(path, kind)
        except nl.ArtifactError:
            refusals += 1
        else:
            np.testing.assert_equal(found, tree)
    assert refusals > 200


def model_of(kind, samples):
    """The sample's tree, without the part that has no bearing on the model."""
    tree = hdf5.read(samples[kind], kind)
    return tree | {"state" if kind == "checkpoint" else "report": {}}


def use(kind, path):
    """Open the file, and do with it what the commands do."""
    if kind == "artifact":
        program = nl.load(path)
        program.summary()
        with np.errstate(all="ignore"):
            output = program(np.ones((2, *program.input_shape), np.float32))
        assert output.shape == (2, *program.output_shape)
    else:
        assert nl.load_checkpoint(path).state_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_odd_values_under_a_correct_checksum(kind, samples, rng, tmp_path):
    """Such a file may describe another valid model. If not, it is refused when it is opened."""
    path, sound, refusals = tmp_path / "file.h5", model_of(kind, samples), 0
    for _ in range(100):
        tree = copy.deepcopy(sound)
        places = list(tampering.places(tree))
        container, key = places[rng.integers(len(places))]
        if (choice := rng.integers(len(ODD_VALUES) + 1)) < len(ODD_VALUES):
            container[key] = ODD_VALUES[choice]
        else:
            del container[key]
        hdf5.write(path, kind, tree)
        try:
            use(kind, path)
        except nl.ArtifactError:
            refusals += 1
    assert refusals > 50


@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_in_a_wrong_shape(kind, samples, tmp_path):
    path, tree = tmp_path / "file.h5", model_of(kind, samples)
    for container, key in list(tampering.places(tree)):
        if isinstance(array := container[key], np.ndarray):
            container[key] = np.ones([size + 5 for size in array.shape] or [5], array.dtype)
            hdf5.write(path, kind, tree)
            with pytest.raises(nl.ArtifactError):
                use(kind, path)
            container[key] = array


def test_each_wire_of_a_graph_moved(tmp_path):
    """A rewired graph is refused, or is another valid one, which then runs."""
    path, tree, refusals = tmp_path / "file.h5", model_of("artifact", tampering.GRAPH_SAMPLES), 0
    graphs = [node[key] for node, key in tampering.places(tree) if key == "nodes"]
    for inputs in (inputs for nodes in graphs for _, inputs in nodes):
        sound = inputs[-1]
        for value in (sound - 1, sound + 1, 6):
            inputs[-1] = value
            hdf5.write(path, "artifact", tree, 2)
            try:
                use("artifact", path)
            except nl.ArtifactError:
                refusals += 1
        inputs[-1] = sound
    assert refusals > 20
