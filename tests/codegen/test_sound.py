"""A sound's int16 samples through `NAME_run_raw`."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

import nplayers as nl
from nplayers.datasets import load
from tests.support.c_programs import (
    SANITIZED,
    STRICT,
    check,
    on_64_bit_arm,
    on_cortex_m,
    on_this_machine,
    shell,
    write,
)

STEPS = 4000
PREPROCESSING = {"audio": {"sample_rate": 8000, "steps": STEPS, "shortest": 0, "hop": None}}


def program_of(*first):
    """A model of sound that starts with these layers."""
    features = nl.Sequential(*first, nl.Flatten())
    model = nl.Sequential(features, nl.Linear(*features.output_shape((1, STEPS)), 3))
    return nl.fold(model, (1, STEPS), preprocessing=PREPROCESSING)


def log_mel(**options):
    return nl.LogMel(8000, 200, hop_length=400, n_mels=8, **options)


@pytest.fixture(scope="module")
def cases():
    """Programs with their int16 samples. Only the last one needs a copy of those in floats."""
    nl.manual_seed(0)
    sounds = np.random.default_rng(0).integers(-32768, 32768, (40, 1, STEPS), np.int16)
    normalize, strided = nl.Normalize(0.1, 0.5), nl.Conv1d(1, 2, 50, 50, padding=10)
    programs = [
        program_of(log_mel()),
        program_of(normalize, nl.Flatten(), log_mel(pad_mode="constant")),
        nl.quantize(program_of(log_mel(), nl.Conv2d(1, 4, 3), nl.ReLU()), sounds / 32768),
        nl.quantize(program_of(normalize, strided, nl.ReLU()), sounds / 32768),
        program_of(nl.Tanh(), log_mel()),
    ]
    return [(program, sounds[:2]) for program in programs]


def check_raw(printed, cases):
    # A feature may round to the next int8 level.
    check(printed, [(program, sounds / np.float32(32768)) for program, sounds in cases], 2e-2)
    first = cases[0][0](cases[0][1] / np.float32(32768)).ravel()
    np.testing.assert_allclose(np.array(printed.split()[: first.size], float), first, 1e-4)


@pytest.mark.parametrize("compact", [True, pytest.param(False, marks=pytest.mark.toolchains)])
def test_int16_gives_what_its_floats_give(cases, compact, tmp_path):
    files = write(tmp_path, cases, raw=True, compact=compact)
    check_raw(on_this_machine(tmp_path, files, *SANITIZED), cases)


def test_floats_take_the_same_way_in(cases, tmp_path):
    floats = [(program, sounds[:1] / np.float32(32768)) for program, sounds in cases[1::2]]
    check(on_this_machine(tmp_path, write(tmp_path, floats, compact=True)), floats, 2e-2)


@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "compact"), [(on_cortex_m, True), (on_64_bit_arm, False)])
def test_other_processors(cases, target, compact, tmp_path):
    check_raw(target(tmp_path, write(tmp_path, cases, raw=True, compact=compact)), cases)


def test_no_float_copy_of_the_sound_takes_ram(cases):
    *direct, copying = (nl.export.c_memory(program)[1] for program, _ in cases)
    assert max(direct) < 4 * STEPS < copying


def test_the_exports_state_the_rate_and_the_scale(cases, tmp_path):
    nl.export.to_c(cases[0][0], tmp_path / "net.c")
    header = (tmp_path / "net.h").read_text()
    macros = dict(re.findall(r"#define NET_(\w+) (\d+)", header))
    assert (macros["SAMPLE_RATE"], macros["RAW_BYTES"]) == ("8000", str(2 * STEPS))
    assert "int16_t" in header and "32768" in header
    onnx = pytest.importorskip("onnx")
    nl.export.to_onnx(cases[0][0], tmp_path / "net.onnx")
    model = onnx.load(tmp_path / "net.onnx")
    metadata = {each.key: json.loads(each.value) for each in model.metadata_props}
    assert metadata["input"]["sample_rate"] == 8000 and "8000 Hz" in model.doc_string
    imported = nl.fold(nl.from_onnx(tmp_path / "net.onnx"), (1, STEPS))
    assert imported.preprocessing["audio"] == PREPROCESSING["audio"]


@pytest.fixture(scope="module")
def digits(test_data):
    """A briefly trained int8 model, and a test file of each speaker and digit, if it fits."""
    if not (folder := test_data / "digits").is_dir():
        pytest.skip("needs the spoken digits")
    train = load("audio", folder)
    nl.manual_seed(0)
    model = nl.models.build("cnn-audio", 10, train.sample_shape, sample_rate=8000)
    options = {"batch_size": 32, "lr": 0.005, "schedule": "one-cycle", "progress": False}
    nl.fit(model, train, epochs=2, **options)
    folded = nl.fold(model, train.sample_shape, classes=train.classes)
    program = nl.quantize(folded, train.take(slice(0, None, 20)))
    sounds = {path: wavfile.read(path)[1] for path in sorted(folder.glob("recordings/*_0.wav"))}
    return program, {
        path: each for path, each in sounds.items() if len(each) <= train.sample_shape[1]
    }


@pytest.mark.parametrize(
    "target", [on_this_machine, pytest.param(on_cortex_m, marks=pytest.mark.toolchains)]
)
def test_c_names_the_digit_that_predict_names(digits, target, tmp_path):
    program, sounds = digits
    padded = np.stack(
        [np.pad(each, (0, program.input_shape[1] - len(each))) for each in sounds.values()]
    )
    printed = target(tmp_path, write(tmp_path, [(program, padded)], raw=True, compact=True))
    best = np.array(printed.split(), float).reshape(len(sounds), 10).argmax(axis=1)
    named = list(map(str, best))
    assert named == [str(answer.label) for answer in program.predict(list(sounds))]
    assert np.mean([path.name[0] == name for path, name in zip(sounds, named, strict=True)]) > 0.7
    flash, ram = nl.export.c_memory(program)
    assert flash < 64_000 and ram < 24_000


def test_the_manuals_program(digits, tmp_path, compiler):
    program, sounds = digits
    page = (Path(__file__).parents[2] / "docs" / "recordings.md").read_text(encoding="utf-8")
    section = page.partition("\n## Sound\n")[2]
    (tmp_path / "main.c").write_text(re.findall(r"```c\n(.*?)```", section, re.DOTALL)[0])
    nl.export.to_c(program, tmp_path / "word.c", compact=True)
    shell(tmp_path, *compiler, *STRICT, "main.c", "word.c", "-lm", "-o", "word")
    for path in list(sounds)[::6]:
        run = subprocess.run(tmp_path / "word", input=sounds[path].tobytes(), capture_output=True)
        assert run.stdout.decode().split() == [program.predict(path)[0].label]
