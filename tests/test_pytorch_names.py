"""Every name that nplayers shares with PyTorch gives PyTorch's result, or raises."""

import inspect
import itertools
import re

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import optim, schedules
from tests.support.pytorch_spellings import LINES

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's advice on spellings.

SPACES = {
    "m": (nl, torch),
    "nn": (nl, torch.nn),
    "F": (nl.functional, torch.nn.functional),
    "autograd": (nl.autograd, torch.autograd),
    "utils": (nl, torch.nn.utils),
    "optim": (type("Both", (), {**vars(optim), "Muon": nl.Muon}), torch.optim),
    "lr": (schedules, torch.optim.lr_scheduler),
}
# `load` reads another format, and so cannot be given the same file. The rest are Python's own.
NOT_COMPARED = {"m.load", ".cuda", ".__init__", ".__repr__", ".__getstate__"}


class Side:
    """The names that a line uses, in one of the two libraries, with the same numbers in both."""

    def __init__(self, is_ours):
        self.is_ours, self.leaves, self.rng = is_ours, [], np.random.default_rng(0)
        self.names = {name: pair[not is_ours] for name, pair in SPACES.items()}
        self.names |= {"t": self.leaf, "a": self.tensor, "run": self.run, "descend": self.descend}
        shapes = {"x": (3, 4), "y": (3, 4), "s": (2, 4, 7), "im": (2, 4, 5, 6)}
        self.names |= {name: self.leaf(*shape) for name, shape in shapes.items()}
        ties = self.tensor([[1.0, 1, 0, -1], [0, 0, -1, -1], [1, 2, 2, -2]]).requires_grad_()
        self.leaves.append(ties)
        self.names |= {
            "c": lambda *shape: self.tensor(self.rng.uniform(0.5, 1.5, shape)),
            "vol": self.leaf(2, 4, 3, 4, 5),
            "ties": ties,
            "labels": self.tensor([3, 0, 3]),
            "pixels": self.tensor(np.array([0, 3, 200], np.uint8)),
        }

    def tensor(self, values):
        return (nl.Tensor if self.is_ours else torch.tensor)(np.array(values))

    def leaf(self, *shape):
        self.leaves.append(self.tensor(self.rng.standard_normal(shape)).requires_grad_())
        return self.leaves[-1]

    def run(self, layer, x):
        """A layer's outputs in training and then in evaluation, and its state."""
        layer.to(np.float64 if self.is_ours else torch.float64)
        floats = {k: v for k, v in layer.state_dict().items() if "num_batches" not in k}
        drawn = {k: self.names["c"](*v.shape) for k, v in floats.items()}
        layer.load_state_dict(drawn, strict=False)
        self.leaves += layer.parameters()
        return layer(x), layer(x * 2), layer.eval()(x), list(layer.state_dict().values())

    def descend(self, optimizer, *schedulers, plateau=None):
        """The weights and learning rates during eight steps."""
        weights, seen = [p for group in optimizer.param_groups for p in group["params"]], []
        for metric in (5, 4, 4, 4, 4, 6, 4, 4):
            optimizer.zero_grad()
            sum((p.tanh() * self.names["c"](*p.shape)).sum() for p in weights).backward()
            optimizer.step()
            for each in schedulers:
                each.step()
            if plateau is not None:
                plateau.step(metric)
            rates = [group["lr"] for group in optimizer.param_groups]
            seen += [rates, [p.detach() * 1 for p in weights]]
        return seen, [each.get_last_lr() for each in schedulers[-1:]]

    def outcome(self, line):
        """The line's values, and then each leaf's gradient of a weighted sum of them."""
        results = list(flattened(eval(line, self.names)))
        values = [plain(each) for each in results]
        tracked = [each for each in results if getattr(each, "requires_grad", False)]
        if tracked:
            sum((z * self.names["c"](*z.shape)).sum() for z in tracked).backward()
        return values + [plain(p * 0 if p.grad is None else p.grad) for p in self.leaves]


def flattened(result):
    if isinstance(result, list | tuple):
        yield len(result)
        yield from itertools.chain.from_iterable(map(flattened, result))
    else:
        yield result


def plain(value):
    return np.array(value.detach().numpy() if hasattr(value, "detach") else value)


@pytest.mark.parametrize("line", LINES)
def test_a_line_gives_pytorchs_result_or_raises(line):
    expected = Side(is_ours=False).outcome(code := line.removeprefix("! "))
    if code != line:
        with pytest.raises((TypeError, ValueError)):
            Side(is_ours=True).outcome(code)
        return
    found = Side(is_ours=True).outcome(code)
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (place, ours.shape, ours.dtype.kind) == (place, theirs.shape, theirs.dtype.kind)
        if theirs.dtype.kind == "f":
            # PyTorch's slope of hardsigmoid is 1/6 in float32, whatever the type.
            is_single = np.float32 in (ours.dtype, theirs.dtype) or "ardsigmoid" in line
            tolerance = 1e-6 if is_single else 1e-9
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"at {place}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"at {place}")


def test_a_weight_that_would_not_learn_is_refused():
    weight = nl.Parameter(np.ones(2))
    with pytest.raises(TypeError, match="weight gets no gradient"):
        nl.cross_entropy(np.ones((1, 2)), [0], weight=weight)


def shared():
    """Each function or class that has a namesake in PyTorch, as a line spells it, and the two."""
    for space, (ours, theirs) in SPACES.items():
        for name in dir(ours):
            own, other = getattr(ours, name), getattr(theirs, name, None)
            is_ours = str(getattr(own, "__module__", "")).startswith("nplayers")
            if is_ours and callable(own) and callable(other) and not name.startswith("_"):
                yield f"{space}.{name}", own, other


def test_the_lines_use_every_shared_name():
    used = {match for line in LINES for match in re.findall(r"(?=\b(\w+\.\w+))", line)}
    used |= {match for line in LINES for match in re.findall(r"\.\w+", line)}
    compared = {id(own) for name, own, _ in shared() if name in used | NOT_COMPARED}
    missing = {name for name, own, _ in shared() if id(own) not in compared}
    for base in nl.Tensor.__mro__[:2]:
        for name, member in vars(base).items():
            is_public = not name.startswith("_") or (name.endswith("__") and callable(member))
            if is_public and hasattr(torch.Tensor, name) and f".{name}" not in used | NOT_COMPARED:
                missing.add(name)
    assert not missing


def test_arguments_have_pytorchs_places_and_defaults():
    """An argument that both have under one name means the same by position and when left out."""
    faults = []
    for name, own, other in shared():
        try:
            ours, theirs = (inspect.signature(each).parameters for each in (own, other))
        except ValueError:  # PyTorch's builtins have no signature.
            continue
        for place, (key, argument) in enumerate(ours.items()):
            if key not in theirs:
                continue
            by_place = {argument.kind, theirs[key].kind} == {argument.POSITIONAL_OR_KEYWORD}
            # The losses' `reduction` stands where PyTorch takes no string, and takes only strings.
            if by_place and list(theirs).index(key) != place and key != "reduction":
                faults.append((name, key, "place"))
            defaults = [argument.default, theirs[key].default]
            if argument.empty not in defaults and defaults[0] != defaults[1]:
                faults.append((name, key, *defaults))
    assert not [fault for fault in faults if fault[0] != "autograd.gradcheck"]
