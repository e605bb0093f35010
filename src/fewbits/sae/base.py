"""What autoencoders and transcoders share as estimators: options, training, and weights that take raw rows."""

from dataclasses import KW_ONLY
from math import ceil
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from fewbits.dictionary.base import OffsetDictionary
from fewbits.dictionary.codes import unit_rows
from fewbits.estimator import options
from fewbits.io.rows import Rows, checked_rows
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.memory import gpu_memory, require_memory
from fewbits.runtime.threads import serial_blas
from fewbits.sae.coding import PreparedCoder
from fewbits.sae.initialisation import centre_and_scale, first_snapshot, random_weights, scaling_and_skip
from fewbits.sae.kinds import KINDS, TopK
from fewbits.sae.state import Scaling, Shard, Snapshot, Weights
from fewbits.sae.step import Trainer
from fewbits.training import ranks
from fewbits.training.loop import Budget
from fewbits.training.options import ByGradient
from fewbits.training.streams import sample_batch

if TYPE_CHECKING:
    from fewbits.sae.module import AutoencoderModule

SEED_VALUES = 2**25  # the most that the sample for the first weights holds
CALIBRATION_ROWS = 2048
EPOCHS, MANY_ROWS, LEAST_STEPS, ENOUGH_ROWS = 4, 500_000, 600, 2000  # see _budget
LARGEST_VALUE = 1e30


