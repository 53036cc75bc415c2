"""What exporters write, by hand, against ONNX Runtime."""

import copy

import numpy as np
import pytest

import nplayers as nl
from nplayers.onnx import from_onnx
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, onnx, run_in_runtime, write


def ints(*values):
    return np.array(values, np.int64)


POSITIVE = np.float32([0.5, 1, 2, 3])
NORM = {"s": (4,), "b": (4,), "m": (4,), "v": POSITIVE}

STYLES = {
    "caffe2": (
        "1,3,9,9",
        """c = Conv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w)
        n = BatchNormalization<spatial=1, epsilon=0.001>(c, s, b, m, v)
        u = Unsqueeze<axes=[1,2]>(s)  k = Mul(n, u)  r = Relu(k)  l = LRN<size=3, alpha=0.5>(r)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(l)
        a = AveragePool<kernel_shape=[4,4], pads=[0,0,1,1]>(p)
        t = Sum(a, a, a)  d, mask = Dropout<ratio=0.4>(t)  y = Softmax(d)""",
        7,
        {"w": (4, 3, 3, 3), **NORM},
    ),
    "cntk": (
        "1,1,8,8",
        """c = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)  a = Add(c, b)
        f = Reshape(a, flat)  m = Reshape(d, matrix)  y = MatMul(f, m)""",
        8,
        {"w": (2, 1, 3, 3), "b": (2, 1, 1), "d": (2, 4, 4, 5)}
        | {"flat": ints(1, 32), "matrix": ints(32, 5)},
    ),
    "paddle": (
        "N,4,6,6",
        """n = BatchNormalization(x, s, b, m, v)
        a = Add(n, three)  c = Clip(a, zero, six)  k = Mul(n, c)  h = Div(k, six)
        g = GlobalAveragePool(h)  e = HardSigmoid<alpha=0.2, beta=0.4>(g)  t = Mul(h, e)
        z = Shape(t)  i = Cast<to=6>(z)  f = Slice(i, first, one)  j = Cast<to=7>(f)
        q = Concat<axis=0>(j, rest)  r = Reshape(t, q)  p = MatMul(r, w)  o = Softmax<axis=1>(p)
        y = Identity(o)""",
        11,
        {"three": np.float32([3]), "zero": np.float32(0), "six": np.float32(6), **NORM}
        | {"first": ints(0), "one": ints(1), "rest": ints(-1), "w": (144, 3)},
    ),
    "tf2onnx": (
        "N,8,8,3",
        """n = Sub(x, mean)  t = Transpose<perm=[0,3,1,2]>(n)
        c = Conv<pads=[0,0,1,1], strides=[2,2]>(t, w)  u = Transpose<perm=[0,2,3,1]>(c)
        p = PRelu(u, slope)  r = Reshape(p, rows)  m = MatMul(r, d)  k = Reshape(m, back)
        g = ReduceMean<axes=[1,2], keepdims=0>(k)  y = Softmax(g)""",
        13,
        {"mean": (1, 1, 1, 3), "w": (4, 3, 3, 3), "slope": (4,), "d": (4, 5)}
        | {"rows": ints(-1, 4), "back": ints(-1, 4, 4, 5)},
    ),
    "keras conv1d": (
        "N,10,3",
        """u = Unsqueeze(x, one)  t = Transpose<perm=[0,3,1,2]>(u)
        c = Conv<pads=[0,1,0,2]>(t, w)  q = Squeeze(c, two)  y = GlobalMaxPool(q)""",
        15,
        {"one": ints(1), "two": ints(2), "w": (4, 3, 1, 4)},
    ),
    "attributes that became inputs": (
        "N,4,5,5",
        """p = Pad<pads=[0,1,2,0,0,0,-1,1], value=0.5>(x)  c = Clip<min=-0.5>(p)
        s = Slice<starts=[1], ends=[-1], axes=[3]>(c)  a, b = Split<axis=1, split=[2,3]>(s)
        k = Concat<axis=1>(b, a)  y = ReduceSum<axes=[2]>(k)""",
        9,
        {},
    ),
    "a batch of 1 that is squeezed away": (
        "1,4,3,3",
        "g = GlobalAveragePool(x)  s = Squeeze(g)  m = MatMul(s, w)  y = Softmax<axis=0>(m)",
        13,
        {"w": (4, 3)},
    ),
    "a batch of 1 that is moved": (
        "1,4,3,3",
        """r = Reshape(x, pairs)  t = Transpose<perm=[1,0,2]>(r)  k = Reshape(t, back)
        c = Concat<axis=0>(k, x)  y = ReduceMax<axes=[0]>(c)""",
        13,
        {"pairs": ints(2, 2, 9), "back": ints(1, 4, 3, 3)},
    ),
    "a fixed batch of 3": (
        "3,2,4",
        """r = Reshape(x, flat)  c = Concat<axis=1>(same, r)
        y = Gemm<transB=1, alpha=0.5, beta=2.0>(c, w, b)""",
        13,
        {"flat": ints(3, 8), "same": np.float32([[1, 2]] * 3), "w": (5, 10), "b": (1, 5)},
    ),
    "a mask": (
        "N,6",
        "r = Relu(x)  e = Equal(r, zero)  m = Cast<to=1>(e)  y = Where(e, m, r)",
        13,
        {"zero": np.float32(0)},
    ),
    "weights on the left": ("N,4,3", "y = MatMul(w, x)", 13, {"w": (5, 4)}),
    "quantised weights": (
        "N,4",
        "w = DequantizeLinear(q, scale)  y = MatMul(x, w)",
        13,
        {"q": np.arange(-4, 4, dtype=np.int8).reshape(4, 2), "scale": np.float32(0.1)},
    ),
    "a branch on a shape": (
        "N,4,1",
        """s = Shape(x)  g = Gather(s, two)  e = Equal(g, one)
        y = If(e)<then_branch = a () => (float[N,4] p) { p = Squeeze(x, two) },
                  else_branch = b () => (float[N,4,1] q) { q = Identity(x) }>""",
        13,
        {"one": ints(1), "two": ints(2)},
    ),
}


