"""The next-token loss from the final site, without ever holding all the logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import FINAL
from fewbits.runtime.threads import blocks
from fewbits.training.products import linear

CPU_SLAB_LOGITS, DEVICE_SLAB_LOGITS = 2**19, 2**27  # on a CPU they stay in cache between the product and the sum
LARGE_VOCABULARY = 8192
PROBE_TOKENS, PROBE_GAIN = 1024, 64  # so large a gain makes a cap on the logits plain


def _logsumexp(slabs: Iterator[Tensor]) -> Tensor:
    """Of each row, summed in place: small results left between the freed slabs would make the heap grow."""
    total = next(slabs).logsumexp(1)
    for logits in slabs:
        torch.logaddexp(total, logits.logsumexp(1), out=total)
    return total


class NextTokenLoss:
    """loss = logsumexp(logits) − the target's logit.

    Where the processor has bfloat16, a large vocabulary's first term uses it. The common part of the logits, which
    16 bits could not bear, is kept apart in float32, and the mean loss then moves by under 0.001 nats.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.weight = model, model.unembedding
        self.slab = CPU_SLAB_LOGITS if self.weight.is_cpu else DEVICE_SLAB_LOGITS
        final = model.run(model.probe(), [FINAL]).activations[FINAL][0]
        self.bias = model.head(final[:1] * 0)[0]
        self.is_linear = self._is_linear(PROBE_GAIN * final)
        self.narrow: Tensor | None = None
        has_bfloat16 = self.weight.is_cpu and torch.cpu._is_avx512_bf16_supported()
        if self.is_linear and has_bfloat16 and len(self.weight) >= LARGE_VOCABULARY and self.weight.itemsize == 4:
            self.mean_weight = self.weight.mean(0)
            self.narrow = torch.cat([(part - self.mean_weight).bfloat16() for part in self.weight.split(4096)])

    def _logits(self, rows: Tensor, tokens: slice) -> Tensor:
        return linear(rows, self.weight[tokens].float(), self.bias[tokens])

    def _is_linear(self, rows: Tensor) -> bool:
        """Some heads scale their logits, or cap them."""
        tokens = slice(PROBE_TOKENS)
        logits = self.model.head(rows)[:, tokens]
        tolerance = max(1e-5, torch.finfo(self.model.dtype).eps)
        return bool((logits - self._logits(rows, tokens)).norm() <= tolerance * logits.norm())

    def _normalisers(self, rows: Tensor) -> Tensor:
        parts = blocks(len(self.weight), max(64, self.slab // max(len(rows), 256)))
        if self.narrow is None:
            return _logsumexp(self._logits(rows, part) for part in parts)
        centre = rows.mean(0)
        offsets, bias = rows - centre, torch.addmv(self.bias, self.weight, centre)
        narrow_offsets = offsets.bfloat16()
        slabs = (linear(narrow_offsets, self.narrow[part]).float().add_(bias[part]) for part in parts)
        return _logsumexp(slabs) + offsets @ self.mean_weight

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
