"""`Embedding` against PyTorch, through `fit` and every export, and with indices out of range."""

import numpy as np
import pytest

import nplayers as nl
import nplayers.functional as F
from nplayers.autograd.backend import to_device, to_host
from nplayers.codegen.compiled import Compiled
from tests.support import c_programs
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.sharing import TiedWords

WRONG = [-1, 20, 2**31, 2**40, 0.5, np.nan, np.inf, -1e30]


class Bag(nl.Module):
    """The mean vector of a sample's words and their places, where 0 pads."""

    def __init__(self):
        self.words, self.places = nl.Embedding(20, 8, padding_idx=0), nl.Embedding(6, 8)
        self.head = nl.Linear(8, 2)

    def forward(self, x):
        vectors = self.words(x) + self.places(np.arange(x.shape[1]))
        return self.head((vectors * (x != 0).unsqueeze(2)).mean(1))


def test_against_pytorch(rng, device, each_engine):
    torch = pytest.importorskip("torch")
    for rank, dtype in enumerate([np.int64, np.uint8, np.int32, np.float32], 1):
        rows, width = rng.integers(2, 40, 2).tolist()
        padding = None if rank == 1 else int(rng.integers(-rows, rows))
        ours, theirs = nl.Embedding(rows, width, padding), torch.nn.Embedding(rows, width, padding)
        assert ours.padding_idx == theirs.padding_idx
        assert (ours.weight.data == 0).sum() == (theirs.weight == 0).sum()
        ours.load_state_dict({"weight": theirs.weight.detach().numpy()})
        indices = rng.integers(rows, size=rng.integers(2, 7, rank))
        y, expected = ours.to(device)(indices.astype(dtype)), theirs(torch.tensor(indices))
        upstream = rng.standard_normal(y.shape, np.float32)
        y.backward(to_device(upstream, device))
        expected.backward(torch.tensor(upstream))
        np.testing.assert_array_equal(y.numpy(), expected.detach().numpy(), strict=True)
        assert_close(to_host(ours.weight.grad), theirs.weight.grad.numpy(), 1e-6)


def test_pretrained_vectors_are_frozen_unless_asked(rng):
    vectors = rng.standard_normal((5, 3), np.float32)
    layer = nl.Embedding.from_pretrained(vectors)
    np.testing.assert_array_equal(layer([4, 0]).data, vectors[[4, 0]])
    assert not layer.weight.requires_grad
    assert nl.Embedding.from_pretrained(vectors, freeze=False).weight.requires_grad


def test_integers_train_and_ship(rng, tmp_path, compiler):
    x = rng.integers(20, size=(400, 6))
    labels, model = (x == 7).any(axis=1).astype(int), Bag()
    nl.fit(model, (x, labels), 0.2, epochs=12, lr=0.05, seed=0, progress=False)
    assert nl.evaluate(model, (x, labels)).accuracy > 0.95
    assert not model.words.weight.data[0].any()
    nl.fold(model, (6,)).save(tmp_path / "model.h5")
    program, expected = nl.load(tmp_path / "model.h5"), model(x).data
    assert_close(in_onnx_runtime(program, x, tmp_path), expected, 1e-5)
    for run in program, program.compile(), nl.fold(nl.from_onnx(tmp_path / "model.onnx"), (6,)):
        assert_close(run(x), expected, 1e-5)
    assert program.predict(x[0])[0].label == str(expected[0].argmax())
    small = nl.quantize(program, x)
    assert small.report["quantization"]["layers"]["float"] == 0
    assert_close(small(x), expected, 0.05)
    assert_close(in_onnx_runtime(small, x, tmp_path), small(x), 0.02)


def test_a_fold_is_checked_on_indices_that_the_model_accepts():
    class FromOne(nl.Embedding):
        def forward(self, x):
            return super().forward(x - 1)

    for model in Bag(), FromOne(3, 2), Bag().to(dtype=np.float64):
        assert nl.fold(model, (6,)).report["checked_on"] == "synthetic samples"


def test_an_index_out_of_range_is_an_error(tmp_path, compiler):
    layer = nl.Embedding(20, 3)
    program = nl.fold(layer, (2,))
    for run in layer, program, program.compile(), lambda x: F.embedding(x, layer.weight):
        for index in WRONG:
            with pytest.raises(IndexError, match="whole numbers from 0 to 19"):
                run(np.array([[0, index]]))
    for index in -1, 20:
        with pytest.raises(Exception, match="out of data bounds"):
            in_onnx_runtime(program, np.array([[0, index]]), tmp_path)


@pytest.mark.parametrize("in_int8", [False, True])
def test_c_gives_nan_for_an_index_out_of_range(compiler, rng, in_int8):
    """Also through a rectifier, a maximum and integers, each of which could lose a NaN."""
    layers = nl.Embedding(20, 4), nl.ReLU(), nl.MaxPool1d(2), nl.Flatten(), nl.Linear(4, 2)
    program = nl.fold(nl.Sequential(*layers), (2,))
    if in_int8:
        program = nl.quantize(program, rng.integers(20, size=(60, 2)))
        assert program.report["quantization"]["layers"]["int8"] == 1
    bare = Compiled(program.graph, (2,))
    bare._lookups = []
    y = bare(np.float32([[19, index] for index in [*WRONG, 3]]))
    assert np.isnan(y[:-1]).all()
    assert_close(y[-1], program(np.array([[19, 3]]))[0], 1e-6)


@pytest.mark.toolchains
@pytest.mark.parametrize("compact", [False, True])
def test_exported_c_reads_nothing_outside_the_table(compact, rng, tmp_path):
    """In float, in int8, and in the packing of a table that a dense layer shares."""
    x = rng.integers(20, size=(40, 6))
    programs = [nl.fold(model, (6,)) for model in (Bag(), TiedWords())]
    cases = [(each, np.float32(x[:2])) for p in programs for each in (p, nl.quantize(p, x))]
    files = c_programs.write(tmp_path, cases, compact=compact)
    main, wrong = tmp_path / "main.c", "-1, 100, 0x1p31f, 0x1p70f, NAN, -INFINITY"
    spoil = f"memcpy(input, n ? samples[n] : (const float[]){{{wrong}}}, sizeof input)"
    text = main.read_text().replace("memcpy(input, samples[n], sizeof input)", spoil)
    main.write_text(f"#include <math.h>\n{text}")
    flags = *c_programs.SANITIZED, "-fsanitize=float-cast-overflow"
    printed = np.array(c_programs.on_this_machine(tmp_path, files, *flags).split(), float)
    assert np.isnan(printed[:2]).all()
    assert_close(printed[-100:], cases[-1][0](x[1:2])[0], 0.02)


def test_bytes_as_indices_get_advice(rng):
    x = rng.integers(20, size=(8, 6), dtype=np.uint8)
    with pytest.raises(IndexError, match="uint8 input is divided by 255"):
        nl.fit(Bag(), (x, np.arange(8) % 2), progress=False)


def test_a_column_that_is_cast_folds_if_it_is_only_looked_up(rng):
    class Table(nl.Embedding):
        def forward(self, x):
            return nl.cat([super().forward(x.long()[:, 0]), self.rest(x)[:, 1:]], 1)

    model, x = Table(5, 2), np.float32([[4, 0.5, 2.5], [0, -1.5, 3]])
    model.rest = lambda x: x
    assert_close(nl.fold(model, (3,))(x), model(x).data, 1e-6)
    model.rest = lambda x: x.long()
    with pytest.raises(nl.TraceError, match=r"rounds to int64.*model\.rest"):
        nl.fold(model, (3,))
