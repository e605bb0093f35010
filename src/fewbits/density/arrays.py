"""The contract of every model of arrays.

A new model subclasses `ArrayDensity`, or `VectorDensity` to take any order, and writes three methods: `_learn`,
`_surprise` and `stepper`. Splitting, p-values, sampling, completion and files come from here.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fewbits.density import calibration
from fewbits.density.base import Density
from fewbits.density.values import (
    MAX_VALUES,
    MISSING,
    ValueCounts,
    as_int32,
    as_items,
    check_values,
    ordering,
    value_counts,
)
from fewbits.density.walk import Stepper, walk
from fewbits.estimator import Seed, options, seed_from
from fewbits.io.outputs import Location
from fewbits.io.rows import rows_digest
from fewbits.kernels.heads import draw
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import map_blocks, serial_blas

SCORE_BLOCK_VALUES = 2**17
WALK_BLOCK_VALUES = 2**21  # with fewer, the steps are so short that threads mostly wait for the interpreter
FillBlock = Callable[[np.ndarray, slice, np.random.Generator], object]  # the block, its place, and its generator


@dataclass
class TrainingData:
    """Rows `train` of `rows` are to be learned from. They stay where they are, which may be on disk."""

    rows: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    seed: int
    checkpoint: Location | None = None
    classes: np.ndarray | None = None  # of `rows`, for a model that is given labels
    valid_classes: np.ndarray | None = None

    def digest(self) -> str:
        """Names the data, for a checkpoint."""
        labels = [classes[:, None] for classes in (self.classes, self.valid_classes) if classes is not None]
        return "".join(map(rows_digest, [self.rows, self.train[:, None], self.valid, *labels]))


@options
class ArrayDensity(Density):
    """Items are arrays of whole numbers from 0 up, all of one shape.

    Parameters
    ----------
    n_values
        Values run from 0 to below this, which may be given for each column. By default the largest value seen, plus 1.
    """

    _: KW_ONLY
    n_values: ValueCounts | None = None
    shape_: list[int] = field(init=False)
    order_: np.ndarray = field(init=False)
    n_values_: np.ndarray = field(init=False)

    def _learn(self, data: TrainingData) -> None:
        raise NotImplementedError

    def _surprise(self, values: np.ndarray) -> np.ndarray:
        """−log p of a block's values, both in the user's order of columns."""
        raise NotImplementedError

    def stepper(self, n_rows: int) -> Stepper:
        raise NotImplementedError

    def _ordering(self, width: int, generator: np.random.Generator) -> np.ndarray:
        return np.arange(width)

    def _row_size(self) -> int:
        """About how many numbers the model holds for a row while it works."""
        return len(self.order_)

    def _max_calibration(self) -> int:
        return calibration.MAX_HELD_OUT

    @property
    def is_of_images(self) -> bool:
        return len(self.shape_) > 1

    def fit(
        self, X: ArrayLike, y: None = None, X_valid: ArrayLike | None = None, checkpoint: Location | None = None
    ) -> Self:
        """Learn from the items of X, by maximum likelihood.

        A tenth of X is set aside for validation and another to calibrate `p_values`; or X_valid is halved for those.
        Training by gradient is saved to `checkpoint` as it goes, and resumes from it.
        """
        return self._fit_rows(*self._training_rows(X, X_valid), checkpoint)

    def _training_rows(self, X: ArrayLike, X_valid: ArrayLike | None) -> tuple[np.ndarray, np.ndarray | None]:
        self.check_options()
        rows, shape = as_items(X)
        self._check_columns(X, rows, reset=True)
        self.shape_ = list(shape)
        limits = MAX_VALUES if self.n_values is None else value_counts(self.n_values, [rows])
        check_values(rows, limits)
        if X_valid is None:
            return rows, None
        valid_rows, _ = self._items(X_valid, "X_valid")
        check_values(valid_rows, limits, "X_valid")
        return rows, valid_rows

    def _split(self, rows: np.ndarray, is_validation_set: bool, seed: int) -> calibration.Split:
        needed = calibration.MIN_CALIBRATION * (1 + self.is_of_images)
        if is_validation_set:
            n_valid, n_calibration = calibration.halved_sizes(len(rows), needed)
        else:
            n_valid, n_calibration = calibration.held_out_sizes(len(rows), needed=needed)
            n_calibration = min(n_calibration, self._max_calibration())
        return calibration.split_by_hash(calibration.hash_rows(rows), seed, n_valid, n_calibration)

    def _fit_rows(
        self,
        rows: np.ndarray,
        valid_rows: np.ndarray | None,
        checkpoint: Location | None,
        classes: np.ndarray | None = None,
        valid_classes: np.ndarray | None = None,
    ) -> Self:
        seed = self._resumable_seed(checkpoint)
        held_out, held_out_classes = (rows, classes) if valid_rows is None else (valid_rows, valid_classes)
        split = self._split(held_out, valid_rows is not None, seed)
        train = split.train if valid_rows is None else np.arange(len(rows))
        valid = split.valid if len(split.valid) else train  # under ten rows, none can be spared
        data = TrainingData(rows, train, as_int32(held_out[valid]), seed, checkpoint, classes)
        if held_out_classes is not None:
            data.valid_classes = held_out_classes[valid]
        self.fit_split(data, value_counts(self.n_values, [rows] if valid_rows is None else [rows, valid_rows]))
        self.calibration_ = np.sort(self.log_probability(held_out[split.calibration]))
        self.trained_on_ |= {"validation_rows": len(split.valid), "calibration_rows": len(split.calibration)}
        calibration.warn_if_unable_to_flag(len(self.calibration_), self.is_of_images)
        return self

    def fit_split(self, data: TrainingData, n_values: np.ndarray) -> Self:
        """`fit`, for rows that are already checked and split. Nothing is calibrated."""
        self.n_values_ = n_values
        self.n_features_in_ = len(n_values)
        self.__dict__.setdefault("shape_", [len(n_values)])
        self.order_ = self._ordering(len(n_values), np.random.default_rng([data.seed, 1]))
        with serial_blas():
            self._learn(data)
        self.calibration_ = np.empty(0)
        self.trained_on_ = {"rows": len(data.train), "columns": len(n_values)}
        return self

    def _items(self, X: ArrayLike, name: str = "X") -> tuple[np.ndarray, tuple[int, ...]]:
        rows, shape = as_items(X, name)
        if len(shape) > 1 and self.is_of_images and list(shape) != self.shape_:
            raise InputError(f"{name} has items of shape {shape}, but the model's are {tuple(self.shape_)}.")
        self._check_columns(X, rows)
        return rows, (len(rows), *shape)

    def check_items(self, X: ArrayLike, allow_missing: bool = False) -> tuple[np.ndarray, tuple[int, ...]]:
        """X as flat rows that this model can take, and X's shape."""
        self._require_fit()
        rows, shape = self._items(X)
        check_values(rows, self.n_values_, allow_missing=allow_missing)
        return rows, shape

    def in_blocks[T](self, work: Callable[[slice], T], total: int, size: int) -> list[T]:
        return map_blocks(work, total, size)

    def _score_block_rows(self) -> int:
        return int(np.clip(SCORE_BLOCK_VALUES // self._row_size(), 32, 4096))

    def walk_block_rows(self) -> int:
        return int(np.clip(WALK_BLOCK_VALUES // self._row_size(), 32, 4096))

    def _map_rows(self, function: Callable[..., np.ndarray], rows: np.ndarray, *beside: np.ndarray) -> np.ndarray:
        """function(block, the same part of each array `beside`), joined over the blocks."""

        def work(block: slice) -> np.ndarray:
            return function(as_int32(rows[block]), *(array[block] for array in beside))

        return np.concatenate(self.in_blocks(work, len(rows), self._score_block_rows()) or [np.empty(0)])

    def _log_probability(self, values: np.ndarray) -> np.ndarray:
        return -self._surprise(values).sum(axis=1, dtype=np.float64)

    def log_probability(self, rows: np.ndarray) -> np.ndarray:
        """`score_samples`, for flat rows that are already checked."""
        return self._map_rows(self._log_probability, rows)

    def value_surprises(self, rows: np.ndarray) -> np.ndarray:
        """`surprise`, for flat rows that are already checked."""
        return self._map_rows(self._surprise, rows)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """log p of each item, in nats."""
        return self.log_probability(self.check_items(X)[0])

    def surprise(self, X: ArrayLike) -> np.ndarray:
        """−log p of each value given the earlier ones, in nats, shaped like X."""
        rows, shape = self.check_items(X)
        return self.value_surprises(rows).reshape(shape)

    def calibrate(self, X: ArrayLike) -> Self:
        """Base `p_values` on these items instead. They must be ordinary ones that played no part in `fit`."""
        self.calibration_ = np.sort(self.score_samples(X))
        return self

    def p_values(self, X: ArrayLike) -> np.ndarray:
        """Small for unusual items: a fresh, ordinary one has p ≤ a with a chance of at most a.

        Rows are unusual when they are unlikely. Images also are when they are too likely, as a blank one is.
        """
        return self.p_values_of(self.score_samples(X))

    def p_values_of(self, scores: np.ndarray) -> np.ndarray:
        """`p_values`, from the result of `score_samples`."""
        calibration.warn_if_unable_to_flag(len(self.calibration_), self.is_of_images)
        return calibration.p_values_among(self.calibration_, scores, two_sided=self.is_of_images)

    def _fill_by(
        self, stepper: Stepper, values: np.ndarray, generator: np.random.Generator, temperature: float
    ) -> np.ndarray:
        columns = np.array(values.T, order="C")
        evidence = np.zeros(len(values))

        def choose(column: int, logits: np.ndarray) -> np.ndarray:
            draw(logits, columns[column], generator.random(len(values)), float(temperature), evidence)
            return columns[column]

        walk(stepper, choose, self.order_.tolist())
        values[:] = columns.T
        return evidence

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """Draw a block's MISSING values, in place. Returns each row's sum of log p(given value | earlier values)."""
        return self._fill_by(self.stepper(len(values)), values, generator, temperature)

    def fill_rows(self, rows: np.ndarray, fill: FillBlock, random_state: Seed, copies: int = 1) -> np.ndarray:
        """(copies, rows, columns), from `fill`, which changes a block in place. A row's copies follow one another."""
        dtype = np.promote_types(np.min_scalar_type(-int(self.n_values_.max())), np.int16)
        require_memory(int(copies) * rows.size * dtype.itemsize, f"{copies * len(rows):,} rows")
        filled = np.empty((copies * len(rows), rows.shape[1]), dtype)
        seed = seed_from(random_state)

        def work(block: slice) -> None:
            values = as_int32(rows[np.arange(block.start, block.stop) // copies])
            fill(values, block, np.random.default_rng([seed, block.start]))
            filled[block] = values

        self.in_blocks(work, len(filled), self.walk_block_rows())
        return filled.reshape(len(rows), copies, -1).swapaxes(0, 1)

    def _filler(self, temperature: float) -> FillBlock:
        check_amount("temperature", temperature, zero=True)
        return lambda values, block, generator: self.fill(values, generator, temperature)

    def _sample(self, n: int, fill: FillBlock, random_state: Seed) -> np.ndarray:
        self._require_fit()
        check_count("n", n)
        blank = np.full((1, len(self.order_)), MISSING, np.int8)
        return self.fill_rows(blank, fill, random_state, copies=n).reshape(n, *self.shape_)

    def sample(self, n: int = 1, random_state: Seed = None, temperature: float = 1.0) -> np.ndarray:
        """n new items. A temperature below 1 sharpens each conditional, and 0 takes its likeliest value."""
        return self._sample(n, self._filler(temperature), random_state)

    def complete(self, X: ArrayLike, random_state: Seed = None, temperature: float = 1.0) -> np.ndarray:
        """X, with each NaN drawn given only the values that come earlier in `order_`."""
        rows, shape = self.check_items(X, allow_missing=True)
        return self.fill_rows(rows, self._filler(temperature), random_state).reshape(shape)

    def _check_restored(self) -> None:
        self.check_options()
        width = self.n_features_in_
        self._require_shapes(order_=(width,), n_values_=(width,), calibration_=(len(self.calibration_),))
        self.order_ = ordering(self.order_, width, np.random.default_rng(0))
        self.n_values_ = value_counts(self.n_values_, [np.empty((0, width))])
        if math.prod(self.shape_) != width:
            raise InputError("shape_ does not fit the number of columns")
