"""Where each feature fires in a corpus: its counts, its main tokens, and which tokens to show as examples."""

import tempfile
from collections.abc import Callable

import numpy as np
from scipy import sparse

from fewbits.io.rows import block_rows
from fewbits.kernels.firings import activations_at, main_words, survey
from fewbits.lm.activations.corpus import phrase_hashes
from fewbits.lm.activations.store import Activations
from fewbits.reports.catalogue import folded
from fewbits.reports.features import STRONGEST
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.training.resident import DeviceRows
from fewbits.training.streams import Array

BANDS, PER_BAND, BINS = 3, 3, 24
SPARE = 3  # more in each band, since some will repeat a stronger example
MAIN_WORDS, NEXT_KINDS = 16, 48
PHRASE = range(-5, 3)  # two passages repeat each other if these tokens round their peaks are the same


def _peak_phrases(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of the tokens round each one. Those of another window count as none."""
    windows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return phrase_hashes((np.roll(ids, -shift) + 1) * (np.roll(windows, -shift) == windows) for shift in PHRASE)


class Firings:
    """Features go by their place in `pages`, and tokens by their number in the corpus; -1 is none.

    A token's kind is its place in `vocabulary`, and `next_kinds` are those that most often follow a feature's firing.
    Tokens that differ only in case or in spaces are one word. `spellings[word]` is its commonest form.
    """

    def __init__(
        self, code: Callable[[Array], sparse.csr_array], activations: Activations, pages: np.ndarray, verbose: bool
    ) -> None:
        self.corpus, n_features = activations.corpus, len(pages)
        self.peaks = np.zeros(n_features, np.float32)
        self.histograms = np.zeros((n_features, BINS), np.int64)
        self.strongest = np.full((n_features, STRONGEST), -1)
        self.banded = np.full((n_features, BANDS, PER_BAND + SPARE), -1)
        self.main_words = np.full((n_features, MAIN_WORDS), -1)
        self.next_kinds = np.full((n_features, NEXT_KINDS), -1)
        self._phrases = _peak_phrases(self.corpus.ids, self.corpus.starts)
        self.vocabulary, kinds, counts = np.unique(self.corpus.ids, return_inverse=True, return_counts=True)
        self.token_texts = activations.model.tokenizer.spell(self.vocabulary.tolist())
        self.word_numbers: dict[str, int] = {}
        self.spellings: list[str] = []
        word_of_kind = np.empty(len(counts), np.int64)
        for kind in np.argsort(-counts, kind="stable").tolist():
            text = self.token_texts[kind]
            word_of_kind[kind] = self.word_numbers.setdefault(folded(text), len(self.spellings))
            if len(self.spellings) < len(self.word_numbers):
                self.spellings.append(text)
        self.words = word_of_kind[kinds]

        def count() -> None:
            tables = self.peaks, self.histograms, self.strongest, self.banded
            survey(*self.codes, self.corpus.starts, self._phrases, *tables)

        def rank_words() -> None:
            order = np.argsort(self.words[: self.corpus.n_train], kind="stable")
            self.word_weights = main_words(*self.codes, self.words, order, self.main_words)

        def rank_next_kinds() -> None:
            followed = np.delete(np.arange(len(kinds)), self.corpus.starts[1:] - 1)
            followed = followed[followed < self.corpus.n_train]
            order = followed[np.argsort(kinds[followed + 1], kind="stable")]
            self.next_weights = main_words(*self.codes, np.roll(kinds, -1), order, self.next_kinds)

        with progress("Finding examples", verbose) as update:
            self.codes = self._all_codes(code, activations, pages, update)
            map_blocks(lambda job: (count, rank_words, rank_next_kinds)[job.start](), 3, 1)

    def _all_codes(
        self,
        code: Callable[[Array], sparse.csr_array],
        activations: Activations,
        pages: np.ndarray,
        update: Callable[[float], None],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every token's positive codes, mapped from temporary files."""
        starts, device = np.zeros(len(activations) + 1, np.int64), activations.model.device
        with (
            tempfile.TemporaryFile(dir=activations.folder) as indices,
            tempfile.TemporaryFile(dir=activations.folder) as values,
        ):
            for part in blocks(len(activations), 4 * block_rows(activations)):
                codes = code(activations[part] if device.type == "cpu" else DeviceRows(activations, device, part)[:])
                if len(pages) < codes.shape[1]:
                    codes = codes[:, pages]
                if codes.data.min(initial=1) <= 0:
                    codes = codes.maximum(0)
                    codes.eliminate_zeros()
                starts[part.start + 1 : part.stop + 1] = starts[part.start] + codes.indptr[1:]
                np.maximum.at(self.peaks, codes.indices, codes.data)
                indices.write(np.asarray(codes.indices, np.int32).data)
                values.write(np.asarray(codes.data, np.float32).data)
                update(part.stop / len(activations))
            for file in indices, values:
                file.write(bytes(4))  # an empty file cannot be mapped
                file.flush()
            return starts, np.asarray(np.memmap(indices, np.int32, "r")), np.asarray(np.memmap(values, np.float32, "r"))

    def activations(self, features: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Row i begins with the activations of features[i] on the tokens from bounds[i, 0] to bounds[i, 1]."""
        values = np.zeros((len(features), np.diff(bounds).max(initial=1)), np.float32)
        activations_at(*self.codes, np.ascontiguousarray(features), np.ascontiguousarray(bounds), values)
        return values

    def examples(self, part: slice) -> np.ndarray:
        """(features, STRONGEST + BANDS × PER_BAND) tokens, none of which shares a window or a phrase with another."""
        tokens = np.hstack([self.strongest[part], self.banded[part].reshape(len(self.banded[part]), -1)])
        windows, phrases = self.corpus.starts.searchsorted(tokens, "right"), self._phrases[tokens]
        alike = (windows[:, :, None] == windows[:, None]) | (phrases[:, :, None] == phrases[:, None])
        tokens[np.tril(alike & (tokens >= 0)[:, None], -1).any(2)] = -1
        bands = tokens[:, STRONGEST:].reshape(len(tokens), BANDS, -1)
        bands = np.take_along_axis(bands, np.argsort(bands < 0, kind="stable"), 2)[:, :, :PER_BAND]
        return np.hstack([tokens[:, :STRONGEST], bands.reshape(len(tokens), -1)])

    def explained(self, fires: np.ndarray, promotes: np.ndarray) -> np.ndarray:
        """The share of each feature's held-out activation that is on its words `fires`, or before its `promotes`."""
        starts, indices, values = self.codes
        on_title, total = np.zeros((2, len(fires)))
        following = np.append(self.words[1:], -2)
        following[self.corpus.starts[1:] - 1] = -2  # the next window is other text
        for part in blocks(len(self.words) - self.corpus.n_train, 2**14):
            first, last = self.corpus.n_train + part.start, self.corpus.n_train + part.stop
            tokens = np.repeat(np.arange(first, last), np.diff(starts[first : last + 1]))
            features, weights = indices[starts[first] : starts[last]], values[starts[first] : starts[last]]
            hit = np.zeros(len(tokens), bool)
            for table, words in (fires, self.words[tokens]), (promotes, following[tokens]):
                for column in table.T:
                    hit |= column[features] == words
            on_title += np.bincount(features, weights * hit, len(fires))
            total += np.bincount(features, weights, len(fires))
        return np.divide(on_title, total, out=np.full(len(total), np.nan), where=total > 0)
