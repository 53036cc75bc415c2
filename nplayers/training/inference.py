"""Running a model or an artifact on a batch, in the same way wherever it is scored."""

from nplayers.artifact import Program
from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.layers import Module
from nplayers.layers.module import evaluation_mode
from nplayers.runtime.primitive import as_floats


def model_inputs(model: Module, inputs: Array) -> Array:
    """A batch as floats on the model's device. uint8 travels as it is, being 4 times smaller."""
    return as_floats(to_device(inputs, model.device), model.dtype)


def outputs_of(model: Module | Program, inputs: Array) -> Tensor:
    """A batch's outputs in evaluation mode, with nothing recorded for a gradient."""
    if not isinstance(model, Module):
        return Tensor(to_host(model(inputs)))
    with evaluation_mode(model), no_grad():
        return model(model_inputs(model, inputs))
