"""The features of a frozen body, which are computed once, so that only its head runs in a step."""

import json
import zlib
from typing import NamedTuple

import numpy as np

from nplayers.autograd import no_grad
from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.layers import Dropout, Module
from nplayers.layers.module import evaluation_mode
from nplayers.models import Backbone
from nplayers.progress import tracked
from nplayers.tracing.recording import is_library

from .evaluation import model_inputs
from .fingerprints import fingerprint
from .parallel import Group

# Images that pass through the body at once. A fixed number makes a resumed run's features the same.
_CHUNK = 8
# The features of this many samples take 2 GB at most. A larger set runs the body in each step.
_MAX_SAMPLES = 250_000


class Trained(NamedTuple):
    """The part of a model that a step must run, and the data as it reaches that part."""

    model: Module
    train: Dataset
    validation: Dataset | None


class FeatureCache:
    """Keeps what a `Backbone`'s body makes of samples that are not augmented."""

    def __init__(self, whole: Trained, group: Group) -> None:
        self._whole, self._group = whole, group
        self._key: object = None
        self._features: list[Array] = []

    def trained(self) -> Trained:
        """The head and the features while the body is frozen, and otherwise the whole model.

        Ask before each epoch, since a callback may have changed the body or the samples.
        """
        model, train, validation = self._whole
        sets = [train] if validation is None else [train, validation]
        fits = sum(map(len, sets)) <= _MAX_SAMPLES
        if not (isinstance(model, Backbone) and fits and _has_frozen_body(model)):
            self._key, self._features = None, []
            return self._whole
        if (key := (_body_key(model), *map(fingerprint, sets))) != self._key:
            self._key, self._features = key, [self._compute(model, data) for data in sets]
        first, *rest = (d.with_samples(each) for d, each in zip(sets, self._features, strict=True))
        return Trained(model.head, first, rest[0] if rest else None)

    def _compute(self, model: Backbone, data: Dataset) -> Array:
        def features(start: int) -> Array:
            inputs = model_inputs(model, data.take(slice(start, start + _CHUNK)))
            return model.features(inputs).numpy()

        with evaluation_mode(model), no_grad():
            first = features(0)
            found = np.zeros((len(data), *first.shape[1:]), first.dtype)
            starts = range(0, len(data), _CHUNK)[self._group.rank :: self._group.size]
            for start in tracked(starts, "computing features", "batches"):
                found[start : start + _CHUNK] = features(start) if start else first
        return self._group.sum(found)


def _has_frozen_body(model: Backbone) -> bool:
    """Whether all that comes before the head is the library's, and the same in every step."""
    body = [child for name, child in model.named_children() if name != model.head_name]
    parts = [part for child in body for part in child.modules()]
    return (
        not any(each.requires_grad for child in body for each in child.parameters())
        and all(map(_is_the_librarys, (model, *parts)))
        and not any(part.training and _varies_in_training(part) for part in parts)
    )


def _is_the_librarys(part: Module) -> bool:
    return is_library(type(part).__module__) and not {"forward", "features"} & vars(part).keys()


def _varies_in_training(part: Module) -> bool:
    return isinstance(part, Dropout) or not getattr(part, "statistics_frozen", True)


def _body_key(model: Backbone) -> object:
    state = model.state_dict()
    arrays = (state[key] for key in state if not key.startswith(f"{model.head_name}."))
    return json.dumps(model.config()), [zlib.crc32(array.tobytes()) for array in arrays]
