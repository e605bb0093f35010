"""The primitives across ranks. Each finds the candidates of its share of a batch, which is the one dense product.

All get the codes and make the same update, so no weights or dense gradients ever travel.
"""

from typing import Any

from fewbits.sae.backends.protocol import Array, Codes, Primitives
from fewbits.training import ranks


class SharedPrimitives:
    def __init__(self, ops: Primitives) -> None:
        self.ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def candidates(
        self, x: Array, encoder: Array, bias: Array, limit: int | None = None, room: int | None = None
    ) -> Codes:
        (rows, weight), xp = ranks.share_of(len(x)), self.ops.xp
        starts, indices, values = self.ops.candidates(x[rows], encoder, bias, limit, room)
        counts, indices, values = ranks.all_gather(*(a[: weight * len(a)] for a in (xp.diff(starts), indices, values)))
        return Codes(xp.concat([starts[:1], counts.cumsum(0)]), indices, values)
