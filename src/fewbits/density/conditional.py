"""Class-conditional models: p(x | label), the mixture over labels when none is given, and Bayes' rule."""

from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from fewbits.density.arrays import ArrayDensity, FillBlock
from fewbits.density.calibration import MAX_HELD_OUT
from fewbits.density.mixing import mixture_stepper, mixture_surprise
from fewbits.density.values import MISSING
from fewbits.density.walk import Stepper
from fewbits.estimator import Seed
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_amount, check_count

MAX_CLASSES = 1000
MIN_CALIBRATION_CAP = 200
LISTED_CLASSES = 12  # in a message
Label = int | str


def _as_label(value: object, where: str) -> Label:
    if isinstance(value, str) and value:
        return str(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and float(value).is_integer():
        return int(float(value))
    raise InputError(f"{where} is {value!r}. A label is a whole number or a word, and none may be missing.")


def _as_labels(labels: ArrayLike, n_items: int, name: str) -> list[Label]:
    """A label for each item, or one for them all."""
    array = np.asarray(labels, object)
    if array.ndim == 0:
        return [_as_label(array.item(), name)]
    if array.shape not in ((n_items,), (n_items, 1)):
        raise InputError(f"{name} has shape {array.shape}, but there are {n_items:,} items. Give one label for each.")
    return [_as_label(value, f"item {number} of {name}") for number, value in enumerate(array.ravel())]


def _as_classes(labels: list[Label]) -> np.ndarray:
    distinct = set(labels)
    if len({isinstance(label, str) for label in distinct}) > 1:
        raise InputError("labels mixes numbers and words. Use one or the other.")
    if not 2 <= len(distinct) <= MAX_CLASSES:
        raise InputError(f"labels must name 2 to {MAX_CLASSES:,} classes, but names {len(distinct):,}.")
    return np.array(sorted(distinct), object if isinstance(labels[0], str) else None)


class ClassConditional(ArrayDensity):
    """With `labels` in `fit`, `classes_` lists them and `class_prior_` gives each one's share of the items.

    A subclass writes `_learn`, `_class_surprise` and `_class_stepper`. Their `classes` are numbers of `classes_`, one
    for each row, or None for a model that has no labels.
    """

    classes_: np.ndarray | None = None
    class_prior_: np.ndarray

    def _class_surprise(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def _class_stepper(self, n_rows: int, classes: np.ndarray | None) -> Stepper:
        raise NotImplementedError

    @property
    def n_classes(self) -> int:
        """0 for a model that has no labels."""
        return 0 if self.classes_ is None else len(self.classes_)

    def _max_calibration(self) -> int:
        """An item with no label is scored once for each class."""
        return max(MIN_CALIBRATION_CAP, MAX_HELD_OUT // max(1, self.n_classes))

    def fit(
        self,
        X: ArrayLike,
        y: None = None,
        X_valid: ArrayLike | None = None,
        checkpoint: Location | None = None,
        *,
        labels: ArrayLike | None = None,
        valid_labels: ArrayLike | None = None,
    ) -> Self:
        """Learn from the items of X, by maximum likelihood; with `labels`, given each item's class.

        A tenth of X is set aside for validation and another to calibrate `p_values`; or X_valid, with its
        `valid_labels`, is halved for those. Training is saved to `checkpoint` as it goes, and resumes from it.
        """
        if (valid_labels is not None) != (labels is not None and X_valid is not None):
            raise InputError("valid_labels is needed when there are both labels and validation items, and only then.")
        rows, valid_rows = self._training_rows(X, X_valid)
        for name in "classes_", "class_prior_":
            self.__dict__.pop(name, None)
        if labels is None:
            return self._fit_rows(rows, valid_rows, checkpoint)
        self.classes_ = _as_classes(_as_labels(labels, len(rows), "labels"))
        classes, valid_classes = self.class_numbers(labels, len(rows)), None
        self.class_prior_ = np.bincount(classes) / len(classes)
        if valid_rows is not None and valid_labels is not None:
            valid_classes = self.class_numbers(valid_labels, len(valid_rows), "valid_labels")
        return self._fit_rows(rows, valid_rows, checkpoint, classes, valid_classes)

    def _require_classes(self) -> np.ndarray:
        if self.classes_ is None:
            self._require_fit()
            raise InputError("this model was fitted without labels. Fit it with labels to sample or predict a class.")
        return self.classes_

    def class_numbers(self, labels: ArrayLike, n_items: int, name: str = "labels") -> np.ndarray:
        known = self._require_classes().tolist()
        numbers = {label: number for number, label in enumerate(known)}
        try:
            classes = np.array([numbers[label] for label in _as_labels(labels, n_items, name)], np.int32)
        except KeyError as error:
            listed = ", ".join(map(repr, known[:LISTED_CLASSES])) + ", ..." * (len(known) > LISTED_CLASSES)
            raise InputError(f"{name} has {error}, which is not among the model's labels: {listed}.") from None
        return np.broadcast_to(classes, n_items)

    def _each_class(self, n_rows: int) -> np.ndarray:
        """(classes, rows): every row in the first class, then in the second, and so on."""
        return np.arange(self.n_classes, dtype=np.int32)[:, None].repeat(n_rows, axis=1)

    def _class_log_probability(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return -self._class_surprise(values, classes).sum(axis=1, dtype=np.float64)

    def _log_joint(self, values: np.ndarray) -> np.ndarray:
        """log p(row, class), as (rows, classes)."""
        likelihoods = [self._class_log_probability(values, classes) for classes in self._each_class(len(values))]
        return np.stack(likelihoods, axis=1) + np.log(self.class_prior_)

    def _log_probability(self, values: np.ndarray) -> np.ndarray:
        if not self.n_classes:
            return self._class_log_probability(values, None)
        return logsumexp(self._log_joint(values), axis=1)

    def _surprise(self, values: np.ndarray) -> np.ndarray:
        if not self.n_classes:
            return self._class_surprise(values, None)
        surprises = np.array([self._class_surprise(values, classes) for classes in self._each_class(len(values))])
        return mixture_surprise(surprises, np.log(self.class_prior_), self.order_)

    def stepper(self, n_rows: int, labels: ArrayLike | None = None) -> Stepper:
        if labels is not None:
            return self._class_stepper(n_rows, self.class_numbers(labels, n_rows))
        if not self.n_classes:
            return self._class_stepper(n_rows, None)
        steppers = [self._class_stepper(n_rows, classes) for classes in self._each_class(n_rows)]
        return mixture_stepper(steppers, np.log(self.class_prior_))

    def walk_block_rows(self) -> int:
        """With no label, a walk holds a stepper for each class."""
        return max(1, self._class_block_rows() // max(1, self.n_classes // 4))

    def _class_block_rows(self) -> int:
        return super().walk_block_rows()

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        if not self.n_classes or temperature != 1 or np.any(values != MISSING):
            return super().fill(values, generator, temperature)
        # A fresh sample of the mixture needs only one class's network.
        classes = generator.choice(self.n_classes, len(values), p=self.class_prior_).astype(np.int32)
        return self._fill_by(self._class_stepper(len(values), classes), values, generator, temperature)

    def _class_filler(self, labels: ArrayLike, n_items: int, temperature: float) -> FillBlock:
        check_amount("temperature", temperature, zero=True)
        classes = self.class_numbers(labels, n_items)

        def fill(values: np.ndarray, block: slice, generator: np.random.Generator) -> None:
            self._fill_by(self._class_stepper(len(values), classes[block]), values, generator, temperature)

        return fill

    def sample(
        self, n: int = 1, random_state: Seed = None, temperature: float = 1.0, *, labels: ArrayLike | None = None
    ) -> np.ndarray:
        """n new items, of one label, or of a label each. A temperature below 1 sharpens each conditional."""
        if labels is None:
            return super().sample(n, random_state, temperature)
        check_count("n", n)
        return self._sample(n, self._class_filler(labels, n, temperature), random_state)

    def complete(
        self, X: ArrayLike, random_state: Seed = None, temperature: float = 1.0, *, labels: ArrayLike | None = None
    ) -> np.ndarray:
        """X, with each NaN drawn given the values that come earlier in `order_`, and the item's label if given."""
        if labels is None:
            return super().complete(X, random_state, temperature)
        rows, shape = self.check_items(X, allow_missing=True)
        return self.fill_rows(rows, self._class_filler(labels, len(rows), temperature), random_state).reshape(shape)

    def score_samples(self, X: ArrayLike, *, labels: ArrayLike | None = None) -> np.ndarray:
        """log p of each item, or with `labels` log p(item | label), in nats."""
        if labels is None:
            return super().score_samples(X)
        rows, _ = self.check_items(X)
        return self._map_rows(self._class_log_probability, rows, self.class_numbers(labels, len(rows)))

    def score(self, X: ArrayLike, y: None = None, *, labels: ArrayLike | None = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X, labels=labels).mean())

    def surprise(self, X: ArrayLike, *, labels: ArrayLike | None = None) -> np.ndarray:
        """−log p of each value given the earlier ones, and the item's label if given, in nats, shaped like X."""
        if labels is None:
            return super().surprise(X)
        rows, shape = self.check_items(X)
        return self._map_rows(self._class_surprise, rows, self.class_numbers(labels, len(rows))).reshape(shape)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """p(label | item) by Bayes' rule, with a column for each of `classes_`."""
        self._require_classes()
        return softmax(self._map_rows(self._log_joint, self.check_items(X)[0]), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each item's likeliest label."""
        return self._require_classes()[self.predict_proba(X).argmax(axis=1)]

    def _check_restored(self) -> None:
        super()._check_restored()
        if self.classes_ is not None:
            labels = _as_labels(self.classes_, self.n_classes, "classes_")
            self.classes_ = _as_classes(labels)
            self._require_shapes(class_prior_=(len(labels),))
            is_distribution = self.class_prior_.min() > 0 and abs(self.class_prior_.sum() - 1) < 1e-9
            if self.classes_.tolist() != labels or not is_distribution:
                raise InputError("classes_ and class_prior_ do not fit together")
