"""The preset `mlp` as scikit-learn's classifier and regressor. Needs the extra sklearn."""

import numbers
from typing import Any, Self

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo, as_logits
from nplayers.datasets import Dataset
from nplayers.datasets.tables.frames import frame_rows, is_frame
from nplayers.extras import require
from nplayers.folding import fold
from nplayers.training import Settings
from nplayers.training.fitting import frame_for_training
from nplayers.training.preparation import trained_model

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state, multiclass, validation  # noqa: E402

__all__ = ["Classifier", "Regressor"]

# With fewer rows, those held out would tell little and be missed.
_LEAST_VALIDATED = 50


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """What the two share. An argument that is None is the preset's own."""

    def __init__(
        self,
        *,
        width: int | None = None,
        depth: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        validation: float = 0.2,
        random_state: Any = 0,
    ) -> None:
        self.width, self.depth, self.epochs, self.batch_size = width, depth, epochs, batch_size
        self.lr, self.weight_decay = lr, weight_decay
        self.validation, self.random_state = validation, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _inputs(self, X: Any, reset: bool) -> Any:
        """A frame as it is, since its columns have names and types; anything else as floats."""
        if not is_frame(X):
            options = {"dtype": np.float32, "ensure_all_finite": "allow-nan"}
            return validation.validate_data(self, X, reset=reset, **options)
        if reset:
            return validation.validate_data(self, X, skip_check_array=True)
        return X

    def _train(self, X: Any, targets: Any, task: str, classes: list[str] | None = None) -> None:
        validation.check_consistent_length(X, targets)
        if is_frame(X):
            data = frame_for_training(X, targets, task, ModelInfo())
            data.classes = classes or data.classes
        else:
            data = Dataset(X, targets, classes, task=task)
        given = {name: value for name, value in self.get_params().items() if value is not None}
        seed = given.pop("random_state", None)
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        given["options"] = {name: given.pop(name) for name in ("width", "depth") if name in given}
        given["validation"] = self.validation if len(data) >= _LEAST_VALIDATED else 0
        settings = Settings.from_recipe("mlp", dataset="table", seed=int(seed), **given)
        self.program_ = fold(trained_model(settings, data).model, data.sample_shape)

    def _outputs(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        X, program = self._inputs(X, reset=False), self.program_
        rows = frame_rows(X, program.preprocessing) if is_frame(X) else X
        # In float32 an answer's last digits would depend on the other rows in the batch.
        return Program(program.stages, program.input_shape, np.float64)(rows)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A small network for the classes of a table, which may have categories and gaps.

    `X` is an array of numbers, or a frame of pandas or Polars, whose columns are matched by name.
    `validation` is the fraction that decides when to stop. After `fit`, `program_` is the folded
    `Program`, to save or to export.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new network."""
        X, y = self._inputs(X, reset=True), validation.column_or_1d(_required(y), warn=True)
        multiclass.check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and a classifier needs two or more")
        self._train(X, labels, "classification", [str(name) for name in self.classes_])
        return self

    def predict_proba(self, X: Any) -> Any:
        """Each row's probabilities, in the order of `classes_`."""
        logits = as_logits(self._outputs(X), self.program_.trained_on.outputs, "classification")
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Any:
        """Each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """As `Classifier`, for one target or several that are numbers."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new network."""
        X = self._inputs(X, reset=True)
        y = validation.check_array(_required(y), ensure_2d=False, dtype=np.float64, input_name="y")
        self._target_shape = y.shape[1:]
        self._train(X, y, "regression")
        return self

    def predict(self, X: Any) -> Any:
        """Each row's values, in the shape that `y` had."""
        return self._outputs(X).reshape(-1, *self._target_shape)


def _required(y: Any) -> Any:
    if y is None:  # scikit-learn's checks look for these words.
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    return y
