"""A learning rate that is changed by hand under a cosine or a linear schedule."""

import numpy as np
import pytest

import nplayers as nl


@pytest.mark.parametrize(
    ("name", "arguments"), [("CosineAnnealingLR", (6, 0.01)), ("LinearLR", (1.0, 0.1, 5))]
)
@pytest.mark.parametrize("changed_at", [0, 3, 6])
@pytest.mark.filterwarnings("ignore:Detected call")
def test_it_is_annealed_from_there_as_in_pytorch_and_resumes(name, arguments, changed_at):
    torch = pytest.importorskip("torch")

    def ours():
        optimizer = nl.SGD([nl.Parameter(np.ones(1))], lr=0.1)
        return optimizer, getattr(nl, name)(optimizer, *arguments)

    optimizer, schedule = ours()
    twin = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    expected = getattr(torch.optim.lr_scheduler, name)(twin, *arguments)
    for step in range(15):
        if step == changed_at:
            optimizer.param_groups[0]["lr"] = twin.param_groups[0]["lr"] = 0.03
        schedule.step()
        expected.step()
        states = optimizer.state_dict(), schedule.state_dict()
        optimizer, schedule = ours()
        optimizer.load_state_dict(states[0])
        schedule.load_state_dict(states[1])
        assert schedule.get_last_lr() == pytest.approx(expected.get_last_lr(), rel=1e-9)
