"""The optimisers and schedules against PyTorch's, step for step, and their state."""

import copy
import pickle

import numpy as np
import pytest

from nplayers.autograd import Parameter, optim, schedules
from nplayers.autograd.backend import device_of, to_device

SHAPES = [(3, 4), (5,), ()]
OPTIMISERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.9, 0.5), "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
SCHEDULES = [
    ("CosineAnnealingLR", {"T_max": 40}),
    ("CosineAnnealingLR", {"T_max": 15, "eta_min": 1e-4}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 40}),
    ("OneCycleLR", {"max_lr": 0.1, "epochs": 5, "steps_per_epoch": 8, "anneal_strategy": "linear"}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 40, "pct_start": 0.5, "cycle_momentum": False}),
    ("ReduceLROnPlateau", {}),
    ("ReduceLROnPlateau", {"factor": 0.5, "patience": 1, "cooldown": 2, "min_lr": 1e-4}),
    (
        "ReduceLROnPlateau",
        {"mode": "max", "patience": 2, "threshold": 0.2, "threshold_mode": "abs"},
    ),
]


class Run:
    """Seeded parameters under an optimiser and perhaps a schedule: ours, or those of `torch`."""

    def __init__(self, optimiser, schedule=None, *, torch=None, device="cpu", dtype=np.float64):
        self.dtype = dtype
        self.place = torch.tensor if torch else lambda array: to_device(array, device)
        wrap = torch.nn.Parameter if torch else Parameter
        self.parameters = [wrap(array) for array in self.draw(0)]
        name, options = optimiser
        self.optimizer = getattr(torch.optim if torch else optim, name)(self.parameters, **options)
        self.schedule = None
        if schedule:
            kind = getattr(torch.optim.lr_scheduler if torch else schedules, schedule[0])
            self.schedule = kind(self.optimizer, **schedule[1])

    def draw(self, seed):
        rng = np.random.default_rng(seed)
        return [self.place(np.asarray(rng.normal(size=shape), self.dtype)) for shape in SHAPES]

    def step(self, index):
        for parameter, grad in zip(self.parameters, self.draw(index + 1), strict=True):
            parameter.grad = grad
        if index % 7 == 3:
            self.parameters[1].grad = None
        self.optimizer.step()
        if self.schedule:
            plateau = "Plateau" in type(self.schedule).__name__
            self.schedule.step(*[2 + np.sin(index)] * plateau)
        return self.weights()

    def weights(self):
        return np.concatenate([p.detach().numpy().ravel() for p in self.parameters])


@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=str)
def test_optimisers_match_pytorch(optimiser, device):
    ours, theirs = Run(optimiser, device=device), Run(optimiser, torch=pytest.importorskip("torch"))
    for index in range(40):
        np.testing.assert_allclose(ours.step(index), theirs.step(index), rtol=1e-11)


@pytest.mark.parametrize("optimiser", [("Adam", {}), ("SGD", {"momentum": 0.9})], ids=str)
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_schedules_match_pytorch(optimiser, schedule):
    ours = Run(optimiser, schedule)
    theirs = Run(optimiser, schedule, torch=pytest.importorskip("torch"))
    rates = set()
    for index in range(39):
        np.testing.assert_allclose(ours.step(index), theirs.step(index), rtol=1e-10)
        assert ours.schedule.get_last_lr() == pytest.approx(theirs.schedule.get_last_lr())
        rates.update(ours.schedule.get_last_lr())
    assert len(rates) > 1


@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=str)
@pytest.mark.parametrize("schedule", [SCHEDULES[0], SCHEDULES[2], SCHEDULES[6]], ids=lambda s: s[0])
def test_saved_state_continues_exactly(optimiser, schedule, device):
    first, second = (Run(optimiser, schedule, device=device, dtype=np.float32) for _ in range(2))
    for index in range(6):
        first.step(index)
    for old, new in zip(first.parameters, second.parameters, strict=True):
        new.data = old.data
    saved = first.optimizer.state_dict(), first.schedule.state_dict()
    expected = [first.step(index) for index in range(6, 12)]
    second.optimizer.load_state_dict(saved[0])
    second.schedule.load_state_dict(saved[1])
    np.testing.assert_array_equal([second.step(index) for index in range(6, 12)], expected)
    assert {device_of(parameter.data) for parameter in second.parameters} == {device}


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_numpy_scalars_give_what_python_numbers_give(name, device):
    python, numpy = (
        Run((name, {"lr": kind(0.1), "weight_decay": kind(0.3)}), device=device, dtype=np.float32)
        for kind in (float, np.float64)
    )
    for index in range(3):
        np.testing.assert_array_equal(numpy.step(index), python.step(index), strict=True)
    assert numpy.weights().dtype == np.float32


