"""Every public layer, function, `Tensor` method and loss equals NumPy in C, and can be replayed."""

import math
import re

import numpy as np
import pytest

import nplayers as nl
from nplayers import functional
from nplayers.datasets import Dataset
from tests.support.replaying import replayed

ROW, SIGNAL, IMAGE, VOLUME = (6,), (4, 12), (4, 6, 6), (4, 3, 4, 4)

# Each is one or more layers, for samples of that shape. A `!` marks what calls back into NumPy.
LAYERS = {
    ROW: """
        Linear(6, 5), BinaryLinear(5, 7), MaskedLinear(7, 3), BatchNorm1d(3, momentum=None)
        Activation("mish"), GELU("tanh"), GELU(), Hardsigmoid(), Hardswish(), SiLU(inplace=True)
        Sigmoid(), Tanh(), Softmax(), LogSoftmax(), Identity(), Unflatten(1, (2, 3)), Flatten()
        Hardtanh(), Sign(), Dropout(0.3), LayerNorm(6), Normalize(1, 2)
        ! Parallel(Identity(), Sequential(Sign(), ReLU(), Embedding(2, 1), Flatten()))
        adapted(TableEncoder(6, 3, 4)), DenseEnsemble(18, 5, 8, 2, 3)
    """,
    SIGNAL: """
        Conv1d(4, 2, 3, padding="same"), ConvTranspose1d(2, 6, 3, 2), ZeroPad1d(1), BatchNorm(6)
        AvgPool1d(2), MaxPool1d(2, 1), AdaptiveAvgPool1d(3), AdaptiveMaxPool1d(2)
        Conv1d(4, 6, 3, 3, dilation=2, groups=2), GroupNorm(2, 6), Softmax(2)
        GRU(12, 5, batch_first=True)
        LSTM(12, 5, batch_first=True)
    """,
    IMAGE: """
        Conv2d(4, 16, 3, padding=1), BatchNorm2d(16), ReLU(), Conv2d(16, 16, 3), Dropout2d(0.3)
        BatchNorm2d(4), PReLU(4), BatchNorm2d(4, affine=False), LeakyReLU(), PReLU(), ReLU6()
        Conv2d(4, 16, 1, 2), Conv2d(16, 16, 3, 2, 1, groups=16), ConvTranspose2d(16, 3, 2, 2)
        Conv2d(4, 16, 4, 4, groups=2), Conv2d(16, 16, 5, padding=2, groups=16)
        BinaryConv2d(4, 5, 3, padding=1, padding_mode="reflect"), MaskedConv2d(5, 2, 2)
        Whitening2d(4, padding="same"), ZeroPad2d((1, -1, 0, 2)), MaxPool2d(2), AvgPool2d(2, 1)
        Upsample(scale_factor=2), AdaptiveMaxPool2d(5), AdaptiveAvgPool2d((3, 1))
        Residual(Conv2d(4, 4, 1), BatchNorm2d(4)), ReLU(), Parallel(Tanh(), Conv2d(4, 4, 1))
        ConformalLayers(Conv2d(4, 3, 3), ReSPro(), AvgPool2d(2), ReSPro(2.0), Rescale()), Rescale()
        ToNeurons(), TensorConv2d(1, 2, 3, (4, 1), (2, 3), bias=True), TensorMaxPool2d(2)
        ! Conv2d(4, 3, 3), ReSPro()
        ! Sequential(*[Sequential(Conv2d(4, 4, 1, bias=False), ReSPro())] * 18, Rescale())
        ! Conv2d(4, 3, 3, algorithm="toeplitz"), AvgPool2d(2, algorithm="toeplitz")
    """,
    VOLUME: """
        BatchNorm3d(4), ZeroPad3d(1)
        ! Conv3d(4, 3, 2), ConvTranspose3d(3, 2, 2, 2), MaxPool3d(2), AvgPool3d(2, 1)
        ! AdaptiveAvgPool3d(3), AdaptiveMaxPool3d(2)
    """,
    (1, 64): """
        ! Spectrogram(16)
        ! LogMel(800, 16, n_mels=4)
    """,
}

