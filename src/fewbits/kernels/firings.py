"""What a report needs to know of every feature, from one pass over all the codes."""

import numpy as np

from fewbits.kernels.jit import helper, kernel


@helper
def _offer(keys: np.ndarray, tokens: np.ndarray, key: np.float32, token: int, first_nearby: int) -> None:
    """Keep the largest keys, in falling order, and only one from a window."""
    slot = keys.size - 1
    if key <= keys[slot]:
        return
    for s in range(keys.size):
        if tokens[s] >= first_nearby:
            if key <= keys[s]:
                return
            slot = s
    while slot and keys[slot - 1] < key:
        keys[slot], tokens[slot] = keys[slot - 1], tokens[slot - 1]
        slot -= 1
    keys[slot], tokens[slot] = key, token


@kernel
def survey(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    window_starts: np.ndarray,
    peaks: np.ndarray,
    histograms: np.ndarray,
    strongest: np.ndarray,
    banded: np.ndarray,
) -> None:
    """Fill each feature's histogram, its strongest tokens, and tokens drawn evenly from each band of its range."""
    strengths, draws = np.zeros(strongest.shape, np.float32), np.zeros(banded.shape, np.float32)
    n_bins, n_bands, noise = histograms.shape[1], banded.shape[1], np.uint64(1)
    for w in range(window_starts.size - 1):
        for token in range(window_starts[w], window_starts[w + 1]):
            for entry in range(starts[token], starts[token + 1]):
                f = indices[entry]
                share = values[entry] / peaks[f]
                histograms[f, min(int(share * n_bins), n_bins - 1)] += 1
                _offer(strengths[f], strongest[f], values[entry], token, window_starts[w])
                band = int(share * (n_bands + 1))  # the top band is left to the strongest
                if band < n_bands:
                    noise = noise * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                    _offer(draws[f, band], banded[f, band], np.float32(noise >> np.uint64(40)), token, window_starts[w])


@kernel
def column_slice(
    starts: np.ndarray, indices: np.ndarray, values: np.ndarray, f: int, first: int, last: int
) -> np.ndarray:
    """codes[first:last, f]."""
    found = np.zeros(last - first, np.float32)
    for token in range(first, last):
        for entry in range(starts[token], starts[token + 1]):
            if indices[entry] == f:
                found[token - first] = values[entry]
    return found
