"""Logits or probabilities: one answer for training, scores, predictions and exports."""

import numpy as np
import pytest
from scipy import special

import nplayers as nl
from nplayers import functional as F
from nplayers.autograd import record
from nplayers.training.metrics.scores import baseline


class Ending(nl.Module):
    def __init__(self, outputs, ending):
        nl.manual_seed(0)
        self.head, self._ending = nl.Linear(2, outputs), ending

    def forward(self, x):
        return self._ending(self.head(x))


def untraceable_sigmoid(z):
    y = special.expit(z.data)
    return record(y, [z], lambda g: [g * y * (1 - y)])


def untraceable_identity(z):
    return record(np.array(z.data), [z], lambda g: [g])


SIGMOIDS = {
    "layer": nl.Sigmoid(),
    "method": lambda z: z.sigmoid(),
    "exponential": lambda z: 1 / (1 + (-z).exp()),
    "tanh": lambda z: 0.5 * (z / 2).tanh() + 0.5,
    "reshaped": lambda z: z.unsqueeze(2).sigmoid().flatten(1),
}
SOFTMAXES = {
    "layer": nl.Softmax(1),
    "of a logarithm": lambda z: F.log_softmax(z, 1).exp(),
    "by hand": lambda z: z.exp() / z.exp().sum(1, keepdims=True),
    "clipped": lambda z: F.softmax(z, 1).clip(1e-30, 1),
    "logarithm": nl.LogSoftmax(1),
}
X = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)


def trained(outputs, ending, targets, **options):
    model = Ending(outputs, ending)
    history = nl.fit(model, (X, targets), epochs=20, lr=0.05, seed=0, progress=False, **options)
    return model, history.step_losses


def shares(model, names):
    found = nl.fold(model, (2,)).predict(X)
    return np.array([[each.probabilities[name] for name in names] for each in found])


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("ending", SIGMOIDS)
def test_a_final_sigmoid_is_applied_once(ending, outputs):
    targets = X[:, :outputs] > 0
    plain, expected = trained(outputs, nl.Identity(), targets, task="multilabel")
    model, losses = trained(outputs, SIGMOIDS[ending], targets, task="multilabel")
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for scored in (model, nl.fold(model, (2,))):
        scores, reference = nl.evaluate(scored, (X, targets)), nl.evaluate(plain, (X, targets))
        assert (scores.f1, scores.loss) == pytest.approx((reference.f1, reference.loss), 1e-4)
    np.testing.assert_allclose(shares(model, "01"[:outputs]), model(X).numpy(), atol=1e-6)


@pytest.mark.parametrize("ending", SOFTMAXES)
def test_a_final_softmax_is_applied_once(ending):
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    plain, expected = trained(3, nl.Identity(), labels)
    model, losses = trained(3, SOFTMAXES[ending], labels)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for scored in (model, nl.fold(model, (2,))):
        loss = nl.evaluate(scored, (X, labels)).loss
        assert loss == pytest.approx(nl.evaluate(plain, (X, labels)).loss, 1e-4)
    np.testing.assert_allclose(
        shares(model, "012"), special.softmax(plain(X).numpy(), 1), atol=1e-4
    )


@pytest.mark.parametrize("ending", [untraceable_sigmoid, untraceable_identity])
def test_a_model_that_cannot_be_traced_is_told_by_its_outputs(ending):
    targets = X[:, :1] > 0
    _, expected = trained(1, nl.Identity(), targets, loss="bce")
    np.testing.assert_allclose(trained(1, ending, targets, loss="bce")[1], expected, rtol=1e-4)


def test_logits_that_happen_to_lie_between_0_and_1_are_still_logits():
    model = nl.Sequential(nl.Linear(2, 3), nl.Sigmoid(), nl.Linear(3, 1))
    model[2].load_state_dict({"weight": np.full((1, 3), 0.1), "bias": np.full(1, 0.3)})
    assert nl.fold(model, (2,)).trained_on.outputs == "logits"


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z,
        lambda z: z.sigmoid(),
        lambda z: z.sigmoid()[:, 0],
        lambda z: nl.cat([1 - z.sigmoid(), z.sigmoid()], 1),
        lambda z: nl.cat([(-z).sigmoid(), z.sigmoid()], 1),
        lambda z: z.sigmoid() @ np.float32([[-1, 1]]) + np.float32([1, 0]),
    ],
)
def test_one_score_stands_for_two_classes(ending, tmp_path):
    _, expected = trained(1, nl.Identity(), X[:, :1] > 0, loss="bce")
    names = np.where(X[:, 0] > 0, "yes", "no")
    model, losses = trained(1, ending, names)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    nl.fold(model, (2,)).save(tmp_path / "model.h5")
    program, yes = nl.load(tmp_path / "model.h5"), special.expit(model.head(X).numpy()[:, 0])
    assert [each.probabilities["yes"] for each in program.predict(X)] == pytest.approx(
        yes, abs=1e-6
    )
    assert nl.evaluate(program, (X, names)).accuracy == np.mean((yes > 0.5) == (names == "yes"))


