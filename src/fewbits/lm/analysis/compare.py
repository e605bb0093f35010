"""Which features tell bodies of text apart.

1. A document has a feature if some token of it reaches a third of the feature's peak in all these texts. Weak firing
   is everywhere, and would hide a topic.
2. Each group is compared with all the others, by the two tests in `enrichment`. Where the groups' lengths hardly
   overlap, the matched test sees the longer documents only as far as the shorter ones go.
3. What the handicapped test finds is kept only if it is local, as that test assumes.
4. The smaller p-value is multiplied by the number of tests, 2 × features × groups (Bonferroni).
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from fewbits.io.outputs import Json, Location, begins_with, claim, write_text
from fewbits.io.tabular.tables import write_table
from fewbits.io.texts.documents import Texts, paths_in
from fewbits.lm.activations.corpus import Windows
from fewbits.lm.activations.store import run_windows
from fewbits.lm.analysis.enrichment import Enrichment, Presence, length_strata, matched_lengths, matched_share
from fewbits.lm.analysis.groups import GroupedCorpus, GroupReader
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.models.sites import describe_place
from fewbits.reports.catalogue import Catalogue, distinct
from fewbits.reports.comparison import MARK, SUFFIXES, comparison_page, shown_rows
from fewbits.reports.page import PAGE_SUFFIXES
from fewbits.runtime.errors import InputError, check_amount
from fewbits.runtime.progress import console, progress

STRONG = 1 / 3  # of a feature's peak
LEAST_MATCHED = 0.5
LOCAL_SAMPLE, LOCAL_TOKENS = 9, (4, 16)  # firings of each feature; the least and most tokens of context
COLUMNS = ["feature", "label", "group", "rate", "other_rate", "p_value"]
WORDS, WORD_SAMPLE = 4, 24
EXAMPLES, BEFORE, AFTER = 3, 24, 12


@dataclass
class Firings:
    """For each document and feature that it has: its strongest token, and the activation there."""

    documents: np.ndarray
    features: np.ndarray
    tokens: np.ndarray
    values: np.ndarray

    @classmethod
    def joined(cls, parts: list["Firings"]) -> "Firings":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))

    def __getitem__(self, chosen: np.ndarray) -> "Firings":
        return Firings(self.documents[chosen], self.features[chosen], self.tokens[chosen], self.values[chosen])

    def strong(self, peaks: np.ndarray) -> "Firings":
        return self[self.values > STRONG * peaks[self.features]]

    def matrix(self, n_documents: int, features: np.ndarray) -> sparse.csr_array:
        entries = np.ones(len(self.documents), np.int64), (self.documents, features.searchsorted(self.features))
        return sparse.csr_array(entries, (n_documents, len(features)))

    def strongest(self) -> "Firings":
        """One for each pair of feature and document, in that order."""
        ordered = self[np.lexsort((-self.values, self.documents, self.features))]
        return ordered[(np.diff(ordered.features, prepend=-1) != 0) | (np.diff(ordered.documents, prepend=-1) != 0)]


def _codes(
    placed: PlacedDictionary, texts: GroupedCorpus, windows: np.ndarray | None
) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    for tokens, values in run_windows(placed.model, [placed.reads], texts.corpus, windows):
        yield tokens, placed.dictionary.transform(values[placed.reads])


def strong_firings(
    placed: PlacedDictionary, texts: GroupedCorpus, lengths: np.ndarray, verbose: bool
) -> tuple[Firings, Firings, np.ndarray]:
    """Those in whole documents, those in the first `lengths` tokens of each, and each feature's peak."""
    limits, peaks = texts.starts[:-1] + lengths, np.zeros(len(placed.dictionary.components_), np.float32)
    early, late, done = [], [], 0
    with progress("Reading", verbose) as update, placed.model.many_batches(int(texts.starts[-1])):
        for tokens, codes in _codes(placed, texts, None):
            entries = codes.tocoo()
            batch = Firings(texts.document_of(tokens)[entries.row], entries.col, tokens[entries.row], entries.data)
            np.maximum.at(peaks, batch.features, batch.values)
            batch = batch.strong(peaks)  # to save memory: the peaks can only rise
            is_early = batch.tokens < limits[batch.documents]
            early.append(batch[is_early].strongest())
            late.append(batch[~is_early].strongest())
            done += len(tokens)
            update(done / texts.starts[-1])
    whole, openings = (Firings.joined(parts).strong(peaks).strongest() for parts in (early + late, early))
    return whole, openings, peaks


