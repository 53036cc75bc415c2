"""A small network's training step in JAX, from its `config()` and `state_dict()`.

The whole step is one `jit`, which is given its state to overwrite. Signals are channels-last.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nplayers.autograd.backend import Array

State = dict[str, Any]

_RATE, _BETAS, _EPS = 1e-3, (0.9, 0.999), 1e-8


def training_step(
    config: dict[str, Any], state: State, x: Array, labels: Array
) -> Callable[[], Any]:
    """A function that starts the next step of Adam on this batch, and returns its loss."""
    arrays = {key: _arranged(array) for key, array in state.items() if array.dtype.kind == "f"}
    running = {key: arrays.pop(key) for key in list(arrays) if "running" in key}
    means, squares = (jax.tree.map(jnp.zeros_like, arrays) for _ in range(2))
    carried = [(arrays, running, means, squares, jnp.zeros(()))]
    batch = jnp.asarray(x if x.ndim == 2 else x.transpose(0, 2, 1)), jnp.asarray(labels)

    def loss_of(weights: State, running: State, x: Any, labels: Any) -> tuple[Any, State]:
        running = dict(running)
        for number, layer in enumerate(config["layers"]):
            x = _layer(layer, f"{number}.", weights, running, x)
        return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean(), running

    def step(state: Any, x: Any, labels: Any) -> tuple[Any, Any]:
        weights, running, means, squares, count = state
        (loss, running), grads = jax.value_and_grad(loss_of, has_aux=True)(
            weights, running, x, labels
        )
        (beta1, beta2), count = _BETAS, count + 1
        means = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, means, grads)
        squares = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, squares, grads)
        root = jnp.sqrt(1 - beta2**count)
        rate, eps = _RATE * root / (1 - beta1**count), _EPS * root
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + eps), weights, means, squares
        )
        return (weights, running, means, squares, count), loss

    compiled = jax.jit(step, donate_argnums=0)

    def call() -> Any:
        carried[0], loss = compiled(carried[0], *batch)
        return loss

    return call


def _arranged(array: Array) -> Any:
    """A weight with its outputs last, as XLA's CPU kernels want it."""
    return jnp.array(array.T.copy())


def _layer(layer: dict[str, Any], prefix: str, weights: State, running: State, x: Any) -> Any:
    weight, bias = (weights.get(prefix + name) for name in ("weight", "bias"))
    match layer["type"]:
        case "Linear":
            x = x @ weight
        case "Conv1d":
            padding, axes = [tuple(layer["padding"]) * 2], ("NWC", "WIO", "NWC")
            x = jax.lax.conv_general_dilated(x, weight, (1,), padding, dimension_numbers=axes)
        case "BatchNorm1d":
            mean, variance, size = x.mean((0, 1)), x.var((0, 1)), x.shape[0] * x.shape[1]
            for name, value in (
                ("running_mean", mean),
                ("running_var", variance * size / (size - 1)),
            ):
                running[prefix + name] += layer["momentum"] * (value - running[prefix + name])
            x = (x - mean) * (jax.lax.rsqrt(variance + layer["eps"]) * weight)
        case "ReLU":
            x = jax.nn.relu(x)
        case "MaxPool1d":
            x = x[:, : x.shape[1] // 2 * 2].reshape(len(x), -1, 2, x.shape[2]).max(2)
        case "AdaptiveAvgPool1d":
            x = x.mean(1)
        case kind if kind != "Flatten":
            raise ValueError(f"the JAX side has no {kind}: it takes small-mlp and small-cnn")
    return x if bias is None else x + bias