def test_two_names_can_be_given_to_one_label():
    model, _ = trained(1, nl.Sigmoid(), X[:, :1] > 0, loss="bce")
    [(label, probabilities)] = nl.fold(model, (2,), classes=["no", "yes"]).predict(X[0])
    yes = model(X[:1]).item()
    assert probabilities == pytest.approx({"no": 1 - yes, "yes": yes}, abs=1e-6)
    assert label == ("yes" if yes > 0.5 else "no")


def test_a_loss_of_ones_own_gets_the_outputs_as_they_are():
    def brier(outputs, targets):
        return ((outputs - targets) ** 2).mean()

    model, targets = Ending(2, nl.Sigmoid()), X > 0
    scores, p = nl.evaluate(model, (X, targets), loss=brier), model(X).numpy()
    assert scores.loss == pytest.approx(np.mean((p - targets) ** 2), 1e-5)
    assert scores.accuracy == np.mean(((p > 0.5) == targets).all(1))


@pytest.mark.parametrize(
    ("outputs", "ending", "options", "words"),
    [
        (
            1,
            nl.Sigmoid(),
            {"loss": "bce"},
            "probability for each label, which applies if it is above 0.5",
        ),
        (
            1,
            nl.Identity(),
            {"loss": "bce"},
            "logit for each label, which applies if it is above 0.",
        ),
        (1, nl.Sigmoid(), {}, "the second class's probability"),
        (2, nl.Softmax(1), {}, "one probability for each class"),
        (2, nl.Identity(), {}, "one logit for each class"),
    ],
)
def test_the_exports_say_what_the_outputs_are(outputs, ending, options, words, tmp_path):
    program = nl.fold(trained(outputs, ending, X[:, 0] > 0, **options)[0], (2,))
    nl.export.to_c(program, tmp_path / "net.c")
    assert words in (tmp_path / "net.h").read_text().replace("\n *", "")
    onnx = pytest.importorskip("onnx")
    nl.export.to_onnx(program, tmp_path / "net.onnx")
    assert words in onnx.load(tmp_path / "net.onnx").doc_string


def deep(activation, depth):
    nl.manual_seed(0)
    pairs = [layer for _ in range(depth) for layer in (nl.Linear(2, 2), activation())]
    return nl.Sequential(*pairs, nl.Linear(2, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "cause"), [(deep(nl.Sigmoid, 24), "fewer layers"), (deep(nl.ReSPro, 120), "Rescale")]
)
def test_a_finished_run_whose_outputs_ignore_the_input_raises(model, cause, tmp_path):
    options = {"epochs": 2, "checkpoint": tmp_path / "checkpoint.h5", "resume": True}
    nl.fit(model, (X, X[:, 0] > 0), max_steps=1, **options)
    with pytest.raises(FloatingPointError, match=f"ignore its input.*{cause}"):
        nl.fit(model, (X, X[:, 0] > 0), **options)
    assert len(nl.training.read_checkpoint(options["checkpoint"]).state["history"]["epochs"]) == 2


@pytest.mark.parametrize("ending", [nl.Identity(), nl.Softmax(1)])
def test_a_weak_model_that_picks_one_class_is_no_such_case(ending):
    model = Ending(2, ending)
    model.head.bias.data[0] = 30
    nl.fit(model, (X, X[:, 0] > 0), epochs=1)
    assert nl.evaluate(model, (X, X[:, 0] > 0)).class_accuracy.tolist() == [1, 0]


def test_the_baseline_is_the_best_constant_answer(rng):
    assert baseline(nl.datasets.Dataset(X[:5], [0, 1, 1, 1, 2])) == 0.6
    assert baseline(nl.datasets.Dataset(X, X[:, 0], task="regression")) == pytest.approx(
        X[:, 0].std()
    )
    labels = rng.random((64, 3)) < [0.1, 0.7, 0.45]
    answers = [np.array(bits, bool) for bits in np.ndindex(2, 2, 2)]
    best = max(2 * (labels & a).sum() / (labels.sum() + 64 * a.sum()) for a in answers)
    assert baseline(nl.datasets.Dataset(X, labels, task="multilabel")) == pytest.approx(best)


@pytest.mark.parametrize(
    ("ending", "targets", "task"),
    [(F.sigmoid, X > 0, "multilabel"), (nl.Softmax(1), X[:, 0] > 0, "classification")],
)
def test_a_forward_that_gives_probabilities_only_in_evaluation(ending, targets, task):
    plain, expected = trained(2, nl.Identity(), targets, task=task)
    model = Ending(2, lambda z: z if model.training else ending(z))
    options = {"epochs": 20, "lr": 0.05, "seed": 0, "task": task, "progress": False}
    assert nl.fit(model, (X, targets), **options).step_losses == pytest.approx(expected, 1e-5)
    losses = [nl.evaluate(each, (X, targets)).loss for each in (model, plain)]
    assert losses[0] == pytest.approx(losses[1], 1e-4)


def test_classes_that_a_matrix_merges_after_the_softmax_are_probabilities():
    model = Ending(3, lambda z: F.softmax(z, 1) @ np.float32([[1, 0], [1, 0], [0, 1]]))
    np.testing.assert_allclose(shares(model, "01"), model(X).numpy(), atol=1e-6)