@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=str)
def test_a_step_writes_into_neither_weight_nor_gradient(optimiser):
    parameter = Parameter(np.ones(3))
    weight, parameter.grad = parameter.data, np.ones(3)
    weight.flags.writeable = parameter.grad.flags.writeable = False
    optimizer = getattr(optim, optimiser[0])([parameter], **optimiser[1])
    optimizer.step()
    optimizer.step()
    assert (parameter.data < weight).all()


@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=str)
def test_a_step_neither_transfers_nor_waits(optimiser, mock_gpu):
    run = Run(optimiser, device="cuda", dtype=np.float32)
    for parameter, grad in zip(run.parameters, run.draw(1), strict=True):
        parameter.grad = grad
    mock_gpu.reset()
    for _ in range(33):
        run.optimizer.step()
    assert (mock_gpu.to_device, mock_gpu.to_host, mock_gpu.waits) == (0, 0, 0)


def test_the_state_of_a_dead_weight_ends_at_zero_and_not_denormal():
    parameter = Parameter(np.ones(2, np.float32))
    optimizer = optim.Adam([parameter])
    for step in range(1024):
        parameter.grad = np.array([step == 0, 1], np.float32)
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].tolist() == [0, pytest.approx(1)]


def test_groups_have_their_own_options():
    slow, fast = Parameter(np.zeros(1)), Parameter(np.zeros(1))
    optimizer = optim.SGD([{"params": [slow]}, {"params": [fast], "lr": 2.0}], lr=0.5)
    slow.grad = fast.grad = np.ones(1)
    optimizer.step()
    optimizer.zero_grad()
    assert (slow.item(), fast.item(), slow.grad) == (-0.5, -2.0, None)


@pytest.mark.parametrize("total", [1, 2, 3, 4])
def test_a_very_short_cycle_stays_in_range(total):
    optimizer = optim.Adam([Parameter(np.zeros(1))])
    schedule = schedules.OneCycleLR(optimizer, 0.1, total)
    for _ in range(total):
        assert 0 < schedule.get_last_lr()[0] <= 0.1
        schedule.step()
    with pytest.raises(ValueError, match="all were taken"):
        schedule.step()


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    adam, sgd = Run(("Adam", {"lr": 0.5})), Run(("SGD", {}))
    adam.step(0)
    with pytest.raises(ValueError, match="not SGD's"):
        sgd.optimizer.load_state_dict(adam.optimizer.state_dict())
    state, other = adam.optimizer.state_dict(), Run(("Adam", {})).optimizer
    state["state"][1]["exp_avg"] = np.zeros(6)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(6,\)"):
        other.load_state_dict(state)
    assert other.state_dict() == Run(("Adam", {})).optimizer.state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.Adam([]), "needs a list"),
        (lambda p: optim.Adam(p), "needs a list"),
        (lambda p: optim.Adam([p, p]), "twice"),
        (lambda p: optim.Adam([p], lr=-1), "lr must"),
        (lambda p: optim.Adam([p], lr=float("nan")), "lr must"),
        (lambda p: optim.Adam([p], betas=(0.9, 1.0)), "betas"),
        (lambda p: optim.SGD([p], nesterov=True), "nesterov"),
        (lambda p: schedules.OneCycleLR(optim.SGD([p]), 0.1), "total_steps"),
        (lambda p: schedules.ReduceLROnPlateau(optim.SGD([p]), factor=1), "factor"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(Parameter(np.zeros(2)))


def test_a_group_may_be_one_parameter_but_nothing_computed_from_it():
    weight = Parameter(np.ones((2, 2)))
    weight.grad = np.ones((2, 2))
    optim.SGD([{"params": weight}], lr=0.5).step()
    assert (weight.data == 0.5).all()
    for wrong in (weight[0], weight.data, ("weight", weight)):
        with pytest.raises(ValueError, match="parameters themselves"):
            optim.SGD([wrong])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimiser_goes_on_as_the_original_does(duplicate):
    def step(weight, optimizer, gradient):
        weight.grad = np.full(3, gradient)
        optimizer.step()
        return weight.data

    weight = Parameter(np.ones(3))
    pair = weight, optim.Adam([weight], lr=0.1)
    step(*pair, 1.0)
    np.testing.assert_array_equal(step(*duplicate(pair), -3.0), step(*pair, -3.0))
