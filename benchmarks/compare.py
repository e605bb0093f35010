"""Whether `compare` finds what is there and nothing else: random halves, unequal lengths, planted topics, banking77."""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from harness import header, row

import fewbits as fb
from fewbits.lm.analysis.compare.comparing import differences, matching
from fewbits.lm.analysis.compare.groups import GroupReader
from fewbits.lm.analysis.compare.peaks import document_peaks

N_DOCUMENTS, N_PLANTED, N_HALVES, ALPHA = 1000, 50, 100, 0.05
TOPICS = {  # a file, and what its sentences on the topic have in them
    "birds": ("books/the_origin_of_species.txt", r"\b(birds?|pigeons?)\b"),
    "storms": ("wikitext2_test.txt", r"\b(storm|hurricane|cyclone)\b"),
    "cards": ("banking77.csv", r"\bcard\b"),
}


def snippets(words, lengths):
    """Documents of these numbers of words, which do not overlap."""
    starts = np.cumsum([0, *lengths])
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths)]


def first_labels(table):
    return "; ".join(table["label"][:3])


def random_halves(run, documents):
    """The model reads the documents once, and only their groups change."""
    placed, rng = run.placed, np.random.default_rng(0)
    reader = GroupReader(placed.model.tokenizer, None, "utf-8")
    texts = reader.read(documents[::2], documents[1::2], None, run.settings["context"])
    firings, _, _ = document_peaks(placed, texts, texts.lengths, verbose=False)
    halves = by_length = 0
    ranks = texts.lengths.argsort().argsort() / len(texts.lengths)
    for _ in range(N_HALVES):
        counts = []
        for groups in rng.permutation(texts.groups), (rng.random(len(ranks)) < 0.2 + 0.6 * ranks).astype(int):
            texts.groups = groups
            lengths, strata, _ = matching(texts.lengths, groups)
            assert (lengths == texts.lengths).all()
            counts.append(len(differences(placed, texts, firings, firings, strata, ALPHA)))
        halves, by_length = halves + bool(counts[0]), by_length + bool(counts[1])
    return halves, by_length


def unequal_lengths(run, words, short, long):
    order = np.random.default_rng(0).permutation(len(short) + len(long))
    documents, is_short = np.array(snippets(words, np.array(short + long)[order])), order < len(short)
    return len(run.compare(documents[is_short].tolist(), documents[~is_short].tolist(), verbose=False))


def planted(run, data, documents, topic):
    """Sentences on the topic are added to documents of equal length, which makes those the longest."""
    file, pattern = TOPICS[topic]
    sentences = re.split(r"(?<=[.?])\s|,[a-z_]+\n", (data / file).read_text("utf-8"))
    sentences = [s.strip() for s in sentences if re.search(pattern, s) and len(s) < 160 and "\n" not in s]
    chosen = np.random.default_rng(0).choice(sentences, N_PLANTED, replace=len(sentences) < N_PLANTED)
    texts, others = documents[:N_DOCUMENTS], documents[N_DOCUMENTS:]
    texts[:N_PLANTED] = [f"{text} {sentence}" for text, sentence in zip(texts, chosen)]
    table = run.compare(texts, others, verbose=False)
    if table.empty:
        return "nothing"
    return f"{len(table)}: {first_labels(table)} (p = {table['p_value'][0]:.0e})"


def banking(run, data, out):
    questions = pd.read_csv(data / "banking77.csv")
    table = run.compare(questions, by="category", out=out, verbose=False)
    header("intent", "what its three surest features fire on")
    for intent, rows in table.groupby("group"):
        row(intent, first_labels(rows))
    print(f"{table['group'].nunique()} of 77 intents have a feature; {len(table):,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="folders that fewbits features wrote")
    parser.add_argument("--data", required=True, type=Path, help="with text/books/, wikitext2_test.txt, banking77.csv")
    parser.add_argument("--page", type=Path, help="an .html file for the last run's comparison of the intents")
    options = parser.parse_args()
    data = options.data / "text"
    novels = "".join(
        (data / f"books/{name}.txt").read_text("utf-8") for name in ("pride_and_prejudice", "frankenstein")
    )
    words = novels.split()
    paragraphs = [text for text in novels.split("\n\n") if 30 < len(text) < 400]
    paragraphs = np.random.default_rng(0).permutation(paragraphs)[:N_DOCUMENTS].tolist()
    equal = np.random.default_rng(0).permutation(snippets(words, [20] * 2 * N_DOCUMENTS)).tolist()
    for folder in options.runs:
        run = fb.load(folder)
        header(Path(run.settings["model"]).name, "result")
        halves, by_length = random_halves(run, paragraphs)
        row(f"Random halves with any finding, of {N_HALVES}", halves)
        row("The same, with long paragraphs likelier in one half", by_length)
        row("Findings between 15 words and 75", unequal_lengths(run, words, [15] * 400, [75] * 400))
        row(
            "The same, with only a fifth of one side long",
            unequal_lengths(run, words, [15] * 500, [15] * 400 + [75] * 100),
        )
        for topic in TOPICS:
            row(f"Findings with {topic} planted, and the first", planted(run, data, equal, topic))
        print()
        banking(run, data, options.page)
        print()
