"""From groups of documents to the features that are commoner in each.

1. The model reads the documents, which gives the features that each has (`peaks`).
2. Each group is compared with all the others, by the two tests in `enrichment`. Where the groups' lengths hardly
   overlap, the matched test sees the longer documents only as far as the shorter ones go.
3. What the length-bounded test finds is kept only if it is local, as that test assumes.
4. The smaller p-value is multiplied by the number of tests, 2 × features × groups (Bonferroni).
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from fewbits.io.outputs import write_text
from fewbits.io.tabular.tables import write_table
from fewbits.lm.analysis.compare.enrichment import Enrichment, Presence, length_strata, matched_lengths, matched_share
from fewbits.lm.analysis.compare.groups import GroupedCorpus
from fewbits.lm.analysis.compare.peaks import DocumentPeaks, are_local, document_peaks, examples, main_words
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.models.sites import describe_place
from fewbits.reports.catalogue import Catalogue
from fewbits.reports.comparison import comparison_page, shown_rows
from fewbits.reports.page import PAGE_SUFFIXES
from fewbits.runtime.progress import console

LEAST_MATCHED = 0.5
COLUMNS = ["feature", "label", "group", "rate", "other_rate", "p_value"]


def matching(lengths: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """How much of each document to match, its stratum, and the groups that are left with few partners in length."""
    strata, n_groups = length_strata(lengths), groups.max() + 1
    unmatched = [group for group in range(n_groups) if matched_share(strata, groups == group) < LEAST_MATCHED]
    if 2 * len(unmatched) > n_groups:
        return matched_lengths(lengths, groups), np.zeros_like(strata), []
    return lengths, strata, unmatched


def _findings(whole: DocumentPeaks, texts: GroupedCorpus, rows: pd.DataFrame) -> dict[int, DocumentPeaks]:
    """For each row, its feature's peaks in its group."""
    findings: dict[int, DocumentPeaks] = {}
    for _, of_group in rows.groupby("group"):
        in_group = texts.groups == of_group["group"].iloc[0]
        findings |= {row: whole.of(feature, in_group) for row, feature in zip(of_group.index, of_group["feature"])}
    return {row: findings[row] for row in rows.index}


def differences(
    placed: PlacedDictionary,
    texts: GroupedCorpus,
    whole: DocumentPeaks,
    openings: DocumentPeaks,
    strata: np.ndarray,
    alpha: float,
) -> pd.DataFrame:
    """The features that are commoner in a group, surest first. Groups go by their numbers."""
    features, n_groups = np.unique(whole.features).astype(np.int64), len(texts.names)
    n_tests = 2 * n_groups * len(features)
    anywhere = Presence(whole.matrix(len(strata), features), strata)
    at_first = Presence(openings.matrix(len(strata), features), strata)

    def passing(test: Callable[[np.ndarray], Enrichment]) -> pd.DataFrame:
        tables = []
        for group in range(n_groups):
            table = pd.DataFrame({"feature": features, "group": group, **vars(test(texts.groups == group))})
            table["p_value"] = np.minimum(1, np.exp(table["log_p"]) * n_tests)
            tables.append(table[(table["p_value"] <= alpha) & (table["rate"] > table["other_rate"])])
        return pd.concat(tables, ignore_index=True)

    matched = passing(at_first.matched)
    bounded = passing(lambda in_group: anywhere.length_bounded(in_group, texts.lengths)).query("p_value < 1")
    # The check runs the model, so it is spared where the matched test is at least as sure.
    both = bounded.merge(matched, "left", ["feature", "group"], suffixes=("", "_matched"))
    bounded = bounded[~(both["log_p_matched"] <= both["log_p"]).to_numpy()]
    is_local = are_local(placed, texts, list(_findings(whole, texts, bounded).values()))
    table = pd.concat([matched, bounded[is_local]])
    return table.sort_values(["log_p", "feature"]).drop_duplicates(["feature", "group"], ignore_index=True)


def _length_notes(texts: GroupedCorpus, lengths: np.ndarray, unmatched: list[int]) -> list[str]:
    notes = [f"Few other documents are as long or short as those of {texts.names[group]!r}." for group in unmatched]
    if (lengths < texts.lengths).any():
        notes.append(
            "The groups' lengths hardly overlap, so most rates are of the longer documents only as far as the shorter "
            f"ones go ({lengths.sum():,} of {texts.lengths.sum():,} tokens). Endings may show as a difference."
        )
    return notes


def compare(
    placed: PlacedDictionary, catalogue: Catalogue, texts: GroupedCorpus, alpha: float, out: Path | None, verbose: bool
) -> pd.DataFrame:
    """The table of `Run.compare`. It is also written to `out`, which the caller has claimed."""
    labels = dict(catalogue.labels)  # first, since a faulty file of labels raises
    lengths, strata, unmatched = matching(texts.lengths, texts.groups)
    notes = texts.notes + _length_notes(texts, lengths, unmatched)
    for note in notes if verbose else []:
        console.print(note)
    whole, openings, peaks = document_peaks(placed, texts, lengths, verbose)
    numbered = differences(placed, texts, whole, openings, strata, alpha)
    findings = _findings(whole, texts, numbered)
    numbered["words"] = [main_words(texts, finding) for finding in findings.values()]
    titles = [labels.get(feature) or " ".join(words) for feature, words in zip(numbered["feature"], numbered["words"])]
    table = numbered.assign(label=titles, group=[texts.names[group] for group in numbered["group"]])[COLUMNS]
    table.attrs["notes"] = notes
    if out and out.suffix.lower() in PAGE_SUFFIXES:
        facts = {
            "model": Path(placed.model.name).name,
            "place": describe_place([placed.layer], placed.site),
            "n_features": int(np.count_nonzero(peaks)),
            "alpha": alpha,
            "notes": notes,
        }
        groups = [(str(name), texts.lengths[texts.groups == number]) for number, name in enumerate(texts.names)]
        shown = {row: findings[row] for row in shown_rows(numbered, len(groups)).index}
        write_text(out, comparison_page(facts, groups, numbered, examples(placed, texts, shown), peaks, catalogue))
    elif out:
        write_table(out, [table], None)
    return table
