"""Sequences of any length: checked at the door, set aside for validation, and cut into windows."""

from typing import Any

import numpy as np

from fewbits.density.sequences.vocabulary import check_text
from fewbits.density.values import MOST_VALUES, as_items, check_values, coded
from fewbits.runtime.errors import InputError

IGNORED = -100  # cross_entropy's default
MANY_ITEMS = 20  # with fewer, they are long texts to take stretches from
HELD_SHARE, MOST_HELD = 0.05, 100_000  # characters or values, for validation and again for calibration
STRETCH = 1024
FRESH_SHARE = 1 / 8  # of a long text's windows open as a new text does


def as_sequences(X: Any, limit: int = MOST_VALUES, holes: bool = False) -> tuple[list, bool]:
    """A list of strings or of int32 arrays, and whether X was one alone."""
    if isinstance(X, str) or not hasattr(X, "__iter__") or isinstance(X, bytes):
        if not isinstance(X, str):
            raise InputError(
                f"X must be a string, or a list of strings or of integer sequences, not {type(X).__name__}."
            )
        check_text([X])
        return [X], True
    items = (
        list(X.to_numpy() if hasattr(X, "to_numpy") else X)
        if getattr(X, "ndim", 0) != 1 or X.dtype.kind in "OUT"
        else X
    )
    if not len(items):
        raise InputError("X is empty.")
    if all(isinstance(item, str) for item in items[:1]):
        if others := [number for number, item in enumerate(items) if not isinstance(item, str)]:
            raise InputError(f"item {others[0]} of X is {items[others[0]]!r}, but the others are text.")
        check_text(items)
        return list(map(str, items)), False
    alone, found = np.ndim(items[0]) == 0, []
    if getattr(X, "ndim", 0) == 2 and X.size:
        check_values(rows := as_items(X)[0], limit, holes=holes)
        return list(coded(rows)), False
    for number, item in enumerate([items] if alone else items):
        if np.ndim(item) != 1:
            raise InputError(f"item {number} of X has shape {np.shape(item)}, but a sequence has one axis.")
        if len(item):
            check_values(as_items(np.asarray(item)[None], f"item {number}")[0], limit, f"item {number}", holes)
        found.append(coded(np.asarray(item)))
    return found, alone


def set_aside(items: list, share: float, most: float, generator: np.random.Generator) -> tuple[list, list, list]:
    """What is left, and two held-out parts: whole items if there are many, and else stretches of them."""
    total = sum(map(len, items))
    size = None if len(items) >= MANY_ITEMS else int(np.clip(total * share // 8, 8, STRETCH))
    places = [
        (n, start) for n, item in enumerate(items) for start in range(0, max(1, len(item)), size or len(item) + 1)
    ]
    held = int(min(share, most / max(total, 1)) * len(places)) or int(len(places) >= MANY_ITEMS)
    sides = np.minimum(generator.permutation(len(places)) // max(held, 1), 2) if held else np.full(len(places), 2)
    runs: list[list] = []  # neighbours that stay together are joined again
    for (n, start), side in zip(places, sides.tolist()):
        stop = start + (size or len(items[n]))
        if runs and runs[-1][:2] == [side, n]:
            runs[-1][3] = stop
        else:
            runs.append([side, n, start, stop])
    return tuple([items[n][start:stop] for own, n, start, stop in runs if own == side] for side in (2, 0, 1))  # type: ignore[return-value]


class Windows:
    """Stretches of at most `context` tokens, none across two sequences. `start` comes before each sequence."""

    def __init__(self, sequences: list[np.ndarray], start: int, context: int, of_long_text: bool) -> None:
        self.start, self.context, self.of_long_text = start, context, of_long_text
        self.tokens = np.concatenate([part for own in sequences for part in ([start], own)]).astype(np.int32)
        lengths = np.array([len(own) for own in sequences])
        firsts, counts = np.r_[0, np.cumsum(lengths + 1)[:-1]] + 1, -(-lengths // context)
        self.lows, self.highs = firsts.repeat(counts), (firsts + lengths).repeat(counts)
        self.firsts = self.lows + context * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))

    def __len__(self) -> int:
        return len(self.firsts)

    def batch(self, numbers: np.ndarray, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets. With a seed each window slides a little, so that no two epochs cut alike."""
        firsts, lows, highs = self.firsts[numbers], self.lows[numbers], self.highs[numbers]
        generator = np.random.default_rng(seed or 0)
        if seed is not None:
            slid = firsts + generator.integers(-self.context // 2, self.context // 2 + 1, len(firsts))
            firsts = np.where(firsts > lows, np.maximum(np.minimum(slid, highs - self.context), lows), firsts)
        places = firsts[:, None] + np.arange(min(self.context, (highs - firsts).max()))
        real = places < highs[:, None]
        inputs, targets = self.tokens[places * real - real], np.where(real, self.tokens[places * real], IGNORED)
        if self.of_long_text and seed is not None:
            inputs[generator.random(len(inputs)) < FRESH_SHARE, 0] = self.start
        return inputs, targets
