"""The contract of every model of arrays. A subclass learns, gives a stepper, and scores a block in one pass."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np

from fewbits.density.base import Density
from fewbits.density.calibration import p_values_among
from fewbits.density.values import MISSING, MOST_VALUES, as_items, check_values, coded, ordering, value_counts
from fewbits.density.walk import Stepper, walk
from fewbits.estimator import options, seed_from
from fewbits.io.outputs import Location
from fewbits.kernels.heads import draw
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import map_blocks, serial_blas

HELD_SHARE, MOST_HELD = 0.1, 5000  # of the rows, for validation and again for calibration
SCORED_VALUES, WALKED_VALUES = 2**17, 2**20  # in a block


@dataclass
class Training:
    """Rows `train` of `rows` are to be learned from. They stay where they are, which may be on disk."""

    rows: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    seed: int
    checkpoint: Location | None = None


@options
class ArrayDensity(Density):
    """Items are arrays of whole numbers from 0 up, all of one shape.

    Parameters
    ----------
    n_values
        Values run from 0 to below this, which may be given for each column. By default the largest value seen, plus 1.
    """

    _: KW_ONLY
    n_values: Any = None
    order_: np.ndarray = field(init=False)
    n_values_: np.ndarray = field(init=False)

    def _learn(self, data: Training) -> None:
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

    def fit(self, X: Any, y: None = None, X_valid: Any = None, checkpoint: Location | None = None) -> Self:
        """Learn from the items of X, by maximum likelihood.

        A tenth of X is set aside for validation and another to calibrate `p_values`; or X_valid is halved for those.
        Training by gradient is saved to `checkpoint` as it goes, and resumes from it.
        """
        self.check_options()
        self.__dict__.pop("calibration_", None)
        rows, shape = as_items(X)
        self._check_columns(X, rows, reset=True)
        self.shape_ = list(shape)
        parts = {"X": rows} | ({} if X_valid is None else {"X_valid": self._items(X_valid, "X_valid")[0]})
        for name, part in parts.items():
            check_values(part, MOST_VALUES if self.n_values is None else value_counts(self.n_values, [rows]), name)
        seed = self._resumable_seed(checkpoint)
        generator = np.random.default_rng(seed)
        source = parts.get("X_valid", rows)
        shuffled = generator.permutation(len(source))
        held = min(int(HELD_SHARE * len(rows)), MOST_HELD) if X_valid is None else len(source) // 2
        calibration, valid, rest = map(
            np.sort, np.split(shuffled, [held, 2 * held if X_valid is None else len(source)])
        )
        train = rest if X_valid is None else np.arange(len(rows))
        data = Training(rows, train, coded(source[valid] if len(valid) else rows), seed, checkpoint)
        self.learn_from(data, value_counts(self.n_values, list(parts.values())))
        self.calibration_ = np.sort(self.log_probability(source[calibration]))
        self.trained_on_ |= {"validation_rows": len(valid), "calibration_rows": held}
        return self

    def learn_from(self, data: Training, n_values: np.ndarray) -> Self:
        """`fit`, for rows that are already checked and split. Nothing is calibrated."""
        self.n_values_, self.n_features_in_ = n_values, len(n_values)
        self.shape_ = getattr(self, "shape_", [len(n_values)])
        self.order_ = self._ordering(len(n_values), np.random.default_rng([data.seed, 1]))
        with serial_blas():
            self._learn(data)
        self.calibration_, self.trained_on_ = np.empty(0), {"rows": len(data.train), "columns": len(n_values)}
        return self

    def _items(self, X: Any, name: str = "X") -> tuple[np.ndarray, tuple[int, ...]]:
        rows, shape = as_items(X, name)
        if len(shape) > 1 < len(self.shape_) and list(shape) != self.shape_:
            raise InputError(f"{name} has items of shape {shape}, but the model's are {tuple(self.shape_)}.")
        self._check_columns(X, rows)
        return rows, (len(rows), *shape)

    def checked(self, X: Any, holes: bool = False) -> tuple[np.ndarray, tuple[int, ...]]:
        self._require_fit()
        rows, shape = self._items(X)
        check_values(rows, self.n_values_, holes=holes)
        return rows, shape

    def _log_probability(self, values: np.ndarray) -> np.ndarray:
        return -self._surprise(values).sum(axis=1, dtype=np.float64)

    def _scored(self, score: Any, rows: np.ndarray) -> np.ndarray:
        parts = self.in_blocks(lambda part: score(coded(rows[part])), len(rows), self._scored_rows())
        return np.concatenate(parts or [np.empty(0)])

    def log_probability(self, rows: np.ndarray) -> np.ndarray:
        """`score_samples`, for flat rows that are already checked."""
        return self._scored(self._log_probability, rows)

    def score_samples(self, X: Any) -> np.ndarray:
        """log p of each item, in nats."""
        return self.log_probability(self.checked(X)[0])

    def surprise(self, X: Any) -> np.ndarray:
        """−log p of each value given the earlier ones, in nats, shaped like X."""
        rows, shape = self.checked(X)
        return self._scored(self._surprise, rows).reshape(shape)

    def calibrate(self, X: Any) -> Self:
        """Base `p_values` on these items instead. They must be ordinary ones that played no part in `fit`."""
        self.calibration_ = np.sort(self.score_samples(X))
        return self

    def p_values(self, X: Any) -> np.ndarray:
        """Small for unusual items: a fresh, ordinary one has p ≤ a with a chance of at most a.

        Rows are unusual when they are unlikely. Images also are when they are too likely, as a blank one is.
        """
        return self.p_values_of(self.score_samples(X))

    def p_values_of(self, scores: np.ndarray) -> np.ndarray:
        """`p_values`, from the result of `score_samples`."""
        return p_values_among(self.calibration_, scores, two_sided=len(self.shape_) > 1)

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """Draw a block's MISSING values, in place. Returns each row's sum of log p(given value | earlier values)."""
        columns, evidence = np.array(values.T, order="C"), np.zeros(len(values))

        def choose(column: int, logits: np.ndarray) -> np.ndarray:
            draw(logits, columns[column], generator.random(len(values)), float(temperature), evidence)
            return columns[column]

        walk(self.stepper(len(values)), choose, self.order_.tolist())
        values[:] = columns.T
        return evidence

    def filled(self, rows: np.ndarray, work: Any, random_state: Any, copies: int = 1) -> np.ndarray:
        """(copies, rows, columns), from work(block, generator), which fills a block in place."""
        dtype = np.promote_types(np.min_scalar_type(-int(self.n_values_.max())), np.int16)
        require_memory(int(copies) * rows.size * dtype.itemsize, f"{copies * len(rows):,} rows")
        out, seed = np.empty((copies * len(rows), rows.shape[1]), dtype), seed_from(random_state)

        def block(part: slice) -> None:
            values = coded(rows[np.arange(part.start, part.stop) // copies])  # a row's copies stay together
            work(values, np.random.default_rng([seed, part.start]))
            out[part] = values

        self.in_blocks(block, len(out), self.walked_rows())
        return out.reshape(len(rows), copies, -1).swapaxes(0, 1)

    def in_blocks(self, work: Any, total: int, size: int) -> list[Any]:
        return map_blocks(work, total, size)

    def _scored_rows(self) -> int:
        return int(np.clip(SCORED_VALUES // self._row_size(), 32, 4096))

    def walked_rows(self) -> int:
        return int(np.clip(WALKED_VALUES // self._row_size(), 32, 4096))

    def sample(self, n: int = 1, random_state: Any = None, temperature: float = 1.0) -> np.ndarray:
        """n new items. A temperature below 1 sharpens each conditional, and 0 takes its likeliest value."""
        self._require_fit()
        check_count("n", n)
        check_amount("temperature", temperature, zero=True)
        blank = np.full((1, len(self.order_)), MISSING, np.int8)
        drawn = self.filled(blank, lambda values, rng: self.fill(values, rng, temperature), random_state, n)
        return drawn.reshape(n, *self.shape_)

    def complete(self, X: Any, random_state: Any = None, temperature: float = 1.0) -> np.ndarray:
        """X, with each NaN drawn given only the values that come earlier in `order_`."""
        check_amount("temperature", temperature, zero=True)
        rows, shape = self.checked(X, holes=True)
        return self.filled(rows, lambda values, rng: self.fill(values, rng, temperature), random_state).reshape(shape)

    def _check_restored(self) -> None:
        self.check_options()
        width = self.n_features_in_
        self._require_shapes(order_=(width,), n_values_=(width,), calibration_=(len(self.calibration_),))
        self.order_ = ordering(self.order_, width, np.random.default_rng(0))
        self.n_values_ = value_counts(self.n_values_, [np.empty((0, width))])
        if math.prod(self.shape_) != width:
            raise InputError("shape_ does not fit the number of columns")
