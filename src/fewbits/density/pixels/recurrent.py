"""An LSTM that reads an image a whole row at a time.

Convolutions are slow to learn what a whole shape is. This tells each pixel of all the rows above it, and since it runs
once for a row it costs little for each pixel. Tensors are (images, rows, columns, channels).
"""

import torch
from torch import Tensor, nn

from fewbits.training.products import Linear

PIXEL_FEATURES, CLASS_FEATURES = 16, 16
State = tuple[Tensor, Tensor]


class RowLSTM(nn.Module):
    def __init__(self, shape: tuple[int, int, int], width: int, n_outputs: int, n_classes: int) -> None:
        super().__init__()
        _, n_columns, channels = shape
        self.cells = nn.LSTM(n_columns * channels + CLASS_FEATURES * bool(n_classes), width, batch_first=True)
        self.to_columns = Linear(width, n_columns * PIXEL_FEATURES)
        self.out = Linear(PIXEL_FEATURES, n_outputs, bias=False)
        nn.init.zeros_(self.out.weight)
        if n_classes:
            self.classes = nn.Embedding(n_classes, CLASS_FEATURES)

    def forward(self, above: Tensor, classes: Tensor | None, state: State | None = None) -> tuple[Tensor, State]:
        """Features for each pixel of some rows, from the row `above` each. `state` is that after the earlier rows."""
        inputs = above.flatten(2)
        if classes is not None:
            of_class = self.classes(classes)[:, None].expand(-1, inputs.shape[1], -1)
            inputs = torch.cat([inputs, of_class], -1)
        with torch.autocast(inputs.device.type, enabled=False):  # rounding would build up from row to row
            hidden, new_state = self.cells(inputs, state)
        return self.out(self.to_columns(hidden).unflatten(2, (-1, PIXEL_FEATURES))), new_state
