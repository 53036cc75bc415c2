"""Fingerprints of samples and of networks, and the record that is made of them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.layers import Module
from nplayers.layers.module import LIBRARY, config_of, describe
from nplayers.runtime.info import ModelInfo

# The hashes that a record keeps. More would find a smaller overlap, and each costs 16 bytes.
_SKETCH_SIZE = 128
_CHUNK_BYTES = 1 << 22


def record_training(model: Module, train: Dataset, source: Mapping[str, Any]) -> ModelInfo:
    """What `model` is to remember of `train`. `source` may be the settings of a whole run."""
    hashes, (low, high) = _sample_hashes(train), _range(train)
    dataset, options = source.get("dataset"), source.get("data_options")
    return ModelInfo(
        task=train.task,
        classes=list(train.classes),
        input_shape=list(train.sample_shape),
        dtype=train.dtype.name,
        preprocessing=train.preprocessing,
        low=low,
        high=high,
        dataset=dataset if isinstance(dataset, str) else None,
        options=options if isinstance(options, dict) else {},
        samples=_digest(hashes, train.labels),
        network=_digest(np.frombuffer(json.dumps(layers_of(model)).encode(), np.uint8)),
        sketch=np.unique(hashes)[:_SKETCH_SIZE].astype(">u8").tobytes().hex(),
    )


def fingerprint(data: Dataset | None) -> str | None:
    """A hash of the samples and their targets, in their order."""
    return None if data is None else _digest(_sample_hashes(data), data.labels)


def layers_of(model: Module) -> dict[str, str]:
    """Each layer by its dotted name, as it would be typed."""
    return {name: _constructor_call(layer) for name, layer in model.named_modules()}


def share_trained_on(data: Dataset, record: ModelInfo) -> float:
    """An estimate of the share of `data` that was among a model's training samples.

    The samples whose hashes are as low as the sketch's are a random draw from `data`, and each of
    them that training saw is in the sketch.
    """
    sketch, hashes = np.frombuffer(bytes.fromhex(record.sketch), ">u8"), _sample_hashes(data)
    drawn = hashes[hashes <= sketch.max()] if len(sketch) >= _SKETCH_SIZE else hashes
    return float(np.isin(drawn, sketch).mean()) if len(drawn) else 0.0


def _constructor_call(layer: Module) -> str:
    if next(layer.named_children(), None) is None:
        arguments = describe(layer).partition("(")[2].removesuffix(")")
    else:
        config = config_of(layer)
        plain = [k for k, v in config.items() if k != "type" and isinstance(v, int | float | str)]
        arguments = ", ".join(f"{key}={config[key]!r}" for key in plain)
    return f"{_class_meant(type(layer)).__name__}({arguments})"


def _class_meant(own: type[Module]) -> type[Module]:
    """A subclass that keeps a library layer's meaning, to log perhaps, counts as that layer."""
    parent = next((base for base in own.__mro__ if LIBRARY.get(base.__name__) is base), own)
    same = own.forward is parent.forward or vars(own).get("lower") is parent.lower
    return parent if same else own


def _chunks(data: Dataset) -> Iterator[Array]:
    step = max(1, _CHUNK_BYTES // max(1, data.take(slice(1)).nbytes))
    for start in range(0, len(data), step):
        yield np.ascontiguousarray(data.take(slice(start, start + step)))


def _sample_hashes(data: Dataset) -> Array:
    digests = (hashlib.sha256(sample).digest()[:8] for chunk in _chunks(data) for sample in chunk)
    return np.frombuffer(b"".join(digests), "<u8")


def _range(data: Dataset) -> tuple[float, float]:
    if data.dtype == np.uint8:
        return 0.0, 1.0
    ends = np.array([(chunk.min(), chunk.max()) for chunk in _chunks(data)])
    return float(ends.min()), float(ends.max())


def _digest(*arrays: Array) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
