"""From a model to a faster program."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.kernels import release_buffers, samples
from nplayers.kernels.threads import serial_blas
from nplayers.layers import Module, lower
from nplayers.layers.arguments import count
from nplayers.layers.respro import warn_if_vanished
from nplayers.runtime import (
    Affine,
    Block,
    Constant,
    Program,
    chains,
    primitive,
)
from nplayers.runtime.checks import as_shape
from nplayers.runtime.primitive import Stages

from .checking import check_fold
from .describing import describe
from .lowering import checked_lower
from .ranges import keep_in_range
from .rewriting import rewrite
from .rules import RULES
from .strategy import collapse_stages
from .target import Target, default_memory

STRATEGIES = ("auto", "collapse", "layers")


def fold(
    model: Module,
    input_shape: Sequence[int],
    *,
    strategy: str = "auto",
    tolerance: float = 1e-4,
    batch_size: int = 64,
    classes: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    max_memory: int | None = None,
    check: Any = True,
) -> Program:
    """A snapshot of `model` in evaluation mode, as a program for samples of `input_shape`.

    The program has the model's type and device, and the model is left as it was.

    Args:
        strategy: "collapse" turns every ReSPro block into a matrix M and a quadratic form Q.
            "layers" runs blocks layer by layer. "auto" takes for each block whichever it
            estimates to be faster. All three merge constants, branches and stacks first.
        tolerance: A bound on what is dropped from Q: its largest absolute row sum, over Q's.
        batch_size: The batch that the program is planned for. It runs any.
        classes, preprocessing: Stored in the artifact, for `nplayers predict`. By default they
            are those that the model was trained with.
        max_memory: The bytes that one collapse may take; by default half of the machine's.
        check: A batch of real samples, on which the program must give the model's outputs, or
            `FoldError` is raised. Unless it is False, each `lower` of your own is also compared
            with its `forward`, and one that differs raises `LoweringError`.
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"unknown strategy {strategy!r}: choose from {', '.join(STRATEGIES)}")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}")
    shape, batch_size = as_shape(input_shape, "input_shape"), count(batch_size, "batch_size")
    memory = default_memory() if max_memory is None else max_memory
    target = Target(model.dtype, model.device, batch_size, float(tolerance), memory)

    lowering = lower if check is False else checked_lower
    lowered = [stage.map_arrays(primitive.host_float64) for stage in lowering(model, shape)]
    report: dict[str, Any] = {
        "strategy": strategy,
        "tolerance": target.tolerance,
        "batch_size": batch_size,
        "multiply_adds": chains.multiply_adds(lowered, shape),
    }
    described = describe(model, lowered, shape, classes, preprocessing)

    fired = Counter[str]()

    def program(stages: Stages) -> Program:
        report["rules"] = dict(fired)
        return described.program(stages, target.dtype, report, target.device)

    try:
        with serial_blas:
            _check_weights(lowered, shape, target)
            stages = rewrite(lowered, shape, RULES, fired)
            if strategy != "layers":
                program(stages)  # Refuses bad class names before the long work.
                stages = collapse_stages(stages, shape, target, strategy == "collapse", fired)
            folded = program(rewrite(keep_in_range(stages, shape), shape, RULES, fired))
        if not isinstance(check, bool | None):
            check_fold(folded, model, check)
        return folded
    finally:
        release_buffers()


def _check_weights(stages: Stages, shape: Shape, target: Target) -> None:
    """Refuse weights that are not finite, and warn of a block whose output underflows."""
    for stage, before in chains.walk(stages, shape):
        masks = isinstance(stage, Affine | Constant)  # They may hide an entry behind an infinity.
        if any((np.isnan(each) if masks else ~np.isfinite(each)).any() for each in stage.arrays()):
            raise ValueError(f"cannot fold: a {stage.kind} has weights that are NaN or infinite")
        if isinstance(stage, Block) and stage.scale < float(np.finfo(target.dtype).eps):
            y = stage.run(np.random.default_rng(0).random((1, *before)))
            warn_if_vanished(samples.norms(y), np.ones(1), y.shape[1:], target.dtype)
