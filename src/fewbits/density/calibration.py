"""The split into training, validation and calibration items, and the conformal p-values that the last of them give."""

import hashlib
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fewbits.density.values import as_int32
from fewbits.io.rows import block_rows
from fewbits.runtime.threads import map_blocks

LEVEL = 0.05  # the level at which pages and commands flag an item
MIN_CALIBRATION = 20  # items for a one-sided p-value to fall below LEVEL; a two-sided one needs twice as many
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 5000  # of the rows, for validation and again for calibration
TIE = 1e-5  # scores this close, relatively, are equal: another processor rounds differently


@dataclass(frozen=True)
class Split:
    """The numbers of the items in each part, in rising order."""

    train: np.ndarray
    valid: np.ndarray
    calibration: np.ndarray


def _mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: each bit of a key affects every bit of the result."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """A uint64 for each row of whole numbers, whatever type they are stored in."""
    multipliers = _mix(np.arange(1, rows.shape[1] + 1, dtype=np.uint64))

    def hash_block(block: slice) -> np.ndarray:
        return np.einsum("ij,j->i", as_int32(rows[block]).view(np.uint32), multipliers)

    return np.concatenate(map_blocks(hash_block, len(rows), block_rows(rows)))


def hash_sequences(sequences: Iterable[str | np.ndarray]) -> np.ndarray:
    """A uint64 for each text or array."""
    contents = (item.encode() if isinstance(item, str) else item.tobytes() for item in sequences)
    return np.frombuffer(b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), "<u8")


def split_by_hash(hashes: np.ndarray, seed: int, n_valid: int, n_calibration: int) -> Split:
    """A random split of exactly these sizes that does not depend on the order of the items.

    The copies of an item are told apart by counting them. If they all went to one side, data with few distinct rows
    would lose whole values from training, and calibration items would not be exchangeable with fresh ones.
    """
    by_hash = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[by_hash]
    copy_numbers = np.arange(len(hashes)) - sorted_hashes.searchsorted(sorted_hashes)
    keys = _mix(_mix(sorted_hashes + np.uint64(seed)) + copy_numbers.astype(np.uint64))
    shuffled = by_hash[np.argsort(keys, kind="stable")]
    calibration, valid, train = np.split(shuffled, [n_calibration, n_calibration + n_valid])
    return Split(np.sort(train), np.sort(valid), np.sort(calibration))


def held_out_sizes(
    n_items: int, share: float = HELD_OUT_SHARE, most: int = MAX_HELD_OUT, needed: int = MIN_CALIBRATION
) -> tuple[int, int]:
    """How many items validate and how many calibrate: a share each, up to `most`.

    Calibration gets the `needed` items instead, as long as that leaves half of them all to train on.
    """
    n_valid = min(int(share * n_items), most)
    can_spare = n_valid + needed <= n_items / 2
    return n_valid, max(n_valid, needed) if can_spare else n_valid


def halved_sizes(n_items: int, needed: int = MIN_CALIBRATION) -> tuple[int, int]:
    """`held_out_sizes` for a user's own validation items: half each, or up to four fifths to reach `needed`."""
    n_calibration = max(n_items // 2, needed) if needed <= 0.8 * n_items else n_items // 2
    return n_items - n_calibration, n_calibration


def p_values_among(calibration: np.ndarray, scores: np.ndarray, two_sided: bool = False) -> np.ndarray:
    """The share of the sorted calibration scores, and of the new one itself, that are as low; or as far out."""
    slack = TIE * (1 + np.abs(scores))
    n_as_rare = calibration.searchsorted(scores + slack, "right") + 1
    if two_sided:
        n_as_high = len(calibration) - calibration.searchsorted(scores - slack) + 1
        n_as_rare = 2 * np.minimum(n_as_rare, n_as_high)
    return np.minimum(n_as_rare / (len(calibration) + 1), 1)


def smallest_p_value(n_calibration: int, two_sided: bool = False) -> float:
    return min(1.0, (1 + two_sided) / (n_calibration + 1))


def warn_if_unable_to_flag(n_calibration: int, two_sided: bool = False, level: float = LEVEL) -> None:
    smallest = smallest_p_value(n_calibration, two_sided)
    if smallest > level:
        logging.getLogger("fewbits").warning(
            f"p-values cannot fall below {smallest:.2g}, so nothing can be flagged at {level:g}: calibration has "
            f"{n_calibration} of the {math.ceil((1 + two_sided) / level):,} held-out items that it needs. "
            "Fit on more data, or pass more ordinary items to calibrate()."
        )
