"""What each feature responds to and what it does: the content of its page."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fewbits.dictionary.base import Dictionary
from fewbits.io.rows import block_rows
from fewbits.kernels.firings import column_slice, survey
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.activations.store import Activations
from fewbits.reports.features import STRONGEST
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import blocks

BANDS, PER_BAND, BINS = 3, 3, 24
BEFORE, AFTER = 16, 8  # tokens of context
LOGIT_TOKENS, NEIGHBOURS = 10, 6
BLOCK_FEATURES = 256


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


class Firings:
    """Every token's code, in a temporary file, and examples as token numbers. Features go by their place in `pages`."""

    def __init__(self, dictionary: Dictionary, activations: Activations, pages: np.ndarray, verbose: bool) -> None:
        n_features = len(pages)
        self.peaks, starts = np.zeros(n_features, np.float32), np.zeros(len(activations) + 1, np.int64)
        with (
            tempfile.TemporaryFile(dir=activations.folder) as indices,
            tempfile.TemporaryFile(dir=activations.folder) as values,
            progress("Finding examples", verbose) as update,
        ):
            for part in blocks(len(activations), block_rows(activations)):
                codes = dictionary.transform(activations[part])[:, pages].maximum(0)
                codes.eliminate_zeros()
                starts[part.start + 1 : part.stop + 1] = starts[part.start] + codes.indptr[1:]
                np.maximum.at(self.peaks, codes.indices, codes.data)
                indices.write(codes.indices.astype(np.int32).tobytes())
                values.write(codes.data.astype(np.float32).tobytes())
                update(part.stop / len(activations))
            for file in indices, values:
                file.write(bytes(4))  # an empty file cannot be mapped
                file.flush()
            self.codes = (
                starts,
                np.asarray(np.memmap(indices, np.int32, "r")),
                np.asarray(np.memmap(values, np.float32, "r")),
            )
            self.histograms = np.zeros((n_features, BINS), np.int64)
            self.strongest = np.full((n_features, STRONGEST), -1)
            self.banded = np.full((n_features, BANDS, PER_BAND), -1)
            survey(*self.codes, activations.corpus.starts, self.peaks, self.histograms, self.strongest, self.banded)

    def example(self, corpus: Corpus, feature: int, token: int) -> dict[str, Any]:
        window = int(corpus.starts.searchsorted(token, "right"))
        first, last = (
            max(token - BEFORE, int(corpus.starts[window - 1])),
            min(token + AFTER + 1, int(corpus.starts[window])),
        )
        pieces, bounds = corpus.whole_characters(first, last)
        values = np.maximum.reduceat(column_slice(*self.codes, feature, bounds[0], bounds[-1]), bounds[:-1] - bounds[0])
        return {
            "tokens": pieces,
            "activations": [_rounded(value) if value else 0 for value in values.tolist()],
            "peak": int(bounds.searchsorted(token, "right")) - 1,
        }

    def describe(self, corpus: Corpus, feature: int) -> dict[str, Any]:
        strongest = [token for token in self.strongest[feature].tolist() if token >= 0]
        examples = [self.example(corpus, feature, token) for token in strongest]
        weaker = [
            [self.example(corpus, feature, token) for token in band if token >= 0 and token not in strongest]
            for band in self.banded[feature].tolist()
        ]
        peaks: Counter[str] = Counter()
        for example in sum(weaker, examples):
            peaks[example["tokens"][example["peak"]]] += example["activations"][example["peak"]]
        return {
            "count": int(self.histograms[feature].sum()),
            "peak": _rounded(self.peaks[feature]),
            "tokens": [token for token, _ in peaks.most_common()],
            "histogram": self.histograms[feature].tolist(),
            "strongest": examples,
            "weaker": weaker,
        }


def _largest(scores: torch.Tensor, names: Any, count: int, sign: int = 1) -> list[list[tuple[Any, float]]]:
    values, places = scores.topk(min(count, scores.shape[1]), largest=sign > 0)
    return [
        [(names[place], _rounded(value)) for place, value in zip(*row) if np.isfinite(value)]
        for row in zip(places.tolist(), values.tolist())
    ]


def describe_features(
    dictionary: Dictionary, activations: Activations, pages: np.ndarray, verbose: bool
) -> Iterator[dict[str, Any]]:
    model, corpus = activations.model, activations.corpus
    firings = Firings(dictionary, activations, pages, verbose)
    atoms = torch.tensor(dictionary.components_[pages], dtype=torch.float32)
    # Tokens that the text lacks are left out: a model's barely trained ones would head every list.
    seen = np.unique(corpus.ids).tolist()
    spelled = {token: text for token, text in zip(seen, model.tokenizer.spell(seen)) if "\ufffd" not in text}
    vocabulary, spellings = torch.tensor(list(spelled), dtype=torch.long), list(spelled.values())
    numbers = pages.tolist()
    with progress("Writing the report", verbose) as update:
        for part in blocks(len(atoms), BLOCK_FEATURES):
            effects = atoms[part, : model.unembedding.shape[1]] @ model.unembedding.float().cpu()[vocabulary].T
            effects -= effects.mean(1, keepdim=True)
            cosines = atoms[part] @ atoms.T
            cosines.diagonal(part.start).fill_(-np.inf)
            for feature, promotes, suppresses, nearest in zip(
                range(part.start, part.stop),
                _largest(effects, spellings, LOGIT_TOKENS),
                _largest(effects, spellings, LOGIT_TOKENS, sign=-1),
                _largest(cosines, numbers, NEIGHBOURS),
            ):
                yield firings.describe(corpus, feature) | {
                    "promotes": promotes,
                    "suppresses": suppresses,
                    "nearest": nearest,
                }
            update(part.stop / len(atoms))
