"""What a report needs to know of every feature, from passes over all the codes, given as a CSR matrix."""

import numpy as np

from fewbits.kernels.jit import helper, kernel


@helper
def _insert(keys: np.ndarray, items: np.ndarray, slot: int, key: np.float32, item: int) -> None:
    """Put the item in place of the one at `slot`, keeping the keys in falling order."""
    while slot and keys[slot - 1] < key:
        keys[slot], items[slot] = keys[slot - 1], items[slot - 1]
        slot -= 1
    keys[slot], items[slot] = key, item


@helper
def _offer(
    keys: np.ndarray, tokens: np.ndarray, key: np.float32, token: int, window_start: int, phrases: np.ndarray
) -> None:
    """Keep the tokens with the largest keys: only one from a window, and only one of a phrase."""
    kept = 0
    for slot in range(keys.size):
        if tokens[slot] >= window_start or (tokens[slot] >= 0 and phrases[tokens[slot]] == phrases[token]):
            if key <= keys[slot]:
                return
        else:
            kept += 1
    if kept < keys.size:
        kept = 0
        for slot in range(keys.size):
            if tokens[slot] < window_start and (tokens[slot] < 0 or phrases[tokens[slot]] != phrases[token]):
                keys[kept], tokens[kept] = keys[slot], tokens[slot]
                kept += 1
        for slot in range(kept, keys.size):
            keys[slot], tokens[slot] = 0, -1
    _insert(keys, tokens, keys.size - 1, key, token)


@kernel
def survey(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    window_starts: np.ndarray,
    phrases: np.ndarray,
    peaks: np.ndarray,
    histograms: np.ndarray,
    strongest: np.ndarray,
    banded: np.ndarray,
) -> None:
    """Fill each feature's histogram, its strongest tokens, and tokens sampled evenly from each band of its range."""
    strengths, draws = np.zeros(strongest.shape, np.float32), np.zeros(banded.shape, np.float32)
    n_bins, n_bands, noise = histograms.shape[1], banded.shape[1], np.uint64(1)
    for w in range(window_starts.size - 1):
        for token in range(window_starts[w], window_starts[w + 1]):
            for entry in range(starts[token], starts[token + 1]):
                f = indices[entry]
                share = values[entry] / peaks[f]
                histograms[f, min(int(share * n_bins), n_bins - 1)] += 1
                if values[entry] > strengths[f, -1]:
                    _offer(strengths[f], strongest[f], values[entry], token, window_starts[w], phrases)
                band = int(share * (n_bands + 1))  # the top band is left to the strongest
                noise = noise * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                draw = np.float32(noise >> np.uint64(40))
                if band < n_bands and draw > draws[f, band, -1]:
                    _offer(draws[f, band], banded[f, band], draw, token, window_starts[w], phrases)


@kernel
def main_words(
    starts: np.ndarray, indices: np.ndarray, values: np.ndarray, words: np.ndarray, order: np.ndarray, main: np.ndarray
) -> np.ndarray:
    """Fill `main` with each feature's words of the largest summed squared activation, and return those sums.

    words[token] is the token's word, and `order` lists the tokens with those of one word together.
    """
    sums, current = np.zeros(main.shape, np.float32), np.zeros(len(main), np.float32)
    touched, n_touched = np.empty(len(main) + 1, np.int32), 0
    for place, token in enumerate(order):
        for entry in range(starts[token], starts[token + 1]):
            touched[n_touched] = indices[entry]
            n_touched += current[indices[entry]] == 0
            current[indices[entry]] += max(values[entry] * values[entry], np.float32(1e-30))
        if place + 1 == order.size or words[order[place + 1]] != words[token]:
            for f in touched[:n_touched]:
                if current[f] > sums[f, -1]:
                    _insert(sums[f], main[f], main.shape[1] - 1, current[f], words[token])
                current[f] = 0
            n_touched = 0
    return sums


@kernel
def activations_at(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
) -> None:
    """out[i] begins with codes[bounds[i, 0] : bounds[i, 1], features[i]]."""
    for i in range(features.size):
        for token in range(bounds[i, 0], bounds[i, 1]):
            value, row_features, row_values = np.float32(0), indices[starts[token] :], values[starts[token] :]
            for entry in range(starts[token + 1] - starts[token]):
                value += row_values[entry] * (row_features[entry] == features[i])
            out[i, token - bounds[i, 0]] = value
