"""The content of each feature's page: what it fires on, what it promotes, its title, and its examples."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fewbits.io.outputs import Json
from fewbits.lm.activations.store import Activations
from fewbits.lm.analysis.firings import PER_BAND, Firings
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.analysis.promotion import final_effects
from fewbits.reports.catalogue import TITLE_FIRES, TITLE_PROMOTES, distinct, folded, title_tokens
from fewbits.reports.features import STRONGEST
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import blocks
from fewbits.training.products import linear

BEFORE, AFTER = 16, 8  # tokens of context
LOGIT_TOKENS, NEIGHBOURS = 10, 6
TITLE_WEIGHT = 0.04  # of the first word's: lighter words stay out of the title
CLEAR_EFFECT = 2  # standard deviations of a feature's effects on all tokens
BLOCK_FEATURES, MEASURED_FEATURES = 256, 4096


def _rounded(values: np.ndarray) -> np.ndarray:
    """To four digits, so that they print short."""
    values = values.astype(np.float64)
    scales = 10.0 ** (3 - np.floor(np.log10(np.abs(values), out=np.zeros_like(values), where=values != 0))).clip(0, 22)
    return np.rint(values * scales) / scales


def _largest[T](scores: Tensor, names: list[T], count: int, sign: int = 1) -> list[list[tuple[T, float]]]:
    values, places = scores.topk(min(count, scores.shape[1]), largest=sign > 0)
    rows = zip(places.tolist(), _rounded(values.cpu().numpy()).tolist())
    return [[(names[place], value) for place, value in zip(*row)] for row in rows]


def _passages(firings: Firings, features: np.ndarray, tokens: np.ndarray) -> Iterator[Json]:
    corpus = firings.corpus
    bounds = np.column_stack(corpus.passages(tokens, BEFORE, AFTER))
    values = _rounded(firings.activations(features, bounds))
    cells = np.zeros(values.shape, object)  # most stay the integer 0, which prints shorter than 0.0
    cells[values != 0] = values[values != 0]
    steps = np.minimum(bounds[:, :1] + np.arange(values.shape[1] + 1), bounds[:, 1:])
    cuts = np.where(steps > 0, corpus.ends[steps - 1], 0)
    splits_characters = np.append(corpus.joined, False)[steps].any(1)
    rows = zip(tokens.tolist(), bounds.tolist(), cuts.tolist(), cells.tolist(), corpus.sources(tokens))
    for place, (token, (first, last), row_cuts, activations, source) in enumerate(rows):
        if splits_characters[place]:
            pieces, edges = corpus.whole_characters(first, last)
            of_tokens = firings.activations(features[place : place + 1], edges[None, [0, -1]])[0]
            activations = _rounded(np.maximum.reduceat(of_tokens, edges[:-1] - edges[0])).tolist()
            peak = int(edges.searchsorted(token, "right")) - 1
        else:
            pieces = [corpus.text[start:end] for start, end in pairwise(row_cuts[: last - first + 1])]
            activations, peak = activations[: last - first], token - first
        cited = vars(source) | {"text": str(source)}
        yield {"tokens": pieces, "activations": activations, "peak": peak, "source": cited}


def _examples(firings: Firings, part: slice) -> Iterator[Json]:
    tokens = firings.examples(part)
    features, slots = np.nonzero(tokens >= 0)
    groups: list[list[list[Json]]] = [[[] for _ in range(1 + firings.banded.shape[1])] for _ in tokens]
    shown: set[tuple] = set()
    group_of_slot = np.maximum((slots - STRONGEST) // PER_BAND + 1, 0)
    passages = _passages(firings, features + part.start, tokens[features, slots])
    for feature, group, passage in zip(features.tolist(), group_of_slot.tolist(), passages):
        if (key := (feature, *passage["tokens"])) not in shown:  # copies of a short text, with different peaks
            shown.add(key)
            groups[feature][group].append(passage)
    return ({"strongest": strongest, "weaker": weaker} for strongest, *weaker in groups)


def _followers(firings: Firings, part: slice, logits: Tensor, readable: np.ndarray) -> list[list[str]]:
    """The tokens that each feature clearly promotes and that do follow it in the text.

    The largest changes in logit are often those of tokens too unlikely to matter, which make poor titles.
    """
    kinds = firings.next_kinds[part]
    columns = readable.searchsorted(kinds).clip(max=len(readable) - 1)
    effects = logits.gather(1, torch.from_numpy(columns).to(logits.device)) / logits.std(1, keepdim=True)
    scores = (effects.cpu().numpy() - CLEAR_EFFECT) * firings.next_weights[part] ** 0.25 * (readable[columns] == kinds)
    orders = np.argsort(-scores, axis=1)[:, : 2 * TITLE_PROMOTES]
    return [
        [firings.token_texts[row[place]] for place in order if score[place] > 0]
        for row, score, order in zip(kinds.tolist(), scores.tolist(), orders.tolist())
    ]


def _summaries(placed: PlacedDictionary, activations: Activations, firings: Firings, pages: np.ndarray) -> list[Json]:
    """All of each page but its examples."""
    # Tokens that the text lacks are left out: a model's barely trained ones would head every list.
    readable = np.flatnonzero(["\ufffd" not in text for text in firings.token_texts])
    token_texts = [firings.token_texts[place] for place in readable]
    unembedding = placed.model.unembedding[firings.vocabulary[readable].tolist()].float()
    unembedding -= unembedding.mean(0)
    atoms = torch.nn.functional.normalize(placed.atoms(pages))
    parts = blocks(len(pages), MEASURED_FEATURES)
    with placed.model.many_batches():
        effects = torch.cat([final_effects(placed, activations, firings, part, pages[part]) for part in parts])
    lengths = (firings.word_weights > TITLE_WEIGHT * firings.word_weights[:, :1]).sum(1).clip(1, TITLE_FIRES)
    peaks, numbers, summaries = _rounded(firings.peaks).tolist(), pages.tolist(), []
    for part in blocks(len(pages), BLOCK_FEATURES):
        logits, cosines = linear(effects[part], unembedding), linear(atoms[part], atoms)
        cosines.diagonal(part.start).fill_(-2)
        for feature, followers, promotes, suppresses, nearest in zip(
            range(part.start, part.stop),
            _followers(firings, part, logits, readable),
            _largest(logits, token_texts, LOGIT_TOKENS),
            _largest(logits, token_texts, LOGIT_TOKENS, sign=-1),
            _largest(cosines, numbers, min(NEIGHBOURS, len(pages) - 1)),
        ):
            count = int(firings.histograms[feature].sum())
            tokens = [firings.spellings[word] for word in firings.main_words[feature].tolist() if word >= 0]
            promoted = followers or [token for token, _ in promotes if count and not token[:1].islower()]  # no endings
            summary = {
                "count": count,
                "peak": peaks[feature],
                "tokens": tokens,
                "title_tokens": [tokens[: lengths[feature]], distinct(promoted, TITLE_PROMOTES)],
                "histogram": firings.histograms[feature].tolist(),
                "promotes": promotes if count else [],
                "suppresses": suppresses if count else [],
                "nearest": nearest,
            }
            summaries.append(summary)
    return summaries


def _explained(firings: Firings, summaries: list[Json]) -> list[float | None]:
    tables = np.full((len(summaries), TITLE_FIRES), -1), np.full((len(summaries), TITLE_PROMOTES), -1)
    for feature, summary in enumerate(summaries):
        for table, tokens in zip(tables, title_tokens(summary)):
            table[feature, : len(tokens)] = [firings.word_numbers[folded(token)] for token in tokens]
    return [None if np.isnan(share) else share for share in firings.explained(*tables).round(3).tolist()]


def describe_features(
    placed: PlacedDictionary, activations: Activations, firings: Firings, pages: np.ndarray, verbose: bool
) -> Iterator[Json]:
    with progress("Writing the report", verbose) as update:
        summaries = _summaries(placed, activations, firings, pages)
        shares = _explained(firings, summaries)
        for part in blocks(len(pages), BLOCK_FEATURES):
            for summary, share, examples in zip(summaries[part], shares[part], _examples(firings, part)):
                page: Json = summary | examples | {"explained": share}
                if not page["tokens"] or "\ufffd" in "".join(page["title_tokens"][0]):
                    # It fires only on held-out text, or on parts of characters, which the examples show whole.
                    peaks = [example["tokens"][example["peak"]] for example in page["strongest"]]
                    page["tokens"] = sorted(dict.fromkeys(peaks), key=peaks.count, reverse=True)
                    page["title_tokens"][0], page["explained"] = distinct(page["tokens"], TITLE_FIRES), None
                yield page
            update(part.stop / len(pages))
