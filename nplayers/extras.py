"""Optional dependencies, imported where they are used."""

import importlib
from typing import Any

# The packages, by module, that an install of only numpy and h5py lacks.
REQUIRED = {
    "scipy": "scipy",
    "opt_einsum": "opt-einsum",
    "threadpoolctl": "threadpoolctl",
    "tqdm": "tqdm",
    "PIL": "pillow",
    "filelock": "filelock",
}
# Each extra's, for someone who has no clone: "nplayers[extra]" could fetch a stranger's package.
PACKAGES = {
    "plot": "matplotlib",
    "sweep": "optuna sqlalchemy",
    "mpi": "mpi4py",
    "onnx": "onnx",
    "sklearn": "scikit-learn",
    "pretrained": "huggingface-hub safetensors",
    "compiler": "ziglang",
}


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of nplayers installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}: {how_to_install(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from error


def how_to_install(extra: str) -> str:
    """The commands that install an extra, in words."""
    anywhere = f"run pip install {PACKAGES[extra]}, or " if extra in PACKAGES else ""
    return f'{anywhere}in a clone of nplayers, pip install ".[{extra}]"'
