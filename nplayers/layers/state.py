"""The tensors that a module keeps: finding them, copying them in and out, and moving them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import array_module, resolve_device, to_device, to_host
from nplayers.autograd.tape import recording
from nplayers.autograd.tensor import as_tensor

from .arguments import PerAxis

_Kind = TypeVar("_Kind", bound=Tensor)

# These hold no tensor, and are most of the attributes that each call would search.
_PLAIN_TYPES = frozenset([bool, int, float, str, PerAxis, type(None), type(np.dtype(np.float32))])


class Buffer(Tensor):
    """A tensor that a module keeps and moves, and saves if `persistent`, but does not learn."""

    __slots__ = ("keeps_dtype", "persistent")

    def __init__(self, array: Any, keeps_dtype: bool = False, *, persistent: bool = True) -> None:
        super().__init__(array)
        self.persistent = persistent
        self.keeps_dtype = keeps_dtype or self.dtype.kind != "f"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes the values, and not the graph that they may have come from."""
        return partial(Buffer, persistent=self.persistent), (self.data, self.keeps_dtype)


class Stateful:
    """A base of `Module`. Its state is the `Parameter`s and `Buffer`s among its attributes."""

    _dtype: Any = np.dtype(np.float32)
    _device = "cpu"
    _empty_buffers: Mapping[str, bool] = {}
    """The buffers that are None for now, and whether each is persistent."""

    def __setattr__(self, name: str, value: Any) -> None:
        """A buffer stays a buffer, and a parameter takes only another, as in PyTorch."""
        old = vars(self).get(name)
        if isinstance(value, Parameter | Buffer | Stateful):
            pass
        elif isinstance(old, Parameter) and value is not None:
            raise not_a_parameter(self, name, value)
        elif isinstance(old, Buffer) or (old is None and name in self._empty_buffers):
            value = self._as_buffer(name, value, old)
        super().__setattr__(name, value)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters in definition order, each once, with their `state_dict` keys."""
        return self._named(Parameter)

    def parameters(self) -> list[Parameter]:
        """The parameters in definition order, each once."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Buffer]]:
        """The buffers in definition order, each once, with their dotted names."""
        return self._named(Buffer)

    def buffers(self) -> list[Buffer]:
        """The buffers in definition order, each once."""
        return [buffer for _, buffer in self.named_buffers()]

    def register_buffer(self, name: str, array: Any, persistent: bool = True) -> None:
        """PyTorch's way to write `self.name = Buffer(array)`."""
        if array is None:
            self._empty_buffers = {**self._empty_buffers, name: persistent}
        setattr(self, name, None if array is None else Buffer(array, persistent=persistent))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze all the parameters, or thaw them. Statistics have their own switch."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
            if not requires_grad:
                parameter.grad = None  # An optimizer would go on stepping along a stale one.
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients, or else make them zeros."""
        for parameter in self.parameters():
            if (grad := parameter.grad) is not None:
                parameter.grad = None if set_to_none else array_module(grad).zeros_like(grad)

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of the parameters and buffers, under PyTorch's keys."""
        return {name: snapshot(tensor) for name, tensor in self._persistent_state().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Copy `state` in. Every fault is reported before anything changes.

        Without `strict`, missing and unexpected keys are let pass.
        """
        own = self._persistent_state()
        given = {name: to_host(Tensor(state[name]).data) for name in own if name in state}
        faults = [
            f"{name} is {array.dtype} of shape {array.shape}, expected {own[name].shape}"
            for name, array in given.items()
            if array.shape != own[name].shape or array.dtype.kind not in "fiub"
        ]
        if strict:
            faults += [f"{name} is missing" for name in own if name not in state]
            faults += [f"{name} is unexpected" for name in state if name not in own]
        if faults:
            raise ValueError(f"the state does not fit this model: {'; '.join(faults)}")
        for name, array in given.items():
            own[name].data = to_device(array.astype(own[name].dtype, "C"), own[name].device)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move to "cpu", "cuda" or "auto", or to float32 or float64, in place."""
        if dtype is None and device is not None and not isinstance(device, str):
            device, dtype = None, device  # As PyTorch's `to(dtype)`.
        device = self.device if device is None else resolve_device(device)
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"a model computes in float32 or float64, not {dtype}")
        for _, tensor in self._state():
            kind = tensor.dtype if getattr(tensor, "keeps_dtype", False) else dtype
            tensor.data = to_device(tensor.data, device).astype(kind, copy=False)
            if tensor.grad is not None:
                tensor.grad = to_device(tensor.grad, device).astype(kind, copy=False)
        self._note_placement(device, dtype)
        return self

    def cpu(self) -> Self:
        """PyTorch's way to write `to("cpu")`."""
        return self.to("cpu")

    def cuda(self) -> Self:
        """PyTorch's way to write `to("cuda")`."""
        return self.to("cuda")

    @property
    def device(self) -> str:
        """Where the weights are."""
        return next((tensor.device for _, tensor in self._state()), self._device)

    @property
    def dtype(self) -> Any:
        """The type of the weights."""
        like = self._weights()
        return self._dtype if like is None else like.dtype

    def _as_buffer(self, name: str, value: Any, old: Buffer | None) -> Tensor | None:
        """What a buffer becomes when it is assigned `value`."""
        persistent = self._empty_buffers[name] if old is None else old.persistent
        if value is None:
            self._empty_buffers = {**self._empty_buffers, name: persistent}
            return None
        if (tensor := as_tensor(value)).symbolic:
            return tensor  # The trace puts the buffer back.
        if tensor.dtype.kind not in "fiub":
            raise TypeError(
                f"{type(self).__name__}.{name} is a buffer, and takes a tensor, an array or None, "
                f"not a {type(value).__name__}"
            )
        keeps_dtype = False
        if old is not None:
            fits = np.can_cast(tensor.dtype, old.dtype, "same_kind")
            tensor = tensor.to(old.device, old.dtype if fits else None)
            keeps_dtype = fits and old.keeps_dtype
        buffer = Buffer(tensor.data, keeps_dtype, persistent=persistent)
        if tensor.requires_grad and recording.get():
            buffer._node, buffer.requires_grad = tensor._source(), True
        return buffer

    def _named(self, kind: type[_Kind]) -> list[tuple[str, _Kind]]:
        found: dict[int, tuple[str, _Kind]] = {}
        for name, tensor in self._state():
            if isinstance(tensor, kind):
                found.setdefault(id(tensor), (name, tensor))
        return list(found.values())

    def _members(self) -> Iterator[tuple[str, Any]]:
        return _find_members(vars(self).items())

    def _state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for name, member in self._members():
            if isinstance(member, Stateful):
                yield from member._state(f"{prefix}{name}.")
            elif isinstance(member, Parameter | Buffer):
                yield prefix + name, member

    def _persistent_state(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._state() if getattr(each, "persistent", True)}

    def _weights(self) -> Tensor | None:
        """The first tensor that has the module's type."""
        own = vars(self)
        if isinstance(weight := own.get("weight"), Parameter):
            return weight  # Most layers have one, and every call asks.
        if _PLAIN_TYPES.issuperset(map(type, own.values())):
            return None
        typed = (each for _, each in self._state() if not getattr(each, "keeps_dtype", False))
        return next(typed, None)

    def _note_placement(self, device: str, dtype: Any) -> None:
        """For the parts that have no tensor to tell it by."""
        self._device, self._dtype = device, dtype
        for _, member in self._members():
            if isinstance(member, Stateful):
                member._note_placement(device, dtype)


