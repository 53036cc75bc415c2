"""`fit` with any loss: regression, several labels a sample, weights, clipping, augmentation."""

import io

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets import Dataset, batches
from nplayers.training import read_checkpoint
from tests.support.tiny import assert_same_state, images, network

X = np.random.default_rng(0).standard_normal((48, 3))
Y = X @ [[1.0, 0.5], [-2.0, 0.0], [0.0, 1.0]] + 0.3


def linear(outputs=2, seed=0):
    nl.manual_seed(seed)
    return nl.Linear(3, outputs).to(dtype=np.float64)


def quartic(outputs, targets):
    return ((outputs - targets) ** 4).mean()


@pytest.mark.parametrize(
    ("name", "task", "targets", "options"),
    [
        ("MSELoss", "regression", Y, {}),
        ("L1Loss", "regression", Y, {"reduction": "sum"}),
        ("BCEWithLogitsLoss", "multilabel", Y > 0, {}),
        ("CrossEntropyLoss", "classification", Y.argmax(1), {"weight": [1.0, 3.0]}),
        ("CrossEntropyLoss", "classification", Y.argmax(1), {"label_smoothing": 0.2}),
    ],
)
def test_fit_takes_pytorchs_steps_with_any_loss(name, task, targets, options, device):
    torch = pytest.importorskip("torch")
    ours, theirs, losses = linear(), torch.nn.Linear(3, 2).double(), []
    theirs.load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    given = {k: torch.tensor(v).double() if k == "weight" else v for k, v in options.items()}
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for batch in batches(Dataset(X, targets, task=task), 10, shuffle=True, seed=1):
        optimizer.zero_grad()
        wanted = torch.tensor(batch.labels)
        wanted = wanted if task == "classification" else wanted.double()
        loss = getattr(torch.nn, name)(**given)(theirs(torch.tensor(batch.inputs)), wanted)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        optimizer.step()
        losses.append(loss.item())
    recipe = {"epochs": 1, "batch_size": 10, "optimizer": "sgd", "lr": 0.1, "clip_grad_norm": 0.3}
    history = nl.fit(
        ours.to(device), (X, targets), loss=getattr(nl, name)(**options), seed=1, **recipe
    )
    np.testing.assert_allclose(history.step_losses, losses, rtol=1e-9)
    assert ours.trained_on.task == task


def test_a_regression_is_scored_by_its_errors(device, tmp_path, capsys):
    model = linear().to(device)
    history = nl.fit(model, (X, Y), (X, Y), loss=nl.MSELoss(), epochs=3, batch_size=10, lr=0.1)
    errors = model(X).numpy() - Y
    rmse = np.sqrt(np.mean(errors**2))
    assert history.epochs[-1].validation_rmse == pytest.approx(rmse)
    assert history.epochs[-1].validation_accuracy is None
    assert f"RMSE {rmse:.4g}" in capsys.readouterr().out
    nl.fold(model, (3,)).save(tmp_path / "model.h5")
    r2 = np.mean(1 - np.mean(errors**2, 0) / Y.var(0))
    for scored in (model, nl.load(tmp_path / "model.h5")):
        scores = nl.evaluate(scored, (X, Y), batch_size=7)
        assert scores.metrics == pytest.approx({"rmse": rmse, "mae": abs(errors).mean(), "r2": r2})
        assert scores.loss == pytest.approx(rmse**2)


def test_several_labels_are_scored_as_by_hand():
    logits = np.array([[1, 1, -1], [1, -1, -1], [-1, 1, -1], [-1, -1, -1]], np.float32)
    labels = [[1, 1, 0], [1, 1, 0], [0, 0, 0], [0, 0, 0]]
    scores = nl.evaluate(nl.Identity(), (logits, labels), 3, task="multilabel")
    assert scores.metrics == {"f1": 0.75, "macro_f1": 0.75, "accuracy": 0.5}
    np.testing.assert_array_equal(scores.class_f1, [1, 0.5, np.nan])


@pytest.mark.parametrize(
    ("targets", "loss", "task"),
    [
        (Y, quartic, "regression"),
        (Y > 0, quartic, "multilabel"),
        (Y.argmax(1), lambda out, labels: nl.cross_entropy(out, labels), "classification"),
    ],
)
def test_a_loss_of_ones_own_trains_and_resumes(targets, loss, task, tmp_path):
    options = {"loss": loss, "validation": 8, "batch_size": 10, "lr": 0.05, "seed": 0}
    straight, resumed, path = linear(), linear(seed=1), tmp_path / "checkpoint.h5"
    history = nl.fit(straight, (X, targets), epochs=4, **options)
    assert history.epochs[-1].validation_loss < history.epochs[0].validation_loss
    nl.fit(linear(), (X, targets), epochs=2, checkpoint=path, **options)
    nl.fit(resumed, (X, targets), epochs=4, checkpoint=path, resume=True, **options)
    assert_same_state(resumed, straight)
    assert read_checkpoint(path).trained_on.task == task


