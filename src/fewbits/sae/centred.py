"""K-SVD and the lasso on activations, under the terms of an autoencoder: an offset, and k positive features a row."""

from dataclasses import KW_ONLY
from math import ceil
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fewbits.dictionary.base import OffsetDictionary
from fewbits.dictionary.coders import Coder
from fewbits.dictionary.ksvd import KSVD
from fewbits.dictionary.lasso import LassoDictionary
from fewbits.estimator import options
from fewbits.io.rows import Rows, sample_rows
from fewbits.runtime.errors import check_choice, check_count
from fewbits.runtime.progress import progress
from fewbits.sae.initialisation import HUGE_ROW, centre_and_scale

CLASSICAL = "ksvd", "lasso"
MOST_VALUES = 2**27
ITERATIONS, LASSO_STEPS, LASSO_BATCH = 6, 100, 2048


@options
class CentredDictionary(OffsetDictionary):
    """What `features` learns with the kind ksvd or lasso. The lasso's penalty, `alpha_`, is steered to reach k."""

    n_components: int = 4096
    k: int = 32
    kind: str = "ksvd"
    _: KW_ONLY
    max_epochs: int | None = None
    random_state: int | None = None
    verbose: bool = False

    def check_options(self, dim: int | None = None) -> None:
        check_choice("kind", self.kind, CLASSICAL)
        check_count("n_components", self.n_components)
        check_count("k", self.k)
        check_count("max_epochs", self.max_epochs, optional=True)

    def fit(self, X: ArrayLike | Rows, y: None = None) -> Self:
        """Learn from the rows of X, or from a sample of 512 MiB."""
        self.check_options()
        rows, generator = self._rows(X, reset=True), np.random.default_rng(seed := self._seed())
        sample = sample_rows(rows, MOST_VALUES // rows.shape[1], generator)
        self.decoder_bias_, scale = centre_and_scale(probe := sample_rows(sample, LASSO_BATCH, generator))
        x = np.float32(sample) if sample.dtype != np.float32 else sample
        x -= self.decoder_bias_.astype(np.float32)
        x /= (np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1]) / HUGE_ROW).clip(min=scale)[:, None]
        learner: KSVD | LassoDictionary
        if self.kind == "ksvd":
            n_iterations = self.max_epochs or ITERATIONS
            learner = KSVD(
                self.n_components, self.k, max_iter=n_iterations, positive=True, random_state=seed, verbose=self.verbose
            ).fit(x)
            n_rows, self.alpha_ = len(x), None
        else:
            learner = LassoDictionary(self.n_components, alpha=x.shape[1] ** 0.5 / 10, positive=True, random_state=seed)
            n_rows = min(len(x), LASSO_BATCH)
            learner.init = learner._first_atoms(x, generator)
            steps = ceil(self.max_epochs * len(x) / n_rows) if self.max_epochs else LASSO_STEPS
            with progress("Learning", self.verbose) as update:
                for step in range(steps):
                    learner.partial_fit(sample_rows(x, n_rows, generator))
                    learner.alpha *= self._excess(learner.history_[-1]["l0"])
                    update((step + 1) / steps)
            self.alpha_ = learner.alpha * scale
        self.components_, total = learner.components_, float(np.einsum("ij,ij->", x, x, dtype=float)) * n_rows / len(x)
        if self.alpha_:
            for _ in range(6):  # the huge rows are now at their own size
                self.alpha_ *= self._excess(self._code(probe).nnz / len(probe))
        self.history_ = [{"fvu": past["squared_error"] / (total or 1), "l0": past["l0"]} for past in learner.history_]
        self.trained_on_ = {"rows": len(x), "columns": x.shape[1]}
        return self

    def _excess(self, l0: float) -> float:
        return float(np.clip(l0 / self.k, 0.25, 4) ** 0.6)

    def _code(self, rows: Rows) -> sparse.csr_array:
        if self.alpha_:
            return self._pursued(rows, Coder("lasso", alpha=self.alpha_, positive=True))
        return self._pursued(rows, Coder("omp", k=self.k, positive=True))

    @property
    def n_parameters_(self) -> int:
        return self.components_.size - len(self.components_) + self.n_features_in_

    def _check_restored(self) -> None:
        self.check_options()
        self._require_shapes(components_=(self.n_components, self.n_features_in_), decoder_bias_=(self.n_features_in_,))
