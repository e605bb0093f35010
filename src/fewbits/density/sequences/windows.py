"""Training windows, cut from sequences of tokens."""

import numpy as np

IGNORED = -100  # cross_entropy's default
FRESH_SHARE = 1 / 8  # of a long text's windows open as a new text does


class Windows:
    """Stretches of at most `context` tokens, none across two sequences. `start` comes before each sequence."""

    def __init__(self, sequences: list[np.ndarray], start: int, context: int, of_long_text: bool) -> None:
        self.start, self.context, self.of_long_text = start, context, of_long_text
        self.tokens = np.concatenate([part for ids in sequences for part in ([start], ids)]).astype(np.int32)
        lengths = np.array([len(ids) for ids in sequences])
        starts = np.cumsum(lengths + 1) - lengths
        n_windows = np.ceil(lengths / context).astype(int)
        # For each window: the bounds of its sequence in `tokens`, and its own first place.
        self.lows = starts.repeat(n_windows)
        self.highs = (starts + lengths).repeat(n_windows)
        number_in_sequence = np.arange(n_windows.sum()) - (n_windows.cumsum() - n_windows).repeat(n_windows)
        self.firsts = self.lows + context * number_in_sequence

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
        is_real = places < highs[:, None]
        inputs = self.tokens[(places - 1) * is_real]
        targets = np.where(is_real, self.tokens[places * is_real], IGNORED)
        if self.of_long_text and seed is not None:
            inputs[generator.random(len(inputs)) < FRESH_SHARE, 0] = self.start
        return inputs, targets
