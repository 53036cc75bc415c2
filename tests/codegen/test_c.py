"""The C export and `compile`, against the NumPy runtime."""

import os
import platform
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nplayers as nl
from nplayers import codegen
from nplayers import runtime as rt
from nplayers.artifact import Program
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.export import STACK_BYTES
from nplayers.native import BuildError
from nplayers.runtime import Node
from tests.support.c_programs import SANITIZED, STRICT, assert_close, check, need, shell, write
from tests.support.primitives import all_examples, side_by_side

rng = np.random.default_rng(0)
# Large enough to split a block, and small enough that NumPy's float32 is still a reference.
OFFSET = 200


def numbers(*shape):
    return (rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def conv(inputs, outputs, *taps, groups=1, bias=True, **window):
    weight, bias = numbers(outputs, inputs // groups, *taps), numbers(outputs) if bias else None
    return rt.Convolution(weight, bias, groups=groups, **window)


def same(inputs, outputs, **options):
    return conv(inputs, outputs, 3, 3, padding=(1, 1), **options)


def graph(*nodes):
    return rt.Graph([Node(primitive, tuple(inputs)) for primitive, *inputs in nodes])


def pictures():
    relu, wide = rt.Rectifier(), same(5, 20)
    flat = [rt.Reshape((20 * 13 * 18,)), rt.Dense(numbers(12, 20 * 13 * 18), numbers(12)), relu]
    return side_by_side(
        (5, 13, 18),
        [
            [wide, relu, same(20, 35), rt.Clip(-0.2, 0.4), rt.MaxPool((2, 2))],
            [wide, rt.AveragePool((3, 3), (3, 3)), same(20, 17), rt.Rectifier(numbers(17))],
            [wide, rt.Skip([same(20, 20), relu, same(20, 20)]), relu, *flat],
            [wide, rt.Skip([same(20, 20, groups=20)]), conv(20, 70, 1, 1, bias=False)],
            [
                graph(
                    (wide, 0), (same(20, 9), 1), (conv(5, 9, 1, 1), 0), (rt.Add(), 2, 3), (relu, 4)
                )
            ],
            [graph((wide, 0), (relu, 1), (rt.Add(), 1, 2), (rt.Add(), 3, 3, 1))],
            [conv(5, 6, 4, 3), relu, rt.AveragePool((2, 2))],  # These two have vectors of pixels.
            [graph((conv(5, 6, 1, 3), 0), (conv(5, 6, 3, 5, padding=(1, 1)), 0), (rt.Add(), 1, 2))],
            [conv(5, 10, 2, 4, groups=5, stride=(2, 1), dilation=(2, 3), padding=(3, 0))],
            [conv(5, 5, 5, 5, groups=5, stride=(2, 2)), rt.MaxPool((2, 2), (1, 1), ceil_mode=True)],
            [conv(5, 300, 1, 1), relu, rt.MaxPool((3, 3), (2, 2), (1, 1))],
            [conv(5, 300, 1, 1), rt.AveragePool((3, 2), (1, 2), (1, 0), True, False)],
            [rt.MaxPool((2, 3), dilation=(2, 2)), conv(5, 4, 6, 5)],
            [rt.Pad((0, 0, 3), (0, 1, 2)), conv(5, 3, 3, 3, stride=(2, 2)), rt.AveragePool((2, 2))],
            [rt.Pad((1, 0, 2), (2, 0, 0)), rt.Transpose((1, 2, 0)), conv(13, 2, 2, 3)],
            [wide, rt.AveragePool((13, 18)), conv(20, 3, 1, 1)],
            [rt.TransposedConvolution(numbers(5, 3, 3, 2), numbers(3), (2, 3), (1, 2), (1, 2))],
            [wide, rt.TransposedConvolution(numbers(20, 2, 2, 2), None, (2, 2), groups=4)],
            [wide, rt.Dense(numbers(7, 18), numbers(7)), rt.Softmax(0), rt.Transpose((2, 0, 1))],
            [wide, rt.Slice((1, 0, 3), (20, 9, 18), (3, 2, 1)), relu, rt.Take(1, (4, 0, 0))],
            [
                wide,
                rt.Pad((1, 0, 2), (0, 3, 1), -1.5),
                rt.Reshape((3, 7, 336)),
                rt.Softmax(2, True),
            ],
            [rt.ScaleShift(numbers(5), numbers(5)), rt.Affine(numbers(1, 13, 1)), rt.Binarize()],
            [graph((wide, 0), (rt.Reduce("mean", (1, 2)), 1), (rt.Multiply(), 1, 2))],
            [graph((relu, 0), (rt.Constant((5, 1, 18), numbers(90)), 0), (rt.Where(), 1, 0, 2))],
            [graph((wide, 0), (rt.Concat(0), 0, 1, 0), (same(30, 4), 2))],
            *(
                [wide, rt.Reduce(operation, axes)]
                for operation in ("sum", "max", "min")
                for axes in ((0,), (1,), (0, 1), (0, 1, 2))
            ),
        ],
    )


def other_ranks():
    volume, neurons = rt.Reshape((4, 5, 6, 6)), rt.Reshape((2, 6, 5, 2, 3, 2))
    tensor = rt.TensorConvolution(numbers(3, 2, 3, 3, 2, 3, 4), 2, numbers(3), (2, 1), (1, 1))
    return side_by_side(
        (4, 180),
        [
            [conv(4, 9, 7, stride=(3,), padding=(2,)), rt.Rectifier(), rt.MaxPool((4,))],
            [volume, conv(4, 6, 2, 3, 2, groups=2, stride=(2, 1, 2), padding=(2, 1, 0))],
            [volume, rt.MaxPool((2, 2, 3)), rt.TransposedConvolution(numbers(4, 2, 2, 2, 2))],
            [volume, rt.AveragePool((3, 2, 2), (2, 2, 1), (1, 1, 0), True, False)],
            [neurons, tensor, rt.TensorConvolution(numbers(5, 3, 3, 5, 4, 2), 2)],
            *(
                [rt.ScaleShift(np.float32([3])), rt.Elementwise(name, 2.0)]
                for name in FUNCTIONS.keys() - {"log", "exp", "power"}
            ),
            [rt.ScaleShift(np.float32([0.2])), rt.Elementwise("exp"), rt.Elementwise("power", 1.5)],
            [rt.Clip(1e-3, np.inf), rt.Elementwise("log")],
        ],
    )


def respro(strategy, bias, front=()):
    nl.manual_seed(0)
    model = nl.Sequential(
        *front,
        *(nl.Conv2d(2, 5, 3, padding=1, bias=bias), nl.ReSPro(1.0), nl.AvgPool2d(2)),
        *(nl.Conv2d(5, 4, 3, bias=bias), nl.ReSPro(), nl.Rescale(), nl.Flatten(), nl.Linear(48, 6)),
    )
    model(numbers(8, 2, 10, 12) * 15 + OFFSET * bool(front))
    return nl.fold(model.eval(), (2, 10, 12), strategy=strategy)


def samples(program, count=2):
    return rng.normal(size=(count, *program.input_shape)).astype(np.float32)


@pytest.fixture(scope="module")
def cases():
    found = [(program, samples(program)) for program in (pictures(), other_ranks(), all_examples())]
    scales = np.float32([1, 0, 1e-24, 1e6]).reshape(-1, 1, 1, 1)
    for block in (respro("layers", False), respro("collapse", False), respro("collapse", True)):
        found.append((block, samples(block, 4) * scales))
    offset = respro("collapse", True, [nl.BatchNorm(2, momentum=None)])
    assert offset.stages[0].kind == "split_block"
    stencil = nl.load(Path(__file__).parents[1] / "fixtures" / "v2" / "model.h5")
    return [*found, (offset, samples(offset) + OFFSET), (stencil, samples(stencil) % 1)]


def test_the_cases_hold_every_primitive(cases):
    """test_integer_c.py does the same for those of int8 programs."""

    def kinds(stages):
        for node in rt.Graph.of(stages).nodes:
            yield type(node.primitive)
            yield from kinds(node.primitive.inner())

    tried = {kind for program, _ in cases for kind in kinds(program.stages)}
    public = {getattr(rt, name) for name in rt.__all__}
    primitives = {each for each in public if hasattr(each, "kind")} - {rt.Graph, rt.Skip}
    assert {each for each in primitives - tried if each.version < 3} == set()


def test_compiled_programs_give_the_programs_outputs(compiler, cases):
    for program, x in cases:
        assert_close(program.compile()(x), program(x))


def test_a_group_of_samples_shares_q_and_nothing_else(compiler):
    program = respro("collapse", True, [nl.BatchNorm(2, momentum=None)])
    x = samples(program, 39) + OFFSET
    x[5] = np.nan
    found = program.compile()(x)
    assert np.isnan(found[5]).all()
    assert_close(np.delete(found, 5, 0), program(np.delete(x, 5, 0)))


def test_a_group_of_samples_shares_a_matrix_and_gives_each_its_own_bits(compiler):
    layers = [rt.Dense(numbers(131, 9)), rt.Dense(numbers(131, 131), numbers(131)), rt.Rectifier()]
    program = Program([*layers, rt.Dense(numbers(3, 131))], (9,))
    assert "dense_group(&" in "".join(codegen.generate(program.graph, (9,)).batch_text())
    x, compiled = samples(program, 11), program.compile()
    assert_close(compiled(x), program(x))
    np.testing.assert_array_equal(compiled(x), [compiled(each[None])[0] for each in x])


def test_few_outputs_of_a_first_layer_take_vectors_of_pixels(compiler):
    program = Program([conv(2, 6, 5, 5, padding=(2, 3)), rt.MaxPool((2, 2))], (2, 37, 29))
    assert "planar_patch," in "".join(codegen.generate(program.graph, (2, 37, 29)).text("run"))
    assert_close(program.compile()(x := samples(program)), program(x))


@pytest.mark.toolchains
@pytest.mark.parametrize(
    "command",
    [
        ["gcc", *SANITIZED],
        ["gcc", *SANITIZED, "-DLANES=16", "-Wno-psabi"],
        ["gcc", *SANITIZED, "-DLANES=1"],
        ["clang", *SANITIZED, "-march=native"],
        ["gcc", "-O0", "-std=c99"],
        ["clang", "-Os", "-std=c99"],
        ["gcc", "-O3", "-march=native", "-std=c11", "-pedantic"],
    ],
    ids=" ".join,
)
def test_exports_link_together_and_are_right_with_any_flags(cases, tmp_path, command):
    need(command[0])
    shell(tmp_path, *command, *STRICT, *write(tmp_path, cases), "-o", "all", "-lm")
    check(shell(tmp_path, "./all"), cases)


def test_an_export_has_no_heap_no_writable_global_and_a_small_stack(compiler, cases, tmp_path):
    need("gcc", "nm")
    nl.export.to_c(cases[0][0], tmp_path / "net.c")
    widest = "-march=skylake-avx512" if platform.machine() == "x86_64" else "-mcpu=native"
    shell(tmp_path, "gcc", *STRICT, "-O2", widest, "-fstack-usage", "-c", "net.c")
    symbols = [line.split()[-2:] for line in shell(tmp_path, "nm", "net.o").splitlines()]
    assert [name for kind, name in symbols if kind in "TRDdBbCcGgSs"] == ["net_run"]
    called = {name for kind, name in symbols if kind == "U"}
    assert called <= {"memcpy", "memset", "memmove", "expf", "logf", "__stack_chk_fail"}
    lines = (tmp_path / "net.su").read_text().splitlines()
    # The products call nothing, so a chain of calls holds only one of them.
    products = [int(line.split()[-2]) for line in lines if ":multiply_" in line]
    others = [int(line.split()[-2]) for line in lines if ":multiply_" not in line]
    frames = sorted([*others, max(products)])
    assert sum(frames[-5:]) < STACK_BYTES  # No chain of calls is longer than five.


def test_the_manuals_program_classifies_a_picture(compiler, tmp_path):
    need("sh")
    page = (Path(__file__).parents[2] / "docs" / "c.md").read_text(encoding="utf-8")
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    head = [rt.Reshape((60,)), rt.Dense(numbers(50, 60))]
    program = Program(head, (3, 4, 5), classes=[f"class {n}" for n in range(50)])
    nl.export.to_c(program, tmp_path / "model.c")
    picture = rng.integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(picture).save(tmp_path / "cat.ppm")
    commands = re.search(r"```sh\n(cc .*?)```", page, re.DOTALL)[1]
    printed = shell(tmp_path, "sh", "-ec", commands.replace("cc", shlex.join(compiler), 1))
    assert printed == f"class {program(picture.transpose(2, 0, 1)[None]).argmax()}\n"


def test_the_same_artifact_gives_the_same_bytes_in_another_process(cases, tmp_path):
    cases[0][0].save(tmp_path / "m.h5")
    nl.export.to_c(cases[0][0], tmp_path / "a" / "net.c")
    shell(tmp_path, sys.executable, "-m", "nplayers", "export", "m.h5", "b/net.c")
    for name in ("net.c", "net.h"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_names_stay_text_and_cpp_includes_the_header(tmp_path):
    need("gcc", "g++")
    names = ['a "b"', "*/ x /*", "back\\", "two\nlines", "??/", "café 猫", "%s {0}", "\x017", ""]
    preprocessing = {"table": {"columns": ["*/ #error", "b"]}}
    program = Program([rt.Dense(numbers(9, 2))], (2,), classes=names, preprocessing=preprocessing)
    folder = tmp_path / 'odd "folder" *' / "??"
    nl.export.to_c(program, folder / "Net.c")
    (folder / "main.cpp").write_text("""#include <cstdio>
#include "Net.h"
int main() {
    static const char *const names[] = NET_CLASS_NAMES, *const columns[] = NET_COLUMN_NAMES;
    alignas(64) char workspace[NET_WORKSPACE_BYTES];
    float x[NET_INPUT_SIZE] = {}, y[NET_OUTPUT_SIZE];
    Net_run(x, y, workspace);
    for (const char *name : names) std::printf("%s|", name);
    std::printf("%s", columns[0]);
}""")
    shell(folder, "gcc", *STRICT, "-trigraphs", "-c", "Net.c")
    shell(folder, "g++", *STRICT, "-trigraphs", "main.cpp", "Net.o")
    assert shell(folder, "./a.out").split("|") == [*names, "*/ #error"]


@pytest.mark.parametrize(
    ("name", "usable"),
    [
        ("my-net", "my_net"),
        ("8bit", "model_8bit"),
        ('a"*', "a"),
        ("猫", "model"),
        ("math", "math_"),
    ],
)
def test_a_name_that_c_cannot_take_is_refused_with_one_that_it_can(tmp_path, name, usable):
    with pytest.raises(ValueError, match=f"name (it|the file) {usable}") as raised:
        nl.export.to_c(Program([], (2,)), tmp_path / f"{name}.c")
    assert not list(tmp_path.iterdir())
    nl.export.to_c(Program([], (2,)), tmp_path / str(raised.value).split()[-1])


def test_an_export_replaces_its_own_files_and_no_others(tmp_path):
    for _ in range(2):
        nl.export.to_c(Program([], (2,)), tmp_path / "net.c")
    (tmp_path / "main.h").write_text("int mine;")
    with pytest.raises(FileExistsError, match=r"main\.h was not written by nplayers"):
        nl.export.to_c(Program([], (2,)), tmp_path / "main.c")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["main.h", "net.c", "net.h"]


def test_too_large_a_model_is_refused(tmp_path, monkeypatch):
    huge = Program([rt.Pad((0, 0), (40_000, 40_000)), rt.Reduce("sum", (0, 1))], (1, 1))
    with pytest.raises(ValueError, match="workspace of"):
        nl.export.to_c(huge, tmp_path / "net.c")
    monkeypatch.setattr(codegen.source, "MOST_WEIGHTS", 11)
    with pytest.raises(ValueError, match="12 weights, over the limit of 11"):
        nl.export.to_c(Program([rt.Dense(numbers(3, 4))], (4,)), tmp_path / "net.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_float64_is_rounded_where_that_changes_nothing(tmp_path):
    nl.export.to_c(Program([rt.Dense(numbers(3, 4))], (4,), np.float64), tmp_path / "net.c")
    with pytest.raises(ValueError, match="beyond float32"):
        nl.export.to_c(Program([rt.Dense(np.full((3, 4), 1e60))], (4,), "d"), tmp_path / "net.c")


def calls(stages, shape, **options):
    text = "".join(codegen.generate(rt.Graph.of(stages), shape, **options).text("run"))
    return re.findall(r"^    (\w+)\(", text[text.rindex("void run(") :], re.MULTILINE)


def test_shortcuts_activations_and_poolings_are_fused_and_transposes_cost_nothing():
    relu = rt.Rectifier()
    block = [rt.Skip([same(16, 16), relu, same(16, 16)]), relu]
    head = [rt.MaxPool((2, 2)), rt.Reshape((256,)), rt.Dense(numbers(4, 256)), relu]
    found = calls([rt.Transpose((2, 0, 1)), *block, same(16, 16), relu, *head], (8, 8, 16))
    assert found == ["convolve", "convolve", "convolve_and_pool", "dense"]


def test_the_workspace_follows_the_live_values_and_compact_weights_their_own_size():
    layers = [same(16, 16) for _ in range(30)]  # Their weights differ, or they would be shared.
    short, long = (codegen.generate(rt.Graph.of(layers[:n]), (16, 16, 16)) for n in (3, 30))
    assert long.workspace_bytes == short.workspace_bytes
    compact = codegen.generate(rt.Graph.of(layers[:3]), (16, 16, 16), compact=True)
    assert compact.weight_bytes < 1.05 * 3 * 4 * 16 * 16 * 9 < short.weight_bytes / 3


@pytest.fixture(scope="module")
def lenet(compiler):
    program = nl.fold(nl.models.build("lenet").eval(), (3, 32, 32))
    return program, program.compile()


def test_compiled_takes_what_the_program_takes(lenet):
    program, compiled = lenet
    pixels = rng.integers(0, 256, (150, 3, 32, 32), np.uint8)
    views = pixels[::-2] / 255, np.float32(pixels[:9] / 255).swapaxes(2, 3)
    for x in (pixels, pixels[:0], pixels[:1], *views, (pixels[:2] / 255).tolist()):
        assert compiled(x).dtype == np.float32
        assert_close(compiled(x), program(x))
    for bad in (pixels[0], pixels[:, :2], pixels.astype(complex), 3):
        with pytest.raises((ValueError, TypeError)) as theirs:
            program(bad)
        with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
            compiled(bad)


def test_threads_share_a_compiled_program(lenet):
    program, compiled = lenet
    batches = [samples(program, count) for count in (1, 130, 7, 64) * 4]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(compiled, batches), strict=True):
            np.testing.assert_array_equal(y, compiled(x))


def test_another_process_loads_from_the_cache_with_numpy_and_h5py_alone(lenet, tmp_path):
    lenet[0].save(tmp_path / "m.h5")
    code = """import sys
sys.modules.update(dict.fromkeys("scipy threadpoolctl PIL tqdm filelock opt_einsum".split()))
import nplayers as nl, numpy as np
nl.codegen.generate = None
print(nl.load("m.h5").compile()(np.zeros((200, 3, 32, 32), np.uint8)).shape)"""
    assert shell(tmp_path, sys.executable, "-c", code) == "(200, 10)\n"


def test_programs_that_differ_in_one_number_are_built_apart():
    weight = numbers(3, 4)
    other = np.where(np.arange(4) == 3, np.float32(0), weight)
    chains = [[rt.Dense(weight)], [rt.Dense(other)], [rt.Clip(0, 1)], [rt.Clip(0, 1.0000001)], []]
    assert len({codegen.fingerprint(rt.Graph.of(chain), (4,)) for chain in chains}) == len(chains)


def test_a_change_to_any_file_of_the_package_is_built_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(codegen.source, "_PACKAGE", tmp_path)
    (tmp_path / "new").mkdir()
    names = [codegen.fingerprint(rt.Graph([]), (4,))]
    for time, text in enumerate(["a = 1", "a = 2"]):
        (path := tmp_path / "new" / "topic.py").write_text(text)
        os.utime(path, (time, time))
        names.append(codegen.fingerprint(rt.Graph([]), (4,)))
    assert len(set(names)) == 3
    assert codegen.fingerprint(rt.Graph([]), (4,)) == names[-1]


def test_without_a_compiler_the_error_says_what_to_install(no_compiler):
    with pytest.raises(BuildError, match=r"pip install ziglang.*\[compiler\]"):
        Program([], (2,)).compile()
