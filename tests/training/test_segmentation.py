"""A class for each pixel or step: training on masks, IoU, and shipping the model."""

import json

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.datasets import Dataset, batches
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.replaying import replayed
from tests.support.segmentation import CLASSES, scenes, u_net

QUIET = {"seed": 0, "progress": False}


@pytest.fixture(scope="module")
def trained():
    nl.manual_seed(0)
    model, data = u_net(), Dataset(*scenes(160), CLASSES)
    options = {"epochs": 8, "batch_size": 16, "lr": 0.02, "crop": 2, "flip": True}
    return model, nl.fit(model, data, 0.1, **options, **QUIET)


def test_a_u_net_has_pytorchs_loss_and_gradients(each_engine):
    torch = pytest.importorskip("torch")
    ours, theirs = u_net(), u_net(torch.nn, torch.cat, torch.nn.functional.max_pool2d)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    (images, masks), weight = scenes(4), np.float32([0.2, 1, 3])
    x, masks[:, :2] = np.float32(images / 255), 255
    loss = nl.cross_entropy(ours(x), masks, weight, ignore_index=255)
    given = theirs(torch.tensor(x)), torch.tensor(masks).long(), torch.tensor(weight)
    expected = torch.nn.functional.cross_entropy(*given, ignore_index=255)
    for each in loss, expected:
        each.backward()
    assert loss.item() == pytest.approx(expected.item(), 1e-5)
    for own, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(own.grad, twin.grad.numpy(), 2e-3)


def test_it_learns_and_is_scored_as_scikit_learn_scores(trained):
    metrics = pytest.importorskip("sklearn.metrics")
    (model, history), (images, masks) = trained, scenes(40, seed=1)
    assert history.epochs[-1].metric[0] == "iou" and history.epochs[-1].validation_iou > 0.85
    masks[::2, :5] = 255
    scores = nl.evaluate(model, (images, masks), 16, loss=nl.CrossEntropyLoss(ignore_index=255))
    logits = model(np.float32(images / 255))
    pair = masks[masks != 255], logits.data.argmax(1)[masks != 255]
    assert_close(scores.class_iou, metrics.jaccard_score(*pair, average=None))
    assert scores.iou == pytest.approx(metrics.jaccard_score(*pair, average="macro"))
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(*pair))
    assert scores.loss == pytest.approx(nl.cross_entropy(logits, masks, ignore_index=255).item())
    assert 0.8 < scores.interval[0] < scores.iou < scores.interval[1] < 1


def test_it_ships(trained, tmp_path, compiler):
    (model, _), (images, masks) = trained, scenes(40, seed=1)
    nl.fold(model, (1, 16, 16)).save(tmp_path / "model.h5")
    program, x = nl.load(tmp_path / "model.h5"), np.float32(images / 255)
    expected = model(x).data
    assert program.classes == CLASSES
    for found in program(images), program.compile()(x), in_onnx_runtime(program, x, tmp_path):
        assert_close(found, expected, 1e-4)
    mask, probabilities = program.predict(images[0])[0]
    np.testing.assert_array_equal(mask, expected[0].argmax(0))
    assert list(probabilities) == CLASSES and np.allclose(sum(probabilities.values()), 1)
    assert nl.from_onnx(tmp_path / "model.onnx").trained_on.task == "segmentation"
    small = nl.quantize(program, scenes(60)[0])
    assert small.report["quantization"]["layers"]["int8"] >= 3
    before, after = (nl.evaluate(each, (images, masks)).iou for each in (program, small))
    assert after == pytest.approx(before, abs=0.02)


def test_a_softmax_over_the_channels_is_not_applied_twice(trained):
    data, soft = scenes(10, seed=1), nl.Sequential(trained[0], nl.Softmax(1))
    assert nl.evaluate(soft, data).loss == pytest.approx(nl.evaluate(trained[0], data).loss, 1e-4)
    program = nl.fold(soft, (1, 16, 16), classes=CLASSES)
    assert_close(program.predict(data[0])[3].probabilities["bar"], program(data[0])[3, 2], 1e-5)


@pytest.mark.parametrize("reflect", [False, True])
@pytest.mark.parametrize("shape", [(9,), (6, 7), (4, 5, 6)])
def test_masks_move_with_their_images(shape, reflect, rng):
    masks = rng.integers(1, 5, (12, *shape))
    x = np.float32(masks[:, None])
    options = {"shuffle": True, "crop": 2, "flip": True, "reflect": reflect}
    for batch in batches(Dataset(x, masks, task="segmentation"), 5, **options):
        np.testing.assert_array_equal(batch.labels, batch.inputs[:, 0])
    for batch in batches(Dataset(x / 4, x / 4, task="multilabel"), 5, **options):
        np.testing.assert_array_equal(batch.labels, batch.inputs)


def test_what_a_crop_uncovers_counts_for_nothing(rng, device):
    class Watching(nl.CrossEntropyLoss):
        def __call__(self, input, target):
            np.testing.assert_array_equal(target, np.where(seen[-1] == 0, 9, seen[-1] - 1))
            return super().__call__(input, target)

    class Model(nl.Conv2d):
        def forward(self, x):
            seen.append(None if x.symbolic else x.numpy()[:, 0])
            return super().forward(x)

    masks, seen = rng.integers(2, size=(8, 5, 6)), []
    data, loss = (np.float32(masks[:, None] + 1), masks), Watching(ignore_index=9)
    nl.fit(Model(1, 2, 1).to(device), data, loss=loss, crop=2, flip=True, epochs=2, **QUIET)
    assert any(each is not None and not each.all() for each in seen)


