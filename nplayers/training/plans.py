"""What a resumed run must share with the saved one, as plain data that is alike in any process."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

# A larger array, such as a picture that an augmentation mixes in, is known by its shape alone.
_MOST_NUMBERS = 4096


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Each setting in `given` that was saved otherwise, in words; empty if there is none."""
    changed = [key for key in given if saved.get(key) != given[key]]
    return "; ".join(f"{key} was {saved.get(key)}, not {given[key]}" for key in changed)


def function_name(function: object) -> str:
    """The name of a function, or of a callable object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def arguments_of(part: object, role: str) -> dict[str, Any]:
    """The keywords of a partial function, or the arguments that an object keeps under their names.

    Those that its `state_dict` holds change as it runs, and are left out.
    """
    if isinstance(part, partial):
        given = part.keywords
    else:
        kept = getattr(part, "__dict__", {})
        state = part.state_dict() if hasattr(part, "state_dict") else {}
        names = inspect.signature(type(part).__init__).parameters
        given = {name: kept[name] for name in names if name in kept and name not in state}
    return {f"the {role}'s {name}": plain(value) for name, value in given.items()}


def plain(value: object) -> Any:
    """Text and numbers as JSON gives them back. Anything else is known only by its name."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return function_name(value)
    array = np.asarray(value)
    comparable = array.dtype.kind in "biuf" and not np.isnan(array).any()
    return array.tolist() if comparable and array.size <= _MOST_NUMBERS else str(array.shape)
