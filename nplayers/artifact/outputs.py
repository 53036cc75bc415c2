"""Whether a network's outputs are logits or probabilities, and the way from one to the other."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.runtime.affine import Dense
from nplayers.runtime.convolution import Convolution, TensorConvolution, TransposedConvolution
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Primitive, host_float64

OUTPUTS = LOGITS, PROBABILITIES, LABEL_PROBABILITIES = (
    "logits",
    "probabilities",
    "label probabilities",
)

# Each probe is noise of one of these sizes: small for a softmax's middle, large for any tail.
_PROBE_SIZES = (10.0, 1.0, 3.0, 0.3) * 16
# Large outputs need fewer probes to show as much.
_PROBE_NUMBERS = 1 << 12
_ROUNDING = 1e-4
_WEIGHTED = (Dense, Convolution, TransposedConvolution, TensorConvolution)


def kind_of_outputs(graph: Graph, shape: Shape) -> str:
    """One of `OUTPUTS`, from what follows the last learnt layers.

    Those layers are replaced by noise, so neither their weights nor the data have a say, and it
    does not matter how the softmax or the sigmoid is spelt.
    """
    shapes, rng = graph.shapes(shape), np.random.default_rng(0)
    wanted, tail = {len(graph.nodes)}, set()
    for made, (primitive, inputs) in reversed(list(enumerate(graph.nodes, 1))):
        if made in wanted and not _is_learnt(primitive):
            tail.add(made)
            wanted.update(inputs)
    if not tail:
        return LOGITS
    largest = max(math.prod(shapes[value]) for value in wanted)
    sizes, values = _PROBE_SIZES[: max(2, _PROBE_NUMBERS // largest)], dict[int, Array]()
    with np.errstate(all="ignore"):
        for made in sorted(wanted):
            if made in tail:
                primitive, inputs = graph.nodes[made - 1]
                values[made] = primitive.map_arrays(host_float64).run(*map(values.get, inputs))
                for value in graph.last_uses[made - 1]:
                    del values[value]
            else:
                values[made] = (rng.standard_normal((len(sizes), *shapes[made])).T * sizes).T
    return kind_of_values(values[len(graph.nodes)])


def kind_of_values(outputs: Array) -> str:
    """One of `OUTPUTS`, from a batch of outputs that would be far apart if they were logits."""
    rows = outputs.reshape(len(outputs), -1)
    rows = rows[~np.isnan(rows).any(axis=1)]
    if not rows.size or rows.min() < -_ROUNDING or rows.max() > 1 + _ROUNDING:
        return LOGITS
    if rows.shape[1] > 1 and np.abs(rows.sum(axis=1) - 1).max() <= _ROUNDING:
        return PROBABILITIES
    return LABEL_PROBABILITIES if np.ptp(rows) else LOGITS


def as_logits(
    outputs: Any,
    kind: str | None,
    task: str,
    log: Callable[[Any], Any] = np.log,
    join: Callable[[list[Any], int], Any] = np.concatenate,
) -> Any:
    """A batch's outputs as the losses and the scores take them: a logit for each class or label.

    A regression's are left as they are. For a `Tensor`, pass its own `log` and `join`.
    """
    if task == "regression":
        return outputs
    if kind in (PROBABILITIES, LABEL_PROBABILITIES):
        tiny = float(np.finfo(outputs.dtype).tiny)
        logits = log(outputs.clip(tiny, None))
        is_softmax = kind == PROBABILITIES and task == "classification"
        outputs = logits if is_softmax else logits - log((1 - outputs).clip(tiny, None))
    if task == "classification" and outputs.shape[1:] in ((), (1,)):  # The second class's score.
        column = outputs.reshape(-1, 1)
        return join([column * -0.5, column * 0.5], 1)
    return outputs


def _is_learnt(primitive: Primitive) -> bool:
    """Whether this mixes its inputs by trained weights. Those of (1 - p, p) are only signs."""
    if not isinstance(primitive, _WEIGHTED):
        return bool(primitive.inner()) or hasattr(primitive, "numerator")
    weight = primitive.weight
    return not isinstance(primitive, Dense) or weight.shape[1] > 1 or not _are_signs(weight)


def _are_signs(weight: Array) -> bool:
    return bool((np.abs(to_host(weight)) == 1).all())
