"""Which sequences are set aside, and how they are cut into pieces for calibration."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from fewbits.density.calibration import MIN_CALIBRATION, halved_sizes, hash_sequences, held_out_sizes, split_by_hash
from fewbits.density.sequences.items import Item
from fewbits.runtime.threads import blocks

SHARE, MAX_LENGTH = 0.05, 100_000  # in characters or values, for validation and again for calibration
MIN_ITEMS, MAX_ITEM_LENGTH = 4, 2000  # for sequences to be taken as whole items
MANY_TEXTS = 10 * MIN_CALIBRATION  # with this many long ones, whole texts can be spared
MIN_STRETCH, MAX_STRETCH = 8, 1024
MIN_PIECE, MAX_PIECE, WANTED_PIECES = 4, 256, 100
MIN_PIECES = 2 * MIN_CALIBRATION  # a text's p-value is twice the mean of its pieces'


class Parts(NamedTuple):
    train: list[Item]
    valid: list[Item]
    calibration: list[Item]


def total_length(items: list[Item]) -> int:
    return sum(map(len, items))


def are_whole_items(items: list[Item]) -> bool:
    """It goes by their length, so that one more file does not change what a model learns."""
    return len(items) >= MIN_ITEMS and bool(np.median(list(map(len, items))) <= MAX_ITEM_LENGTH)


def split_items(items: list[Item], seed: int, is_validation_set: bool = False) -> Parts:
    if is_validation_set:
        n_valid, n_calibration = halved_sizes(len(items))
    else:
        most = max(1, MAX_LENGTH * len(items) // total_length(items))
        n_valid, n_calibration = held_out_sizes(len(items), SHARE, most)
        if len(items) >= MIN_ITEMS:
            n_valid, n_calibration = max(1, n_valid), max(1, n_calibration)
    split = split_by_hash(hash_sequences(items), seed, n_valid, n_calibration)
    return Parts(*([items[number] for number in part] for part in (split.train, split.valid, split.calibration)))


def split_long_texts(texts: list[Item], seed: int, is_validation_set: bool = False) -> Parts:
    """Stretches of unseen texts are more like new ones, so they are preferred to stretches of the training texts."""
    if is_validation_set or len(texts) < MANY_TEXTS:
        return _split_stretches(texts, seed, is_validation_set)
    whole = split_items(texts, seed)
    valid = _split_stretches(whole.valid, seed, is_validation_set=True).valid
    calibration = _split_stretches(whole.calibration, seed, is_validation_set=True).calibration
    return Parts(whole.train, valid, calibration)


def _split_stretches(texts: list[Item], seed: int, is_validation_set: bool) -> Parts:
    """Stretches of equal length are set aside. Neighbours that go to the same part are joined again."""
    share = 0.5 if is_validation_set else SHARE
    size = int(np.clip(share * total_length(texts) // MIN_CALIBRATION, MIN_STRETCH, MAX_STRETCH))
    places = [(number, stretch) for number, text in enumerate(texts) for stretch in blocks(len(text), size)]
    whole = np.flatnonzero([stretch.stop - stretch.start == size for _, stretch in places])
    hashes = hash_sequences(texts[places[n][0]][places[n][1]] for n in whole)
    if is_validation_set:
        n_valid, n_calibration = (min(n, MAX_LENGTH // size) for n in halved_sizes(len(whole)))
    else:
        n_valid, n_calibration = held_out_sizes(len(whole), SHARE, MAX_LENGTH // size)
    split = split_by_hash(hashes, seed, n_valid, n_calibration)
    sides = np.zeros(len(places), int)
    sides[whole[split.valid]] = 1
    sides[whole[split.calibration]] = 2

    parts = Parts([], [], [])
    for (number, side), group in groupby(range(len(places)), lambda n: (places[n][0], sides[n])):
        run = list(group)
        parts[side].append(texts[number][places[run[0]][1].start : places[run[-1]][1].stop])
    return parts


def calibration_pieces(items: list[Item]) -> tuple[list[Item], int]:
    """Pieces of one length, and that length."""
    lengths = np.array(list(map(len, items)), int)
    size = int(np.clip(lengths.sum() // WANTED_PIECES, MIN_PIECE, MAX_PIECE))
    while size > MIN_PIECE and np.sum(lengths // size) < WANTED_PIECES / 2:  # the items are shorter than that
        size -= 1
    pieces = [item[start : start + size] for item in items for start in range(0, len(item) - size + 1, size)]
    return pieces, size
