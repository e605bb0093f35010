"""What a dictionary can do once it has atoms and a `transform`."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fewbits.dictionary.coders import Coder
from fewbits.dictionary.metrics import measure
from fewbits.estimator import Model
from fewbits.io.rows import Rows, block_rows, checked_rows, float_type
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks


class Dictionary(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    components_: np.ndarray
    lengths_: np.ndarray | None = None  # of the atoms that codes weigh, where those are not the unit ones

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _code(self, rows: Rows) -> sparse.csr_array:
        raise NotImplementedError

    def transform(self, X: ArrayLike) -> sparse.csr_array:
        """The codes of the rows of X, as a sparse (rows, n_components) array."""
        return self._code(self._rows(X))

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The rows that the codes X describe."""
        check_is_fitted(self)
        codes: sparse.csr_array | Rows = X if sparse.issparse(X) else checked_rows(X, "codes")
        if codes.ndim != 2 or codes.shape[1] != len(self.components_):
            raise InputError(f"the codes have shape {codes.shape}, but there are {len(self.components_)} atoms.")
        return (codes if self.lengths_ is None else codes @ sparse.diags_array(self.lengths_)) @ self.components_

    def scaled_atoms(self, features: slice | int | np.ndarray = slice(None)) -> np.ndarray:
        """What a code of 1 adds to a row, for each of these features."""
        atoms = self.components_[features]
        return atoms if self.lengths_ is None else atoms * self.lengths_[features, None]

    def reconstruct(self, rows: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The codes of rows that are already checked, and what they rebuild."""
        codes = self._code(rows)
        return codes, self.inverse_transform(codes)

    def metrics(self, X: ArrayLike) -> dict[str, float]:
        """`fvu` (the fraction of variance unexplained), `l0`, `dead_fraction` and the effect of outliers, on X."""
        return measure(self.reconstruct, self._rows(X))

    def score(self, X: ArrayLike, y: None = None) -> float:
        """The fraction of X's variance that its codes explain."""
        return 1 - self.metrics(X)["fvu"]

    def __sklearn_is_fitted__(self) -> bool:
        return "components_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class OffsetDictionary(Dictionary):
    """Its codes describe how a row differs from `decoder_bias_`."""

    decoder_bias_: np.ndarray

    def _pursued(self, rows: Rows, coder: Coder) -> sparse.csr_array:
        offset: np.ndarray = self.decoder_bias_.astype(float_type(rows))
        atoms, parts = self.scaled_atoms(), blocks(len(rows), 4 * block_rows(rows))
        return sparse.vstack([coder(rows[part] - offset, atoms) for part in parts], "csr")

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The rows that the codes X describe."""
        rows = super().inverse_transform(X)
        rows += self.decoder_bias_.astype(rows.dtype)
        return rows
