"""`fit` and `evaluate`: results, early stopping, pruning, and what they refuse."""

import gc
import io
import tracemalloc

import numpy as np
import pytest

from nplayers import layers
from nplayers.autograd import manual_seed
from nplayers.autograd.optim import SGD, Adam
from nplayers.autograd.schedules import CosineAnnealingLR, ReduceLROnPlateau
from nplayers.datasets import batches
from nplayers.folding import fold
from nplayers.training import evaluate, fit, load_checkpoint
from tests.support.tiny import assert_same_state, images, masked_network, network


def test_a_model_learns(device):
    model = network().to(device)
    history = fit(model, images(90), 0.2, epochs=4, batch_size=12, lr=0.02)
    assert [epoch.step for epoch in history.epochs] == [6, 12, 18, 24]
    assert history.epochs[-1].train_loss < history.epochs[0].train_loss / 2
    assert evaluate(model, images(seed=1)).accuracy > 0.9
    assert (model.training, model.device) == (False, device)


def test_fit_takes_the_steps_that_pytorch_takes(device):
    torch = pytest.importorskip("torch")
    data, nn = images(50), torch.nn
    manual_seed(0)
    ours, theirs = (
        n.Sequential(n.Conv2d(2, 3, 3), n.ReLU(), n.Flatten(), n.Linear(108, 3))
        for n in (layers, nn)
    )
    theirs.double().load_state_dict({k: torch.tensor(v) for k, v in ours.state_dict().items()})
    optimizer = torch.optim.AdamW(theirs.parameters(), weight_decay=0.1)
    schedule, losses = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 8), []
    for epoch in range(2):
        for batch in batches(data, 16, shuffle=True, seed=5, epoch=epoch, flip=True):
            optimizer.zero_grad()
            logits = theirs(torch.tensor(batch.inputs / 255))
            loss = nn.functional.cross_entropy(logits, torch.tensor(batch.labels))
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    recipe = {"optimizer": "adamw", "lr": 0.02, "weight_decay": 0.1, "schedule": "one-cycle"}
    ours.to(device, np.float64)
    history = fit(ours, data, epochs=2, batch_size=16, flip=True, seed=5, **recipe)
    np.testing.assert_allclose(history.step_losses, losses, rtol=1e-9)
    for key, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], expected, atol=1e-9)


def test_manual_seed_decides_the_run():
    first, same, other = (
        fit(network(seed), images(), epochs=1, batch_size=20).step_losses for seed in (0, 0, 1)
    )
    assert first == same != other


def test_a_last_batch_of_one_does_not_reach_batch_norm(device):
    assert len(fit(network().to(device), images(101), epochs=1, batch_size=10).step_losses) == 10


def test_float_signals_train_a_conv1d(rng):
    labels = np.arange(40) % 2
    signals = rng.normal(size=(40, 1, 12)) + 3 * labels[:, None, None] - 1.5
    manual_seed(0)
    model = layers.Sequential(layers.Conv1d(1, 2, 3), layers.Flatten(), layers.Linear(20, 2))
    fit(model, (signals, labels), epochs=5, batch_size=8, lr=0.02)
    assert evaluate(model, (signals, labels)).accuracy == 1
    assert model.dtype == np.float32


def test_early_stopping_keeps_the_best_weights(device, tmp_path):
    pixels, labels = images(seed=1)
    contrary = pixels, (labels + 1) % 3
    model, path = network().to(device), tmp_path / "checkpoint.h5"
    history = fit(model, images(), contrary, epochs=20, lr=0.05, patience=2, checkpoint=path)
    losses = [epoch.validation_loss for epoch in history.epochs]
    assert history.best_epoch == np.argmin(losses) + 1 == len(losses) - 2 < 18
    assert evaluate(model, contrary).loss == pytest.approx(min(losses))
    assert_same_state(load_checkpoint(path), model)


def test_a_plateau_halves_the_rate():
    pixels, labels = images(seed=1)
    contrary = pixels, (labels + 1) % 3
    history = fit(network(), images(), contrary, epochs=8, lr=0.04, schedule="plateau")
    assert {0.04, 0.02} <= {epoch.lr for epoch in history.epochs} <= {0.04, 0.02, 0.01, 0.005}


def test_an_optimiser_and_a_schedule_can_be_passed_in():
    named, given = network(), network()
    options = {"epochs": 2, "batch_size": 20, "seed": 0}
    fit(named, images(), optimizer="sgd", lr=0.1, schedule="cosine", **options)
    optimizer = SGD(given.parameters(), lr=0.1, momentum=0.9)
    fit(given, images(), optimizer=optimizer, schedule=CosineAnnealingLR(optimizer, 6), **options)
    assert_same_state(named, given)


def test_keep_prunes_the_smallest_weights_and_trains_again_from_the_start(device):
    options = {"epochs": 2, "batch_size": 20, "lr": 0.01, "seed": 0}
    dense, by_hand, model = (masked_network().to(device) for _ in range(3))
    fit(dense, images(), **options)
    state = by_hand.state_dict()
    for layer in "03":
        size = abs(dense.state_dict()[f"{layer}.weight"])
        state[f"{layer}.mask"] *= size > np.quantile(size, 0.8)
        state[f"{layer}.weight"] *= state[f"{layer}.mask"]
    by_hand.load_state_dict(state)
    fit(by_hand, images(), **options)
    fit(model, images(), keep=0.2, **options)
    assert_same_state(model, by_hand)
    assert [np.count_nonzero(model.state_dict()[f"{n}.weight"]) for n in "03"] == [18, 108]


