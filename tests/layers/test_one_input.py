"""A model has one input and one output, and each way to give it more is told so."""

import numpy as np
import pytest

import nplayers as nl

X, Y = np.float32(np.arange(24).reshape(8, 3)), np.arange(8) % 2
MESSAGE = "one input and one output"


class Forked(nl.Linear):
    def forward(self, x):
        return self.pack(super().forward(x), x)


class Paired(nl.Linear):
    def forward(self, x, other):
        return super().forward(x + other)


@pytest.mark.parametrize("inputs", [(X, X), (X, X[:, :2]), {"a": X, "b": X}])
def test_several_inputs(inputs):
    model = nl.Linear(3, 2)
    program = nl.fold(model, (3,))
    for call in (
        model,
        program,
        lambda x: nl.fit(model, (x, Y)),
        lambda x: nl.fit(model, (X, x), loss="mse"),
        lambda x: nl.fit(model, (X, Y), (x, Y)),
        lambda x: nl.evaluate(program, (x, Y)),
    ):
        with pytest.raises(TypeError, match=MESSAGE):
            call(inputs)


@pytest.mark.parametrize("pack", [lambda *p: p, lambda *p: list(p), lambda a, b: {"a": a, "b": b}])
def test_several_outputs(pack):
    model = Forked(3, 2)
    model.pack = pack
    for call in (
        lambda: nl.fit(model, (X, Y), progress=False),
        lambda: nl.fit(model, (X, Y), loss=lambda outputs, _: outputs[0].sum(), progress=False),
        lambda: nl.evaluate(model, (X, Y)),
        lambda: nl.fold(model, (3,)),
        lambda: nl.Sequential(model, nl.ReLU())(X),
    ):
        with pytest.raises(TypeError, match=MESSAGE):
            call()


def test_a_forward_of_two_arguments():
    model = Paired(3, 2)
    for call in (
        lambda: nl.fit(model, (X, X, Y)),
        lambda: nl.fit(model, (X, Y), progress=False),
        lambda: nl.evaluate(model, (X, Y)),
        lambda: nl.fold(model, (3,)),
        lambda: nl.fold(model, [(3,), (3,)]),
    ):
        with pytest.raises(TypeError, match=MESSAGE):
            call()


def test_cuda_and_cpu_move_a_model(mock_gpu):
    model = nl.Linear(3, 2)
    assert (model.cuda().device, model.cpu().device) == ("cuda", "cpu")


def test_a_tuple_of_samples_is_one_input_and_a_list_of_batches_is_not():
    program = nl.fold(nl.Linear(3, 2), (3,))
    assert nl.evaluate(program, (tuple(X), tuple(Y))).loss == nl.evaluate(program, (X, Y)).loss
    np.testing.assert_array_equal(program(tuple(X)), program(X))
    with pytest.raises(TypeError, match=MESSAGE):
        nl.evaluate(program, ([X, X], Y))


def test_a_recurrent_layer_whose_state_was_not_dropped():
    with pytest.raises(TypeError, match=f"{MESSAGE}, and GRU returned a tuple"):
        nl.fit(nl.GRU(3, 4, batch_first=True), (X[:, None], Y), progress=False)
