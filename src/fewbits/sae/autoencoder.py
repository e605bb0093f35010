"""The sparse autoencoder as a scikit-learn estimator."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from fewbits.dictionary.base import OffsetDictionary
from fewbits.dictionary.coders import Coder
from fewbits.dictionary.codes import unit_rows
from fewbits.estimator import options
from fewbits.io.outputs import Location
from fewbits.io.rows import Rows, block_rows, checked_rows, float_type, rows_digest, sample_rows
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, serial_blas
from fewbits.sae.backends.protocol import primitives_for
from fewbits.sae.kinds import KINDS, TopK
from fewbits.sae.step import CALIBRATION_ROWS, Trainer, centre_and_scale, first_state, random_weights
from fewbits.training.loop import Budget, State, train
from fewbits.training.options import ByGradient
from fewbits.training.streams import Stream

if TYPE_CHECKING:
    from fewbits.sae.module import AutoencoderModule

SEED_VALUES = 2**25  # the most that the sample for the first weights holds
EPOCHS, LEAST_STEPS, ENOUGH_ROWS = 4, 600, 2000  # see _budget
LARGEST_VALUE = 1e30


@options
class SparseAutoencoder(ByGradient, OffsetDictionary):
    """A dictionary with a learned one-step coder.

    z = activate((x − mean_) @ encoder_.T + encoder_bias_) and x̂ = z @ components_ + decoder_bias_, on raw inputs.
    Some kinds have a `threshold_` for each feature. One read from another tool has `lengths_`, which multiply z in x̂.

    Parameters
    ----------
    n_components
        The number of features.
    k
        The wanted mean number of active features in a row.
    kind
        topk, relu, batchtopk, jumprelu or matryoshka.
    alpha
        A fixed penalty in ½‖x − x̂‖² + alpha·‖z‖₁ for relu, or alpha·‖z‖₀ for jumprelu. By default it is steered to k.
    coder
        encoder, or omp to choose k of the learned atoms by pursuit, which is slower and closer.
    max_epochs
        Passes over the rows. By default four: more for few rows, and fewer for very many.
    max_seconds
        Finish within this time. Without max_epochs, all of it is used.
    batch_size
        Rows in a step. By default up to 1,024.
    learning_rate
        Adam's peak rate. By default it is set from the dimension.
    random_state
        The seed.
    """

    n_components: int = 4096
    k: int = 32
    kind: str = "topk"
    _: KW_ONLY
    alpha: float | None = None
    coder: str = "encoder"
    random_state: int | None = None
    threshold_ = None  # type: Any

    def check_options(self, dim: int | None = None) -> None:
        """Raise what `fit` would raise for these options, on rows of `dim` values."""
        check_count("n_components", self.n_components)
        check_count("k", self.k)
        check_choice("kind", self.kind, KINDS)
        check_amount("alpha", self.alpha, zero=True, optional=True)
        check_choice("coder", self.coder, ("encoder", "omp"))
        super().check_options()
        if self.k > self.n_components:
            raise InputError(
                f"k is {self.k}, but there are only {self.n_components} features. Lower k or add features."
            )
        if self.alpha is not None and not KINDS[self.kind].has_penalty:
            raise InputError(f"alpha has no meaning for {self.kind}, which has no penalty. Use relu or jumprelu.")
        if dim is not None:
            require_memory(
                4 * dim * (6 * self.n_components + 3 * dim), f"{self.n_components:,} features of {dim:,} values"
            )

    def _identifying_options(self) -> dict[str, Any]:
        return {name: value for name, value in super()._identifying_options().items() if name != "coder"}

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

    def _start(
        self, rows: Rows, seed: int, state: State | None = None, weights: State | None = None, shared: bool = False
    ) -> Trainer:
        if state is not None:
            return Trainer(self._kind(), state, self._device(), self.learning_rate, shared)
        generator = np.random.default_rng(seed)
        sample = sample_rows(rows, min(max(3 * self.n_components, 8192), SEED_VALUES // rows.shape[1]), generator)
        if not 1 / LARGEST_VALUE < (float(np.abs(sample).max()) or 1) < LARGEST_VALUE:
            raise InputError("X's values are too large or too small for float32 weights. Rescale them first.")
        trainer = self._start(rows, seed, first_state(sample, self.n_components, seed, weights), shared=shared)
        if weights is None:
            trainer.calibrate(sample_rows(sample, CALIBRATION_ROWS, generator))
        return trainer

    def fit(self, X: Any, y: None = None, checkpoint: Location | None = None) -> Self:
        """Learn from the rows of X. Training is saved to `checkpoint` as it goes, and resumes from it if it exists."""
        self.check_options()
        stream = X if isinstance(X, Stream) else None
        rows = self._rows(stream.sample if stream else X, reset=True)
        self.check_options(rows.shape[1])
        self.__dict__.pop("_trainer", None)
        trainer, self.history_ = train(
            lambda seed, state: self._start(rows, seed, state, shared=True),
            stream or rows,
            self._budget(len(stream or rows)),
            self._seed(),
            checkpoint,
            lambda: self._run_identity(stream.key if stream else rows_digest(rows)),
            self.verbose,
        )
        if self.alpha is None:  # steering leaves the sparsity a little off
            trainer.calibrate_sparsity(sample_rows(rows, 4 * CALIBRATION_ROWS, np.random.default_rng(0)))
        self._publish(trainer)
        self.trained_on_ = {"rows": len(stream or rows), "columns": rows.shape[1]}
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """One optimiser step on the batch X. The first batch sets the scale and the first atoms, so make it large."""
        fitted = hasattr(self, "components_")
        self.check_options()
        rows = self._rows(X, reset=not fitted)
        with serial_blas():
            if not hasattr(self, "_trainer"):
                self.check_options(rows.shape[1])
                self._trainer = self._start(rows, self._seed(), weights=self._weights(rows) if fitted else None)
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
            baseline = clone(self).set_params(alpha=None, coder="encoder")
            trainer = baseline._start(sample, 0, weights=weights)
            trainer.calibrate(sample[:: max(1, len(sample) // CALIBRATION_ROWS)])
        baseline._publish(trainer)
        return baseline

    def _publish(self, trainer: Trainer) -> None:
        """Fold the centre and scale into the biases, so that the weights take raw rows."""
        names = "encoder", "decoder", "encoder_bias", "decoder_bias", "threshold", "centre", "scale", "alpha"
        state, kind = trainer.state(names), trainer.kind
        if not np.isfinite(state["decoder_bias"]).all():
            raise InputError("training overflowed. Rescale the largest rows of X, or lower learning_rate.")
        self.scale_, self.mean_ = float(state["scale"]), state["centre"]
        self.encoder_, self.components_ = state["encoder"], state["decoder"]
        self.encoder_bias_ = state["encoder_bias"] * self.scale_
        self.decoder_bias_ = self.mean_ + state["decoder_bias"] * self.scale_
        self.alpha_ = float(state["alpha"]) * self.scale_**kind.penalty_power if kind.has_penalty else None
        self.threshold_ = state["threshold"].clip(min=0) * self.scale_ if kind.has_threshold else None
        self.lengths_ = None

    def _weights(self, rows: Rows) -> State:
        """The inverse of `_publish`. Weights from another tool take their scale from these rows."""
        scale = self.scale_ or centre_and_scale(rows[:])[1]
        lengths = np.ones(len(self.encoder_), np.float32) if self.lengths_ is None else self.lengths_
        return {
            "centre": self.mean_,
            "scale": np.asarray(scale),
            "encoder": self.encoder_ * lengths[:, None],
            "decoder": self.components_.copy(),
            "encoder_bias": self.encoder_bias_ * lengths / scale,
            "decoder_bias": ((self.decoder_bias_ - self.mean_) / scale).astype(np.float32),
            "alpha": np.asarray(self.alpha_ / scale ** self._kind().penalty_power if self.alpha_ else 1, np.float32),
            **({} if self.threshold_ is None else {"threshold": self.threshold_ * lengths / scale}),
        }

    @classmethod
    def from_weights(
        cls,
        encoder: Any,
        encoder_bias: Any,
        decoder: Any,
        decoder_bias: Any,
        mean: Any = 0,
        threshold: Any = None,
        **options: Any,
    ) -> Self:
        """A fitted autoencoder with these weights. Encoder and decoder have a row for each feature."""
        encoder, decoder = (
            np.array(checked_rows(own, "the weights"), np.float32, order="C") for own in (encoder, decoder)
        )
        self = cls(len(encoder), min(cls.k, len(encoder))).set_params(**options)
        self.encoder_, self.encoder_bias_ = encoder, np.array(encoder_bias, np.float32)
        self.components_, self.lengths_ = unit_rows(decoder), np.linalg.norm(decoder, axis=1)
        self.decoder_bias_, self.mean_ = np.array(decoder_bias, float), np.zeros(encoder.shape[1]) + mean
        self.threshold_ = None if threshold is None else np.array(threshold, np.float32).clip(min=0)
        self.n_features_in_, self.scale_, self.alpha_ = encoder.shape[1], 0.0, None
        self.history_, self.trained_on_ = [], {"rows": 0, "columns": encoder.shape[1]}
        self._check_restored()
        return self

    def _code(self, rows: Rows) -> sparse.csr_array:
        if self.coder == "omp":
            return self._pursued(rows, Coder("omp", int(self.k), positive=True))
        ops, kind, dtype = primitives_for(self._device()), self._kind(), float_type(rows)
        own = {"encoder": self.encoder_, "encoder_bias": self.encoder_bias_, "threshold": self.threshold_}
        held = {name: ops.put(array) for name, array in own.items() if array is not None}
        parts = []
        for part in blocks(len(rows), min(block_rows(rows), 4096)):
            x = np.ascontiguousarray(rows[part] - self.mean_.astype(dtype), np.float32)
            starts, indices, values = map(ops.get, kind.encode(ops, ops.put(x), held))
            index_arrays = indices.astype(np.int32, copy=False), starts.astype(np.int32)
            parts.append(sparse.csr_array((values, *index_arrays), (len(x), len(self.encoder_)), dtype))
        codes = sparse.vstack(parts, "csr") if len(parts) > 1 else parts[0]
        codes.eliminate_zeros()
        codes.sort_indices()
        return codes

    @property
    def n_parameters_(self) -> int:
        """An encoder row, its bias and a unit atom for each feature, and the decoder's bias."""
        n_features, dim = self.components_.shape
        return 2 * n_features * dim + dim

    def to_torch(self) -> "AutoencoderModule":
        """A differentiable copy, with `encode`, `decode` and `forward`, on the CPU."""
        from fewbits.sae.module import AutoencoderModule

        check_is_fitted(self)
        if self.coder != "encoder":
            raise InputError("omp is not differentiable. Call set_params(coder='encoder') first.")
        weights = self.encoder_, self.encoder_bias_, self.scaled_atoms(), self.decoder_bias_
        return AutoencoderModule(self._kind(), self.mean_, self.threshold_, *weights)

    def _check_restored(self) -> None:
        self.check_options()
        n_features, dim = len(self.components_), self.n_features_in_
        self._require_shapes(encoder_=(n_features, dim), components_=(n_features, dim), encoder_bias_=(n_features,))
        self._require_shapes(mean_=(dim,), decoder_bias_=(dim,))
        if self._kind().has_threshold:
            self._require_shapes(threshold_=(n_features,))
        if self.lengths_ is not None:
            self._require_shapes(lengths_=(n_features,))