@pytest.mark.filterwarnings("ignore:no training sample has the class")
@pytest.mark.parametrize("moves", [{"crop": 2}, {"rotate": 40}])
def test_a_loss_with_no_ignore_index_meets_no_invented_border(moves, rng, device):
    def loss(outputs, targets):
        seen.append((outputs.numpy()[:, 0], targets))
        return (outputs * 0).mean()

    masks, seen, model = rng.integers(1, 3, (8, 5, 6)), [], nl.Conv2d(1, 3, 1)
    model.load_state_dict({"weight": np.ones((3, 1, 1, 1)), "bias": np.zeros(3)})
    data = Dataset(np.float32(masks[:, None]), masks)
    nl.fit(model.to(device), data, loss=loss, optimizer="sgd", epochs=2, **moves, **QUIET)
    images, moved = map(np.concatenate, zip(*seen, strict=True))
    assert moved.min() == 1 and images.min() > 0.999
    assert "rotate" in moves or (images == moved).all()


@pytest.mark.parametrize("form", ["own loss", "one output", "a channel axis", "floats", "sigmoids"])
def test_other_spellings(form, rng):
    x = rng.standard_normal((32, 1, 4, 4), np.float32)
    masks, loss = x[:, 0] > 0, None
    if form == "own loss":
        loss = lambda outputs, targets: nl.cross_entropy(outputs, targets)  # noqa: E731
    elif form != "one output":
        masks = np.float32(masks) if form == "floats" else masks[:, None]
        loss = nl.BCEWithLogitsLoss() if form == "sigmoids" else None
    model = nl.Conv2d(1, 1 if form in ("one output", "sigmoids") else 2, 1)
    nl.fit(model, (x, masks), loss=loss, lr=0.3, epochs=30, flip=True, **QUIET)
    assert nl.evaluate(nl.fold(model, (1, 4, 4)), (x, masks)).iou > 0.9


def test_a_class_for_each_token(rng):
    class Tagger(nl.Embedding):
        def forward(self, x):
            return super().forward(x).transpose(1, 2)

    tokens, model = rng.integers(9, size=(40, 7)), Tagger(9, 3, padding_idx=0)
    data = tokens, np.where(tokens == 0, -100, tokens % 3)
    nl.fit(model, data, 0.2, lr=0.3, epochs=20, **QUIET)
    assert nl.evaluate(model, data).metrics == {"iou": 1, "accuracy": 1}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda masks: masks * 255, {}, "label 255.*ignore_index"),
        (lambda masks: masks / 2, {}, "0.5.*class number"),
        (lambda masks: masks[:, :3], {}, r"shape \(4, 4, 4\)"),
        (lambda masks: masks, {"scales": (0.5, 1)}, "not their masks"),
    ],
)
@pytest.mark.filterwarnings("ignore:no training sample")
def test_what_does_not_fit_is_refused(change, options, message, rng):
    x = rng.standard_normal((4, 1, 4, 4), np.float32)
    with pytest.raises(ValueError, match=message):
        nl.fit(nl.Conv2d(1, 2, 1), (x, change((x[:, 0] > 0) * 1)), **options, **QUIET)


def test_the_step_is_replayed(compiler, rng):
    def tokens():
        return nl.Sequential(nl.Embedding(9, 4, 0), nl.Flatten(), nl.Linear(20, 2))

    def growing(mode):
        grow = nl.Upsample(scale_factor=2, mode=mode)
        return nl.Sequential(nl.Conv2d(1, 4, 2, 2), nl.Dropout2d(0.2), grow, nl.Conv2d(4, 3, 1))

    for mode in "nearest", "bilinear":
        assert replayed(lambda m=mode: growing(m), Dataset(*scenes(22)), crop=2, flip=True) == []
    data = Dataset(rng.integers(9, size=(22, 5)), np.arange(22) % 2)
    assert replayed(tokens, data) == ["checked_indices"]


def test_from_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("scenes.npz", **dict(zip("xy", scenes(60), strict=True)))
    source = "from tests.support.segmentation import u_net\ndef build():\n    return u_net()\n"
    (tmp_path / "net.py").write_text(source)
    words = "train --data scenes.npz --task segmentation --model net.py:build --epochs 2 --out run"
    assert main([*words.split(), "--class-weights", "balanced"]) == 0
    assert main(["evaluate", "run/model.h5", "--data", "scenes.npz"]) == 0
    score = json.loads((tmp_path / "run" / "metrics.json").read_text())["test_iou"]
    assert capsys.readouterr().out.count(f"IoU {score:.2%} on 12 samples") == 2
    np.save("new.npy", scenes(2)[0])
    assert main(["predict", "run/model.h5", "new.npy"]) == 1
    assert ".predict(" in capsys.readouterr().err


def test_fit_moves_the_labels_of_each_pixel_with_their_images(rng):
    masks = np.float32(rng.random((16, 1, 6, 6)) < 0.5)
    model = nl.Conv2d(1, 1, 1)
    model.load_state_dict({"weight": np.full((1, 1, 1, 1), 40.0), "bias": np.full(1, -20.0)})
    history = nl.fit(model, (masks, masks), loss="bce", flip=True, crop=1, epochs=2, **QUIET)
    assert max(history.step_losses) < 1e-6
