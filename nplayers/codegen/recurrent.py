"""A GRU or an LSTM as one call."""

import numpy as np

from nplayers.autograd.backend import Array, to_host
from nplayers.native.geometry import PANEL, round_up
from nplayers.runtime import Int8Weights, Recurrent

from .primitives import emit
from .schedule import Schedule, Struct, View, Word

# The steps whose inputs are multiplied together, and so share one reading of the weights. More
# would push the state's weights from the cache; a microcontroller has memory for only a few.
_BLOCK, _COMPACT_BLOCK = 24, 4


@emit.register
def recur(stage: Recurrent, schedule: Schedule, x: View, stored: Int8Weights | None = None) -> View:
    """Add the layer's call. With `stored`, its weights stay int8."""
    steps, hidden, features = stage.steps(x.shape), stage.hidden, stage.features
    out, x, state = schedule.new(stage.output_shape(x.shape)), schedule.viewed(x), None
    if stage.reads_state:
        x = schedule.arranged(x)
        state = x.sliced([slice(steps * features, None)])
        x = x.sliced([slice(steps * features)]).reshaped((steps, features))
    columns = round_up(len(stage.weight_hh), PANEL)

    def vector(array: Array | None) -> View | None:
        numbers = np.zeros(0) if array is None else to_host(array).ravel()
        return schedule.weights(np.pad(numbers, (0, columns - len(numbers))))

    def panels(weight: Array) -> View | None:
        rows = np.pad(to_host(weight), [(0, columns - len(weight)), (0, 0)])
        packed = rows.reshape(-1, PANEL, weight.shape[1]).swapaxes(1, 2)
        return schedule.weights(packed, np.int8 if stored else np.float32)

    if stored:
        kernel, block = "recur_int8", 1
        weights = [*map(panels, stored.integers.values()), *map(vector, stored.scales)]
    else:
        kernel, block = "recur", _COMPACT_BLOCK if schedule.compact else _BLOCK
        weights = [panels(stage.weight_ih), panels(stage.weight_hh)]
    weights += [vector(stage.bias_ih), vector(stage.bias_hh)]
    peephole = (
        None if stage.peephole is None else np.pad(to_host(stage.peephole).ravel(), (0, PANEL))
    )
    options = Word(stage.cell.upper()), stage.reverse, stage.activation == "relu", stage.sequence
    layer = Struct("recurrent_layer", [*options, steps, features, hidden, columns, *x.steps, block])
    memory = schedule.new((3 * round_up(hidden, PANEL) + (block + 1) * columns + PANEL,))
    arguments = layer, x, state, *weights, schedule.weights(peephole), out, memory
    schedule.call("inference/recurrent.h", kernel, *arguments)
    return out
