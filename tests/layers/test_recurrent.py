"""`GRU` and `LSTM` give PyTorch's results and gradients, and refuse what it would."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.kernels import engine
from nplayers.kernels.recurrent import Cell, Weights
from nplayers.layers.recurrent import recur
from tests.support.checks import LAYOUTS, TOLERANCE, assert_close, laid_out
from tests.support.replaying import replayed
from tests.support.sequences import FEATURES, STYLES, sequence_model

KINDS = ("GRU", "LSTM")


def flat(result):
    output, state = result
    return [output, *(state if isinstance(state, tuple) else [state])]


def compare_with_pytorch(seed, dtype, device="cpu"):
    torch = pytest.importorskip("torch")
    rng, kind = np.random.default_rng(seed), KINDS[seed % 2]
    count, steps = int(rng.choice([1, 3, 8, 13, 70, 150])), int(rng.choice([1, 2, 7, 30]))
    sizes = int(rng.choice([1, 6, 17, 40])), int(rng.choice([1, 5, 16, 20, 33]))
    options = {name: bool(rng.random() < 0.6) for name in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = int(rng.integers(1, 4))
    nl.manual_seed(seed)
    ours, theirs = getattr(nl, kind)(*sizes, **options), getattr(torch.nn, kind)(*sizes, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.double().load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    ours.to(device, dtype)

    batch = [count] if rng.random() < 0.85 else []
    shapes = [(*batch, steps, sizes[0]) if options["batch_first"] else (steps, *batch, sizes[0])]
    if rng.random() < 0.5:
        layers = options["num_layers"] * (1 + options["bidirectional"])
        shapes += [(layers, *batch, sizes[1])] * (1 + (kind == "LSTM"))
    arrays, layout = (
        [rng.standard_normal(shape).astype(dtype) for shape in shapes],
        rng.choice(LAYOUTS),
    )
    to_input = bool(rng.random() < 0.7)

    def run(layer, leaves, tensor):
        x, *state = leaves
        given = (tuple(state) if kind == "LSTM" else state[0]) if state else None
        results, draws = flat(layer(x.requires_grad_(to_input), hx=given)), np.random.default_rng(0)
        sum(
            (y * tensor(draws.standard_normal(y.shape).astype(dtype))).sum() for y in results
        ).backward()
        learnt = [*leaves[not to_input :], *layer.parameters()]
        return [y.detach().numpy() for y in results] + [each.grad for each in learnt]

    leaves = [nl.Tensor(laid_out(each, layout, device), True) for each in arrays]
    found = run(ours, leaves, lambda array: nl.Tensor(to_device(array, device)))
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    for own, expected in zip(found, run(theirs, leaves, torch.tensor), strict=True):
        assert own.dtype == dtype
        assert_close(own, np.asarray(expected), TOLERANCE[dtype])


@pytest.mark.parametrize("seed", range(24))
def test_results_and_gradients_are_pytorchs(seed, each_engine):
    compare_with_pytorch(seed, np.float32)


@pytest.mark.parametrize("seed", range(24, 30))
def test_on_each_device_in_float64(seed, device):
    compare_with_pytorch(seed, np.float64, device)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("kind", ["gru", "gru_reset_first", "lstm"])
def test_the_gradients_of_onnxs_cells_are_finite_differences(kind, activation, rng):
    cell = Cell(kind, activation == "relu", activation)
    rows = 2 * cell.gates
    shapes = [(2, 3, 2), (2, 2), (rows, 2), (rows, 2), (rows,), (rows,)]
    shapes += [(2, 2), (3, 2)] * (kind == "lstm")

    def run(x, h, weight_ih, weight_hh, bias_ih, bias_hh, c=None, peephole=None):
        return recur(x, h, c, Weights(weight_ih, weight_hh, bias_ih, bias_hh, peephole), cell)

    assert nl.gradcheck(run, *map(rng.standard_normal, shapes))


@pytest.mark.parametrize("kind", KINDS)
def test_c_does_not_depend_on_the_threads_and_numpy_can_finish_its_pass(kind, c_engine, rng):
    layer, x = getattr(nl, kind)(5, 20), rng.standard_normal((9, 37, 5), np.float32)
    threads, found = nl.get_num_threads(), []
    try:
        for count, backward in (1, "c"), (3, "c"), (1, "numpy"):
            nl.set_num_threads(count)
            engine.set_engine("c")
            loss = (layer(x)[0] ** 2).sum()
            engine.set_engine(backward)
            found.append(
                np.concatenate([g.ravel() for g in nl.autograd.grad(loss, layer.parameters())])
            )
    finally:
        nl.set_num_threads(threads)
    np.testing.assert_array_equal(found[0], found[1])
    assert_close(found[0], found[2], 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_huge_inputs_saturate_and_nan_stays_in_its_sample(kind, each_engine):
    torch = pytest.importorskip("torch")
    theirs, ours = getattr(torch.nn, kind)(1, 4), getattr(nl, kind)(1, 4)
    theirs.load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    x = np.tile(np.float32([1e30, -1e30, np.nan, 0.5])[:, None], (3, 1, 1))
    expected = theirs.double()(torch.tensor(x).double())[0].detach().numpy()
    np.testing.assert_allclose(ours(x)[0].numpy(), expected, atol=1e-6)


def test_dropout_acts_between_layers_and_only_in_training(rng):
    x = rng.standard_normal((4, 3, 2), np.float32)
    both, last = nl.GRU(2, 5, num_layers=2, dropout=1.0), nl.GRU(5, 5)
    last.load_state_dict(
        {k.replace("l1", "l0"): v for k, v in both.state_dict().items() if "l1" in k}
    )
    output, h = both(x)
    assert_close(output.numpy(), last(np.zeros((4, 3, 5), np.float32))[0].numpy(), 1e-6)
    assert_close(h.numpy()[0], both.eval()(x)[1].numpy()[0], 1e-6)
    both.dropout = 0
    assert_close(both(x)[0].numpy(), both.train()(x)[0].numpy(), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_the_output_in_place_leaves_the_final_state(kind):
    output, *states = flat(getattr(nl, kind)(2, 3, batch_first=True)(np.ones((2, 4, 2))))
    output *= 0
    assert all(each.numpy().all() for each in states)


def test_an_empty_batch_and_a_frozen_layer(each_engine):
    layer = nl.LSTM(2, 3, batch_first=True)
    output, (h, _) = layer(np.zeros((0, 4, 2), np.float32))
    assert (output.shape, h.shape) == ((0, 4, 3), (1, 0, 3))
    output.sum().backward()
    assert not layer.weight_hh_l0.grad.any()
    assert not layer.requires_grad_(False)(np.ones((1, 4, 2)))[0].requires_grad


def test_a_layer_is_built_again_from_its_config():
    layer = nl.LSTM(2, 3, 2, False, True, 0.25, True)
    assert repr(nl.from_config(layer.config())) == repr(layer)
    assert "bias=False" in repr(layer)
    with pytest.raises(AttributeError, match="bias cannot become True"):
        layer.bias = True


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nl.LSTM(2, 3, proj_size=2), "proj_size is not supported"),
        (lambda: nl.GRU(2, 3, dropout=2), "dropout must be from 0 to 1"),
        (lambda: nl.GRU(2, 0), "hidden_size"),
        (lambda: nl.GRU(2, 3, batch_first=True)(np.ones((4, 2, 9))), "swap the last two axes"),
        (lambda: nl.GRU(2, 3)(np.ones((0, 4, 2))), "at least one step"),
        (lambda: nl.GRU(2, 3)(np.ones((1, 1, 4, 2))), r"expects \(steps, N, 2\)"),
        (lambda: nl.GRU(2, 3)(np.ones((5, 4, 2)), np.ones((4, 1, 3))), r"expects \(1, 4, 3\)"),
        (lambda: nl.GRU(2, 3)(np.ones((5, 2)), (np.ones((1, 3)),) * 2), "one tensor"),
        (lambda: nl.LSTM(2, 3)(np.ones((5, 2)), np.ones((2, 3))), "a pair"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_run_is_the_tapes_and_calls_no_python(kind, style, compiler):
    assert replayed(lambda: sequence_model(kind, style), (7, FEATURES), epochs=4) == []
