"""Finding the features that a few words, or some example sentences, are about.

A feature is scored by four kinds of evidence: how strongly it fires when the model reads the query; how near its main
tokens, and its promoted ones, lie to the query's words in the model's own vocabulary space; and its label.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from fewbits.io.texts.documents import document
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.analysis.active import ordered_codes
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.models.tokenizers import whole_characters
from fewbits.reports.catalogue import Catalogue, folded, search_entry, title_tokens
from fewbits.runtime.errors import InputError

LONGEST_QUERY = 20_000  # characters
MOST_WORDS = 256  # different ones
FIRING, NEARNESS, PROMOTION, SPELLING, LABEL = 1.5, 1.0, 0.4, 0.3, 3.0  # the weights of the evidence
RANK_DECAY = 0.8  # each of a feature's words weighs this much of the one before
LEAST_REASON = 0.15  # the share of a score from which its evidence is named
OPENINGS, NEUTRAL = ("They spoke of the ", "There was ", "And then, "), "thing"
RARE, ENDING = 300, 0.6  # a feature that fires on one token in RARE has full weight, and one of endings this much
MAIN_WORDS = 8
WHITENING_ROWS = 16384
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese
WORD = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]+")


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-30)


class FeatureSearch:
    def __init__(self, placed: PlacedDictionary, catalogue: Catalogue, context: int, n_tokens: int) -> None:
        self.placed, self.catalogue, self.context = placed, catalogue, context
        features, peaks, counts, self.entries, self.titles = [], [], [], [], []
        for feature, page in catalogue.pages():
            features.append(feature)
            peaks.append(page["peak"] or np.inf)
            counts.append(page["count"])
            self.entries.append(search_entry(page)._replace(snippets=[]))
            self.titles.append(title_tokens(page)[0])
        self.features, self.peaks = np.array(features), np.array(peaks, np.float32)
        self._title_uses = Counter(word for title in self.titles for word in set(map(folded, title)))
        # A feature that fires everywhere says little about any query.
        self.relevance = np.log(n_tokens / np.clip(counts, n_tokens / RARE, n_tokens)) / np.log(RARE)
        # Nor does one that fires on the endings of words.
        self.relevance *= [ENDING if title and title[0][:1].islower() else 1 for title in self.titles]

    @cached_property
    def _whitening(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Raw unembeddings share a few large directions, such as frequency, that would swamp their meaning."""
        rows = self.placed.model.unembedding
        sample = rows[:: max(1, len(rows) // WHITENING_ROWS)].float().cpu()
        variances, axes = torch.linalg.eigh(torch.cov(sample.T))
        return sample.mean(0), axes * (variances.clamp(min=0) + variances.median() + 1e-30).rsqrt()

    def _vectors(self, words: Sequence[str]) -> np.ndarray:
        """A unit vector for each word, from its tokens."""
        model, (mean, whitening) = self.placed.model, self._whitening
        ids = [tokens.ids for tokens in model.tokenizer.encode([" " + word.strip() for word in words])]
        used, columns = np.unique(np.concatenate([np.empty(0, int), *ids]), return_inverse=True)
        pooling = sparse.csr_array(
            (np.ones(len(columns), np.float32), columns, np.cumsum([0, *map(len, ids)])), (len(words), len(used))
        )
        vectors = (model.unembedding[used.tolist()].float().cpu() - mean) @ whitening
        return _unit(pooling @ _unit(vectors.numpy()))

    def _means(self, lists: list[list[str]]) -> np.ndarray:
        """A unit vector for each list, in which earlier words weigh more."""
        numbers: dict[str, int] = {}
        columns = [numbers.setdefault(folded(word), len(numbers)) for words in lists for word in words]
        weights = [RANK_DECAY**rank for words in lists for rank in range(len(words))]
        starts = np.cumsum([0, *map(len, lists)])
        pooling = sparse.csr_array((weights, columns, starts), (len(lists), len(numbers)), np.float32)
        return _unit(pooling @ self._vectors(list(numbers)))

    @cached_property
    def _fires_on(self) -> np.ndarray:
        return self._means([entry.fires[:MAIN_WORDS] for entry in self.entries])

    @cached_property
    def _promotes(self) -> np.ndarray:
        return self._means([entry.promotes for entry in self.entries])

    def _firing(self, queries: list[str], words: list[str], weights: np.ndarray) -> np.ndarray:
        """(words, features): how strongly each fires at the word's end, as a share of its peak, times its weight.

        A word is read after a few neutral ones, since some features fire on whatever comes first. Those that fire on
        a neutral word in its place are discounted.
        """
        texts = [opening + word for opening in OPENINGS for word in (*words, NEUTRAL)]
        texts += [OPENINGS[-1] + query.strip() + "\n" for query in queries]
        corpus = Corpus.of_documents(self.placed.model.tokenizer, map(document, texts), self.context)
        codes = ordered_codes(self.placed, corpus)[1][:, self.features]
        owners = corpus.document_of(np.arange(len(corpus.ids)))

        def shares(tokens: np.ndarray) -> np.ndarray:
            return (codes[tokens].toarray() / self.peaks).clip(0, 1)

        last_tokens = owners.searchsorted(np.arange(len(texts) - len(queries)), "right") - 1
        alone = shares(last_tokens).reshape(len(OPENINGS), len(words) + 1, -1)
        firing = (alone[:, :-1] - alone[:, -1:]).clip(min=0).mean(0)
        in_context, numbers = np.zeros_like(firing), {folded(word): number for number, word in enumerate(words)}
        start = int(corpus.ends[last_tokens[-1]]) + len(OPENINGS[-1])
        for match in WORD.finditer(corpus.text, start):
            if (number := numbers.get(folded(match[0]))) is not None:
                (share,) = shares(corpus.ends.searchsorted([match.end()]))
                in_context[number] = np.maximum(in_context[number], share - alone[-1, -1])
        return (firing + in_context) / 2 * weights[:, None]

    def _word_weights(self, words: list[str]) -> np.ndarray:
        """Words that are among the main tokens of many features, such as "and", say little of the topic."""
        uses = np.array([self._title_uses[word] for word in words])
        return 1 / (1 + (uses / max(10, len(self.titles) / 400)) ** 2)

    def search(self, queries: list[str], n: int) -> pd.DataFrame:
        queries = list(map(whole_characters, queries))
        as_typed = {folded(word): word for query in queries for word in WORD.findall(query)}
        words = list(as_typed)
        if sum(map(len, queries)) > LONGEST_QUERY or len(words) > MOST_WORDS:
            raise InputError(
                f"a query may have {MOST_WORDS} different words and {LONGEST_QUERY:,} characters. "
                "Shorten it, or use compare, which contrasts whole texts."
            )
        weights = self._word_weights(words)
        weights /= weights.sum()
        firing = self._firing(queries, [as_typed[word] for word in words], weights)
        meaning = _unit(weights @ self._vectors(words))

        weight_of = dict(zip(words, weights))

        def spelled(tokens: list[str]) -> float:
            return sum(weight_of.get(folded(token), 0) * RANK_DECAY**rank for rank, token in enumerate(tokens))

        labels = dict(self.catalogue.labels)
        in_label = np.array([_label_match(labels.get(f, ""), words, weights) for f in self.features.tolist()])
        in_fires = np.array([spelled(entry.fires) for entry in self.entries])
        in_promotes = np.array([spelled(entry.promotes) for entry in self.entries])
        evidence = np.stack(
            [
                FIRING * firing.sum(0) * self.relevance,
                (NEARNESS * (self._fires_on @ meaning) + SPELLING * in_fires) * self.relevance,
                PROMOTION * (self._promotes @ meaning + in_promotes),
                LABEL * in_label,
            ]
        ).clip(min=0)
        scores = evidence.sum(0)
        best = [place for place in np.argsort(-scores, kind="stable")[:n].tolist() if scores[place] > 0]

        def reason(place: int) -> str:
            entry = self.entries[place]
            texts = (
                f"fires on {as_typed[words[firing[:, place].argmax()]]!r} in the query",
                f"fires on {_first(entry.fires, words)}",
                f"promotes {_first(entry.promotes, words)}",
                "its label",
            )
            order = np.argsort(-evidence[:, place], kind="stable")
            return "; ".join(texts[kind] for kind in order if evidence[kind, place] > LEAST_REASON * scores[place])

        features = self.features[best].tolist()
        titles = [self.catalogue.titles[feature] for feature in features]
        return pd.DataFrame({"feature": features, "label": titles, "score": scores[best], "reason": map(reason, best)})


def _label_match(label: str, words: list[str], weights: np.ndarray) -> float:
    """The share of the query that the label holds, give or take a short ending."""
    if not label:
        return 0
    of_label = [folded(word) for word in WORD.findall(label)]

    def is_like(first: str, second: str) -> bool:
        shorter, longer = sorted((first, second), key=len)
        return first == second or (len(shorter) > 3 and longer.startswith(shorter) and len(longer) - len(shorter) < 4)

    def is_in_label(word: str) -> bool:
        return word in label.lower() if UNSPACED.search(word) else any(is_like(word, other) for other in of_label)

    return sum(weight for word, weight in zip(words, weights) if is_in_label(word))


def _first(candidates: list[str], words: list[str]) -> str:
    """A few, beginning with those of the query."""
    ordered = sorted(candidates, key=lambda candidate: folded(candidate) not in words)
    return ", ".join(repr(candidate.strip()) for candidate in ordered[:3])