def test_steps_do_not_wait_for_the_device(mock_gpu):
    def traffic(steps):
        model = network().to("cuda")
        mock_gpu.reset()
        fit(model, images(), epochs=1, batch_size=2, max_steps=steps, schedule="one-cycle")
        return mock_gpu.waits, mock_gpu.to_host

    assert traffic(4) == traffic(20)  # The first three replayed steps are checked on the host.


def test_memory_stays_flat_without_the_cycle_collector():
    used = []
    gc.disable()
    tracemalloc.start()
    try:
        watch = lambda epoch: used.append(tracemalloc.get_traced_memory()[0])  # noqa: E731
        fit(network(), images(), epochs=8, batch_size=10, on_epoch=watch)
    finally:
        tracemalloc.stop()
        gc.enable()
    # A leak grows in every epoch, whereas the test runner's own threads allocate now and then.
    assert np.median(np.diff(used[2:])) < 20_000


def test_logs_get_lines_and_only_a_terminal_gets_a_bar(silent_engine, capsys, monkeypatch):
    fit(network(), images(), epochs=2)
    out, err = capsys.readouterr()
    assert ([line[:9] for line in out.splitlines()], err) == (["epoch 1/2", "epoch 2/2"], "")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    fit(network(), images(), epochs=1, progress=False)
    assert (capsys.readouterr().out, terminal.getvalue()) == ("", "")
    fit(network(), images(), epochs=1)
    assert "step/s" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seed": -1}, "seed must be 0 or more"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"schedule": "steps"}, "unknown schedule 'steps'"),
        ({"momentum": 0.5}, "momentum is for sgd"),
        ({"patience": 2}, "needs a validation set"),
        ({"keep": 0.2}, "masked layers"),
        ({"resume": True}, "needs the checkpoint"),
        ({"validation": 60}, "cannot hold out 60"),
        ({"validation": images(shape=(2, 9, 9))}, r"shape \(2, 8, 8\)"),
        ({"train": images(0)}, "no samples"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(network(), **{"train": images()} | options)


def test_labels_that_count_from_one_are_named():
    warned = pytest.warns(UserWarning, match="no training sample has the class '0'")
    with warned, pytest.raises(ValueError, match=r"label.* 3"):
        fit(network(), (images()[0], images()[1] + 1))


def test_a_rate_is_not_silently_ignored():
    model = network()
    with pytest.raises(ValueError, match="give lr to the optimizer"):
        fit(model, images(), optimizer=Adam(model.parameters()), lr=0.1)


def test_evaluate_counts_as_by_hand(device):
    logits = np.log([[6, 2, 2], [2, 6, 2], [1, 8, 1], [1, 1, 8], [1, 8, 1]], dtype=np.float32)
    model = layers.Linear(3, 3, bias=False)
    model.load_state_dict({"weight": np.eye(3, dtype=np.float32)})
    model.to(device)
    for scored in (model, fold(model, (3,)).to(device)):
        scores = evaluate(scored, (logits, [0, 0, 1, 1, 1]), batch_size=2)
        assert scores.confusion.tolist() == [[1, 1, 0], [0, 2, 1], [0, 0, 0]]
        assert scores.accuracy == 0.6
        assert scores.loss == pytest.approx(-np.log([0.6, 0.2, 0.8, 0.1, 0.8]).mean())
        np.testing.assert_allclose(scores.class_accuracy, [1 / 2, 2 / 3, np.nan])


def test_evaluate_leaves_the_model_as_it_was():
    model = network()
    model[5].eval()
    modes, state = [module.training for module in model.modules()], model.state_dict()
    assert evaluate(model, images()).loss == evaluate(model, images()).loss
    assert [module.training for module in model.modules()] == modes
    assert_same_state(model, state)


def test_names_keep_their_numbers_where_a_class_is_missing():
    (pixels, labels), names = images(), np.array(["ant", "bee", "cow"])
    cows, model = labels == 2, network()
    named, numbered = (pixels[cows], names[labels[cows]]), (pixels[cows], labels[cows])
    history = fit(model, (pixels, names[labels]), named, epochs=1)
    expected = evaluate(model, numbered).loss
    assert history.epochs[0].validation_loss == pytest.approx(expected, rel=1e-5)
    program = fold(model, (2, 8, 8), classes=names)
    assert evaluate(program, named).loss == pytest.approx(expected, rel=1e-4)
    assert evaluate(model, (pixels, names[labels])).loss == evaluate(model, images()).loss
    assert evaluate(model, named).loss == expected
    with pytest.raises(ValueError, match="name 1 classes, but the model has 3"):
        evaluate(network(), named)


def test_an_artifact_is_not_trained():
    with pytest.raises(TypeError, match="not a Program"):
        fit(fold(network(), (2, 8, 8)), images())


def test_an_optimiser_or_a_schedule_that_could_not_work_is_refused():
    model = network()
    with pytest.raises(ValueError, match="none of this model's parameters"):
        fit(model, images(), optimizer=SGD(network().parameters()))
    optimizer = SGD(model.parameters())
    with pytest.raises(ValueError, match='mode="min"'):
        fit(model, images(), optimizer=optimizer, schedule=ReduceLROnPlateau(optimizer, "max"))