def matching(lengths: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """How much of each document to match, its stratum, and the groups that are left with few partners in length."""
    strata, n_groups = length_strata(lengths), groups.max() + 1
    lonely = [group for group in range(n_groups) if matched_share(strata, groups == group) < LEAST_MATCHED]
    if 2 * len(lonely) > n_groups:
        return matched_lengths(lengths, groups), np.zeros_like(strata), []
    return lengths, strata, lonely


def _of_row(firings: Firings, texts: GroupedCorpus, feature: int, group: int) -> Firings:
    everywhere = firings[np.arange(*firings.features.searchsorted([feature, feature + 1]))]
    return everywhere[texts.groups[everywhere.documents] == group]


def _is_local(placed: PlacedDictionary, texts: GroupedCorpus, firings: Firings, rows: pd.DataFrame) -> np.ndarray:
    """Whether each row's feature still fires after only a few tokens. One that needs a late position does not."""
    samples = [_of_row(firings, texts, feature, group) for feature, group in zip(rows["feature"], rows["group"])]
    samples = [sample[np.linspace(0, len(sample.tokens) - 1, LOCAL_SAMPLE).astype(int)] for sample in samples]
    if not samples:
        return np.empty(0, bool)
    corpus, sample = texts.corpus, Firings.joined(samples)
    reach = int(np.clip(np.quantile(texts.lengths, 0.1), *LOCAL_TOKENS))
    windows = corpus.starts.searchsorted(sample.tokens, "right") - 1
    firsts = np.maximum(corpus.starts[windows], sample.tokens + 1 - reach)
    ids = np.concatenate([corpus.ids[first : token + 1] for first, token in zip(firsts, sample.tokens)])
    snippets = Windows(ids, np.append(0, np.cumsum(sample.tokens + 1 - firsts)), corpus.openings[windows])
    again = np.zeros(len(firsts))
    for tokens, values in run_windows(placed.model, [placed.reads], snippets):
        is_last = np.isin(tokens + 1, snippets.starts)
        numbers = snippets.starts.searchsorted(tokens[is_last], "right") - 1
        codes = placed.dictionary.transform(values[placed.reads][np.flatnonzero(is_last)])
        again[numbers] = codes[np.arange(len(numbers)), sample.features[numbers]]
    return np.median((again / sample.values).reshape(-1, LOCAL_SAMPLE), axis=1) > 0.5


def differences(
    placed: PlacedDictionary, texts: GroupedCorpus, whole: Firings, openings: Firings, strata: np.ndarray, alpha: float
) -> pd.DataFrame:
    """The features that are commoner in a group, surest first. Groups go by their numbers."""
    features, n_groups = np.unique(whole.features).astype(np.int64), len(texts.names)
    anywhere, at_first = (Presence(firings.matrix(len(strata), features), strata) for firings in (whole, openings))

    def passing(test: Callable[[np.ndarray], Enrichment]) -> pd.DataFrame:
        tables = []
        for group in range(n_groups):
            table = pd.DataFrame({"feature": features, "group": group, **vars(test(texts.groups == group))})
            table["p_value"] = np.minimum(1, np.exp(table["log_p"]) * 2 * n_groups * len(features))
            tables.append(table[(table["p_value"] <= alpha) & (table["rate"] > table["other_rate"])])
        return pd.concat(tables, ignore_index=True)

    matched = passing(at_first.matched)
    handicapped = passing(lambda in_group: anywhere.handicapped(in_group, texts.lengths)).query("p_value < 1")
    table = pd.concat([matched, handicapped[_is_local(placed, texts, whole, handicapped)]])
    return table.sort_values(["log_p", "feature"]).drop_duplicates(["feature", "group"], ignore_index=True)


def _words(texts: GroupedCorpus, firings: Firings) -> list[str]:
    """What a feature fires on in these texts, which may be far from what it was learned on."""
    tokens = firings.tokens[np.argsort(-firings.values)[:WORD_SAMPLE]]
    counts = Counter(map(texts.word, tokens.tolist()))
    return distinct([word for word, _ in counts.most_common()], WORDS)


def _examples(
    placed: PlacedDictionary, texts: GroupedCorpus, firings: Firings, rows: pd.DataFrame
) -> dict[int, list[Json]]:
    """For each row, the strongest passages from different documents of its group."""
    corpus, wanted = texts.corpus, []
    for row, feature, group in zip(rows.index, rows["feature"], rows["group"]):
        candidates = _of_row(firings, texts, feature, group)
        wanted += [(row, feature, token) for token in candidates.tokens[np.argsort(-candidates.values)[:EXAMPLES]]]
    examples: dict[int, list[Json]] = {row: [] for row in rows.index}
    if not wanted:
        return examples
    tokens = np.array([token for _, _, token in wanted])
    coded, blocks = zip(*_codes(placed, texts, np.unique(corpus.starts.searchsorted(tokens, "right") - 1)))
    order = np.argsort(np.concatenate(coded))
    coded_tokens, codes = np.concatenate(coded)[order], sparse.vstack(blocks, "csr")[order]
    passages = zip(wanted, *corpus.passages(tokens, BEFORE, AFTER), corpus.sources(tokens))
    for (row, feature, token), first, last, source in passages:
        pieces, edges = corpus.whole_characters(first, last)
        start = coded_tokens.searchsorted(first)
        values = np.zeros(edges[-1] - edges[0])
        values[first - edges[0] : last - edges[0]] = codes[start : start + last - first, [feature]].toarray()[:, 0]
        activations = [float(f"{value:.3g}") or 0 for value in np.maximum.reduceat(values, edges[:-1] - edges[0])]
        peak = int(edges.searchsorted(token, "right")) - 1
        examples[row].append(
            {"tokens": pieces, "activations": activations, "peak": peak, "source": {"text": str(source)}}
        )
    return examples


def _notes(texts: GroupedCorpus, lengths: np.ndarray, lonely: list[int]) -> list[str]:
    notes = [f"Few other documents are as long or short as those of {texts.names[group]!r}." for group in lonely]
    if (lengths < texts.lengths).any():
        notes.append(
            "The groups' lengths hardly overlap, so most rates are of the longer documents only as far as the shorter "
            f"ones go ({lengths.sum():,} of {texts.lengths.sum():,} tokens). Endings may show as a difference."
        )
    return notes


def _is_ours(path: Path) -> bool:
    marks = MARK, *(separator.join(COLUMNS) for separator in ",\t")
    return any(begins_with(path, mark.encode()) for mark in marks)


def compare(
    placed: PlacedDictionary,
    catalogue: Catalogue,
    context: int,
    run_files: list[Path],
    texts: Texts,
    other_texts: Texts | None,
    column: Hashable | None,
    by: Hashable | None,
    alpha: float,
    encoding: str,
    out: Location | None,
    overwrite: bool,
    verbose: bool,
) -> pd.DataFrame:
    """The options are those of `Run.compare`."""
    check_amount("alpha", alpha)
    if alpha > 1:
        raise InputError(f"alpha is a p-value, so it must be at most 1, not {alpha}.")
    inputs = [*run_files, *paths_in(texts), *([] if other_texts is None else paths_in(other_texts))]
    with claim(out, inputs, overwrite=overwrite or _is_ours, suffixes=SUFFIXES) if out else nullcontext() as path:
        reader = GroupReader(placed.model.tokenizer, column, encoding)
        grouped = GroupedCorpus(reader.read(texts, other_texts, by), placed.model.tokenizer, context)
        lengths, strata, lonely = matching(grouped.lengths, grouped.groups)
        notes = reader.notes + _notes(grouped, lengths, lonely)
        for note in notes if verbose else []:
            console.print(note)
        firings, openings, peaks = strong_firings(placed, grouped, lengths, verbose)
        numbered = differences(placed, grouped, firings, openings, strata, alpha)
        labels, rows = dict(catalogue.labels), list(zip(numbered["feature"], numbered["group"]))
        numbered["words"] = [_words(grouped, _of_row(firings, grouped, *row)) for row in rows]
        titles = [labels.get(feature) or " ".join(words) for (feature, _), words in zip(rows, numbered["words"])]
        names = [grouped.names[group] for group in numbered["group"]]
        table = numbered.assign(label=titles, group=names)[COLUMNS]
        table.attrs["notes"] = notes
        if path and path.suffix.lower() in PAGE_SUFFIXES:
            shown = shown_rows(numbered, len(grouped.names))
            facts = {
                "model": Path(placed.model.name).name,
                "place": describe_place([placed.layer], placed.site),
                "n_features": int(np.count_nonzero(peaks)),
                "alpha": alpha,
                "notes": notes,
            }
            groups = [(str(name), grouped.lengths[grouped.groups == n]) for n, name in enumerate(grouped.names)]
            examples = _examples(placed, grouped, firings, shown)
            write_text(path, comparison_page(facts, groups, numbered, examples, peaks, catalogue))
        elif path:
            write_table(path, [table], None)
    return table
