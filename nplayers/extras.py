"""Optional dependencies, imported where they are used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of nplayers installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}: in a clone of nplayers, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
