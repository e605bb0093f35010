"""All that training changes, and the few things that it must know beside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from fewbits.training import ranks
from fewbits.training.streams import Array

PER_FEATURE = (
    *("encoder", "encoder_bias", "threshold", "decoder", "steps", "silence"),
    *("encoder_moments", "encoder_bias_moments", "threshold_moments", "decoder_moments"),
)


@dataclass(frozen=True)
class Shard:
    """Features start to stop of `total`: those that this process holds."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, total: int, sharded: bool = False) -> Self:
        part = ranks.part_of(total) if sharded else slice(0, total)
        return cls(part.start, part.stop, total)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total

    def all_reduce(self, array: Array) -> Array:
        """The sum over all shards."""
        return array if self.is_whole else ranks.all_reduce(array)[0]

    def all_gather(self, array: Array) -> Array:
        """Every shard's array, joined along the first axis."""
        return array if self.is_whole else ranks.all_gather(array)[0]


@dataclass(frozen=True)
class Scaling:
    """Training sees (rows − mean) / scale. An autoencoder's inputs and targets share theirs."""

    input_mean: np.ndarray
    input_scale: float
    target_mean: np.ndarray
    target_scale: float
    target_variance: float = 1.0  # after scaling; with a skip, it is what the skip leaves that has variance 1

    @property
    def is_shared(self) -> bool:
        """Whether the targets are the inputs."""
        return self.input_scale == self.target_scale and np.array_equal(self.input_mean, self.target_mean)


@dataclass(kw_only=True)
class Weights:
    """z = activate(x @ encoder.T + encoder_bias), and ŷ = z @ decoder + decoder_bias + x @ skip.T."""

    encoder: Array  # (features, inputs)
    encoder_bias: Array  # (features,)
    threshold: Array  # (features,); only some kinds read it
    decoder: Array  # (features, targets)
    decoder_bias: Array  # (targets,)
    skip: Array | None = None  # (targets, inputs)

    def arrays(self) -> dict[str, Array]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def moved(self, move: Callable[[Array], Array]) -> Self:
        """With move(array) for each array: to a device, or back."""
        return replace(self, **{name: move(array) for name, array in self.arrays().items()})


@dataclass(kw_only=True)
class State(Weights):
    """float32 arrays on one device, which a step changes only in place: a CUDA graph replays fixed addresses."""

    # Adam's mean and mean square of the gradient
    encoder_moments: Array  # (features, 2, inputs)
    encoder_bias_moments: Array  # (features, 2, 1)
    threshold_moments: Array  # (features, 2, 1)
    decoder_moments: Array  # (features, 2, targets)
    decoder_bias_moments: Array  # (1, 2, targets)
    steps: Array  # (features,): in how many each has moved
    silence: Array  # (features,): rows since each last fired

    step: Array  # a number, like the next five
    rate: Array
    dead_after: Array  # rows of silence
    young_for: Array  # steps of a feature's clock
    alpha: Array  # the penalty
    excess: Array  # log(l0 / k) in the last step

    # Facts of the inputs, which stay as they are
    spread: Array  # (inputs,): each column's size
    precision: Array  # (inputs, inputs): whitens directions, for new encoder rows
    skip_precision: Array | None = None  # (inputs, inputs): the inverse covariance


@dataclass
class Snapshot:
    """A trainer on the host: what a checkpoint holds."""

    state: State
    scaling: Scaling
    shard: Shard
    seed: int
    n_steps: int = 0

    def arrays(self) -> dict[str, np.ndarray]:
        facts = vars(self.scaling) | {"seed": self.seed, "n_steps": self.n_steps}
        return self.state.arrays() | {name: np.asarray(value) for name, value in facts.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], shard: Shard) -> Self:
        state = State(**{field.name: arrays.get(field.name) for field in fields(State)})
        scaling = Scaling(
            arrays["input_mean"],
            float(arrays["input_scale"]),
            arrays["target_mean"],
            float(arrays["target_scale"]),
            float(arrays["target_variance"]),
        )
        return cls(state, scaling, shard, int(arrays["seed"]), int(arrays["n_steps"]))