def test_single_targets_meet_their_own_outputs_or_are_refused():
    def run(targets, loss):
        return nl.fit(linear(1), (X, targets), loss=loss, epochs=2, seed=0).step_losses

    expected = run(Y[:, :1], nl.MSELoss())
    assert run(Y[:, 0], "mse") == run(Y[:, 0], nl.mse_loss) == expected
    assert run(Y[:, 0], lambda out, y: ((out[:, 0] - y) ** 2).mean()) == expected
    with pytest.raises(ValueError, match=r"broadcasts outputs of shape \(48, 1\)"):
        run(Y[:, 0], quartic)


def test_outputs_need_not_look_like_the_targets_of_ones_own_loss():
    def gaussian(out, y):
        return ((out[:, 0] - y) ** 2 * (-out[:, 1]).exp() + out[:, 1]).mean()

    (epoch,) = nl.fit(linear(), (X, Y[:, 0]), 8, loss=gaussian, epochs=1).epochs
    assert np.isfinite(epoch.validation_loss) and epoch.metric is None


@pytest.mark.parametrize(
    ("targets", "options", "error", "message"),
    [
        (Y[:, 0], {"loss": nl.MSELoss()}, ValueError, "equal shapes"),
        (Y[:, 0], {}, ValueError, "not a class number"),
        (Y, {"loss": nl.BCEWithLogitsLoss()}, ValueError, "from 0 to 1"),
        (Y, {"loss": "mse", "task": "classification"}, ValueError, "MSELoss is for regression"),
        (Y, {"loss": "mse", "validation": (X, Y[:, 0])}, ValueError, "targets of shape"),
        (Y, {"loss": "hinge"}, ValueError, "unknown loss"),
        (Y, {"task": "ranking"}, ValueError, "'ranking'"),
        (Y, {"loss": nl.MSELoss}, TypeError, r"MSELoss\(\)"),
        (Y, {"loss": nl.MSELoss(reduction="none")}, ValueError, "one number"),
        (Y, {"loss": lambda out, y: 1.0}, TypeError, "must return a Tensor"),
        (Y, {"loss": lambda out, y: out.detach().sum()}, ValueError, "no gradient reaches"),
        (Y, {"loss": "mse", "clip_grad_norm": 0}, ValueError, "above 0"),
    ],
)
def test_targets_and_losses_that_do_not_fit_are_refused(targets, options, error, message):
    with pytest.raises(error, match=message):
        nl.fit(linear(), (X, targets), **options)


def test_an_augmentation_of_ones_own_resumes(tmp_path):
    def darken(pixels, random):
        return pixels // random.integers(1, 4, (len(pixels), 1, 1, 1), np.uint8)

    options = {"epochs": 2, "batch_size": 20, "seed": 0, "augment": darken}
    expected, path = nl.fit(network(), images(), **options).step_losses, tmp_path / "checkpoint.h5"
    assert expected != nl.fit(network(), images(), **options | {"augment": None}).step_losses
    nl.fit(network(), images(), max_steps=4, checkpoint=path, **options)
    assert (
        nl.fit(network(), images(), checkpoint=path, resume=True, **options).step_losses == expected
    )
    with pytest.raises(TypeError, match="only uint8 is divided"):
        nl.fit(network(), images(), augment=lambda pixels, random: pixels + 0.5)


def test_min_steps_adds_epochs_that_are_not_each_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nplayers.training.loop._REPORT_EVERY_SECONDS", np.inf)
    path = tmp_path / "checkpoint.h5"
    history = nl.fit(linear(), (X, Y), loss="mse", batch_size=16, min_steps=100, checkpoint=path)
    assert (len(history.epochs), len(capsys.readouterr().out.splitlines())) == (34, 1)
    assert len(read_checkpoint(path).state["history"]["step_losses"]) == 102


def test_the_bar_counts_the_whole_run(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    nl.fit(linear(), (X, Y), loss="mse", epochs=5, batch_size=16)
    assert "0/15 [? left" in terminal.getvalue()


def test_a_loop_of_ones_own_saves_resumes_and_folds(tmp_path):
    def parts(seed):
        model = linear(seed=seed)
        optimizer = nl.Adam(model.parameters(), 0.1)
        return model, optimizer, nl.CosineAnnealingLR(optimizer, 6)

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            nl.mse_loss(model(X), Y).backward()
            optimizer.step()
            schedule.step()

    first, second, path = parts(0), parts(1), tmp_path / "own.h5"
    train(*first)
    data = Dataset(X, Y, ["height", "weight"], task="regression")
    nl.save_checkpoint(path, first[0], data, optimizer=first[1], schedule=first[2])
    nl.load_checkpoint(path, second[0], optimizer=second[1], schedule=second[2])
    program = nl.fold(nl.load_checkpoint(path), (3,))
    assert (program.classes, program.trained_on.task) == (data.classes, "regression")
    train(*first)
    train(*second)
    assert_same_state(first[0], second[0])
    with pytest.raises(ValueError, match="from save_checkpoint"):
        nl.fit(linear(), data, checkpoint=path, resume=True)
    nl.save_checkpoint(path, linear(seed=2))
    assert_same_state(nl.load_checkpoint(path), linear(seed=2))
    program.save(tmp_path / "model.h5")
    with pytest.raises(FileExistsError, match="is an artifact"):
        nl.save_checkpoint(tmp_path / "model.h5", linear())