# Each is one or more results from x. `p(*shape)` is a parameter, and `b` a buffer.
EXPRESSIONS = {
    ROW: """
        x + p(6), 1 - x, x - p(1), -x, x * x, 2 * x, x / (p(6).abs() + 1), 1 / (x * x + 1)
        x**2, x.abs().sqrt(), (x * x + 1).pow(p(6)), 2**x, (x * x + 1) ** -1.3
        x.exp(), (x * x + 1).log(), x.tanh(), x.sigmoid(), x.erf(), x.clip(-1, 1), x.clamp(0)
        x * ((x > 0) & (x <= 1) | ~(x != b(6))), x * (x < 0).float() + (x >= 1) - (x == 0)
        x.double().to(dtype=np.float32).cpu(), x.clone() * x.detach(), x.T.contiguous().T
        where(x > 0, x, p(6)), maximum(x, p(6)), minimum(x, 0.5), stack([x, x * 2], 1)
        x @ p(6, 3), x @ p(6), (p(3, 6) @ x.T).T, linear(x, p(2, 6), p(2))
        relu(x), relu6(x), hardtanh(x), leaky_relu(x), prelu(x, p(6)), elu(x), softplus(x, 2)
        sigmoid(x), tanh(x), silu(x), gelu(x), mish(x), hardsigmoid(x), hardswish(x)
        elementwise(x, "sin"), softmax(x), log_softmax(x), dropout(x), layer_norm(x, 6, p(6))
        changed_in_place(x * 1)
        ! x[:, [0, 3, 3]], x.max(1).values, x.min(1).indices * x[:, 0], x.argmax(1).long() * x[:, 0]
        ! embedding((x > 0).float() + 1, p(3, 2), 1) * x[..., None]
        ! einsum("ni,ij,nj->nj", x, p(6, 6), x)
    """,
    SIGNAL: """
        x.sum(1), x.mean((1, 2)), x.amax(2), x.amin(1), x.var(2), x - x.mean(0), x * x.max()
        x.permute(0, 2, 1).reshape(-1, 48), x.transpose(1, 2).flatten(1), x.view(-1, 2, 24)
        x[:, :1].expand(-1, 3, -1), x[:, :1].expand_as(x), x.unsqueeze(1).squeeze(1), x[:, 1, ::-2]
        cat(x.split(5, 2)[::-1], 2), x.chunk(2, 1)[1], softmax(x @ x.swapaxes(1, 2), -1) @ x
        conv1d(x, p(3, 4, 3)), conv_transpose1d(x, p(4, 2, 3)), avg_pool1d(x, 3), max_pool1d(x, 3)
        adaptive_avg_pool1d(x, 5), adaptive_max_pool1d(x, 5), interpolate(x, 7, mode="linear")
    """,
    IMAGE: """
        conv2d(x, p(3, 4, 3, 3), p(3)), conv_transpose2d(x, p(4, 2, 3, 3)), dropout2d(x)
        avg_pool2d(x, 2), max_pool2d(x, 2), adaptive_avg_pool2d(x, 4), adaptive_max_pool2d(x, 1)
        pad(x, (1, 2), value=3), pad(x, (2, 1, 1, 0), "circular"), group_norm(x, 2, p(4), p(4))
        batch_norm(x, b(4), b(4), p(4), p(4), True), batch_norm(x, b(4), b(4))
        relu(normed(x)), relu6(x + normed(x), True), normed(x) + normed(x * x), normed(x) + 1
    """,
    VOLUME: """
        ! conv3d(x, p(2, 4, 1, 2, 2)), conv_transpose3d(x, p(4, 2, 1, 2, 2)), avg_pool3d(x, 2)
        ! max_pool3d(x, 2), adaptive_avg_pool3d(x, 2), adaptive_max_pool3d(x, 2)
    """,
    (1, 64): "x * SoundAugmentation()(x.detach())",
}

# Each is a loss of outputs y of this shape, for labels or for numbers t.
LOSSES = {
    ("labels", (5,)): """
        CrossEntropyLoss()(y, t)
        cross_entropy(y, t, [1, 2, 3, 0, 1], ignore_index=2, label_smoothing=0.2)
        cross_entropy(y, t, reduction="none").amax() + cross_entropy(y, t, reduction="sum")
    """,
    ("numbers", (5,)): """
        MSELoss()(y, t) + L1Loss()(y, t) + mse_loss(y, t, "sum") + l1_loss(y, t, "none").mean()
        BCEWithLogitsLoss(pos_weight=[1, 2, 3, 4, 5])(y, t) + cross_entropy(y, t)
        binary_cross_entropy_with_logits(y, t, [1, 2, 3, 4, 5])
    """,
    ("labels", (5, 3, 2)): """
        cross_entropy(y, np.broadcast_to(t[:, None, None], (len(t), 3, 2)), ignore_index=0)
    """,
}

