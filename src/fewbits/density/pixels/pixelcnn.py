"""PixelCNN."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.density.arrays import ArrayDensity, Training
from fewbits.density.pixels.gated import GatedStacks
from fewbits.density.pixels.heads import HEADS
from fewbits.density.torch_density import TorchDensity
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.io.rows import rows_digest
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks
from fewbits.training import ranks
from fewbits.training.devices import mixed

BATCH_PIXELS = 2**13
VALIDATION_PIXELS = 2**19
MOST_CATEGORIES = 17  # with more levels than this, an image is a photo


class PixelNetwork(nn.Module):
    adam_rates: ClassVar = dict.fromkeys(("stacks.rows", "stacks.columns", "head.out.weight", "head.earlier"), 1)

    def __init__(self, shape: Any, width: int, depth: int, head: str, n_values: int) -> None:
        super().__init__()
        self.stacks = GatedStacks(shape, width, depth)
        self.head: Any = HEADS[head](width, shape[2], n_values)

    def forward(self, values: Tensor) -> Tensor:
        """The surprise of each value of flat images."""
        images = values.view(-1, *self.stacks.shape)
        with mixed(values.device, self.training):
            features, guess = self.stacks(self.head.levels(images))
        return self.head.surprise(features.float(), guess.float(), images).flatten(1)


@options
class PixelCNN(TorchDensity[PixelNetwork], ArrayDensity):
    """Images of (n, height, width) or (n, height, width, 3), in reading order: red, then green, then blue.

    Parameters
    ----------
    width
        Features for each pixel.
    depth
        Gated layers. Six of them see 17 pixels up and to each side.
    head
        categorical, or logistic for a mixture of logistics. By default categorical up to 17 levels.
    n_values
        The number of levels. By default the largest value seen plus 1 or, if that is above 17, at least 256.
    """

    width: int = 48
    depth: int = 6
    _: KW_ONLY
    head: str | None = None
    _default_rate, _weight_decay, _default_steps, _max_default_epochs = 0.015, 0.01, 6000, 20

    def check_options(self) -> None:
        super().check_options()
        if self.head is not None:
            check_choice("head", self.head, HEADS)
        check_count("n_values", self.n_values, least=2, optional=True)

    def _sides(self) -> tuple[int, ...]:
        if len(self.shape_) not in (2, 3) or self.shape_[2:] not in ([], [1], [3]):
            raise InputError(
                f"images must be (n, height, width) or (n, height, width, 3), not items of {tuple(self.shape_)}."
            )
        return (*self.shape_, 1)[:3]

    def _new_network(self) -> PixelNetwork:
        n_values = int(self.n_values_[0])
        head = self.head or ("categorical" if n_values <= MOST_CATEGORIES else "logistic")
        return PixelNetwork(self._sides(), self.width, self.depth, head, n_values)

    def _learn(self, data: Training) -> None:
        n_pixels = math.prod(self._sides()[:2])
        if self.n_values is None and self.n_values_[0] > MOST_CATEGORIES:
            self.n_values_ = self.n_values_.clip(min=256)
        batch_size = self.batch_size or int(np.clip(BATCH_PIXELS // n_pixels, 1, 128)) * (
            1 if self._device() == "cpu" else 8
        )
        require_memory(64 * batch_size * n_pixels * self.width * self.depth, "the activations of a batch")
        valid = data.valid[:: -(-len(data.valid) * n_pixels // VALIDATION_PIXELS)]

        def loss(batch: np.ndarray, _: int) -> Tensor:
            own, weight = ranks.share_of(len(batch))
            costs = self._module(self._tensor(data.rows[batch[own]].astype(np.int32)))
            return costs.sum() * (weight / len(batch) / valid.shape[1])

        self.history_ = self._train(
            data.train,
            batch_size,
            loss,
            lambda: -float(self.log_probability(valid).mean()) / valid.shape[1],
            data.seed,
            data.checkpoint,
            lambda: rows_digest(data.rows) + rows_digest(valid),
        )
        for entry in self.history_:  # for an image, as with the other models of arrays
            entry.update({name: entry[name] * valid.shape[1] for name in ("loss", "valid_loss")})

    def in_blocks(self, work: Any, total: int, size: int) -> list[Any]:
        return [work(part) for part in blocks(total, size)]  # PyTorch has threads of its own

    def _scored_rows(self) -> int:
        return max(1, BATCH_PIXELS * (1 if self._device() == "cpu" else 32) // math.prod(self.shape_[:2]))

    def walked_rows(self) -> int:
        return max(1, 2**13 * (1 if self._device() == "cpu" else 16) // max(self.shape_[1], 16))

    @torch.no_grad()
    def _surprise(self, values: np.ndarray) -> np.ndarray:
        return self.network(self._tensor(values)).cpu().numpy()

    def stepper(self, n_rows: int) -> Stepper:
        head, channels = self.network.head, self._sides()[2]
        with torch.inference_mode():
            next_pixel, known, conditional = self.network.stacks.stepper(n_rows), [], None

        @torch.inference_mode()
        def step(t: int, previous: Any) -> np.ndarray:
            nonlocal conditional
            if t:
                known.append(previous.copy())
            if t % channels == 0:
                pixel = (
                    torch.tensor(head.levels(np.array(known, np.float32).T), device=head.out.bias.device) if t else None
                )
                conditional = head.conditional(*next_pixel(t // channels, pixel))
                known.clear()
            return conditional(known)  # type: ignore[misc]

        return step

    def bits_per_dimension(self, X: Any) -> float:
        """The mean cost of one channel of one pixel."""
        return -self.score(X) / np.log(2) / self.n_features_in_

    def _check_restored(self) -> None:
        super()._check_restored()
        if np.ptp(self.n_values_) or np.any(np.diff(self.order_) != 1):
            raise InputError("its pixels are not alike and in reading order")
        self._set_weights(self.weights_)
