import numpy as np
import pytest

import nplayers as nl
from nplayers.robustness import attack_curves, fgsm, pgd


def network(seed=0):
    nl.manual_seed(seed)
    return nl.Sequential(
        nl.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1]),
        nl.Conv2d(3, 4, 3),
        nl.BatchNorm(4),
        nl.ReLU(),
        nl.Dropout(0.5),
        nl.Flatten(),
        nl.Linear(144, 5),
    )


def guesses(model, images):
    return model.eval()(np.float32(images)).numpy().argmax(axis=1)


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(30, 3, 8, 8), dtype=np.uint8)


@pytest.fixture
def labels(images):
    return guesses(network(), images / 255)


@pytest.fixture
def torch_sign(labels):
    """The sign of PyTorch's loss gradient, with the weights of `network`, in float64."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)
    peer = nn.Sequential(*layers).double().eval()
    for theirs, ours in zip(peer.parameters(), network().parameters(), strict=True):
        theirs.data = torch.tensor(ours.numpy()).double()
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.1]])[..., None, None]

    def sign(x):
        x = torch.tensor(x, requires_grad=True)
        nn.functional.cross_entropy(peer((x - mean) / std), torch.tensor(labels)).backward()
        return x.grad.sign().numpy()

    return sign


def test_fgsm_equals_one_built_on_pytorch(images, labels, torch_sign, device):
    expected = np.clip(images / 255 + 0.1 * torch_sign(images / 255), 0, 1)
    attacked = fgsm(network().to(device), images, labels, 0.1, batch_size=7)
    np.testing.assert_allclose(attacked, expected, atol=1e-6)


def test_pgd_equals_one_built_on_pytorch(images, labels, torch_sign):
    x = clean = images / 255
    for _ in range(4):
        x = np.clip(np.clip(x + 0.04 * torch_sign(x), clean - 0.1, clean + 0.1), 0, 1)
    model = network().to(dtype=np.float64)
    attacked = pgd(model, clean, labels, 0.1, steps=4, step_size=0.04, random_start=False)
    np.testing.assert_allclose(attacked, x, atol=1e-12)


@pytest.mark.parametrize("attack", [fgsm, pgd])
def test_stays_within_epsilon_and_the_pixel_range(attack, images, labels, device):
    attacked = attack(network().to(device), images, labels, np.float64(0.2))
    assert (type(attacked), attacked.dtype) == (np.ndarray, np.float32)
    assert (attacked.min(), attacked.max()) == (0, 1)
    assert np.abs(attacked - images / 255).max() == pytest.approx(0.2, abs=1e-7)


@pytest.mark.parametrize("attack", [fgsm, pgd])
def test_epsilon_0_changes_nothing_for_a_model_that_normalises(attack, images, labels):
    floats = np.float32(images / 255)
    np.testing.assert_array_equal(attack(network(), floats, labels, 0), floats)
    curve = attack_curves({"a": network()}, (images, labels), [0], attack.__name__)["a"]
    assert curve.accuracy == [1]


@pytest.mark.parametrize("attack", [fgsm, pgd])
def test_leaves_the_model_and_the_images_as_they_were(attack, images, labels):
    model, floats = network(), np.float32(images / 255)
    floats.flags.writeable = False
    nl.cross_entropy(model(floats), labels).backward()
    model[4].eval()
    model[1].bias.requires_grad = False

    def state():
        parameters = [(p.grad.copy(), p.requires_grad) for p in model.parameters()]
        return model.state_dict(), parameters, [module.training for module in model.modules()]

    before = state()
    attack(model, floats, labels, 0.1)
    np.testing.assert_equal(state(), before)
    with pytest.raises(ValueError, match="label 5"):
        attack(model, floats, [5] * 30, 0.1)
    np.testing.assert_equal(state(), before)


def test_pgd_depends_on_the_seed_and_not_on_the_batches(images, labels):
    model = network().to(dtype=np.float64)
    first = pgd(model, images, labels, 0.1, steps=3, seed=1)
    np.testing.assert_array_equal(
        first, pgd(model, images, labels, 0.1, steps=3, seed=1, batch_size=4)
    )
    assert (first != pgd(model, images, labels, 0.1, steps=3, seed=2)).any()


def test_saturated_logits_are_reported_and_not_passed_off_as_robust(images, labels):
    plain, loud = network(), network()
    for parameter in loud[6].parameters():
        parameter.data = parameter.data * 2.0**20
    with pytest.warns(UserWarning, match="zero for 100% of the images"):
        fgsm(loud, images, labels, 0.2)
    curves = attack_curves({"plain": plain, "loud": loud}, (images, labels), [0.2])
    assert (curves["plain"].zero_gradient, curves["loud"].zero_gradient) == ([0], [1])
    assert curves["loud"].accuracy == curves["plain"].accuracy == curves["loud"].stuck == [0]


def test_an_image_behind_dead_units_is_attacked_with_the_gradient_nearby(device):
    """The logits are (0.01, relu(x - 0.5)), so an image is safe just if x + ε < 0.51."""
    first, last = nl.Linear(1, 1), nl.Linear(1, 2)
    first.load_state_dict({"weight": np.float32([[1]]), "bias": np.float32([-0.5])})
    last.load_state_dict({"weight": np.float32([[0], [1]]), "bias": np.float32([0.01, 0])})
    model = nl.Sequential(first, nl.ReLU(), last).to(device)
    x = np.float32([[0.1], [0.42], [0.45], [0.49]])
    with pytest.warns(UserWarning, match="25% gave the attack no direction"):
        made = fgsm(model, x, [0] * 4, 0.1)
    np.testing.assert_allclose(made[:, 0], [0.1, 0.52, 0.55, 0.59], rtol=1e-6)
    for attack in ("fgsm", "pgd"):
        curve = attack_curves({"a": model}, (x, [0] * 4), [0.1], attack)["a"]
        assert curve.accuracy == curve.stuck == [0.25]


class OwnSoftmax(nl.Module):
    def forward(self, x):
        return nl.functional.softmax(x, 1)


@pytest.mark.filterwarnings("ignore:the loss gradient is zero")
def test_a_saturated_softmax_is_attacked_through_its_logits_or_refused(images, labels):
    loud = network()
    for parameter in loud[6].parameters():
        parameter.data = parameter.data * 2.0**30
    expected = fgsm(loud, images, labels, 0.2)
    assert (fgsm(nl.Sequential(loud, nl.Softmax(1)), images, labels, 0.2) == expected).all()
    with pytest.raises(ValueError, match="return the logits"):
        fgsm(nl.Sequential(loud, OwnSoftmax()), images, labels, 0.2)


@pytest.mark.parametrize("last", [nl.Identity, nl.Sigmoid])
def test_one_output_is_attacked_as_two_classes(last):
    linear = nl.Linear(1, 1)
    linear.load_state_dict({"weight": np.float32([[1]]), "bias": np.float32([-0.5])})
    data = np.float32([[0.2], [0.45], [0.55], [0.8]]), [0, 0, 1, 1]
    curves = attack_curves({"a": nl.Sequential(linear, last())}, data, [0, 0.1])
    assert curves["a"].accuracy == [1, 0.5]


class Threshold(nl.Module):
    def forward(self, x):
        return 0 * x + nl.Tensor((x.data > 0.5).astype(x.dtype))


def test_a_model_that_hides_its_gradient_is_refused_but_can_be_attacked_by_transfer():
    plain = nl.Linear(2, 2)
    plain.load_state_dict({"weight": np.eye(2, dtype=np.float32), "bias": np.float32([0, 0])})
    models, data = {"a": nl.Sequential(Threshold(), plain)}, (np.float32([[0.55, 0.45]]), [0])
    with pytest.raises(ValueError, match="--source"):
        attack_curves(models, data, [0.1])
    assert attack_curves(models, data, [0, 0.1], source=plain)["a"].accuracy == [1, 0]


def test_curves_score_white_box_and_transferred_images(images, labels, device):
    target, source, epsilons = network(), network(1), [0.02, 0.3]

    def accuracy(attacked):
        made = [pgd(attacked, images, labels, epsilon, steps=3, seed=4) for epsilon in epsilons]
        return [np.mean(guesses(target, x) == labels) for x in made]

    white, black = accuracy(target), accuracy(source)
    arguments = {"a": target.to(device)}, (images, labels), epsilons, "pgd"
    assert attack_curves(*arguments, steps=3, seed=4)["a"].accuracy == white
    assert attack_curves(*arguments, steps=3, seed=4, source=source)["a"].accuracy == black
    assert white[1] < white[0] < black[0]


def test_an_empty_batch(images):
    assert fgsm(network(), images[:0], [], 0.1).shape == (0, 3, 8, 8)


def test_bad_input_is_named(images, labels):
    model = network()
    with pytest.raises(ValueError, match="8/255"):
        fgsm(model, images, labels, 8)
    with pytest.raises(ValueError, match="0 to 255"):
        fgsm(model, np.float32(images), labels, 0.1)
    with pytest.raises(ValueError, match="label -1"):
        fgsm(model, images, [-1] * 30, 0.1)
    with pytest.raises(ValueError, match="30 samples but 29 labels"):
        fgsm(model, images, labels[1:], 0.1)
    with pytest.raises(ValueError, match="at least one step"):
        pgd(model, images, labels, 0.1, steps=0)
    with pytest.raises(TypeError, match="load_checkpoint"):
        fgsm(nl.fold(model, (3, 8, 8)), images, labels, 0.1)
    model[6].bias.data = np.full(5, np.nan, np.float32)
    with pytest.raises(ValueError, match="NaN"):
        fgsm(model, images, labels, 0.1)