NOT_OPERATIONS = """
    Buffer Module from_config init_identity lower training_step
    backward cuda data device dtype grad is_leaf item ndim numpy requires_grad requires_grad_
    shape size symbolic
"""


def lines(table):
    return [(key, line.strip()) for key, text in table.items() for line in text.strip().split("\n")]


def adapted(encoder):
    encoder.adapt(np.random.default_rng(0).integers(-1, 3, (40, 6)).astype("f"), categorical=[1])
    return encoder


def changed_in_place(x):
    x[:, 1] = 0
    x[:, 2:4] *= x[:, 4:]
    x += 1
    return x


def evaluated(line, **names):
    public = {name: getattr(nl.layers, name) for name in nl.layers.__all__} | vars(functional)
    return eval(line.removeprefix("! "), globals() | public | {"einsum": nl.einsum} | names)


class Case(nl.Module):
    """A line of the tables, after a factor so that the gradient for its input is needed too."""

    def __init__(self, shape, line):
        nl.manual_seed(0)
        self.line, self.factors = line, nl.Parameter(np.ones(shape, np.float32))
        self.arrays, self.body = [], None
        if line.removeprefix("! ")[0].isupper() or "adapted" in line:
            self.body = nl.Sequential(*evaluated(f"[{line.removeprefix('! ')}]"))
        self(np.ones((2, *shape), np.float32))

    def forward(self, x):
        x, places = x * self.factors, iter(range(99))

        def own(kind, *shape):
            if (place := next(places)) == len(self.arrays):
                values = np.random.default_rng(place).uniform(0.5, 1.5, shape)
                self.arrays.append(kind(values.astype(np.float32)))
            return self.arrays[place]

        names = {"p": lambda *s: own(nl.Parameter, *s), "b": lambda *s: own(nl.Buffer, *s)}
        names["normed"] = lambda x: functional.batch_norm(x, None, None, training=True)
        results = self.body(x) if self.body else evaluated(self.line, x=x, **names)
        results = results if isinstance(results, tuple) else [results]
        results = results[:1] if self.body else results  # A recurrent layer also gives its state.
        return nl.cat([each.reshape(len(x), -1) for each in results], 1)


def assert_close(found, wanted):
    for ours, numpys in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (numpys.shape, numpys.dtype)
        np.testing.assert_allclose(ours, numpys, 0, 1e-4 * max(abs(numpys).max(), 1))


@pytest.mark.parametrize(("shape", "line"), lines(LAYERS) + lines(EXPRESSIONS), ids=str)
def test_an_operation(both, shape, line):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, *shape)).astype(np.float32)

    def passes():
        model = Case(shape, line)
        with nl.layers.training_step(0, 0):
            y = model(x)
            y.backward(np.cos(np.arange(y.size)).reshape(y.shape))
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        return [y.data, *gradients, *model.state_dict().values()]

    found, wanted = both(passes)
    assert_close(found, wanted)
    nl.set_engine("c")
    data = Dataset(x, rng.normal(size=found[0].shape).astype(np.float32), task="regression")
    callbacks = replayed(lambda: Case(shape, line), data, batch_size=2, epochs=2)
    assert bool(callbacks) == line.startswith("!"), callbacks


@pytest.mark.parametrize(("targets", "line"), lines(LOSSES), ids=str)
def test_a_loss(both, targets, line):
    rng, (kind, shape) = np.random.default_rng(0), targets
    x = rng.normal(size=(16, math.prod(shape))).astype(np.float32)
    t = rng.integers(5, size=16) if kind == "labels" else rng.random(x.shape, "f")

    def passes():
        y = nl.Tensor(x.reshape(16, *shape), requires_grad=True)
        loss = evaluated(line, y=y, t=t)
        (3 * loss).backward()
        return loss.data, y.grad

    assert_close(*both(passes))
    nl.set_engine("c")
    data = Dataset(x, t, task="classification" if kind == "labels" else "regression")

    def model():
        return nl.Sequential(nl.Linear(x.shape[1], x.shape[1]), nl.Unflatten(1, shape))

    assert replayed(model, data, loss=lambda y, t: evaluated(line, y=y, t=t), epochs=3) == []


def test_the_tables_use_every_public_name():
    text = " ".join([*LAYERS.values(), *EXPRESSIONS.values(), *LOSSES.values(), NOT_OPERATIONS])
    methods = [name for name in dir(nl.Tensor) if not name.startswith("_")]
    wanted = {*nl.layers.__all__, *functional.__all__, *methods} - {"Masked"}
    assert not wanted - set(re.findall(r"\w+", text))
