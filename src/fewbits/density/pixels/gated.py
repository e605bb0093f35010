"""Gated convolutions with no blind spot (van den Oord et al. 2016), whole or a pixel at a time.

A vertical stack sees the rows above a pixel. A horizontal one sees that, and the pixels to the left. Tensors are
(images, height, width, channels).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, glu, linear, pad

from fewbits.density.pixels.recurrent import RowLSTM, State
from fewbits.training.products import Linear

REACH = 3  # of the first layer, in each direction; it leaves no gap between the later layers' dilated taps
DILATIONS = 1, 2, 4
CONTRAST = 16


def input_features(pixels: Tensor, left: Tensor, above: Tensor) -> Tensor:
    """What the network is told of a pixel. In photos the small differences matter most, so they are magnified."""
    differences = torch.cat([pixels - left, pixels - above], -1)
    magnified = differences * CONTRAST * (differences.abs() * CONTRAST + 1).rsqrt() / 2
    is_inside = torch.ones_like(pixels[..., :1])  # the padding has 0 here
    return torch.cat([differences, pixels, magnified, is_inside], -1)


def _shift_right(x: Tensor, by: int) -> Tensor:
    return pad(x, (0, 0, by, -by)) if by < x.shape[2] else torch.zeros_like(x)


def _convolve(convolution: nn.Conv2d, x: Tensor) -> Tensor:
    return convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _gate(x: Tensor) -> Tensor:
    """`glu`. On a CPU that one takes the sigmoid a value at a time unless a half fills whole groups of registers."""
    values, gates = x.chunk(2, -1)
    return values * gates.contiguous().sigmoid()


class Biases(NamedTuple):
    """What depends on a pixel's place and on its image's class, for one image or for each."""

    rows: Tensor  # (images, height, 1, features) for the first layer
    columns: Tensor  # (images, 1, width, features)
    gates: tuple[Tensor, ...] | None  # (images, 1, 1, features) for each later layer, if there are classes


class GatedLayer(nn.Module):
    def __init__(self, width: int, vertical_width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.vertical = nn.Conv2d(vertical_width, 2 * vertical_width, (2, 3), dilation=dilation, padding=(0, dilation))
        self.horizontal = Linear(2 * width + vertical_width, 2 * width)  # of the left tap, the pixel, and above
        self.out = Linear(width, width, bias=False)

    def vertical_change(self, padded: Tensor) -> Tensor:
        """What the layer adds to the vertical stack, from its present values with `dilation` more rows above."""
        return _gate(_convolve(self.vertical, padded))


class GatedStacks(nn.Module):
    """Gives each pixel `width` features of the earlier pixels, and a linear guess of the pixel itself."""

    def __init__(self, shape: tuple[int, int, int], width: int, depth: int, lstm_width: int, n_classes: int) -> None:
        super().__init__()
        self.shape, self.width = shape, width
        self.vertical_width = max(1, width // 2)
        self.n_inputs = 5 * shape[2] + 1
        both = width + self.vertical_width
        self.above = nn.Conv2d(self.n_inputs, both, (REACH, 2 * REACH + 1), padding=(0, REACH))
        self.left = Linear(REACH * self.n_inputs, width, bias=False)
        self.rows = nn.Parameter(torch.zeros(shape[0], both))
        self.columns = nn.Parameter(torch.zeros(shape[1], both))
        dilations = [DILATIONS[number % len(DILATIONS)] for number in range(depth)]
        self.gated_layers = [GatedLayer(width, self.vertical_width, dilation) for dilation in dilations]
        self.layers = nn.ModuleList(self.gated_layers)
        self.lstm = RowLSTM(shape, lstm_width, both, n_classes) if lstm_width else None
        self.class_sizes = [self.rows.numel(), self.columns.numel(), *[2 * width] * depth]
        if n_classes:
            self.classes = nn.Parameter(torch.zeros(n_classes, sum(self.class_sizes)))

    def biases(self, classes: Tensor | None) -> Biases:
        rows, columns = self.rows[None, :, None], self.columns[None, None]
        if classes is None:
            return Biases(rows, columns, None)
        class_rows, class_columns, *gates = embedding(classes, self.classes).split(self.class_sizes, -1)
        return Biases(
            rows + class_rows.unflatten(1, rows.shape[1:]),
            columns + class_columns.unflatten(1, columns.shape[1:]),
            tuple(bias[:, None, None] for bias in gates),
        )

    def from_above(self, inputs: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        """The first horizontal and vertical values, from the inputs of the REACH rows above."""
        features = _convolve(self.above, inputs)
        return (features + bias.to(features.dtype)).split([self.width, self.vertical_width], -1)

    def forward(self, pixels: Tensor, classes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        left = _shift_right(pixels, 1)
        above = pad(pixels, (0, 0, 0, 0, 1, -1))
        inputs = input_features(pixels, left, above)
        biases = self.biases(classes)
        bias = biases.rows + biases.columns
        if self.lstm:
            bias = bias + self.lstm(above, classes)[0]
        x, vertical = self.from_above(pad(inputs, (0, 0, 0, 0, REACH, -1)), bias)
        x = x + self.left(torch.cat([_shift_right(inputs, by) for by in range(REACH, 0, -1)], -1))
        for number, layer in enumerate(self.gated_layers):
            vertical = vertical + layer.vertical_change(pad(vertical, (0, 0, 0, 0, layer.dilation, 0)))
            gates = layer.horizontal(torch.cat([_shift_right(x, layer.dilation), x, vertical], -1))
            if biases.gates:
                gates = gates + biases.gates[number].to(gates.dtype)
            x = x + layer.out(_gate(gates))
        return x, (left + above) / 2


class CachedStacks:
    """`GatedStacks.forward` for one pixel at a time. The vertical stack runs once for each row."""

    PADDING = max(DILATIONS)

    def __init__(self, stacks: GatedStacks, n_images: int, classes: Tensor | None) -> None:
        self.stacks, self.layers, self.biases = stacks, stacks.gated_layers, stacks.biases(classes)
        self.classes = classes
        self.lstm_state: State | None = None
        _, self.n_columns, channels = stacks.shape
        zeros, width = stacks.rows.new_zeros, stacks.width
        self.inputs = zeros(n_images, REACH + 1, REACH + self.n_columns, stacks.n_inputs)
        self.vertical = [
            zeros(n_images, layer.dilation + 1, self.n_columns, stacks.vertical_width) for layer in self.layers
        ]
        # These hold a view for each column, because indexing a tensor costs as much as a small product.
        # `pixels` is the present row up to the cursor, and the row above from there on.
        self.pixels = zeros(self.n_columns + 1, n_images, channels).unbind()
        self.horizontal = [
            zeros(self.PADDING + self.n_columns, n_images, width).unbind() for _ in range(len(self.layers) + 1)
        ]
        self.from_above: list[tuple[Tensor, ...]] = []
        self.weights = [
            (*layer.horizontal.weight.T[: 2 * width].contiguous().split(width), layer.out.weight.T)
            for layer in self.layers
        ]

    def _begin_row(self, row: int) -> None:
        self.inputs[:] = self.inputs.roll(-1, 1)
        bias = self.biases.rows[:, row : row + 1] + self.biases.columns
        if self.stacks.lstm:
            above = torch.stack(self.pixels[1:], 1)[:, None]
            features, self.lstm_state = self.stacks.lstm(above, self.classes, self.lstm_state)
            bias = bias + features
        x, vertical = self.stacks.from_above(self.inputs[:, :REACH, REACH:], bias)
        self.from_above = [x[:, 0].unbind(1)]
        for number, (layer, cached) in enumerate(zip(self.layers, self.vertical)):
            cached[:] = torch.cat([cached[:, 1:], vertical], 1)
            vertical = vertical + layer.vertical_change(cached)
            gates = linear(vertical, layer.horizontal.weight[:, 2 * self.stacks.width :], layer.horizontal.bias)
            if self.biases.gates:
                gates += self.biases.gates[number]
            self.from_above.append(gates[:, 0].unbind(1))

    def step(self, place: int, previous: Tensor | None) -> tuple[Tensor, Tensor]:
        """The features and the guess at one place, given the pixel before it."""
        row, column = divmod(place, self.n_columns)
        pixels, horizontal = self.pixels, self.horizontal
        if previous is not None:
            before = (place - 1) % self.n_columns
            self.inputs[:, REACH, REACH + before] = input_features(previous, pixels[before], pixels[before + 1])
            pixels[before + 1].copy_(previous)
        if column == 0:
            self._begin_row(row)
        here = self.PADDING + column
        left_inputs = self.inputs[:, REACH, column : column + REACH].flatten(1)
        x = torch.addmm(self.from_above[0][column], left_inputs, self.stacks.left.weight.T, out=horizontal[0][here])
        for number, (layer, (left_weight, centre_weight, out_weight)) in enumerate(zip(self.layers, self.weights)):
            gates = torch.addmm(self.from_above[number + 1][column], x, centre_weight)
            gates.addmm_(horizontal[number][here - layer.dilation], left_weight)
            x = torch.addmm(x, glu(gates), out_weight, out=horizontal[number + 1][here])
        return x, (pixels[column] + pixels[column + 1]) / 2
