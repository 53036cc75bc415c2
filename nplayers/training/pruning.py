"""The lottery-ticket procedure of masking all but the weights that ended largest."""

from collections.abc import Mapping

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.layers import Masked, Module


def masked_prefixes(model: Module) -> list[str]:
    """What the `state_dict` keys of each masked layer start with."""
    names = [name for name, module in model.named_modules() if isinstance(module, Masked)]
    return [f"{name}." if name else "" for name in names]


def prune(model: Module, trained: Mapping[str, Array], keep: float) -> None:
    """Mask each layer to the share `keep` of its weights that are largest in `trained`.

    This is the "large final" criterion of Zhou et al. (2019). A layer keeps one weight at least.
    """
    state = model.state_dict()
    for prefix in masked_prefixes(model):
        weight, old_mask = trained[f"{prefix}weight"], trained[f"{prefix}mask"]
        largest = np.argsort(-np.abs(weight * old_mask), axis=None, kind="stable")
        mask = np.zeros(weight.shape, old_mask.dtype)
        mask.flat[largest[: max(1, round(keep * weight.size))]] = 1
        state[f"{prefix}mask"] = mask * old_mask
        state[f"{prefix}weight"] *= mask
    model.load_state_dict(state)
