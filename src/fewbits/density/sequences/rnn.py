"""Recurrent networks."""

from typing import ClassVar

from torch import Tensor, nn

from fewbits.density.sequences.base import SequenceDensity
from fewbits.estimator import options
from fewbits.runtime.errors import check_choice
from fewbits.training.muon import MuonModule

CELLS = {"plain": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


class Recurrent(MuonModule):
    adam_rates: ClassVar = {"embedding.weight": 5, "head.weight": 1}

    def __init__(self, n_inputs: int, n_outputs: int, cell: str, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        embedding_width = max(1, width // 4)
        self.embedding = nn.Embedding(n_inputs, embedding_width)
        self.cells = CELLS[cell](embedding_width, width, depth, batch_first=True, dropout=dropout * (depth > 1))
        self.norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(width, n_outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids: Tensor, cache: list | None = None) -> Tensor:
        """`cache`, at first an empty list, carries the state from call to call."""
        hidden, state = self.cells(self.embedding(ids), *cache or [])
        if cache is not None:
            cache[:] = [state]
        return self.head(self.drop(self.norm(hidden)))


@options
class RNN(SequenceDensity[Recurrent]):
    """A recurrent network. Gradients are clipped to length 1.

    Parameters
    ----------
    cell
        plain, gru or lstm.
    width
        The size of the state.
    depth
        The number of layers.
    """

    cell: str = "lstm"
    width: int = 384
    depth: int = 1
    _default_steps = 1500
    _batch_tokens = 4096

    def check_options(self) -> None:
        super().check_options()
        check_choice("cell", self.cell, CELLS)

    def _new_network(self) -> Recurrent:
        return Recurrent(*self._layer_sizes(), self.cell, self.width, self.depth, self.dropout)
