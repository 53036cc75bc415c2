"""Running a program."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import device_of, to_device, to_host
from tests.support.checks import assert_close

SHAPE = (3, 12, 12)


@pytest.fixture
def model(rng):
    nl.manual_seed(0)
    model = nl.Sequential(
        nl.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.2]),
        *(nl.Conv2d(3, 16, 3, padding=1), nl.ReSPro(), nl.Conv2d(16, 16, 3), nl.ReSPro()),
        *(nl.AvgPool2d(2), nl.Rescale(), nl.Flatten(), nl.Linear(400, 8)),
        *(nl.ReLU(), nl.Linear(8, 3, bias=False)),
    )
    model(rng.random((4, *SHAPE), np.float32))
    return model.eval()


@pytest.fixture(params=["layers", "collapse"])
def program(request, model):
    return nl.fold(model, SHAPE, strategy=request.param, tolerance=0)


def test_bytes_are_scaled_and_floats_are_not(model, program, rng, device):
    images = rng.integers(256, size=(4, *SHAPE), dtype=np.uint8)
    expected = model(images / np.float32(255)).data
    program = program.to(device)
    for batch in (images, images / 255, images / np.float32(255), (images / 255).tolist()):
        assert_close(program(batch), expected, 1e-4)
        assert program(batch).dtype == np.float32


def test_the_answer_is_where_the_batch_was(program, device):
    batch, program = np.zeros((1, *SHAPE), np.uint8), program.to(device)
    assert type(program(batch)) is np.ndarray
    assert device_of(program(to_device(batch, device))) == device


@pytest.mark.parametrize("shape", [SHAPE, (2, 12, 12, 3), (2, 3, 12, 13)], ids=str)
def test_a_wrong_shape_is_shown_beside_the_right_one(program, shape):
    with pytest.raises(ValueError) as error:
        program(np.zeros(shape, np.float32))
    assert str(shape) in str(error.value) and "N, 3, 12, 12" in str(error.value)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_other_integers_count_as_their_values(program, dtype, rng):
    batch = rng.integers(-100, 100, (2, *SHAPE)).astype(dtype)
    np.testing.assert_array_equal(program(batch), program(batch.astype(np.float32)))


def test_what_is_no_real_number_is_refused(program):
    with pytest.raises(TypeError, match="complex"):
        program(np.zeros((1, *SHAPE), np.complex64))


def test_a_model_of_images_refuses_floats_up_to_255(model, rng, recwarn):
    program = nl.fold(model, SHAPE, preprocessing={"shape": list(SHAPE), "resize": "crop"})
    pixels = rng.integers(256, size=(2, *SHAPE), dtype=np.uint8)
    program(pixels), program(pixels / 255)
    assert not recwarn
    with pytest.raises(ValueError, match="divided by 255"):
        program(pixels.astype(np.float32))


def test_samples_do_not_affect_each_other(program, rng, device):
    program, batch = program.to(device), rng.random((70, *SHAPE), np.float32)
    batch[1], batch[2] = np.nan, 1e30
    with np.errstate(all="ignore"):
        together = to_host(program(batch))
    for place in (0, 3, 69):
        assert_close(together[place], program(batch[place, None])[0], 1e-5)


def test_a_large_batch_runs_in_chunks(program, rng):
    images = np.tile(rng.integers(256, size=(7, *SHAPE), dtype=np.uint8), (3000, 1, 1, 1))
    tracemalloc.start()
    try:
        logits = program(images)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(logits, np.tile(program(images[:7]), (3000, 1)), 1e-5)
    assert peak < len(images) * 16 * 144 * 4 / 4  # A quarter of one layer's whole output.


@pytest.mark.parametrize("count", [63, 64, 65])
@pytest.mark.parametrize("name", ["base-respro", "lenet-cl"])
def test_a_batch_that_threads_share_gives_each_samples_own_output(name, count, rng):
    model, images = nl.models.build(name), rng.random((count, 3, 32, 32), np.float32)
    model(images)
    program = nl.fold(model, (3, 32, 32))
    assert_close(program(images), np.concatenate([program(x[None]) for x in images]), 1e-5)


def test_calls_from_several_threads(program, rng, tmp_path):
    batches = [rng.random((count, *SHAPE), np.float32) for count in rng.integers(1, 150, 24)]
    program.save(tmp_path / "model.h5")
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(nl.load(tmp_path / "model.h5"), batches))
    for answer, batch in zip(answers, batches, strict=True):
        assert_close(answer, program(batch), 1e-6)


def test_an_answer_is_the_callers_own(rng):
    batch = rng.random((2, 4), np.float32)
    assert not np.shares_memory(nl.fold(nl.Identity(), (4,))(batch), batch)


def test_one_transfer_each_way(program, mock_gpu):
    program, images = program.to("cuda"), np.zeros((5, *SHAPE), np.uint8)
    program(images)
    mock_gpu.reset()
    program(images)
    assert (mock_gpu.to_device, mock_gpu.to_host, mock_gpu.waits) == (1, 1, 1)
    assert mock_gpu.bytes_to_device == images.nbytes


def test_what_is_stored_beside_the_stages(model, tmp_path):
    classes, preprocessing = ["cat", "cão", "狐"], {"size": [12, 12]}
    program = nl.fold(model, SHAPE, classes=classes, preprocessing=preprocessing)
    program.save(tmp_path / "model.h5")
    loaded = nl.load(tmp_path / "model.h5")
    assert (loaded.classes, loaded.preprocessing) == (classes, preprocessing)
    assert (loaded.input_shape, loaded.output_shape, loaded.dtype) == (SHAPE, (3,), np.float32)
    assert (loaded.report, loaded.summary()) == (program.report, program.summary())


def test_a_program_that_has_run_can_be_sent_to_another_process(program, rng):
    images = rng.random((2, *SHAPE), np.float32)
    expected = program(images)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(images), expected)
