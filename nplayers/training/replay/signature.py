"""All that decides which calls a step makes, so that a recording is known to be out of date."""

import functools
import operator
import pickle
import sys
import types
import zlib
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.kernels import engine
from nplayers.layers import Buffer, Module
from nplayers.layers.module import is_stock
from nplayers.tracing.recording import is_library

from ..step import Step

# The methods by which a step enters an optimizer, a schedule or a loss.
_ENTRIES = ("__call__", "step", "update", "zero_grad", "buffers", "options")
_PLAIN = (int, float, str, bytes, np.generic, np.dtype, type(None))


class Signature:
    """The attributes of a step's model and loss at any depth, but for the values of its state; the
    variables that a user's functions among them can reach; and the layout of the data.

    `is_ours` is whether the model and the loss run only the library's code. One without the data,
    whose labels may be many, is compared only as far as it goes.
    """

    def __init__(self, step: Step, with_data: bool = True) -> None:
        self._entries: list[tuple[Any, ...]] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding an object keeps its id its own.
        self.is_ours = True
        self._visit("model", step.model)
        self._visit("loss", step.objective)
        optimizer: Any = step.update.optimizer
        for group in optimizer.param_groups:
            members = [id(each) for each in group["params"]]
            self._visit("optimizer", [id(group), optimizer.form(group), members])
        if with_data:
            self._visit_data(step)
        del self._seen

    def difference(self, later: "Signature") -> str | None:
        """The name of the first thing that has changed, if any has."""
        pairs = zip(self._entries, later._entries, strict=False)  # Lengths are entries too.
        return next((new[0] for old, new in pairs if old != new), None)

    def _visit_data(self, step: Step) -> None:
        labels, stored = step.train.labels, step.storage() if step.deferred else ()
        layouts = [each is not None and (each.shape, each.strides, each.dtype) for each in stored]
        self._visit("data", [layouts, labels.min(), labels.max(), id(engine.library())])

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self._entries.append((name, type(value), value if value == value else "NaN"))
        elif id(value) in self._seen:
            self._entries.append((name, self._seen[id(value)][0]))
        elif isinstance(value, tuple):
            self._visit_each(name, value)
        else:
            self._seen[id(value)] = len(self._seen), value
            if isinstance(value, list | dict):
                self._visit_each(name, value)
            else:
                self._entries.append((name, type(value), _essence(value)))
                self._visit_inside(name, value)

    def _visit_each(self, name: str, values: Any) -> None:
        self._entries.append((name, "length", len(values)))
        for key, each in values.items() if isinstance(values, dict) else enumerate(values):
            self._visit(key if isinstance(key, str) else name, each)

    def _visit_inside(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit(name, None if isinstance(value, Parameter | Buffer) else value.data)
            return
        if isinstance(value, functools.partial | operator.methodcaller):  # As ONNX's import has.
            self._visit(name, value.__reduce__()[1:])
            return
        is_operator = getattr(value, "__module__", None) == operator.add.__module__
        if callable(value) and not (is_operator or is_ours(value)):
            self.is_ours = False
        if isinstance(value, types.MethodType):
            self._visit(name, (value.__self__, value.__func__))
        elif isinstance(value, types.FunctionType):
            self._visit(name, None if is_ours(value) else _variables(value))
        elif isinstance(value, type):
            self._visit(name, dict(vars(value)) if _is_users(value) else None)
        elif isinstance(value, types.SimpleNamespace) or not _is_pythons(type(value)):
            own = [kind for kind in type(value).__mro__ if _is_users(kind)] * callable(value)
            self._visit(name, (getattr(value, "__dict__", None), *own))


def is_ours(value: Any) -> bool:
    """Whether a function, a layer or another object runs only the library's code."""
    if isinstance(value, Module):
        return is_stock(value)
    if isinstance(value, types.FunctionType | types.MethodType):
        return is_library(getattr(value, "__globals__", {}).get("__name__", ""))
    methods = [getattr(value, name) for name in _ENTRIES if hasattr(value, name)]
    return is_library(type(value).__module__) and all(map(is_ours, filter(callable, methods)))


def _is_pythons(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def _is_users(kind: type) -> bool:
    return not (is_library(kind.__module__) or _is_pythons(kind) or kind.__module__[:5] == "numpy")


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the enclosing variables that a function names, and its defaults."""
    code, known = function.__code__, function.__globals__
    found = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[name] = cell.cell_contents if cell != types.CellType() else None
    return found | {"a default argument": function.__defaults__}


def _essence(value: Any) -> Any:
    """What tells an object from another, apart from its attributes."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if isinstance(value, Tensor):
        own = id(value) if isinstance(value, Parameter) else None
        return own, value.shape, value.dtype, value.data.strides, value.requires_grad
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return pickle.dumps(value)
    return frozenset(value) if isinstance(value, set | frozenset) else id(value)
