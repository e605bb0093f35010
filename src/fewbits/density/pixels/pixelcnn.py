"""PixelCNN (van den Oord et al. 2016)."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, field
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fewbits.density.arrays import TrainingData
from fewbits.density.conditional import ClassConditional
from fewbits.density.heads import HEADS, Conditional
from fewbits.density.pixels.gated import CachedStacks, GatedStacks
from fewbits.density.pixels.palette import Palette, find_palette
from fewbits.density.torch_density import TorchDensity
from fewbits.density.values import MAX_UNITS
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks
from fewbits.training import ranks
from fewbits.training.devices import mixed
from fewbits.training.muon import MuonModule

FULL_WIDTH, BATCH_PIXELS = 48, 2**13
FULL_SIZE_SECONDS = 240  # a shorter run on a CPU does better with a narrower network and smaller batches
LSTM_WIDTH, FULL_WIDTH_SECONDS_WITH_LSTM = 128, 3600  # the LSTM does much of the convolutions' work
VALIDATION_PIXELS = 2**19
MAX_CATEGORIES = 17  # with more levels than this, an image is a photo
CPU_HAS_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]
MIN_BFLOAT16_WIDTH = 24  # a narrower network spends little of its time on products


class PixelNetwork(MuonModule):
    adam_rates: ClassVar = {
        "stacks.rows": 1,
        "stacks.columns": 1,
        "stacks.classes": 3,
        "stacks.lstm.classes.weight": 3,
        "head.out.weight": 1,
        "head.earlier": 1,
    }

    def __init__(
        self,
        shape: tuple[int, int, int],
        width: int,
        depth: int,
        head: str,
        n_values: int,
        n_classes: int = 0,
        lstm_width: int = 0,
        palette: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.stacks = GatedStacks(shape, width, depth, lstm_width, n_classes)
        self.head = Palette(width, shape[2], n_values, palette) if palette else HEADS[head](width, shape[2], n_values)

    def forward(self, values: Tensor, classes: Tensor | None = None) -> Tensor:
        """The surprise of each value of flat images."""
        images = values.view(-1, *self.stacks.shape)
        with self._precision(values.device):
            features, guess = self.stacks(self.head.levels(images), classes)
            hidden = self.head.hidden(features)
        return self.head.surprise(hidden.float(), guess, images).flatten(1)

    def _precision(self, device: torch.device) -> AbstractContextManager:
        """Training is in bfloat16 where the processor has instructions for it. Scores are always in float32."""
        if device.type != "cpu":
            return mixed(device, self.training)
        is_suited = CPU_HAS_BFLOAT16 and self.stacks.width >= MIN_BFLOAT16_WIDTH
        return torch.autocast("cpu", torch.bfloat16, enabled=self.training and is_suited)


@options
class PixelCNN(TorchDensity[PixelNetwork], ClassConditional):
    """Images of (n, height, width) or (n, height, width, 3), in reading order: red, then green, then blue.

    `width_` and `lstm_width_` are the widths that were used. If the images use up to 17 of many levels, such as 0 and
    255, only those count as levels below, and `palette_` lists them.

    Parameters
    ----------
    width
        Features for each pixel. By default 48, or on a CPU down to 16 if max_seconds is short.
    depth
        Gated layers. Six of them see 17 pixels up and to each side.
    lstm_width
        Units of an LSTM that reads the rows above a pixel. By default 128 up to 17 levels, and else 0, for none.
    head
        categorical, or logistic for a mixture of logistics. By default categorical up to 17 levels.
    n_values
        The number of levels. By default the largest value seen plus 1 or, if that is above 17, at least 256.
    """

    width: int | None = None
    depth: int = 6
    _: KW_ONLY
    lstm_width: int | None = None
    head: str | None = None
    palette_: list[int] = field(init=False)
    _default_rate = 0.015
    _weight_decay = 0.01
    _default_steps = 6000
    _max_default_epochs = 20

    def check_options(self) -> None:
        super().check_options()
        if self.head is not None:
            check_choice("head", self.head, HEADS)
        check_count("lstm_width", self.lstm_width, least=0, optional=True, most=MAX_UNITS)
        check_count("n_values", self.n_values, least=2, optional=True)

    def _sides(self) -> tuple[int, int, int]:
        if len(self.shape_) not in (2, 3) or self.shape_[2:] not in ([], [1], [3]):
            raise InputError(
                f"images must be (n, height, width) or (n, height, width, 3), not items of {tuple(self.shape_)}."
            )
        return self.shape_[0], self.shape_[1], math.prod(self.shape_[2:])

    def _new_network(self) -> PixelNetwork:
        n_values = int(self.n_values_[0])
        head = self.head or ("categorical" if n_values <= MAX_CATEGORIES else "logistic")
        return PixelNetwork(
            self._sides(), self.width_, self.depth, head, n_values, self.n_classes, self.lstm_width_, self.palette_
        )

    def _classes(self, classes: np.ndarray | None, rows: np.ndarray | slice = slice(None)) -> Tensor | None:
        return None if classes is None else self._tensor(classes[rows])

    def _size_share(self, full_size_seconds: float) -> float:
        """The share of the full width and batch that suits the time. The best width grows as its cube root."""
        if self.max_seconds is None or self._device() != "cpu":
            return 1.0
        return float(np.clip(np.cbrt(self.max_seconds / full_size_seconds), 1 / 3, 1))

    def _learn(self, data: TrainingData) -> None:
        n_pixels = math.prod(self._sides()[:2])
        if self.n_values is None and self.n_values_[0] > MAX_CATEGORIES:
            self.n_values_ = self.n_values_.clip(min=256)
        n_levels, self.palette_ = self.n_values_[0], []
        if n_levels > MAX_CATEGORIES and self.head is None:
            self.palette_ = find_palette([data.rows, data.valid], MAX_CATEGORIES)
            n_levels = len(self.palette_) or n_levels
        default_lstm_width = LSTM_WIDTH if n_levels <= MAX_CATEGORIES else 0  # photos gain nothing from it
        self.lstm_width_ = int(default_lstm_width if self.lstm_width is None else self.lstm_width)
        width_share = self._size_share(FULL_WIDTH_SECONDS_WITH_LSTM if self.lstm_width_ else FULL_SIZE_SECONDS)
        self.width_ = int(self.width or 8 * round(width_share * FULL_WIDTH / 8))
        cpu_batch = int(np.clip(self._size_share(FULL_SIZE_SECONDS) * BATCH_PIXELS // n_pixels, 1, 128))
        default_batch = cpu_batch * (1 if self._device() == "cpu" else 8)
        batch_size = self.batch_size or default_batch
        require_memory(64 * batch_size * n_pixels * self.width_ * self.depth, "the activations of a batch")
        validated = slice(None, None, math.ceil(len(data.valid) * n_pixels / VALIDATION_PIXELS))

        def loss(batch: np.ndarray, seed: int) -> Tensor:
            share, weight = ranks.share_of(len(batch))
            rows = batch[share]
            losses = self._module(self._tensor(data.rows[rows].astype(np.int32)), self._classes(data.classes, rows))
            return losses.sum() * (weight / len(batch) / self.n_features_in_)

        def validate() -> float:
            if data.valid_classes is None:
                scores = self.log_probability(data.valid[validated])
            else:
                scores = self._map_rows(
                    self._class_log_probability, data.valid[validated], data.valid_classes[validated]
                )
            return -float(scores.mean())  # of an image: for one pixel, a good epoch's gain would pass for a plateau

        self.history_ = self._train(data.train, batch_size, loss, validate, data.seed, data.checkpoint, data.digest)
        for entry in self.history_:  # for an image, as with the other models of arrays
            entry["loss"] *= self.n_features_in_

    def in_blocks[T](self, work: Callable[[slice], T], total: int, size: int) -> list[T]:
        return [work(block) for block in blocks(total, size)]  # PyTorch has threads of its own

    def _score_block_rows(self) -> int:
        n_pixels = BATCH_PIXELS * (1 if self._device() == "cpu" else 32)
        return max(1, n_pixels // math.prod(self.shape_[:2]))

    def _class_block_rows(self) -> int:
        n_columns = 2**13 * (1 if self._device() == "cpu" else 16)
        return max(1, n_columns // max(self.shape_[1], 16))

    @torch.no_grad()
    def _class_surprise(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return self.network(self._tensor(values), self._classes(classes)).cpu().numpy()

    @torch.inference_mode()
    def _class_stepper(self, n_rows: int, classes: np.ndarray | None) -> Stepper:
        head = self.network.head
        device = head.out.bias.device
        stacks = CachedStacks(self.network.stacks, n_rows, self._classes(classes))
        channels: list[Tensor] = []  # of the present pixel, so far
        conditional: Conditional = head.conditional(*stacks.step(0, None))

        @torch.inference_mode()
        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            nonlocal conditional
            if previous is not None:
                channels.append(torch.from_numpy(previous.astype(np.float32)).to(device))
            if len(channels) == head.channels:
                pixel = head.levels(torch.stack(channels, 1))
                conditional = head.conditional(*stacks.step(t // head.channels, pixel))
                channels.clear()
            return conditional(channels)

        return step

    def bits_per_dimension(self, X: ArrayLike, *, labels: ArrayLike | None = None) -> float:
        """The mean cost of one channel of one pixel."""
        return -self.score(X, labels=labels) / np.log(2) / self.n_features_in_

    def _check_restored(self) -> None:
        super()._check_restored()
        if np.ptp(self.n_values_) or np.any(np.diff(self.order_) != 1):
            raise InputError("its pixels are not alike and in reading order")
        self.width_ = self.width or self.width_
        check_count("width_", self.width_)
        self.lstm_width_ = vars(self).get("lstm_width_", 0)  # 0.2.0 had no LSTM
        check_count("lstm_width_", self.lstm_width_, least=0)
        self.palette_ = vars(self).get("palette_", [])
        n_levels = int(self.n_values_[0])
        if self.palette_ != sorted(set(self.palette_) & set(range(n_levels))) or len(self.palette_) == n_levels:
            raise InputError("palette_ does not fit the levels")
        self._set_weights(self.weights_)
