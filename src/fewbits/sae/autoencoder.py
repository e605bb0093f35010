"""The sparse autoencoder as a scikit-learn estimator."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from fewbits.dictionary.coders import Coder
from fewbits.estimator import options
from fewbits.io.outputs import Location
from fewbits.io.rows import Rows
from fewbits.runtime.errors import InputError, check_choice
from fewbits.sae.base import LearnedDictionary
from fewbits.sae.coding import PreparedCoder
from fewbits.sae.fitting import Data, fit_together

if TYPE_CHECKING:
    from fewbits.sae.module import AutoencoderModule


@options
class SparseAutoencoder(LearnedDictionary):
    """A dictionary with a learned one-step coder.

    z = activate((x − mean_) @ encoder_.T + encoder_bias_) and x̂ = z @ components_ + decoder_bias_, on raw inputs.
    Some kinds have a `threshold_` for each feature. One read from another tool has `lengths_`, which multiply z in x̂.

    Parameters
    ----------
    coder
        encoder, or omp to choose k of the learned atoms by pursuit, which is slower and closer.
    """

    _: KW_ONLY
    coder: str = "encoder"

    def check_options(self, dim: int | None = None, target_dim: int | None = None) -> None:
        check_choice("coder", self.coder, ("encoder", "omp"))
        super().check_options(dim)

    def fit(self, X: Data, y: None = None, checkpoint: Location | None = None) -> Self:
        """Learn from the rows of X. Training is saved to `checkpoint` as it goes, and resumes from it if it exists."""
        fit_together([self], [(X, None)], checkpoint)
        return self

    def partial_fit(self, X: ArrayLike, y: None = None) -> Self:
        """One optimiser step on the batch X. The first batch sets the scale and the first atoms, so make it large."""
        return self._step_once(X, None)

    def untrained(self, sample: np.ndarray) -> Self:
        """A baseline of the same size, kind and sparsity: random atoms and a tied encoder, at the best overall gain."""
        return self._untrained(sample, None).set_params(coder="encoder")

    @classmethod
    def from_weights(
        cls,
        encoder: ArrayLike,
        encoder_bias: ArrayLike,
        decoder: ArrayLike,
        decoder_bias: ArrayLike,
        mean: ArrayLike = 0,
        threshold: ArrayLike | None = None,
        **options: object,
    ) -> Self:
        """A fitted autoencoder with these weights. Encoder and decoder have a row for each feature."""
        return cls()._adopt(encoder, encoder_bias, decoder, decoder_bias, mean, threshold, options)

    def _code(self, rows: Rows) -> sparse.csr_array:
        if self.coder == "omp":
            return self._pursued(rows, Coder("omp", int(self.k), positive=True))
        return super()._code(rows)

    def prepared(self, exact: bool = False) -> PreparedCoder | Self:
        """For coding many blocks of rows quickly. Pursuit has nothing to prepare, so then it is this model itself."""
        check_is_fitted(self)
        return self if self.coder == "omp" else self._encoder_coder(exact)

    def to_torch(self) -> "AutoencoderModule":
        """A differentiable copy, with `encode`, `decode` and `forward`, on the CPU."""
        if self.coder != "encoder":
            raise InputError("omp is not differentiable. Call set_params(coder='encoder') first.")
        return super().to_torch()
