"""Two ways to share a step among ranks, round any back end. In neither do weights or dense gradients travel."""

from collections.abc import Callable
from typing import Any

from fewbits.sae.backends.protocol import Codes, Primitives
from fewbits.training import ranks
from fewbits.training.streams import Array


class _AcrossRanks:
    def __init__(self, local: Primitives) -> None:
        self.local = local

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def replayed[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        return function  # what travels has no fixed size


class DataParallel(_AcrossRanks):
    """Each rank finds the candidates of its share of the rows, which is the one dense product.

    All get the codes, and make the same update to the whole dictionary.
    """

    def candidates(
        self, x: Array, encoder: Array, bias: Array, limit: int | None = None, room: int | None = None
    ) -> Codes:
        xp = self.local.xp
        rows, weight = ranks.share_of(len(x))
        starts, indices, values = self.local.candidates(x[rows], encoder, bias, limit, room)
        n_entries = weight * int(starts[-1])
        counts = xp.diff(starts)[: weight * len(x)]
        counts, indices, values = ranks.all_gather(counts, indices[:n_entries], values[:n_entries])
        return Codes(xp.concat([starts[:1], counts.cumsum(0)]), indices, values)


class Sharded(_AcrossRanks):
    """Each rank sees every row, and holds some of the features. Its codes have only those, numbered from 0."""

    def candidates(
        self, x: Array, encoder: Array, bias: Array, limit: int | None = None, room: int | None = None
    ) -> Codes:
        """With a limit, the ranks pool each row's best values, and keep those that are among the best of all."""
        ops, xp = self.local, self.local.xp
        codes = ops.candidates(x, encoder, bias, limit, room)
        if limit is None:
            return codes
        all_rows = xp.arange(len(x), device=x.device)
        entries = xp.where(codes.values > 0)[0]
        rows = ops.per_entry(codes, all_rows)[entries]
        best = xp.zeros((limit, len(x)), dtype=x.dtype, device=x.device)
        best[entries - codes.starts[rows], rows] = codes.values[entries]
        (pooled,) = ranks.all_gather(best)
        cuts = pooled[xp.argsort(pooled, 0)[-limit], all_rows]
        return ops.kept(codes, codes.values >= ops.per_entry(codes, cuts))

    def decode(self, codes: Codes, decoder: Array, out: Array) -> None:
        partial = self.local.xp.zeros_like(out)
        self.local.decode(codes, decoder, partial)
        out += ranks.all_reduce(partial)[0]

    def kth_largest(self, values: Array, rank: int) -> Array:
        if len(values) > rank:
            values = values[self.local.xp.argsort(values)[-rank:]]
        return self.local.kth_largest(ranks.all_gather(values)[0], rank)