@options
class LearnedDictionary(ByGradient, OffsetDictionary):
    """A dictionary with a learned one-step coder, from inputs to targets.

    Parameters
    ----------
    n_components
        The number of features.
    k
        The wanted mean number of active features in a row.
    kind
        topk, relu, batchtopk, jumprelu or matryoshka.
    alpha
        A fixed penalty in ½‖error‖² + alpha·‖z‖₁ for relu, or alpha·‖z‖₀ for jumprelu. By default it is steered to k.
    shard_features
        Under torchrun, each process holds and trains only its share of the features. The first gets the result.
    max_epochs
        Passes over the rows. By default four: more for few rows, and fewer for very many.
    max_seconds
        Finish within this time. Without max_epochs, all of it is used.
    batch_size
        Rows in a step. By default up to 1,024, or 4,096 on a GPU.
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
    shard_features: bool = False
    random_state: int | None = None

    # Not annotated, since annotated names become options.
    threshold_ = None  # type: np.ndarray | None
    skip_ = None  # type: np.ndarray | None
    _trainer = None  # type: Trainer | None
    _takes_targets = False

    def check_options(self, dim: int | None = None, target_dim: int | None = None) -> None:
        """Raise what `fit` would raise for these options, on rows of `dim` values."""
        check_count("n_components", self.n_components)
        check_count("k", self.k)
        check_choice("kind", self.kind, KINDS)
        check_amount("alpha", self.alpha, zero=True, optional=True)
        super().check_options()
        if self.k > self.n_components:
            raise InputError(
                f"k is {self.k}, but there are only {self.n_components} features. Lower k or add features."
            )
        if self.alpha is not None and not KINDS[self.kind].has_penalty:
            raise InputError(f"alpha has no meaning for {self.kind}, which has no penalty. Use relu or jumprelu.")
        n_shards = ranks.size if self.shard_features else 1
        if n_shards > self.n_components:
            raise InputError(f"{self.n_components} features cannot be shared out across {n_shards} processes.")
        if dim is not None:
            n_weights = self.n_components * (dim + (target_dim or dim))
            n_copies = max(3 / n_shards, 1)  # with Adam's moments; the leader ends with all the weights
            size = 4 * int(n_copies * n_weights + 3 * dim**2)
            require_memory(size, f"{self.n_components:,} features of {dim:,} values")

    def stored_options(self) -> dict[str, object]:
        """Sharding changes where training happens, and not what it gives."""
        return {name: value for name, value in super().stored_options().items() if name != "shard_features"}

    def _identifying_options(self) -> dict[str, object]:
        return {
            name: value for name, value in super()._identifying_options().items() if name not in ("coder", "device")
        }

    def _kind(self) -> TopK:
        return KINDS[self.kind](int(self.k), self.alpha)

    def _wants_skip(self) -> bool:
        return False

    def _default_batch_size(self, n_rows: int) -> int:
        batch_size = int(np.clip(n_rows // 128, 256, 1024))
        if self._device() == "cpu":
            return batch_size
        # On a GPU a larger batch takes little longer, but a short run needs its steps.
        return int(np.clip(n_rows // 1024, batch_size, 4096))

    def _budget(self, n_rows: int) -> Budget:
        """3 or 4 epochs; but at least LEAST_STEPS steps, and no more epochs than give a feature ENOUGH_ROWS rows."""
        batch_size = self.batch_size or self._default_batch_size(n_rows)
        epochs = self.max_epochs
        if epochs is None and self.max_seconds is None:
            enough = ceil(ENOUGH_ROWS * max(self.n_components, 4096) / n_rows)
            least = ceil(LEAST_STEPS / ceil(n_rows / batch_size))
            usual = EPOCHS - (n_rows >= MANY_ROWS and not self._takes_targets)
            epochs = max(min(usual, enough), least)
        return Budget(batch_size, epochs, self.max_seconds)

    def _trainer_from(self, snapshot: Snapshot, parallel: bool = False) -> Trainer:
        return Trainer(self._kind(), snapshot, self._device(), self.learning_rate, parallel)

    def _new_trainer(
        self, inputs: Rows, targets: Rows | None, seed: int, shard: Shard, parallel: bool = False, warm: bool = False
    ) -> Trainer:
        """With seeded weights, or if `warm` with the fitted ones."""
        generator = np.random.default_rng(seed)
        width = inputs.shape[1] if targets is None else max(inputs.shape[1], targets.shape[1])
        sample = sample_batch(inputs, targets, min(max(3 * self.n_components, 8192), SEED_VALUES // width), generator)
        for name, rows in zip("XY", sample):
            if rows is not None and not 1 / LARGEST_VALUE < (float(np.abs(rows).max()) or 1) < LARGEST_VALUE:
                raise InputError(f"{name}'s values are too large or too small for float32 weights. Rescale them first.")
        given = self._scaled_weights(*sample) if warm else None
        trainer = self._trainer_from(first_snapshot(*sample, shard, seed, self._wants_skip(), given), parallel)
        if not warm:
            if targets is not None:
                trainer.seed_decoder(sample)
            trainer.calibrate(sample_batch(*sample, CALIBRATION_ROWS, generator))
        return trainer

    def _finish(self, trainer: Trainer, inputs: Rows) -> None:
        """Take the weights of a trainer that has no more steps to make."""
        if self.alpha is None and (trainer.kind.has_penalty or trainer.kind.has_threshold):
            sample, _ = sample_batch(inputs, None, 4 * CALIBRATION_ROWS, np.random.default_rng(0))
            trainer.calibrate_sparsity(sample)  # steering leaves the sparsity a little off
        weights, alpha = trainer.weights(), float(trainer.state.alpha)
        trainer.release()
        self._trainer = None
        if trainer.shard.is_whole or _gather(weights, trainer.shard):
            self._publish(weights, trainer.scaling, alpha)
        else:
            self.__dict__.pop("components_", None)

    @gpu_memory("training", "Lower n_components, or give fewer rows at a time.")
    def _step_once(self, X: ArrayLike, targets: Rows | None) -> Self:
        fitted = self.__sklearn_is_fitted__()
        self.check_options()
        rows = self._rows(X, reset=not fitted)
        if targets is not None:
            check_targets(rows, targets, self.components_.shape[1] if fitted else None)
        if fitted and (self.n_components, self._wants_skip()) != (len(self.components_), self.skip_ is not None):
            raise InputError(
                "n_components and skip cannot change between calls of partial_fit. Call fit to start anew."
            )
        with serial_blas():
            trainer = self._continued_trainer(rows, targets, fitted)
            figures = trainer.step((rows[:], None if targets is None else targets[:]))
        if not fitted:
            self.history_, self.trained_on_ = [], {"rows": 0, "columns": rows.shape[1]}
        self._publish(trainer.weights(), trainer.scaling, float(trainer.state.alpha))
        self._trainer = trainer
        self.history_.append({name: float(value) for name, value in figures.items()})
        self.trained_on_["rows"] += len(rows)
        return self

    def _continued_trainer(self, rows: Rows, targets: Rows | None, fitted: bool) -> Trainer:
        """The last call's trainer, under the options as they are now."""
        trainer, kind = self._trainer, self._kind()
        if trainer is None:
            self.check_options(rows.shape[1], None if targets is None else targets.shape[1])
            trainer = self._new_trainer(rows, targets, self._seed(), Shard.of(self.n_components), warm=fitted)
            had = self.threshold_ is not None, fitted and self.alpha_ is not None
            is_new_rule = fitted and self.scale_ > 0 and had != (kind.has_threshold, kind.has_penalty)
        else:
            is_new_rule = (type(trainer.kind), trainer.kind.k) != (type(kind), kind.k)
            before = trainer.kind.alpha, trainer.device, trainer.learning_rate
            if is_new_rule or before != (self.alpha, self._device(), self.learning_rate):
                trainer = self._trainer_from(trainer.snapshot())
        if is_new_rule and self.alpha is None:
            trainer.calibrate_sparsity(rows[:CALIBRATION_ROWS])
        return trainer

    @gpu_memory("making a baseline", "Lower n_components.")
    def _untrained(self, inputs: np.ndarray, targets: np.ndarray | None) -> Self:
        baseline = clone(self).set_params(alpha=None)
        stride = max(1, len(inputs) // CALIBRATION_ROWS)
        with serial_blas():
            scaling, skip = scaling_and_skip(inputs, targets, self._wants_skip())
            given = scaling, random_weights(self.n_components, scaling, skip, self._seed()), 1.0
            trainer = baseline._trainer_from(
                first_snapshot(inputs, targets, Shard.of(self.n_components), 0, given=given)
            )
            trainer.calibrate((inputs[::stride], None if targets is None else targets[::stride]))
        baseline._publish(trainer.weights(), scaling, 1)
        baseline.n_features_in_ = inputs.shape[1]
        baseline.history_, baseline.trained_on_ = [], {"rows": 0, "columns": inputs.shape[1]}
        return baseline

    def _publish(self, weights: Weights, scaling: Scaling, alpha: float) -> None:
        """Fold the means and scales into the weights, so that they take raw rows. Codes are in the targets' units."""
        kind, scale = self._kind(), scaling.target_scale
        gain = scale / scaling.input_scale
        if not np.isfinite(weights.decoder_bias).all() or not 1 / LARGEST_VALUE < gain < LARGEST_VALUE:
            raise InputError("training overflowed. Rescale the largest rows, or lower learning_rate.")
        self.scale_, self.mean_ = scale, scaling.input_mean
        self.encoder_ = weights.encoder if gain == 1 else weights.encoder * gain
        self.encoder_bias_ = weights.encoder_bias * scale
        self.threshold_ = weights.threshold.clip(min=0) * scale if kind.has_threshold else None
        self.components_, self.lengths_ = weights.decoder, None
        self.decoder_bias_ = scaling.target_mean + weights.decoder_bias * scale
        self.alpha_ = alpha * scale**kind.penalty_power if kind.has_penalty else None
        if self._takes_targets:
            self.skip_ = None if weights.skip is None else weights.skip * gain
        if self.skip_ is not None:
            self.decoder_bias_ -= self.skip_ @ self.mean_

    def _scaled_weights(self, inputs: np.ndarray, targets: np.ndarray | None) -> tuple[Scaling, Weights, float]:
        """The inverse of `_publish`. Scales that the model does not keep are taken from these rows."""
        if targets is None:
            scale = self.scale_ or centre_and_scale(inputs)[1]
            scaling = Scaling(self.mean_, scale, self.mean_, scale)
        else:
            target_mean, spread = centre_and_scale(targets)
            scale = self.scale_ or spread
            scaling = Scaling(self.mean_, centre_and_scale(inputs)[1], target_mean, scale, (spread / scale) ** 2)
        gain = scale / scaling.input_scale
        lengths = np.ones(len(self.encoder_), np.float32) if self.lengths_ is None else self.lengths_
        offset = self.decoder_bias_ if self.skip_ is None else self.decoder_bias_ + self.skip_ @ self.mean_
        weights = Weights(
            encoder=self.encoder_ * (lengths / gain)[:, None],
            encoder_bias=self.encoder_bias_ * lengths / scale,
            threshold=lengths * (0 if self.threshold_ is None else self.threshold_ / scale),
            decoder=self.components_.copy(),
            decoder_bias=((offset - scaling.target_mean) / scale).astype(np.float32),
            skip=None if self.skip_ is None else self.skip_ / gain,
        )
        return scaling, weights, self.alpha_ / scale ** self._kind().penalty_power if self.alpha_ else 1

    def _adopt(
        self,
        encoder: ArrayLike,
        encoder_bias: ArrayLike,
        decoder: ArrayLike,
        decoder_bias: ArrayLike,
        mean: ArrayLike,
        threshold: ArrayLike | None,
        options: dict[str, object],
    ) -> Self:
        """Become a fitted dictionary with another tool's weights."""
        self.encoder_ = np.array(checked_rows(encoder, "the weights"), np.float32, order="C")
        atoms = np.asarray(checked_rows(decoder, "the weights"), np.float32, order="C")
        n_features, dim = self.encoder_.shape
        self.set_params(**{"n_components": n_features, "k": min(self.k, n_features)} | options)
        self.encoder_bias_ = np.array(encoder_bias, np.float32)
        self.components_, self.lengths_ = unit_rows(atoms), np.linalg.norm(atoms, axis=1)
        self.decoder_bias_, self.mean_ = np.array(decoder_bias, float), np.zeros(dim) + np.asarray(mean, float)
        self.threshold_ = None if threshold is None else np.array(threshold, np.float32).clip(min=0)
        self.n_features_in_, self.scale_, self.alpha_ = dim, 0.0, None
        self.history_, self.trained_on_ = [], {"rows": 0, "columns": dim}
        self._check_restored()
        return self

    def _raw_weights(self, decoder: np.ndarray) -> Weights:
        if self._kind().has_threshold and self.threshold_ is None:
            raise InputError(f"this dictionary was not trained as {self.kind}. Set its kind back, or fit it again.")
        return Weights(
            encoder=self.encoder_,
            encoder_bias=self.encoder_bias_,
            threshold=self.threshold_,
            decoder=decoder,
            decoder_bias=self.decoder_bias_,
            skip=self.skip_,
        )

    @gpu_memory("loading the dictionary", "Lower n_components, or set the device to cpu.")
    def _encoder_coder(self, exact: bool) -> PreparedCoder:
        weights = self._raw_weights(self.components_)
        return PreparedCoder(self._kind(), self.mean_, weights, self.lengths_, self._device(), exact)

    def _code(self, rows: Rows) -> sparse.csr_array:
        return self._encoder_coder(exact=True).transform(rows)

    @property
    def n_parameters_(self) -> int:
        """An encoder row, its bias and a unit atom for each feature; the decoder's bias; and the skip."""
        n_skip = 0 if self.skip_ is None else self.skip_.size
        return self.encoder_.size + self.components_.size + self.decoder_bias_.size + n_skip

    def to_torch(self) -> "AutoencoderModule":
        """A differentiable copy, with `encode`, `decode` and `forward`, on the CPU."""
        from fewbits.sae.module import AutoencoderModule

        check_is_fitted(self)
        return AutoencoderModule(self._kind(), self.mean_, self._raw_weights(self.scaled_atoms()))

    def _check_restored(self) -> None:
        self.check_options()
        n_features, dim = len(self.components_), self.n_features_in_
        target_dim = self.components_.shape[-1] if self._takes_targets else dim
        self._require_shapes(encoder_=(n_features, dim), encoder_bias_=(n_features,), mean_=(dim,))
        self._require_shapes(components_=(n_features, target_dim), decoder_bias_=(target_dim,))
        if self._kind().has_threshold:
            self._require_shapes(threshold_=(n_features,))
        if self.lengths_ is not None:
            self._require_shapes(lengths_=(n_features,))
        if self.skip_ is not None:
            self._require_shapes(skip_=(target_dim, dim))


def check_targets(inputs: Rows, targets: Rows, width: int | None = None) -> None:
    if len(inputs) != len(targets):
        raise InputError(f"X has {len(inputs):,} rows and Y has {len(targets):,}. Give one target for each input.")
    if width not in (None, targets.shape[1]):
        raise InputError(f"Y has {targets.shape[1]} columns, but this model predicts {width}.")


def _gather(weights: Weights, shard: Shard) -> bool:
    """Bring every shard's features to the leader, an array at a time. Returns whether they are here."""
    weights.encoder = ranks.gather_rows(weights.encoder, shard.total)
    weights.encoder_bias = ranks.gather_rows(weights.encoder_bias, shard.total)
    weights.threshold = ranks.gather_rows(weights.threshold, shard.total)
    weights.decoder = ranks.gather_rows(weights.decoder, shard.total)
    return ranks.is_leader()
