"""The sparse autoencoder as a scikit-learn estimator."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from fewbits.data.rows import Rows, block_rows, float_type, rows_digest, sample_rows
from fewbits.dictionary.base import Dictionary
from fewbits.errors import InputError, check_amount, check_choice, check_count
from fewbits.memory import require_memory
from fewbits.sae.kinds import KINDS, TopK
from fewbits.sae.primitives import primitives_for
from fewbits.sae.trainer import CALIBRATION_ROWS, Trainer, first_state, random_weights
from fewbits.storage import Location
from fewbits.threads import blocks, serial_blas
from fewbits.training.loop import Budget, State, train

if TYPE_CHECKING:
    from fewbits.sae.module import AutoencoderModule

SEED_VALUES = 2**25  # the most that the sample for the first weights holds
EPOCHS, LEAST_STEPS, ENOUGH_ROWS = 4, 600, 2000  # see _budget
LARGEST_VALUE = 1e30


class SparseAutoencoder(Dictionary):
    """A dictionary with a learned one-step coder.

    z = activate((x − mean_) @ encoder_.T + encoder_bias_) and x̂ = z @ components_ + decoder_bias_, on raw inputs.

    Parameters
    ----------
    n_components
        The number of features.
    k
        The wanted mean number of active features in a row.
    kind
        topk keeps the k largest. relu keeps all that are positive, under an L1 penalty.
    alpha
        For relu: a fixed penalty in ½‖x − x̂‖² + alpha·‖z‖₁. By default it is steered to reach k.
    max_epochs
        Passes over the rows. By default four: more for few rows, and fewer for very many.
    max_seconds
        Finish within this time. Without max_epochs, all of it is used.
    batch_size
        Rows in a step. By default up to 1,024.
    learning_rate
        Adam's peak rate. By default it is set from the dimension.
    device
        cpu, or any PyTorch device.
    random_state
        The seed.
    verbose
        Show progress on standard error.
    """

    def __init__(
        self,
        n_components: int = 4096,
        k: int = 32,
        kind: str = "topk",
        *,
        alpha: float | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        device: str = "cpu",
        random_state: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.k = k
        self.kind = kind
        self.alpha = alpha
        self.max_epochs = max_epochs
        self.max_seconds = max_seconds
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def check_options(self, dim: int | None = None) -> None:
        """Raise what `fit` would raise for these options, on rows of `dim` values."""
        check_count("n_components", self.n_components)
        check_count("k", self.k)
        check_choice("kind", self.kind, KINDS)
        check_amount("alpha", self.alpha, zero=True, optional=True)
        check_count("max_epochs", self.max_epochs, optional=True)
        check_amount("max_seconds", self.max_seconds, optional=True)
        check_count("batch_size", self.batch_size, optional=True)
        check_amount("learning_rate", self.learning_rate, optional=True)
        if self.k > self.n_components:
            raise InputError(
                f"k is {self.k}, but there are only {self.n_components} features. Lower k or add features."
            )
        if self.alpha is not None and not KINDS[self.kind].has_penalty:
            raise InputError(f"alpha has no meaning for {self.kind}, which has no penalty. Use the kind relu.")
        if dim is not None:
            require_memory(
                4 * dim * (6 * self.n_components + 3 * dim), f"{self.n_components:,} features of {dim:,} values"
            )

    def _kind(self) -> TopK:
        return KINDS[self.kind](int(self.k), self.alpha)

    def _budget(self, n_rows: int) -> Budget:
        """Four epochs; but at least LEAST_STEPS steps, and no more epochs than give a feature ENOUGH_ROWS rows."""
        batch_size = self.batch_size or int(np.clip(n_rows // 128, 256, 1024))
        epochs = self.max_epochs
        if epochs is None and self.max_seconds is None:
            enough = -(-ENOUGH_ROWS * max(self.n_components, 4096) // n_rows)
            epochs = max(min(EPOCHS, enough), -(-LEAST_STEPS // -(-n_rows // batch_size)))
        return Budget(batch_size, epochs, self.max_seconds)

    def _start(self, rows: Rows, seed: int, state: State | None = None, weights: State | None = None) -> Trainer:
        if state is not None:
            return Trainer(self._kind(), state, self.device, self.learning_rate)
        generator = np.random.default_rng(seed)
        sample = sample_rows(rows, min(max(3 * self.n_components, 8192), SEED_VALUES // rows.shape[1]), generator)
        if not 1 / LARGEST_VALUE < (float(np.abs(sample).max()) or 1) < LARGEST_VALUE:
            raise InputError("X's values are too large or too small for float32 weights. Rescale them first.")
        trainer = self._start(rows, seed, first_state(sample, self.n_components, seed, weights))
        if weights is None:
            trainer.calibrate(sample_rows(sample, CALIBRATION_ROWS, generator))
        return trainer

    def fit(self, X: Any, y: None = None, checkpoint: Location | None = None) -> Self:
        """Learn from the rows of X. Training is saved to `checkpoint` as it goes, and resumes from it if it exists."""
        self.check_options()
        rows = self._rows(X, reset=True)
        self.check_options(rows.shape[1])
        self.__dict__.pop("_trainer", None)
        trainer, self.history_ = train(
            lambda seed, state: self._start(rows, seed, state),
            rows,
            self._budget(len(rows)),
            self._seed(),
            checkpoint,
            self._run_identity(rows_digest(rows)) if checkpoint is not None else "",
            self.verbose,
        )
        if self.alpha is None:  # steering leaves the sparsity a little off
            trainer.calibrate_sparsity(sample_rows(rows, 4 * CALIBRATION_ROWS, np.random.default_rng(0)))
        self._publish(trainer)
        self.trained_on_ = {"rows": len(rows), "columns": rows.shape[1]}
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """One optimiser step on the batch X. The first batch sets the scale and the first atoms, so make it large."""
        fitted = hasattr(self, "components_")
        self.check_options()
        rows = self._rows(X, reset=not fitted)
        with serial_blas():
            if not hasattr(self, "_trainer"):
                self.check_options(rows.shape[1])
                self._trainer = self._start(rows, self._seed(), weights=self._weights() if fitted else None)
            figures = self._trainer.step(rows[:])
        if not fitted:
            self.history_, self.trained_on_ = [], {"rows": 0, "columns": rows.shape[1]}
        self._publish(self._trainer)
        self.history_.append({name: float(value) for name, value in figures.items()})
        self.trained_on_["rows"] += len(rows)
        return self

    def untrained(self, sample: np.ndarray) -> Self:
        """A baseline of the same size, kind and sparsity: random atoms and a tied encoder, at the best overall gain."""
        with serial_blas():
            weights = random_weights(sample, self.n_components, self._seed())
            baseline = clone(self).set_params(alpha=None)
            trainer = baseline._start(sample, 0, weights=weights)
            trainer.calibrate(sample[:: max(1, len(sample) // CALIBRATION_ROWS)])
        baseline._publish(trainer)
        return baseline

    def _publish(self, trainer: Trainer) -> None:
        """Fold the centre and scale into the biases, so that the weights take raw rows."""
        state = trainer.state(("encoder", "decoder", "encoder_bias", "decoder_bias", "centre", "scale", "alpha"))
        if not np.isfinite(state["decoder_bias"]).all():
            raise InputError("training overflowed. Rescale the largest rows of X, or lower learning_rate.")
        self.scale_, self.mean_ = float(state["scale"]), state["centre"]
        self.encoder_, self.components_ = state["encoder"], state["decoder"]
        self.encoder_bias_ = state["encoder_bias"] * self.scale_
        self.decoder_bias_ = self.mean_ + state["decoder_bias"] * self.scale_
        self.alpha_ = float(state["alpha"]) * self.scale_ if trainer.kind.has_penalty else None

    def _weights(self) -> State:
        return {
            "centre": self.mean_,
            "scale": np.asarray(self.scale_),
            "encoder": self.encoder_.copy(),
            "decoder": self.components_.copy(),
            "encoder_bias": self.encoder_bias_ / self.scale_,
            "decoder_bias": ((self.decoder_bias_ - self.mean_) / self.scale_).astype(np.float32),
            "alpha": np.asarray((self.alpha_ or 0) / self.scale_),
        }

    def _code(self, rows: Rows) -> sparse.csr_array:
        ops, kind, dtype = primitives_for(self.device), self._kind(), float_type(rows)
        encoder, bias = ops.put(self.encoder_), ops.put(self.encoder_bias_)
        parts = []
        for part in blocks(len(rows), min(block_rows(rows), 4096)):
            x = np.ascontiguousarray(rows[part] - self.mean_.astype(dtype), np.float32)
            starts, indices, values = map(ops.get, kind.encode(ops, ops.put(x), encoder, bias))
            index_arrays = indices.astype(np.int32, copy=False), starts.astype(np.int32)
            parts.append(sparse.csr_array((values, *index_arrays), (len(x), len(bias)), dtype))
        codes = sparse.vstack(parts, "csr") if len(parts) > 1 else parts[0]
        codes.eliminate_zeros()
        codes.sort_indices()
        return codes

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that the codes X describe."""
        rows = super().inverse_transform(X)
        rows += self.decoder_bias_.astype(rows.dtype)
        return rows

    @property
    def n_parameters_(self) -> int:
        """An encoder row, its bias and a unit atom for each feature, and the decoder's bias."""
        n_features, dim = self.components_.shape
        return 2 * n_features * dim + dim

    def to_torch(self) -> "AutoencoderModule":
        """A differentiable copy, with `encode`, `decode` and `forward`, on the CPU."""
        from fewbits.sae.module import AutoencoderModule

        check_is_fitted(self)
        weights = self.mean_, self.encoder_, self.encoder_bias_, self.components_, self.decoder_bias_
        return AutoencoderModule(self._kind(), *weights)

    def _check_restored(self) -> None:
        self.check_options()
        self.device = "cpu"  # the file may have come from another machine
        n_features, dim = len(self.components_), self.n_features_in_
        self._require_shapes(encoder_=(n_features, dim), components_=(n_features, dim), encoder_bias_=(n_features,))
        self._require_shapes(mean_=(dim,), decoder_bias_=(dim,))
