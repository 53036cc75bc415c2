"""A batch shared out among processes, here threads, gives the whole batch's results."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import training_step
from tests.support.checks import assert_close, joined


def network(device):
    nl.manual_seed(0)
    return nl.Sequential(
        *(nl.Conv1d(2, 3, 3), nl.BatchNorm(3), nl.PReLU(), nl.Dropout(0.3), nl.Rescale()),
        *(nl.Conv1d(3, 2, 2), nl.BatchNorm(2), nl.ReSPro(), nl.Rescale(), nl.Flatten()),
    ).to(device, np.float64)


@pytest.mark.parametrize("cuts", [(0, 3, 7), (0, 1, 1, 7)], ids=["two", "one is empty"])
def test_shares_add_up_to_the_whole(cuts, rng, device):
    x, labels = to_device(rng.normal(1, 2, (7, 2, 6)), device), rng.integers(6, size=7)
    shares = list(itertools.pairwise(cuts))
    barrier, offered = threading.Barrier(len(shares), timeout=60), {}

    def all_reduce(array):
        assert array.dtype == np.float64
        offered[threading.get_ident()] = array
        barrier.wait()
        total = sum(offered.values())
        barrier.wait()
        return total

    def gradients(model, share, all_reduce=all_reduce):
        start, stop = share
        with training_step(seed=1, index=2, offset=start, total=7, all_reduce=all_reduce):
            nl.cross_entropy(model(x[start:stop]), labels[start:stop], reduction="sum").backward()
        return joined(parameter.grad for parameter in model.parameters())

    whole, *parts = (network(device) for _ in cuts)
    expected = gradients(whole, (0, 7), None)
    with ThreadPoolExecutor(len(shares)) as pool:
        assert_close(sum(pool.map(gradients, parts, shares)), expected)
    for part in parts:
        assert_close(joined(part.state_dict().values()), joined(whole.state_dict().values()))
