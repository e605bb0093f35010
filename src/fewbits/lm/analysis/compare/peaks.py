"""Which documents have each feature, and where in them it is strongest.

A document has a feature if some token of it reaches a third of the feature's peak in all these texts. Weak firing is
everywhere, and would hide a topic.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fewbits.io.outputs import Json
from fewbits.lm.activations.corpus import Windows
from fewbits.lm.activations.store import run_windows
from fewbits.lm.analysis.active import ordered_codes, window_codes
from fewbits.lm.analysis.compare.groups import GroupedCorpus
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.reports.catalogue import distinct
from fewbits.runtime.progress import progress

STRONG = 1 / 3  # of a feature's peak
LOCAL_SAMPLE, LOCAL_TOKENS = 9, (4, 16)  # firings of each feature; the least and most tokens of context
WORDS, WORD_SAMPLE = 4, 24
EXAMPLES, BEFORE, AFTER = 3, 24, 12


@dataclass
class DocumentPeaks:
    """For each document and feature that it has: its strongest token, and the activation there."""

    documents: np.ndarray
    features: np.ndarray
    tokens: np.ndarray
    values: np.ndarray

    @classmethod
    def joined(cls, parts: list["DocumentPeaks"]) -> "DocumentPeaks":
        fields = zip(*(vars(part).values() for part in parts))
        return cls(*map(np.concatenate, fields))

    def __getitem__(self, chosen: np.ndarray) -> "DocumentPeaks":
        return DocumentPeaks(self.documents[chosen], self.features[chosen], self.tokens[chosen], self.values[chosen])

    def strong(self, peaks: np.ndarray) -> "DocumentPeaks":
        return self[self.values > STRONG * peaks[self.features]]

    def matrix(self, n_documents: int, features: np.ndarray) -> sparse.csr_array:
        entries = np.ones(len(self.documents), np.int64), (self.documents, features.searchsorted(self.features))
        return sparse.csr_array(entries, (n_documents, len(features)))

    def strongest(self) -> "DocumentPeaks":
        """One for each pair of feature and document, in that order."""
        ordered = self[np.lexsort((-self.values, self.documents, self.features))]
        return ordered[(np.diff(ordered.features, prepend=-1) != 0) | (np.diff(ordered.documents, prepend=-1) != 0)]

    def of(self, feature: int, in_group: np.ndarray) -> "DocumentPeaks":
        """That feature's, in the documents of one group. These must be in order of feature."""
        everywhere = self[np.arange(*self.features.searchsorted([feature, feature + 1]))]
        return everywhere[in_group[everywhere.documents]]

    def leading_tokens(self, count: int) -> np.ndarray:
        return self.tokens[np.argsort(-self.values)[:count]]


def document_peaks(
    placed: PlacedDictionary, texts: GroupedCorpus, lengths: np.ndarray, verbose: bool
) -> tuple[DocumentPeaks, DocumentPeaks, np.ndarray]:
    """Those in whole documents, those in the first `lengths` tokens of each, and each feature's peak."""
    limits = texts.starts[:-1] + lengths
    peaks = np.zeros(len(placed.dictionary.components_), np.float32)
    early, late = [], []
    n_read, n_tokens = 0, int(texts.starts[-1])
    with progress("Reading", verbose) as update, placed.model.many_batches(n_tokens):
        for tokens, codes in window_codes(placed, texts.corpus):
            entries = codes.tocoo()
            fired = tokens[entries.row]
            batch = DocumentPeaks(texts.document_of(tokens)[entries.row], entries.col, fired, entries.data)
            np.maximum.at(peaks, batch.features, batch.values)
            batch = batch.strong(peaks)  # to save memory: the peaks can only rise
            is_early = batch.tokens < limits[batch.documents]
            early.append(batch[is_early].strongest())
            late.append(batch[~is_early].strongest())
            n_read += len(tokens)
            update(n_read / n_tokens)
    whole = DocumentPeaks.joined(early + late).strong(peaks).strongest()
    openings = DocumentPeaks.joined(early).strong(peaks).strongest()
    return whole, openings, peaks


def are_local(placed: PlacedDictionary, texts: GroupedCorpus, findings: list[DocumentPeaks]) -> np.ndarray:
    """Whether each one's feature still fires after only a few tokens. One that needs a late position does not."""
    if not findings:
        return np.empty(0, bool)
    samples = [peaks[np.linspace(0, len(peaks.tokens) - 1, LOCAL_SAMPLE).astype(int)] for peaks in findings]
    corpus, sample = texts.corpus, DocumentPeaks.joined(samples)
    n_context = int(np.clip(np.quantile(texts.lengths, 0.1), *LOCAL_TOKENS))
    windows = corpus.starts.searchsorted(sample.tokens, "right") - 1
    ends = sample.tokens + 1
    firsts = np.maximum(corpus.starts[windows], ends - n_context)
    ids = np.concatenate([corpus.ids[first:end] for first, end in zip(firsts, ends)])
    snippets = Windows(ids, np.append(0, np.cumsum(ends - firsts)), corpus.openings[windows])
    activations = np.zeros(len(firsts))
    for tokens, values in run_windows(placed.model, [placed.reads], snippets):
        lasts = np.flatnonzero(np.isin(tokens + 1, snippets.starts))
        numbers = snippets.starts.searchsorted(tokens[lasts], "right") - 1
        codes = placed.dictionary.transform(values[placed.reads][lasts])
        activations[numbers] = codes[np.arange(len(numbers)), sample.features[numbers]]
    kept_shares = (activations / sample.values).reshape(-1, LOCAL_SAMPLE)
    return np.median(kept_shares, axis=1) > 0.5


def main_words(texts: GroupedCorpus, finding: DocumentPeaks) -> list[str]:
    """What a feature fires on in these texts, which may be far from what it was learned on."""
    counts = Counter(map(texts.word, finding.leading_tokens(WORD_SAMPLE).tolist()))
    return distinct([word for word, _ in counts.most_common()], WORDS)


def examples(
    placed: PlacedDictionary, texts: GroupedCorpus, findings: dict[int, DocumentPeaks]
) -> dict[int, list[Json]]:
    """For each one, the strongest passages, from different documents."""
    corpus = texts.corpus
    passages: dict[int, list[Json]] = {row: [] for row in findings}
    if not findings:
        return passages
    wanted = [(row, token) for row, finding in findings.items() for token in finding.leading_tokens(EXAMPLES)]
    tokens = np.array([token for _, token in wanted])
    windows = np.unique(corpus.starts.searchsorted(tokens, "right") - 1)
    coded_tokens, codes = ordered_codes(placed, corpus, windows)
    for (row, token), first, last, source in zip(
        wanted, *corpus.passages(tokens, BEFORE, AFTER), corpus.sources(tokens)
    ):
        pieces, edges = corpus.whole_characters(first, last)
        start = coded_tokens.searchsorted(first)
        column = codes[start : start + last - first, findings[row].features[:1]].toarray()[:, 0]
        of_tokens = np.pad(column, (first - edges[0], edges[-1] - last))
        of_pieces = np.maximum.reduceat(of_tokens, edges[:-1] - edges[0])
        passage = {
            "tokens": pieces,
            "activations": [float(f"{value:.3g}") or 0 for value in of_pieces],
            "peak": int(edges.searchsorted(token, "right")) - 1,
            "source": {"text": str(source)},
        }
        passages[row].append(passage)
    return passages
