"""The features that fire on new text."""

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


def corpus_codes(placed: PlacedDictionary, corpus: Corpus) -> sparse.csr_array:
    """A row for each token of a small corpus."""
    batches = run_windows(placed.model, [placed.reads], corpus)
    tokens, codes = zip(*((rows, placed.dictionary.transform(values[placed.reads])) for rows, values in batches))
    return sparse.vstack(codes, "csr")[np.argsort(np.concatenate(tokens))]


def active_tokens(placed: PlacedDictionary, corpus: Corpus) -> list[ActiveToken]:
    """Tokens that share a character are given as one."""
    if not len(corpus.ids):
        return []
    pieces, bounds = corpus.whole_characters(0, len(corpus.ids))
    codes = corpus_codes(placed, corpus).tocoo()
    order = np.argsort(-codes.data, kind="stable")
    owners = bounds.searchsorted(codes.row[order], "right") - 1
    tokens = [ActiveToken(piece, {}) for piece in pieces]
    for owner, feature, value in zip(owners.tolist(), codes.col[order].tolist(), codes.data[order].tolist()):
        tokens[owner].features.setdefault(feature, value)
    return tokens
