"""The transcoder: a sparse dictionary from one array to another, such as from an MLP's input to its output."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fewbits.dictionary.metrics import Reconstruct, measure
from fewbits.estimator import options
from fewbits.io.outputs import Location
from fewbits.io.rows import Rows, block_rows, checked_rows
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks
from fewbits.sae.base import SEED_VALUES, LearnedDictionary, check_targets
from fewbits.sae.coding import PreparedCoder
from fewbits.sae.fitting import Data, checked_targets, fit_together
from fewbits.sae.initialisation import product, scaling_and_skip
from fewbits.training.streams import sample_batch


def _measured(reconstruct: Reconstruct, inputs: Rows, Y: ArrayLike | Rows | None, width: int) -> dict[str, float]:
    targets = checked_targets(Y)
    check_targets(inputs, targets, width)
    return measure(reconstruct, inputs, targets)


@options
class Transcoder(LearnedDictionary):
    """A dictionary that predicts Y from a sparse code of X.

    z = activate((x − mean_) @ encoder_.T + encoder_bias_) and ŷ = z @ components_ + decoder_bias_ + x @ skip_.T, on raw
    inputs. Some kinds have a `threshold_` for each feature. One from another tool has `lengths_`, which multiply z.

    Parameters
    ----------
    skip
        Also learn a linear map from X to Y, so that the features need explain only the rest.
    """

    skip: bool = True
    _takes_targets = True

    def check_options(self, dim: int | None = None, target_dim: int | None = None) -> None:
        if self.skip not in (True, False):
            raise InputError(f"skip must be True or False, not {self.skip!r}.")
        super().check_options(dim, target_dim)

    def _wants_skip(self) -> bool:
        return bool(self.skip)

    def fit(self, X: Data, y: ArrayLike | Rows | None = None, checkpoint: Location | None = None) -> Self:
        """Learn to predict each row of y from that of X, or learn from a stream X of both.

        Training is saved to `checkpoint` as it goes, and resumes from it if it exists.
        """
        fit_together([self], [(X, y)], checkpoint)
        return self

    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """One optimiser step on this batch. The first sets the scales and the first weights, so make it large."""
        return self._step_once(X, checked_targets(y))

    def untrained(self, inputs: np.ndarray, targets: np.ndarray) -> Self:
        """A baseline of the same size, kind and sparsity: random features, beside the least-squares skip, if any."""
        return self._untrained(inputs, targets)

    @classmethod
    def from_weights(
        cls,
        encoder: ArrayLike,
        encoder_bias: ArrayLike,
        decoder: ArrayLike,
        decoder_bias: ArrayLike,
        mean: ArrayLike = 0,
        threshold: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        **options: object,
    ) -> Self:
        """A fitted transcoder. Encoder and decoder have a row for each feature, and skip one for each target."""
        self = cls(skip=skip is not None)
        self.skip_ = None if skip is None else np.array(checked_rows(skip, "the skip"), np.float32, order="C")
        return self._adopt(encoder, encoder_bias, decoder, decoder_bias, mean, threshold, options)

    def prepared(self, exact: bool = False) -> PreparedCoder:
        """For coding many blocks of rows quickly."""
        check_is_fitted(self)
        return self._encoder_coder(exact)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """What the codes X add up to, with the bias. It lacks the skip, which needs the inputs: see `predict`."""
        return super().inverse_transform(X)

    def reconstruct(self, rows: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The codes of rows that are already checked, and their predicted targets."""
        codes = self._code(rows)
        predicted = self.inverse_transform(codes)
        if self.skip_ is not None:
            predicted += product(rows, self.skip_.T)
        return codes, predicted

    def predict(self, X: ArrayLike | Rows) -> np.ndarray:
        """The targets of the rows of X."""
        rows = self._rows(X)
        return np.concatenate([self.reconstruct(rows[part])[1] for part in blocks(len(rows), block_rows(rows))])

    def metrics(self, X: ArrayLike | Rows, y: ArrayLike | Rows | None = None) -> dict[str, float]:
        """`fvu` (the fraction of y's variance unexplained), `l0`, `dead_fraction` and the effect of outliers."""
        return _measured(self.reconstruct, self._rows(X), y, self.components_.shape[1])

    def score(self, X: ArrayLike | Rows, y: ArrayLike | Rows | None = None) -> float:
        """The fraction of y's variance that is explained."""
        return 1 - self.metrics(X, y)["fvu"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags


@dataclass(frozen=True)
class LinearMap:
    """ŷ = x @ weight.T + bias."""

    weight: np.ndarray
    bias: np.ndarray

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return product(rows, self.weight.T) + self.bias

    def reconstruct(self, rows: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """As a transcoder with one feature that never fires."""
        return sparse.csr_array((len(rows), 1), dtype=np.float32), self.predict(rows)

    def metrics(self, X: ArrayLike | Rows, y: ArrayLike | Rows) -> dict[str, float]:
        return _measured(self.reconstruct, checked_rows(X), y, len(self.bias))


def fit_skip(X: ArrayLike | Rows, y: ArrayLike | Rows) -> LinearMap:
    """The baseline of a skip with no features: least squares on a sample, with huge rows weighed as in training."""
    inputs, targets = checked_rows(X), checked_targets(y)
    check_targets(inputs, targets)
    n_rows = SEED_VALUES // max(inputs.shape[1], targets.shape[1])
    scaling, skip = scaling_and_skip(*sample_batch(inputs, targets, n_rows, np.random.default_rng(0)), skip=True)
    assert skip is not None
    weight = skip * (scaling.target_scale / scaling.input_scale)
    return LinearMap(weight, (scaling.target_mean - weight @ scaling.input_mean).astype(np.float32))
