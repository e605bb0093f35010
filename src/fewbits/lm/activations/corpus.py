"""Text, cut into shuffled stretches, split for evaluation, and tokenised into windows."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import numpy as np

from fewbits.io.text import Texts, documents
from fewbits.lm.models.protocol import LanguageModel
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks

STRETCH_CHARACTERS = 32  # for each token of context: about eight windows to a stretch
LONGEST_MEAN_TOKEN = 16  # characters; bounds the text that is kept when only some tokens are wanted
HELD_OUT_SHARE = 0.1
SURROGATES = re.compile("[\ud800-\udfff]")


def _cut(chunks: Iterable[str], size: int) -> Iterator[str]:
    """Pieces of about `size` characters that end with a line or, failing that, a word."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * size:
            first, last = start + size, start + 2 * size
            end = text.find("\n", first, last) + 1 or max(text.find(" ", first, last), first)
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def stretches_of(texts: Texts, context: int, encoding: str) -> Iterator[str]:
    for document in documents(texts, encoding):
        for stretch in filter(str.strip, _cut(document, STRETCH_CHARACTERS * context)):
            yield SURROGATES.sub("\ufffd", stretch)  # JSON can hold them; tokenizers cannot


def shuffled_stretches(texts: Texts, context: int, tokens: int | None, encoding: str) -> list[str]:
    """Stretches in the order of their hashes: a shuffle in which copies are neighbours and file order is moot."""
    kept: list[tuple[int, str]] = []
    characters = 0
    for stretch in stretches_of(texts, context, encoding):
        heapq.heappush(kept, (int.from_bytes(hashlib.sha256(stretch.encode()).digest()[:8]), stretch))
        characters += len(stretch)
        while tokens and characters - len(kept[0][1]) > LONGEST_MEAN_TOKEN * tokens:
            characters -= len(heapq.heappop(kept)[1])
    if not kept:
        raise InputError("the text is empty.")
    return [stretch for _, stretch in sorted(kept, reverse=True)]


@dataclass
class Corpus:
    """Token i is `ids[i]` and ends at `text[ends[i]]`. Window w is tokens `starts[w]` to `starts[w + 1]`.

    The first `n_train` tokens are for training. `joined[i]` says that token i shares a character with token i - 1.
    """

    text: str
    ids: np.ndarray
    ends: np.ndarray
    joined: np.ndarray
    starts: np.ndarray
    n_train: int
    held_out: frozenset[str] = frozenset()  # the stretches that the other tokens are from

    @classmethod
    def tokenise(cls, model: LanguageModel, stretches: list[str], context: int, tokens: int | None = None) -> "Corpus":
        sides: tuple[list, list] = [], []
        counts, held_out = [0, 0], set()
        encoded = chain.from_iterable(model.tokenizer.tokenise(stretches[part]) for part in blocks(len(stretches), 64))
        for stretch, copies in groupby(zip(stretches, encoded), key=lambda pair: pair[0]):
            side = int(counts[1] < HELD_OUT_SHARE * sum(counts))
            held_out |= {stretch} if side else set()
            for text, (ids, spans) in copies:
                if room := len(ids[: tokens - sum(counts)] if tokens else ids):
                    sides[side].append(
                        (text if room == len(ids) else text[: spans[room - 1, 1]], ids[:room], spans[:room])
                    )
                    counts[side] += room
            if sum(counts) == tokens:
                break
        if not sum(counts):
            raise InputError("the text has no tokens.")
        ends, joined, starts = [], [], []
        characters = position = 0
        for text, ids, spans in chain(*sides):
            ends.append(characters + np.r_[np.maximum.accumulate(spans[:-1, 1]), len(text)])
            joined.append(np.r_[False, spans[1:, 0] < spans[:-1, 1]])
            starts.append(position + np.arange(0, len(ids), context - 1))
            characters, position = characters + len(text), position + len(ids)
        texts, all_ids, _ = zip(*chain(*sides))
        bounds = np.append(np.concatenate(starts), position)
        return cls(
            "".join(texts),
            np.concatenate(all_ids),
            np.concatenate(ends),
            np.concatenate(joined),
            bounds,
            counts[0],
            frozenset(held_out),
        )

    def batches(self, windows: np.ndarray, size: int, start_token: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Model inputs of about `size` tokens, and each position's token number: -1 for the start token and padding.

        Position 0 is an attention sink, with a norm tens of times the others', so no real token is put there.
        """
        lengths = self.starts[windows + 1] - self.starts[windows]
        order = np.argsort(-lengths, kind="stable")  # like lengths together, to waste little on padding
        while len(order):
            steps = np.arange(-1, lengths[order[0]])
            chosen, order = np.split(order, [max(1, size // len(steps))])
            real = (steps >= 0) & (steps < lengths[chosen, None])
            rows = np.where(real, self.starts[windows[chosen], None] + steps, -1)
            yield np.where(real, self.ids[rows], start_token).astype(np.int64), rows

    def whole_characters(self, first: int, last: int) -> tuple[list[str], np.ndarray]:
        """Tokens first to last as pieces of text that split no character, and the pieces' bounds in tokens."""
        while self.joined[first]:
            first -= 1
        while last < len(self.ids) and self.joined[last]:
            last += 1
        bounds = np.append(first + (~self.joined[first:last]).nonzero()[0], last)
        cuts = self.ends[bounds - 1].tolist()
        cuts[0] *= first > 0
        return [self.text[a:b] for a, b in pairwise(cuts)], bounds
