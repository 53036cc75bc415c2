"""Every C build of an int8 program gives NumPy's integers."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.cli import main
from nplayers.export import c_memory
from nplayers.native import building
from nplayers.runtime.quantized import weight_names
from tests.support.c_programs import (
    SANITIZED,
    STRICT,
    assert_close,
    check,
    need,
    on_64_bit_arm,
    on_cortex_m,
    on_this_machine,
    on_webassembly,
    shell,
    write,
)
from tests.support.quantized import KINDS, random_inputs, random_program

PIXELS = {"trained_on": {"dtype": "uint8"}}
# Where a float step feeds a quantize, C may round to the neighbouring integer. See docs/c.md.
WITH_FLOAT_STEPS = 0.02
CORTEX_M0 = ["-mcpu=cortex-m0", "-mthumb"]


def drawn(seeds, **options):
    programs = (random_program(seed, **options) for seed in seeds)
    return [(program, random_inputs(program.input_shape, count=4)) for program in programs]


def chain(shape, *stages, **options):
    program = nl.Program([rt.Quantize(1.0), *stages, rt.Dequantize(1.0)], shape, **options)
    return program, random_inputs(shape, count=4)


def arrays(*shape, extreme=False):
    """A weight, with constants that bring its largest sums of either sign to about a byte."""
    weight = np.random.default_rng(0).integers(-127, 128, shape).astype(np.int8)
    if extreme:
        weight[0::3], weight[1::3] = 127, -127
    largest = 255 * np.abs(weight.reshape(len(weight), -1).sum(1)) + 20_000
    return weight, (120 * 2**32 // largest).astype(np.int32), np.full(len(weight), 2**15, np.int32)


def of_every_kind():
    return [
        case for seed, kind in enumerate(KINDS) for case in drawn([seed], kinds=[kind], steps=2)
    ]


def at_the_limits():
    """Sums just within 24 bits and just beyond, in each place of a pair of outputs."""
    return [
        chain((259, 5), rt.IntegerConvolution(*arrays(5, 259, 1, extreme=True))),
        chain((260, 5), rt.IntegerConvolution(*arrays(5, 260, 1, extreme=True))),
        chain((259,), rt.IntegerDense(*arrays(11, 259, extreme=True))),
        chain((1100,), rt.IntegerDense(*arrays(11, 1100, extreme=True))),
    ]


def unusual():
    window = {"stride": (2, 1, 2), "before": (1, 0, 1), "after": (0, 1, 1), "zero": 7}
    long = rt.IntegerConvolution(*arrays(2, 1, 131), groups=2, before=(9,), zero=200)
    return [
        chain(
            (4, 7, 6, 8),
            rt.IntegerConvolution(*arrays(6, 2, 2, 3, 2), groups=2, **window),
            rt.MaxPool((2, 2, 2), (1, 1, 1)),
            rt.IntegerAveragePool((2, 2, 2), 2**29, 128, **window),
        ),
        chain((2, 140), long),
    ]


def with_int8_weights(layer):
    weights = (getattr(layer, name) for name in weight_names(type(layer)))
    largest = (np.abs(each.reshape(len(each), -1)).max(1) for each in weights)
    return rt.Int8Weights(layer, [(each / 127 + 1e-12).astype(np.float32) for each in largest])


def float_layers():
    """Each kind of float layer that can have int8 weights."""
    rng = np.random.default_rng(0)

    def numbers(*shape):
        return rng.normal(size=shape).astype(np.float32)

    stages = [
        rt.Pad((0, 0, 1), (0, 1, 0)),
        rt.Convolution(numbers(6, 2, 3, 2), numbers(6), (2, 1), (1, 0), (1, 2), groups=2),
        rt.Convolution(numbers(6, 1, 3, 3), None, padding=(1, 1), groups=6),
        rt.TransposedConvolution(numbers(6, 2, 2, 2), numbers(4), (2, 1), groups=2),
        rt.Dense(numbers(6, 7), numbers(6)),
        rt.Reshape((4, 4, 2, 3, 2)),
        rt.TensorConvolution(numbers(3, 4, 2, 2, 2, 4), 1, numbers(3)),
        rt.Reshape((108,)),
        rt.Dense(numbers(5, 108)),
    ]
    nl.manual_seed(0)
    model = nl.Sequential(nl.Conv2d(2, 3, 3), nl.ReSPro(), nl.Flatten(), nl.Linear(144, 4))
    model(numbers(8, 2, 8, 10))
    collapsed = nl.fold(model.eval(), (2, 8, 10), strategy="collapse").stages
    assert any(isinstance(each, rt.Collapsed) for each in collapsed)
    for given, shape in ((stages, (4, 7, 7)), (collapsed, (2, 8, 10))):
        stored = [with_int8_weights(s) if weight_names(type(s)) else s for s in given]
        yield nl.Program(stored, shape), numbers(2, *shape)


@pytest.fixture(scope="module")
def classifier():
    """A small residual network, quantized on images."""
    nl.manual_seed(0)
    images = nl.datasets.load("shapes", size=64).images[:, :, :12, :12]
    model = nl.Sequential(
        *(nl.Conv2d(images.shape[1], 8, 3, padding=1), nl.ReLU()),
        *(nl.Residual(nl.Conv2d(8, 8, 3, padding=1)), nl.ReLU(), nl.MaxPool2d(2)),
        *(nl.Flatten(), nl.Linear(288, 30)),
    )
    folded = nl.fold(model.eval(), images.shape[1:], classes=[f"class {n}" for n in range(30)])
    return nl.quantize(folded, images), images


def test_the_cases_hold_every_primitive():
    programs = (program for program, _ in [*of_every_kind(), *float_layers()])
    tried = {type(node.primitive) for program in programs for node in program.graph.nodes}
    public = (getattr(rt, name) for name in rt.__all__)
    integer = {each for each in public if inspect.getmodule(each) is rt.quantized}
    assert len(primitives := {each for each in integer if getattr(each, "version", 0) == 3}) >= 10
    assert primitives <= tried


def test_any_headers_can_share_a_file(compiler, tmp_path):
    """A program that is partly in float needs kernels of both kinds."""
    names = [f"inference/{path.name}" for path in (building.FOLDER / "inference").glob("*.h")]
    floats = ["direct.h", "depthwise.h", "winograd.h", "copying.h", "exponential.h"]
    (tmp_path / "all.c").write_text(building.amalgamate([*floats, *sorted(names)]))
    shell(tmp_path, *compiler, *STRICT, "-fsyntax-only", "all.c")


def test_compiled_programs_give_numpys_integers(compiler):
    for program, x in [*drawn([100], steps=8), *unusual()]:
        np.testing.assert_array_equal(program.compile()(x), program(x))


def test_a_compact_export_gives_numpys_integers(compiler, tmp_path):
    cases = [*of_every_kind(), *at_the_limits(), *unusual()]
    files = write(tmp_path, cases, compact=True)
    check(on_this_machine(tmp_path, files, "-O0", "-std=c99", "-pedantic"), cases, 0)


BUILDS = {
    "gcc, sanitized": (on_this_machine, SANITIZED, {"compiler": "gcc"}),
    "clang, native": (on_this_machine, ["-O2", "-march=native"], {"compiler": "clang"}),
    "64-bit Arm": (on_64_bit_arm, [], {}),
    "WebAssembly": (on_webassembly, ["-msimd128"], {}),
    "Cortex-M4": (on_cortex_m, [], {}),
}


@pytest.mark.toolchains
@pytest.mark.parametrize("compact", [False, True], ids=["fast", "compact"])
@pytest.mark.parametrize("name", BUILDS)
def test_every_build_gives_numpys_integers(tmp_path, name, compact):
    """Each build draws its own networks."""
    (build, flags, options), first = BUILDS[name], 100 * list(BUILDS).index(name) + 50 * compact
    cases = [*drawn(range(first + 20, first + 22), steps=5), *at_the_limits()[1::2]]
    files = write(tmp_path, cases, raw=compact, compact=compact)
    check(build(tmp_path, files, *flags, **options), cases, 0)


@pytest.mark.toolchains
def test_the_dsp_kernels_on_each_kind_of_layer(tmp_path):
    kinds = [KINDS[:5], KINDS[:5], ["depthwise"], ["residual"], ["max_pool", "dense"]]
    cases = [case for n, each in enumerate(kinds) for case in drawn([n], kinds=each, steps=4)]
    cases += at_the_limits()
    check(on_cortex_m(tmp_path, write(tmp_path, cases, compact=True)), cases, 0)


@pytest.mark.toolchains
@pytest.mark.parametrize("options", [{}, {"target": CORTEX_M0}], ids=["Cortex-M4", "Cortex-M0"])
@pytest.mark.parametrize("level", ["-O0", "-Os"])
def test_the_flags_of_an_ide(tmp_path, level, options):
    cases = drawn([3], kinds=["residual", "depthwise", "max_pool"], steps=4)
    check(on_cortex_m(tmp_path, write(tmp_path, cases, compact=True), level, **options), cases, 0)


def test_quantize_rounds_and_saturates_as_numpy_does(compiler, tmp_path):
    x = np.float32([[*np.arange(-40, 100, 0.125), np.inf, -np.inf, 3e38, -0.0]])
    program = nl.Program([rt.Quantize(0.25, 101), rt.Dequantize(0.3, 7)], x.shape[1:])
    np.testing.assert_array_equal(program.compile()(x), program(x))


def test_float_layers_keep_their_weights_as_int8(compiler, tmp_path):
    cases = list(float_layers())
    check(on_this_machine(tmp_path, write(tmp_path, cases, raw=True, compact=True), "-O0"), cases)
    for program, _ in cases:
        assert c_memory(program)[0] < 0.45 * c_memory(program, compact=False)[0]


def test_float_steps_between_integer_ones_stay_within_the_stated_tolerance(compiler):
    first, second = (rt.IntegerConvolution(*arrays(8, 8, 3, 3)) for _ in range(2))
    between = rt.Dequantize(0.03, 128), rt.Elementwise("tanh"), rt.Quantize(1 / 127, 128)
    program, x = chain((8, 12, 12), first, *between, second)
    assert_close(program.compile()(x), program(x), WITH_FLOAT_STEPS)


@pytest.mark.parametrize("raw", [False, True])
def test_images_come_as_a_camera_has_them(compiler, tmp_path, raw):
    # These numbers are exact in float32, so a fused multiply-add rounds as NumPy does.
    normalize = rt.ScaleShift(np.float32([2, -4, 1]), np.float32([-1, 2, 0]))
    layer, to_planes = rt.IntegerConvolution(*arrays(5, 3, 3, 3)), rt.Transpose((2, 0, 1))
    border = rt.Pad((0, 1, 0), (0, 0, 2), 0.5)
    starts = [
        ((3, 6, 7), [rt.Quantize(1 / 255)]),
        ((3, 6, 7), [normalize, rt.Quantize(0.0173, 120)]),
        ((6, 7, 3), [to_planes, normalize, rt.Quantize(0.0173, 120)]),
        ((6, 7, 3), [rt.Quantize(0.01), to_planes]),
        ((3, 6, 7), [rt.Rectifier(), rt.Quantize(1 / 255)]),
        ((3, 6, 7), [normalize, rt.Take(0, (2, 0, 1)), border, rt.Quantize(0.0173, 120)]),
        ((3, 6, 7), [border, rt.Take(0, (2, 0, 1)), normalize, rt.Quantize(0.0173, 120)]),
        ((3, 6, 3), [rt.Transpose((2, 1, 0)), normalize, rt.Quantize(0.0173, 120)]),
    ]
    cases = [
        (
            nl.Program([*start, layer, rt.Dequantize(1.0)], shape, report=PIXELS),
            random_inputs(shape).astype(np.uint8),
        )
        for shape, start in starts
    ]
    files = write(tmp_path, cases, raw=raw, compact=True)
    check(on_this_machine(tmp_path, files, "-O0"), cases, 0)
    assert "#define MODEL1_RAW_BYTES 126\n" in (tmp_path / "model1.h").read_text()


def test_layers_work_in_place():
    padded, image = {"before": (1, 1), "after": (1, 1)}, 16 * 40 * 40
    stages = [
        rt.ScaleShift(np.float32([1, 2, 3])),
        rt.Quantize(0.01),
        rt.IntegerConvolution(*arrays(16, 3, 3, 3), **padded),
        rt.IntegerConvolution(*arrays(16, 1, 3, 3), groups=16, **padded),
        rt.Lookup(np.arange(256, dtype=np.uint8)),
        rt.IntegerConvolution(*arrays(16, 16, 3, 3), **padded),
        rt.MaxPool((2, 2)),
        rt.IntegerAveragePool((20, 20), 2**23, 0),
        rt.Dequantize(1.0),
    ]
    _, ram = c_memory(nl.Program(stages, (3, 40, 40), report=PIXELS))
    assert image < ram < 1.25 * image


def test_export_and_inspect_print_the_flash_and_the_ram(classifier, tmp_path, capsys):
    classifier[0].save(model := tmp_path / "small.h5")
    main(["export", str(model), str(tmp_path / "net.c"), "--compact"])
    pattern = r"about (\d+) kB of flash \(([\d,]+) bytes of weights.*; ([\d,]+) bytes of RAM"
    printed = re.search(pattern, capsys.readouterr().out)
    flash, weights, ram = (int(each.replace(",", "")) for each in printed.groups())
    header = (tmp_path / "net.h").read_text()
    assert ram == int(re.search(r"NET_WORKSPACE_BYTES (\d+)", header)[1]) + 4 * 30
    assert 288 * 30 < weights < min(1.3 * 288 * 30, 1000 * flash)
    main(["inspect", str(model)])
    assert printed[0] in capsys.readouterr().out


@pytest.mark.toolchains
def test_the_manuals_program_runs_on_a_cortex_m4(classifier, tmp_path):
    need("arm-none-eabi-gcc", "qemu-system-arm")
    page = (Path(__file__).parents[2] / "docs" / "c.md").read_text(encoding="utf-8")
    sources = re.findall(r"```c\n(.*?)```", page.split("\n## Microcontrollers")[1], re.DOTALL)
    for name, text in zip(("main.c", "start.c"), sources, strict=True):
        (tmp_path / name).write_text(text)
    program, images = classifier
    nl.export.to_c(program, tmp_path / "net.c", compact=True)
    (tmp_path / "sample.raw").write_bytes(images[0].transpose(1, 2, 0).tobytes())
    commands = re.search(r"```sh\n(arm-none-eabi-gcc .*?)```", page, re.DOTALL)[1]
    assert shell(tmp_path, "sh", "-ec", commands) == f"class {program(images[:1]).argmax()}\n"


@pytest.mark.toolchains
def test_the_flash_estimate_holds_for_a_model_of_many_small_steps(rng, tmp_path):
    need("arm-none-eabi-gcc", "arm-none-eabi-size")
    detector = nl.fit_detector(rng.normal(size=(60, 3, 200)))
    nl.export.to_c(detector, tmp_path / "net.c", compact=True)
    flags = "-O2 -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
    shell(tmp_path, "arm-none-eabi-gcc", *flags.split(), "-c", "net.c")
    built = int(shell(tmp_path, "arm-none-eabi-size", "net.o").splitlines()[1].split()[0])
    estimate = 1000 * int(
        re.search(r"about (\d+) kB", nl.export.describe_memory(detector, True))[1]
    )
    weights, _ = c_memory(detector)
    assert estimate - weights == pytest.approx(built - weights, rel=0.2)
