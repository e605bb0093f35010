"""The next-token loss from the final site, without ever holding all the logits."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fewbits.kernels import quantised
from fewbits.kernels.lanes import padded
from fewbits.kernels.sparse import sampled_product
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import FINAL
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.sae.initialisation import column_spread
from fewbits.training.products import linear

CPU_SLAB_LOGITS, DEVICE_SLAB_LOGITS = 2**19, 2**27  # on a CPU they stay in cache between the product and the sum
LARGE_VOCABULARY = 8192
PACKED_SLAB, BLOCK_ROWS = 4096, 24
LIKELY = 0.003  # of the likeliest token's probability
PROBE_TOKENS, PROBE_GAIN = 1024, 64  # so large a gain makes a cap on the logits plain


def _logsumexp(slabs: Iterator[Tensor]) -> Tensor:
    """Of each row, summed in place: small results left between the freed slabs would make the heap grow."""
    total = next(slabs).logsumexp(1)
    for logits in slabs:
        torch.logaddexp(total, logits.logsumexp(1), out=total)
    return total


class PackedHead:
    """logsumexp(rows @ weight.T + bias), with the unlikely tokens scored in 8 bits and the likely ones in float32.

    The logits' common part, which 8 bits could not bear, is kept apart. The mean loss moves by under 0.001 nats.
    """

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self.weight, self.bias, self.mean_weight = np.ascontiguousarray(weight), bias, weight.mean(0)
        self.packed = quantised.empty_packed(padded(len(weight)), weight.shape[1])
        self.spread: np.ndarray | None = None

    def _pack(self) -> None:
        for part in blocks(len(self.weight), PACKED_SLAB):
            panels = slice(part.start // quantised.PANEL, None)
            whole = self.packed
            rest = whole.panels[panels], whole.offsets[panels], whole.steps[part.start :], whole.lengths[part.start :]
            centred = self.weight[part] - self.mean_weight
            quantised.pack(centred, self.spread, quantised.Packed(*rest), 0, len(centred))

    def normalisers(self, rows: np.ndarray) -> np.ndarray:
        centre = rows.mean(0)
        offsets = rows - centre
        if self.spread is None:
            self.spread = column_spread(offsets)
            self._pack()
        inverse_spread, bias = 1 / self.spread, np.full(padded(len(self.weight)), -np.inf, np.float32)
        bias[: len(self.weight)] = self.bias + self.weight @ centre

        def block(part: slice) -> np.ndarray:
            x = offsets[part]
            odds, noise = quantised.approximate_scores(x, inverse_spread, self.packed, bias)
            top = odds.max(1)
            odds -= top[:, None]
            np.exp(odds, out=odds)
            owners, tokens = np.divmod(np.flatnonzero(odds > LIKELY), odds.shape[1])
            odds[owners, tokens] = 0
            unlikely = odds.sum(1) * np.exp(-(noise**2) / 2)  # rounding errors raise an exponential's mean
            exact = np.empty(len(tokens), np.float32)
            sampled_product(exact, owners.searchsorted(np.arange(len(x) + 1)), tokens.astype(np.int32), x, self.weight)
            shift = top + x @ self.mean_weight
            likely = np.bincount(owners, np.exp(exact + bias[tokens] - shift[owners], dtype=np.float64), len(x))
            return np.log(likely + unlikely) + shift

        return np.concatenate(map_blocks(block, len(rows), BLOCK_ROWS))


class NextTokenLoss:
    """loss = logsumexp(logits) − the target's logit."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.weight = model, model.unembedding
        self.slab = CPU_SLAB_LOGITS if self.weight.is_cpu else DEVICE_SLAB_LOGITS
        final = model.run(model.probe(), [FINAL]).activations[FINAL][0]
        self.bias = model.head(final[:1] * 0)[0]
        self.is_linear = self._is_linear(PROBE_GAIN * final)
        self.packed: PackedHead | None = None
        is_large = len(self.weight) >= LARGE_VOCABULARY and model.dtype == torch.float32
        if self.is_linear and is_large and self.weight.is_cpu and quantised.SUPPORTED:
            self.packed = PackedHead(self.weight.numpy(), self.bias.numpy())

    def _logits(self, rows: Tensor, tokens: slice) -> Tensor:
        return linear(rows, self.weight[tokens].float(), self.bias[tokens])

    def _is_linear(self, rows: Tensor) -> bool:
        """Some heads scale their logits, or cap them."""
        tokens = slice(PROBE_TOKENS)
        logits = self.model.head(rows)[:, tokens]
        tolerance = max(1e-5, torch.finfo(self.model.dtype).eps)
        return bool((logits - self._logits(rows, tokens)).norm() <= tolerance * logits.norm())

    def _normalisers(self, rows: Tensor) -> Tensor:
        if self.packed is not None:
            return torch.from_numpy(self.packed.normalisers(rows.numpy()))
        parts = blocks(len(self.weight), max(64, self.slab // max(len(rows), 256)))
        return _logsumexp(self._logits(rows, part) for part in parts)

    def __call__(self, rows: Tensor, targets: Tensor) -> float:
        """Summed over the rows."""
        if self.is_linear and len(rows):
            of_targets = torch.linalg.vecdot(rows, self.weight[targets].float()) + self.bias[targets]
            return float((self._normalisers(rows) - of_targets).sum())
        losses = (
            torch.nn.functional.cross_entropy(self.model.head(rows[part]), targets[part], reduction="sum")
            for part in blocks(len(rows), max(256, self.slab // len(self.weight)))
        )
        return float(sum(losses))
