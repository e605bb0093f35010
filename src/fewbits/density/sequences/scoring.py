"""The surprise of each token of sequences of any length, and p-values for long texts."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fewbits.density.calibration import p_values_among
from fewbits.density.sequences.items import Item
from fewbits.runtime.threads import blocks
from fewbits.training.devices import to_device

SCORED_TOKENS, SCORED_LENGTH = 4096, 256  # in one pass


def passes(network: nn.Module, inputs: np.ndarray, cache: list) -> Iterator[tuple[slice, Tensor]]:
    """The logits after each input, a stretch at a time."""
    device = next(network.parameters()).device
    for stretch in blocks(inputs.shape[1], SCORED_LENGTH):
        with torch.no_grad():
            logits = network(to_device(inputs[:, stretch], device).long(), cache)
        yield stretch, logits


def _batch_surprises(network: nn.Module, sequences: list[np.ndarray], start_token: int) -> list[np.ndarray]:
    ids = np.zeros((len(sequences), 1 + max(map(len, sequences))), np.int64)
    ids[:, 0] = start_token
    for row, sequence in zip(ids, sequences):
        row[1 : len(sequence) + 1] = sequence
    inputs, targets = ids[:, :-1], ids[:, 1:]
    surprises = np.empty(targets.shape)
    for stretch, logits in passes(network, inputs, []):
        flat_targets = to_device(targets[:, stretch], logits.device).flatten()
        losses = cross_entropy(logits.flatten(0, 1), flat_targets, reduction="none")
        surprises[:, stretch] = losses.view(len(ids), -1).cpu()
    return [row[: len(sequence)] for row, sequence in zip(surprises, sequences)]


def token_surprises(network: nn.Module, sequences: list[np.ndarray], start_token: int) -> list[np.ndarray]:
    """Sequences of like length go in one batch, so that little is spent on padding."""
    surprises = [np.empty(0)] * len(sequences)
    waiting = sorted((n for n, ids in enumerate(sequences) if len(ids)), key=lambda n: len(sequences[n]))
    while waiting:
        longest = len(sequences[waiting[-1]])
        batch_size = max(1, SCORED_TOKENS // min(longest, SCORED_LENGTH))
        batch = [n for n in waiting[-batch_size:] if 2 * len(sequences[n]) > longest]
        del waiting[-len(batch) :]
        for n, row in zip(batch, _batch_surprises(network, [sequences[n] for n in batch], start_token)):
            surprises[n] = row
    return surprises


def spread_over_characters(surprises: np.ndarray, spans: np.ndarray, length: int) -> np.ndarray:
    """A subword's surprise is shared among its characters, and those of a character's bytes add up."""
    sizes = spans[:, 1] - spans[:, 0]
    characters = np.arange(sizes.sum()) + (spans[:, 1] - sizes.cumsum()).repeat(sizes)
    return np.bincount(characters, (surprises / sizes).repeat(sizes), length).astype(float)


def p_values_by_pieces(
    items: list[Item], calibration: np.ndarray, score: Callable[[list[Item]], np.ndarray]
) -> np.ndarray:
    """Each piece of an item is compared with held-out pieces of its length, whose scores are (pieces, length).

    Twice the mean of the pieces' p-values is a p-value, however they depend on one another.
    """
    by_length = np.sort(calibration, axis=0).T
    cuts = [blocks(len(item), len(by_length)) for item in items]
    pieces = [item[cut] for item, item_cuts in zip(items, cuts) for cut in item_cuts]
    piece_p_values = [p_values_among(by_length[len(piece) - 1], log_p) for piece, log_p in zip(pieces, score(pieces))]
    by_item = np.split(np.array(piece_p_values), np.cumsum(list(map(len, cuts)))[:-1])
    return np.array([min(1, p.mean() * min(2, len(p))) if len(p) else 1.0 for p in by_item])
