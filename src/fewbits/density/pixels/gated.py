"""Gated convolutions with no blind spot (van den Oord et al. 2016), whole or a pixel at a time.

A vertical stack sees the rows above a pixel. A horizontal one sees that, and the pixels to the left. Tensors are
(images, height, width, channels).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, linear, pad

from fewbits.training.products import Linear

REACH = 3  # of the first layer, in each direction; it leaves no gap between the later layers' dilated taps
DILATIONS = 1, 2, 4
CONTRAST = 16


def describe(pixels: Tensor, left: Tensor, above: Tensor) -> Tensor:
    """What the network is told of a pixel. In photos the small differences matter most, so they are magnified."""
    steps = torch.cat([pixels - left, pixels - above], -1)
    return torch.cat(
        [steps, pixels, steps * CONTRAST * (steps.abs() * CONTRAST + 1).rsqrt() / 2, torch.ones_like(pixels[..., :1])],
        -1,
    )


def _shifted(x: Tensor, by: int) -> Tensor:
    return pad(x, (0, 0, by, -by)) if by < x.shape[2] else torch.zeros_like(x)


def _convolve(convolution: nn.Conv2d, x: Tensor) -> Tensor:
    return convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Layer(nn.Module):
    def __init__(self, width: int, upper: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.vertical = nn.Conv2d(upper, 2 * upper, (2, 3), dilation=dilation, padding=(0, dilation))
        self.horizontal, self.out = Linear(2 * width + upper, 2 * width), Linear(width, width, bias=False)

    def descend(self, padded: Tensor) -> Tensor:
        """The vertical stack's next values, from its present ones with `dilation` more rows above."""
        return padded[:, self.dilation :] + glu(_convolve(self.vertical, padded))


class GatedStacks(nn.Module):
    """Gives each pixel `width` features of the earlier pixels, and a linear guess of the pixel itself."""

    def __init__(self, shape: tuple[int, int, int], width: int, depth: int) -> None:
        super().__init__()
        self.shape, self.width, self.upper = shape, width, max(1, width // 2)
        told = 5 * shape[2] + 1
        self.above = nn.Conv2d(told, width + self.upper, (REACH, 2 * REACH + 1), padding=(0, REACH))
        self.left = nn.Linear(REACH * told, width, bias=False)
        self.rows, self.columns = (nn.Parameter(torch.zeros(side, width + self.upper)) for side in shape[:2])
        self.layers: Any = nn.ModuleList(Layer(width, self.upper, DILATIONS[n % len(DILATIONS)]) for n in range(depth))

    def _first(self, told: Tensor, rows: slice) -> tuple[Tensor, ...]:
        return (_convolve(self.above, told) + (self.rows[rows, None] + self.columns)).split(
            [self.width, self.upper], -1
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        left, above = _shifted(pixels, 1), pad(pixels, (0, 0, 0, 0, 1, -1))
        told = describe(pixels, left, above)
        x, upper = self._first(pad(told, (0, 0, 0, 0, REACH, -1)), slice(None))
        x = x + self.left(torch.cat([_shifted(told, by) for by in range(REACH, 0, -1)], -1))
        for layer in self.layers:
            upper = layer.descend(pad(upper, (0, 0, 0, 0, layer.dilation, 0)))
            x = x + layer.out(glu(layer.horizontal(torch.cat([_shifted(x, layer.dilation), x, upper], -1))))
        return x, (left + above) / 2

    def stepper(self, n: int) -> Callable[[int, Tensor | None], tuple[Tensor, Tensor]]:
        """step(place, the pixel before) gives `forward` at one place. The vertical stack runs once for each row."""
        (_, across, channels), new, width = self.shape, self.rows.new_zeros, self.width
        layers, lag = list(self.layers), max(DILATIONS)
        pixels, told = new(across + 1, n, channels), new(n, REACH + 1, REACH + across, 5 * channels + 1)
        uppers = [new(n, layer.dilation + 1, across, self.upper) for layer in layers]
        # Lists of views, because indexing a tensor costs as much as a small product.
        line, xs = pixels.unbind(), [new(lag + across, n, width).unbind() for _ in range(len(layers) + 1)]
        weights = [
            (*layer.horizontal.weight.T[: 2 * width].contiguous().split(width), layer.out.weight.T) for layer in layers
        ]
        from_above: list[tuple[Tensor, ...]] = []

        def begin_row(row: int) -> None:
            told[:] = told.roll(-1, 1)
            x, upper = self._first(told[:, :REACH, REACH:], slice(row, row + 1))
            from_above[:] = [x[:, 0].unbind(1)]
            for layer, cached in zip(layers, uppers):
                cached[:] = torch.cat([cached[:, 1:], upper], 1)
                upper = layer.descend(cached)
                from_above.append(
                    linear(upper[:, 0], layer.horizontal.weight[:, 2 * width :], layer.horizontal.bias).unbind(1)
                )

        def step(place: int, previous: Tensor | None) -> tuple[Tensor, Tensor]:
            row, column = divmod(place, across)
            if previous is not None:
                before = (place - 1) % across
                told[:, REACH, REACH + before] = describe(previous, line[before], line[before + 1])
                line[before + 1].copy_(previous)
            if column == 0:
                begin_row(row)
            x = torch.addmm(
                from_above[0][column],
                told[:, REACH, column : column + REACH].flatten(1),
                self.left.weight.T,
                out=xs[0][lag + column],
            )
            for number, (layer, (of_left, of_own, out)) in enumerate(zip(layers, weights)):
                gates = torch.addmm(from_above[number + 1][column], x, of_own).addmm_(
                    xs[number][lag + column - layer.dilation], of_left
                )
                x = torch.addmm(x, glu(gates), out, out=xs[number + 1][lag + column])
            return x, (line[column] + line[column + 1]) / 2

        return step
