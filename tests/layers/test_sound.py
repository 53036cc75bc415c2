"""Spectrograms and log-mel features, against SciPy, librosa and finite differences."""

import numpy as np
import pytest
import scipy.signal

import nplayers as nl
from nplayers.autograd.backend import to_device
from tests.support import c_programs
from tests.support.checks import assert_close, laid_out
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.primitives import side_by_side

# Powers of 4 and of 2, then 25 ms at 8, 16, 22.05 and 44.1 kHz, 10 ms at 44.1, a prime, the least.
LENGTHS = [256, 512, 200, 400, 551, 1102, 441, 97, 2, 3]


def varied_layers():
    return [
        *(nl.Spectrogram(n, hop_length=n // 2 + 50) for n in LENGTHS),
        nl.Spectrogram(64, 51, 100, power=1, center=False),
        nl.Spectrogram(45, 30, 20, pad_mode="constant"),
        nl.LogMel(8000, 256, n_mels=20),
        nl.LogMel(n_mels=128),  # Some of its bands hold no bin.
        nl.LogMel(22050, 551, f_min=300, f_max=8000, power=1, norm="slaney", mel_scale="slaney"),
    ]


@pytest.mark.parametrize("n_fft", LENGTHS)
@pytest.mark.parametrize(("pad_mode", "boundary"), [("reflect", "even"), ("constant", "zeros")])
def test_a_spectrogram_is_scipys(n_fft, pad_mode, boundary, rng, each_engine):
    x, hop = rng.uniform(-1, 1, (2, 3, 1500)).astype(np.float32), n_fft // 3 + 1
    options = {"nperseg": n_fft, "noverlap": n_fft - hop, "boundary": boundary, "padded": False}
    expected = np.abs(scipy.signal.stft(x.astype(float), **options)[2]) * n_fft / 2
    for power in (1, 2):
        layer = nl.Spectrogram(n_fft, hop_length=hop, power=power, pad_mode=pad_mode)
        assert_close(layer(laid_out(x, "channels-last", "cpu")).data, expected**power, 2e-6)
        assert layer.output_shape(x.shape[1:]) == expected.shape[1:]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_rate": 8000, "n_fft": 256, "win_length": 201, "hop_length": 80, "n_mels": 30},
        {"f_min": 200, "f_max": 6000, "norm": "slaney", "mel_scale": "slaney", "n_mels": 40},
        {"n_fft": 441, "f_min": 1500, "mel_scale": "slaney", "power": 1, "center": False},
    ],
)
def test_log_mel_is_librosas(options, rng, device):
    librosa = pytest.importorskip("librosa")
    layer, x = nl.LogMel(**options), rng.uniform(-1, 1, (2, 1, 2050))
    x[..., :700] = 0
    frames = {name: getattr(layer, name) for name in ("n_fft", "win_length", "center", "pad_mode")}
    spectra = librosa.stft(x, hop_length=layer.hop_length or layer.n_fft // 2, **frames)
    filters = librosa.filters.mel(
        **{"sr": layer.sample_rate, "n_fft": layer.n_fft, "n_mels": layer.n_mels},
        **{"fmin": layer.f_min, "fmax": layer.f_max, "htk": layer.mel_scale == "htk"},
        norm=layer.norm,
        dtype=float,
    )
    expected = np.log(filters @ np.abs(spectra) ** layer.power + 1e-6)
    assert_close(layer(to_device(x, device)).data, expected)
    single = layer(to_device(x.astype(np.float32), device))
    assert (single.dtype, single.device) == (np.float32, device)
    assert_close(single.data, expected, 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        nl.Spectrogram(8),
        nl.Spectrogram(9, 6, 2, power=1),
        nl.Spectrogram(6, hop_length=11, center=False),
        nl.Spectrogram(64, hop_length=7, pad_mode="constant"),
        nl.LogMel(100, 16, n_mels=3),
        nl.LogMel(100, 15, n_mels=4, power=1, norm="slaney"),
    ],
    ids=repr,
)
def test_the_gradient_is_that_of_finite_differences(layer, rng, device):
    x = nl.Tensor(to_device(rng.standard_normal((2, 2, 23)), device), requires_grad=True)
    assert nl.gradcheck(layer, [x])


def test_silence_has_a_finite_gradient_and_no_samples_have_no_frames():
    layer = nl.LogMel(100, 16, n_mels=3, power=1)
    x = nl.Tensor(np.zeros((1, 40), np.float32), requires_grad=True)
    layer(x).sum().backward()
    assert not x.grad.any()
    assert layer(np.zeros((0, 1, 40), np.float32)).shape == (0, 1, 3, 6)


def test_every_format_gives_the_layers_features(rng, tmp_path, c_engine):
    x, layers = rng.uniform(-1, 1, (2, 2, 700)).astype(np.float32), varied_layers()
    # One scale for all, so that a tolerance on the whole holds each of them.
    expected = [layer(x.astype(float)).data.reshape(2, -1) for layer in layers]
    scales = [nl.runtime.ScaleShift(1 / np.abs(each).max().reshape(1)) for each in expected]
    chains = [[*nl.fold(a, x.shape[1:]).stages, b] for a, b in zip(layers, scales, strict=True)]
    expected = np.concatenate([each / np.abs(each).max() for each in expected], 1)
    side_by_side(x.shape[1:], chains).save(tmp_path / "model.h5")
    program = nl.load(tmp_path / "model.h5")
    assert_close(program(x), expected, 2e-5)
    for compact in (False, True):
        files = c_programs.write(tmp_path, [(program, x)], compact=compact)
        printed = c_programs.on_this_machine(tmp_path, files, *c_programs.SANITIZED)
        c_programs.check(printed, [(program, x)], 2e-5)
    assert_close(in_onnx_runtime(program, x, tmp_path), expected, 2e-5)
    assert_close(nl.from_onnx(tmp_path / "model.onnx")(x).data, expected, 2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_fft": 100_000}, "n_fft must be from 2 to 16384"),
        ({"n_fft": 25.5}, "n_fft must be whole"),
        ({"win_length": 401}, "win_length must be from 2 to 400"),
        ({"hop_length": 0}, "hop_length must be whole numbers of at least 1"),
        ({"power": None}, "power must be 1 or 2"),
        ({"pad_mode": "edge"}, "pad_mode must be 'reflect' or 'constant'"),
        ({"f_max": 8001}, "at most half of sample_rate, 8000 Hz"),
        ({"sample_rate": 0}, "half of sample_rate"),
        ({"mel_scale": "bark"}, "mel_scale must be 'htk' or 'slaney'"),
        ({"eps": 0}, "eps must be above 0"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        nl.LogMel(**options)


@pytest.mark.parametrize(("options", "least"), [({}, 201), ({"center": False}, 400)])
def test_a_signal_too_short_for_a_frame_is_refused(options, least):
    layer = nl.Spectrogram(**options)
    layer(np.zeros((1, least)))
    with pytest.raises(ValueError, match=f"Spectrogram.* at least {least} steps"):
        layer(np.zeros((1, least - 1)))