@pytest.mark.parametrize("name", STYLES)
def test_styles(name, tmp_path):
    shape, body, opset, weights = STYLES[name]
    assert_imports(write(tmp_path, shape, body, opset, **weights))


@pytest.mark.parametrize("seed", range(90))
def test_random_windows(seed, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.22")  # For opset 22.
    rng = np.random.default_rng(seed)
    operator, rank = ["Conv", "MaxPool", "AveragePool"][seed % 3], rng.integers(1, 3)
    kernel = rng.integers(2, 5, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 3, rank).tolist()}
    if rng.random() < 0.3:
        attributes["auto_pad"] = f'"{rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
    else:
        attributes["pads"] = rng.integers(np.tile(kernel, 2)).tolist()
        if operator != "Conv":
            attributes["ceil_mode"] = rng.integers(2)
        if operator != "AveragePool":
            attributes["dilations"] = rng.integers(1, 3, rank).tolist()
    if operator == "AveragePool":
        attributes["count_include_pad"] = rng.integers(2)
    written = ", ".join(f"{key}={value}" for key, value in attributes.items())
    inputs, weights = ("x, w", {"w": (3, 2, *kernel)}) if operator == "Conv" else ("x", {})
    shape = ",".join(map(str, ["N", 2, *rng.integers(7, 11, rank)]))
    assert_imports(write(tmp_path, shape, f"y = {operator}<{written}>({inputs})", 22, **weights))


def test_float16_computes_in_float32(tmp_path, rng):
    path = write(tmp_path, "N,3", "m = MatMul(x, w) y = Cast<to=1>(m)", kind="float16", w=(3, 2))
    x = rng.normal(size=(4, 3)).astype(np.float16)
    model = assert_imports(path, x, 2e-3)
    weight = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    assert_close(model(x).numpy(), x.astype(np.float32) @ weight.astype(np.float32), 1e-6)
    assert model.dtype == np.float32


def test_an_input_of_bytes_that_is_cast(tmp_path, rng):
    path = write(tmp_path, "N,3", "c = Cast<to=1>(x)  y = MatMul(c, w)", kind="uint8", w=(3, 2))
    assert_imports(path, rng.integers(256, size=(4, 3), dtype=np.uint8))


@pytest.mark.parametrize("shape", ["N,2,height,width", "-1,2,-1,-1"])
def test_free_sides(shape, tmp_path):
    path = write(tmp_path, shape, "y = GlobalAveragePool(x)")
    with pytest.raises(ValueError, match="--input-shape"):
        from_onnx(path)
    with pytest.raises(ValueError, match="does not fit"):
        from_onnx(path, (3, 4, 5))
    assert assert_imports(path, input_shape=(2, 4, 5)).input_shape == (2, 4, 5)


def test_nodes_out_of_order_and_unneeded(tmp_path):
    model = from_onnx(write(tmp_path, "N,2", "y = Neg(r)  z = Sin(x)  r = Relu(x)"))
    assert model(np.float32([[-1, 2]])).numpy().tolist() == [[0, -2]]


def test_choosing_the_output(tmp_path, rng):
    path = write(tmp_path, "N,3", "m = MatMul(x, w)  s = Softmax(m)  y = Identity(s)", w=(3, 2))
    x = rng.normal(size=(4, 3)).astype(np.float32)
    whole, logits, inner = (
        from_onnx(path),
        from_onnx(path, logits=True),
        from_onnx(path, output="m"),
    )
    assert whole.probabilities and not logits.probabilities
    assert_close(logits(x).numpy(), inner(x).numpy())
    assert_close(nl.Softmax(1)(logits(x)).numpy(), run_in_runtime(path, x), 1e-6)


def test_a_copy_has_its_own_weights(tmp_path):
    model = from_onnx(write(tmp_path, "N,3", "m = MatMul(x, w) y = Add(m, b)", w=(3, 2), b=(2,)))
    twin, x = copy.deepcopy(model), np.ones((1, 3), np.float32)
    twin.load_state_dict({key: 0 * array for key, array in twin.state_dict().items()})
    assert model(x).numpy().all() and not twin(x).numpy().any()


def test_on_each_device(tmp_path, rng, device):
    shape, body, opset, weights = STYLES["caffe2"]
    path = write(tmp_path, shape, body, opset, **weights)
    x = rng.normal(size=(2, 3, 9, 9)).astype(np.float32)
    found = from_onnx(path).to(device)(x).numpy()
    assert_close(found.reshape(2, -1), run_in_runtime(path, x), 1e-4)