def not_a_parameter(owner: Stateful, name: str, value: Any) -> TypeError:
    """The error for a value that would take a parameter out of training and of checkpoints."""
    return TypeError(
        f"{type(owner).__name__}.{name} is a parameter, and takes a Parameter or None, not a "
        f"{type(value).__name__}: wrap the values in nl.Parameter, or assign an array to "
        f"{name}.data"
    )


def places(owner: Stateful) -> Iterator[tuple[str, Stateful, str, Any]]:
    """Each module, parameter and buffer inside `owner`: its path, holder, name there, and itself.

    The inside of a module that stands in several places is listed for the first only.
    """
    seen: set[int] = set()

    def walk(holder: Stateful, prefix: str) -> Iterator[tuple[str, Stateful, str, Any]]:
        seen.add(id(holder))
        for name, member in holder._members():
            if isinstance(member, Stateful | Parameter | Buffer):
                yield prefix + name, holder, name, member
            if isinstance(member, Stateful) and id(member) not in seen:
                yield from walk(member, f"{prefix}{name}.")

    return walk(owner, "")


def snapshot(tensor: Tensor | None) -> Any:
    """A NumPy copy of a tensor's value; None for None."""
    return None if tensor is None else np.array(tensor.numpy())


def _find_members(items: Iterable[tuple[Any, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules and tensors among `items`, also in lists, tuples and dicts at any depth."""
    for key, value in items:
        if type(value) in _PLAIN_TYPES:
            continue
        if isinstance(value, (Stateful, Tensor)):
            yield f"{prefix}{key}", value
        elif isinstance(value, (list, tuple, dict)):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _find_members(inner, f"{prefix}{key}.")
