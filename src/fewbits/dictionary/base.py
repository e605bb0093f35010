"""What a dictionary can do once it has atoms and a `transform`."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fewbits.data.rows import checked_rows
from fewbits.dictionary.metrics import measure
from fewbits.errors import InputError
from fewbits.estimator import Model


class Dictionary(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    components_: np.ndarray

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _code(self, rows: Any) -> sparse.csr_array:
        raise NotImplementedError

    def transform(self, X: Any) -> sparse.csr_array:
        """The codes of the rows of X, as a sparse (rows, n_components) array."""
        return self._code(self._rows(X))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that the codes X describe."""
        check_is_fitted(self)
        codes = X if sparse.issparse(X) else checked_rows(X, "codes")
        if codes.ndim != 2 or codes.shape[1] != len(self.components_):
            raise InputError(f"the codes have shape {codes.shape}, but there are {len(self.components_)} atoms.")
        return codes @ self.components_

    def reconstruct(self, rows: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The codes of rows that are already checked, and what they rebuild."""
        codes = self._code(rows)
        return codes, self.inverse_transform(codes)

    def metrics(self, X: Any) -> dict[str, float]:
        """`fvu` (the fraction of variance unexplained), `l0`, `dead_fraction` and the effect of outliers, on X."""
        return measure(self.reconstruct, self._rows(X))

    def score(self, X: Any, y: None = None) -> float:
        """The fraction of X's variance that its codes explain."""
        return 1 - self.metrics(X)["fvu"]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
