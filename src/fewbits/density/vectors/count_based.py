"""The base of ChainRuleTable and BayesNet: a table of smoothed counts for each variable, given its parents."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from decimal import Decimal

import numpy as np
from scipy import sparse

from fewbits.density.arrays import TrainingData
from fewbits.density.values import as_int32
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.io.rows import block_rows
from fewbits.runtime.errors import InputError, check_amount
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks

MAX_PARAMETERS = 2**26 - 1
SMOOTHINGS = 0.01, 0.03, 0.1, 0.3, 1.0, 3.0


@options
class CountBasedDensity(VectorDensity):
    """`log_probabilities_` holds the tables, flattened, in the order of the columns.

    Parameters
    ----------
    smoothing
        What is added to every count. By default it is chosen on the validation rows.
    """

    _: KW_ONLY
    smoothing: float | None = None

    def _parents(self, column: int) -> Sequence[int]:
        raise NotImplementedError

    def check_options(self) -> None:
        check_amount("smoothing", self.smoothing, optional=True)

    def _n_lines(self) -> list[int]:
        """How many settings each column's parents have."""
        return [math.prod(self.n_values_[self._parents(c)].tolist()) for c in range(len(self.order_))]

    def _refuse_above_limit(self, n_parameters: int, advice: str) -> None:
        if n_parameters > MAX_PARAMETERS:
            count = f"{n_parameters:,}" if n_parameters < 10**15 else f"{Decimal(n_parameters):.2e}"
            raise InputError(f"the table would have {count} parameters; the limit is {MAX_PARAMETERS:,}. {advice}")

    def _lay_out(self) -> None:
        """A value's place in the tables is then a linear function of its row."""
        self._refuse_above_limit(self.n_parameters_, "Give each variable fewer parents.")
        self._starts = np.r_[0, np.cumsum(self._n_lines() * self.n_values_)]
        families = [[column, *self._parents(column)] for column in range(len(self.order_))]
        strides = [np.r_[1, self.n_values_[family[:-1]].cumprod()] for family in families]
        entries = np.concatenate(strides), np.concatenate(families), np.cumsum([0, *map(len, families)])
        self._strides = sparse.csr_array(entries, (len(families),) * 2, np.int32)

    def _places(self, values: np.ndarray) -> np.ndarray:
        return (self._strides @ values.T).T + self._starts[:-1]

    def _smooth(self, counts: np.ndarray, smoothing: float) -> None:
        self.smoothing_ = smoothing
        self.log_probabilities_ = counts + smoothing
        for table, size in zip(np.split(self.log_probabilities_, self._starts[1:-1]), self.n_values_):
            lines = table.reshape(-1, size)
            np.log(lines / (lines @ np.ones((size, 1))), out=lines)

    def _learn(self, data: TrainingData) -> None:
        self._lay_out()
        require_memory(32 * int(self._starts[-1]), "the tables")
        counts = np.zeros(self._starts[-1])
        for part in blocks(len(data.train), block_rows(data.rows)):
            np.add.at(counts, self._places(as_int32(data.rows[data.train[part]])).ravel(), 1.0)
        self.history_ = []
        for smoothing in SMOOTHINGS if self.smoothing is None else [float(self.smoothing)]:
            self._smooth(counts, smoothing)
            loss = -float(counts @ self.log_probabilities_) / len(data.train)
            valid_loss = -float(self.log_probability(data.valid).mean())
            self.history_.append({"smoothing": smoothing, "loss": loss, "valid_loss": valid_loss})
        self._smooth(counts, min(self.history_, key=lambda trial: trial["valid_loss"])["smoothing"])

    def _surprise(self, values: np.ndarray) -> np.ndarray:
        return -self.log_probabilities_[self._places(values)]

    def stepper(self, n_rows: int) -> Stepper:
        chosen = np.zeros((len(self.order_), n_rows), np.int32)
        strides = self._strides

        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            if previous is not None:
                chosen[self.order_[t - 1]] = previous
            column = self.order_[t]
            family = slice(*strides.indptr[column : column + 2])
            lines = self._starts[column] + np.einsum("p,pi->i", strides.data[family], chosen[strides.indices[family]])
            return self.log_probabilities_[lines[:, None] + np.arange(self.n_values_[column])]

        return step

    def table(self, column: int) -> np.ndarray:
        """p(column | its parents), with an axis for each parent and the last for the column."""
        family = [column, *self._parents(column)]
        flat = np.exp(self.log_probabilities_[self._starts[column] : self._starts[column + 1]])
        return np.moveaxis(flat.reshape(self.n_values_[family], order="F"), 0, -1)

    @property
    def n_parameters_(self) -> int:
        return sum(lines * (size - 1) for lines, size in zip(self._n_lines(), self.n_values_.tolist()))

    def _check_restored(self) -> None:
        super()._check_restored()
        self._lay_out()
        self._require_shapes(log_probabilities_=(self._starts[-1],))
