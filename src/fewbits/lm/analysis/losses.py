"""The next-token loss from the final site, without ever holding all the logits."""

import torch
from torch import Tensor

from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import FINAL
from fewbits.runtime.threads import blocks
from fewbits.training.products import linear

CPU_SLAB_LOGITS, DEVICE_SLAB_LOGITS = 2**19, 2**27  # on a CPU they stay in cache between the product and the sum
LARGE_VOCABULARY = 8192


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
        self.is_linear = model.dtype == torch.float32 and torch.allclose(
            model.head(final), linear(final, self.weight, self.bias), rtol=1e-5, atol=1e-4
        )
        self.narrow: Tensor | None = None
        has_bfloat16 = self.weight.is_cpu and torch.cpu._is_avx512_bf16_supported()
        if self.is_linear and has_bfloat16 and len(self.weight) >= LARGE_VOCABULARY:
            self.mean_weight = self.weight.mean(0)
            self.narrow = torch.cat([(part - self.mean_weight).bfloat16() for part in self.weight.split(4096)])

    def _normalisers(self, rows: Tensor) -> Tensor:
        parts = blocks(len(self.weight), max(64, self.slab // len(rows)))
        if self.narrow is None:
            slabs = (linear(rows, self.weight[part], self.bias[part]) for part in parts)
            return torch.stack([logits.logsumexp(1) for logits in slabs]).logsumexp(0)
        centre = rows.mean(0)
        offsets, bias = rows - centre, torch.addmv(self.bias, self.weight, centre)
        narrow_offsets = offsets.bfloat16()
        slabs = (linear(narrow_offsets, self.narrow[part]).float().add_(bias[part]) for part in parts)
        return torch.stack([logits.logsumexp(1) for logits in slabs]).logsumexp(0) + offsets @ self.mean_weight

    def __call__(self, rows: Tensor, targets: Tensor) -> float:
        """Summed over the rows."""
        if self.is_linear and len(rows):
            of_targets = torch.linalg.vecdot(rows, self.weight[targets]) + self.bias[targets]
            return float((self._normalisers(rows) - of_targets).sum())
        losses = (
            torch.nn.functional.cross_entropy(self.model.head(rows[part]), targets[part], reduction="sum")
            for part in blocks(len(rows), max(256, self.slab // len(self.weight)))
        )
        return float(sum(losses))
