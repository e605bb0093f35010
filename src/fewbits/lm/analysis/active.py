"""The features that fire on new text."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.activations.store import run_windows
from fewbits.lm.analysis.interventions import PlacedDictionary


@dataclass(frozen=True)
class ActiveToken:
    """A token, and the activation of each feature that fires on it, strongest first."""

    token: str
    features: dict[int, float]


def window_codes(
    placed: PlacedDictionary, corpus: Corpus, windows: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """Tokens' numbers and their codes, a batch at a time. By default every window is read."""
    for tokens, values in run_windows(placed.model, [placed.reads], corpus, windows):
        yield tokens, placed.dictionary.transform(values[placed.reads])


def ordered_codes(
    placed: PlacedDictionary, corpus: Corpus, windows: np.ndarray | None = None
) -> tuple[np.ndarray, sparse.csr_array]:
    """The same for a few windows, all at once and in the order of the text."""
    batches, blocks = zip(*window_codes(placed, corpus, windows))
    tokens = np.concatenate(batches)
    order = np.argsort(tokens)
    return tokens[order], sparse.vstack(blocks, "csr")[order]


def active_tokens(placed: PlacedDictionary, corpus: Corpus) -> list[ActiveToken]:
    """Tokens that share a character are given as one."""
    if not len(corpus.ids):
        return []
    pieces, bounds = corpus.whole_characters(0, len(corpus.ids))
    codes = ordered_codes(placed, corpus)[1].tocoo()
    order = np.argsort(-codes.data, kind="stable")
    owners = bounds.searchsorted(codes.row[order], "right") - 1
    tokens = [ActiveToken(piece, {}) for piece in pieces]
    for owner, feature, value in zip(owners.tolist(), codes.col[order].tolist(), codes.data[order].tolist()):
        tokens[owner].features.setdefault(feature, value)
    return tokens
