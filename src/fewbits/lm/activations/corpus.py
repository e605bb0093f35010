"""Text as tokens, in windows. Each token knows its characters, its document, and its place in the user's files."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fewbits.io.texts.documents import Document, Source, Texts, documents
from fewbits.lm.activations.split import HELD_OUT_SHARE, Stretch, held_out_share, one_side, shuffled, stretches_of
from fewbits.lm.models.tokenizers import Tokenizer, Tokens
from fewbits.runtime.errors import InputError

ENCODED_TOGETHER = 128  # stretches
LEAST_HELD_OUT = 50  # tokens
PHRASE, PROBED_TOKENS = 8, 2**16  # a text repeats itself if the same eight tokens come again


class Encoded(NamedTuple):
    """`opening` is what the model reads before `tokens`. It stands for the text before character `first`."""

    stretch: Stretch
    tokens: Tokens
    opening: int
    first: int
    last: int

    def shortened(self, length: int) -> "Encoded":
        if length >= len(self.tokens.ids):
            return self
        tokens = Tokens(self.tokens.ids[:length], self.tokens.spans[:length])
        return self._replace(tokens=tokens, last=int(tokens.spans[:, 1].max()))

    def windows(self, context: int, start_token: int) -> tuple[list[int], list[int]]:
        """Where each starts, and the token that opens it."""
        ids, starts = self.tokens.ids, [0]
        while (start := starts[-1] + context - 1) < len(ids):
            doubled = ids[start] == start_token and context > 2  # in a chat, it may also open each turn
            starts.append(start - 1 if doubled else start)
        return starts, [self.opening] + [start_token] * (len(starts) - 1)


def encode(tokenizer: Tokenizer, stretches: Iterable[Stretch]) -> Iterator[Encoded]:
    """Those that have any tokens."""
    stretches = iter(stretches)
    while group := list(islice(stretches, ENCODED_TOGETHER)):
        prose = iter(tokenizer.encode([stretch.text for stretch in group if not stretch.is_chat]))
        chats = iter(tokenizer.encode([stretch.text for stretch in group if stretch.is_chat], markers=True))
        for stretch in group:
            ids, spans = next(chats if stretch.is_chat else prose)
            if stretch.is_chat and len(ids) > 1:
                yield Encoded(stretch, Tokens(ids[1:], spans[1:]), int(ids[0]), int(spans[0, 1]), len(stretch.text))
            elif not stretch.is_chat and len(ids):
                yield Encoded(stretch, Tokens(ids, spans), tokenizer.start_token, 0, len(stretch.text))


def _first_tokens(parts: Iterable[Encoded], wanted: int | None) -> list[Encoded]:
    if wanted is None:
        return list(parts)
    kept, parts = [], iter(parts)
    while wanted > 0 and (part := next(parts, None)) is not None:
        kept.append(part.shortened(wanted))
        wanted -= len(part.tokens.ids)
    return kept


def _count(parts: list[Encoded]) -> int:
    return sum(len(part.tokens.ids) for part in parts)


def _joined(arrays: Iterable[np.ndarray | list[int]], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays]).astype(dtype, copy=False)


def phrase_hashes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A hash of each phrase, given every phrase's first token, then every second one, and so on."""
    hashes = np.zeros((), np.uint64)
    for tokens in columns:
        hashes = (hashes + tokens.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _phrases(ids: np.ndarray) -> np.ndarray:
    """A hash of each run of tokens."""
    n_phrases = max(0, len(ids) - PHRASE + 1)
    return phrase_hashes(ids[step : step + n_phrases] for step in range(PHRASE))


@dataclass
class Windows:
    """Window w is the token `openings[w]`, and then `ids[starts[w] : starts[w + 1]]`.

    Position 0 is an attention sink, with a norm tens of times the others'. So an opening has no number and no row.
    """

    ids: np.ndarray
    starts: np.ndarray
    openings: np.ndarray

    def batches(self, windows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Model inputs of about `size` tokens, and each position's token number: -1 for the opening and padding."""
        lengths = self.starts[windows + 1] - self.starts[windows]
        order = np.argsort(-lengths, kind="stable")  # like lengths together, to waste little on padding
        while len(order):
            steps = np.arange(-1, lengths[order[0]])
            chosen, order = np.split(order, [max(1, size // len(steps))])
            real = (steps >= 0) & (steps < lengths[chosen, None])
            rows = np.where(real, self.starts[windows[chosen], None] + steps, -1)
            yield np.where(real, self.ids[rows], self.openings[windows[chosen], None]).astype(np.int64), rows


class Excerpt(NamedTuple):
    """Text that is in one piece in its document, from character `start` of the corpus."""

    start: int
    document: int
    source: Source
    is_file: bool


@dataclass
class Corpus(Windows):
    """Token i ends at `text[ends[i]]`, and `joined[i]` says that it shares a character with token i - 1.

    The first `n_train` tokens are for training. The others are from paragraphs whose hashes are below `share`.
    """

    text: str
    ends: np.ndarray
    joined: np.ndarray
    excerpts: list[Excerpt]
    n_train: int
    share: float
    n_chats_cut: int  # into several windows

    def __post_init__(self) -> None:
        self._excerpt_characters = np.array([excerpt.start for excerpt in self.excerpts], np.int64)
        # A token that reaches across a gap in the text goes with the excerpt where it ends.
        self._excerpt_starts = np.append(self.ends.searchsorted(self._excerpt_characters, "right"), len(self.ids))
        self._documents = np.array([excerpt.document for excerpt in self.excerpts], np.int64)

    @classmethod
    def _assembled(cls, parts: list[Encoded], context: int, start_token: int, n_train: int, share: float) -> "Corpus":
        texts, ends, joined, starts, openings, excerpts = [], [], [], [], [], []
        n_characters = n_tokens = n_chats_cut = 0
        for part in parts:
            stretch, (ids, spans) = part.stretch, part.tokens
            texts.append(stretch.text[part.first : part.last])
            ends.append(part.tokens.ends(part.last) + (n_characters - part.first))
            joined.append(np.append(False, spans[1:, 0] < spans[:-1, 1]))
            window_starts, window_openings = part.windows(context, start_token)
            starts += [n_tokens + start for start in window_starts]
            openings += window_openings
            n_chats_cut += stretch.is_chat and len(window_starts) > 1
            offset, expected = 0, None
            for paragraph in stretch.paragraphs:
                if paragraph.number != expected and offset < part.last:
                    source = replace(stretch.source, number=1 + paragraph.line) if stretch.is_file else stretch.source
                    excerpts.append(Excerpt(n_characters + offset, stretch.document, source, stretch.is_file))
                offset, expected = offset + len(paragraph.text), paragraph.number + 1
            n_characters += len(texts[-1])
            n_tokens += len(ids)
        return cls(
            ids=_joined((part.tokens.ids for part in parts), np.int32),
            starts=np.array([*starts, n_tokens], np.int64),
            openings=np.array(openings, np.int32),
            text="".join(texts),
            ends=_joined(ends, np.int64),
            joined=_joined(joined, bool),
            excerpts=excerpts,
            n_train=n_train,
            share=share,
            n_chats_cut=n_chats_cut,
        )

    @classmethod
    def split(cls, tokenizer: Tokenizer, texts: Iterable[Document], context: int, tokens: int | None) -> "Corpus":
        """Shuffled, with a tenth held out. With `tokens`, exactly that many in all, if the text has them."""
        stretches = shuffled(stretches_of(texts, tokenizer, context), tokens)
        if not stretches:
            raise InputError("the text is empty.")
        share = held_out_share(stretches)
        train = _first_tokens(encode(tokenizer, one_side(stretches, False, share)), tokens)
        n_held_out = None if tokens is None else max(ceil(HELD_OUT_SHARE * tokens), tokens - _count(train))
        held_out = _first_tokens(encode(tokenizer, one_side(stretches, True, share)), n_held_out)
        if tokens is not None:
            train = _first_tokens(train, tokens - _count(held_out))
        if not train and not held_out:
            raise InputError("the text has no tokens.")
        return cls._assembled(train + held_out, context, tokenizer.start_token, _count(train), share)

    @classmethod
    def of_documents(cls, tokenizer: Tokenizer, texts: Iterable[Document], context: int) -> "Corpus":
        """In their order, with nothing held out. It may have no tokens."""
        parts = list(encode(tokenizer, stretches_of(texts, tokenizer, context, share=0)))
        return cls._assembled(parts, context, tokenizer.start_token, _count(parts), share=0)

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, texts: Texts, context: int, column: Hashable | None = None, encoding: str = "utf-8"
    ) -> "Corpus":
        return cls.of_documents(tokenizer, documents(texts, encoding, column), context)

    def check_enough(
        self, least_train: int, least_held_out: int = LEAST_HELD_OUT, advice: str = "", n_train: int | None = None
    ) -> None:
        """`n_train` is for a stream, which trains on more tokens than these."""
        n_train = n_train or self.n_train
        train, held_out = self.ids[: self.n_train], self.ids[self.n_train :]
        trained, tested = _phrases(train[:PROBED_TOKENS]), _phrases(held_out[:PROBED_TOKENS])
        n_distinct = len(np.union1d(trained, tested))
        n_new = np.count_nonzero(~np.isin(tested, trained))
        if 2 * n_distinct < len(trained) + len(tested) and (n_new < least_held_out or not len(train)):
            raise InputError(
                f"the text repeats itself: its {len(self.ids):,} tokens say what about {n_distinct:,} would, so "
                "nothing new is left to hold out for testing. Give more varied text."
            )
        if n_train < least_train or len(held_out) < least_held_out:
            raise InputError(
                f"too little text: {n_train:,} tokens to train on and {len(held_out):,} to hold out, but "
                f"{least_train:,} and {least_held_out} are needed. {advice or 'Give more text.'}"
            )

    def _excerpt_of(self, tokens: np.ndarray | int) -> np.ndarray:
        return np.maximum(self._excerpt_starts[:-1].searchsorted(tokens, "right") - 1, 0)

    def document_of(self, tokens: np.ndarray | int) -> np.ndarray:
        """Documents are numbered from 0, as they were read."""
        return self._documents[self._excerpt_of(tokens)]

    @cached_property
    def _line_ends(self) -> np.ndarray:
        return np.fromiter((match.start() for match in re.finditer("\n", self.text)), np.int64)

    def sources(self, tokens: ArrayLike) -> list[Source]:
        tokens = np.asarray(tokens, np.int64)
        numbers = self._excerpt_of(tokens)
        # Counted up to each token's last character, since one token may hold a line end and the word after it.
        lines = self._line_ends.searchsorted(self.ends[tokens] - 1)
        lines -= self._line_ends.searchsorted(self._excerpt_characters[numbers])

        @cache
        def source(number: int, line: int) -> Source:
            excerpt = self.excerpts[number]
            return Source(excerpt.source.file, excerpt.source.number + line) if excerpt.is_file else excerpt.source

        return list(map(source, numbers.tolist(), lines.clip(0).tolist()))

    def passages(self, tokens: ArrayLike, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """For each token, the first and the one after the last of what the model saw round it, with no gap in that."""
        tokens = np.asarray(tokens, np.int64)
        windows, excerpts = self.starts.searchsorted(tokens, "right") - 1, self._excerpt_of(tokens)
        firsts = np.max([tokens - before, self.starts[windows], self._excerpt_starts[excerpts]], axis=0)
        lasts = np.min([tokens + after + 1, self.starts[windows + 1], self._excerpt_starts[excerpts + 1]], axis=0)
        return np.minimum(tokens, firsts), lasts

    def whole_characters(self, first: int, last: int) -> tuple[list[str], np.ndarray]:
        """Tokens first to last as pieces of text that split no character, and the pieces' bounds in tokens."""
        while self.joined[first]:
            first -= 1
        while last < len(self.ids) and self.joined[last]:
            last += 1
        bounds = np.append(first + (~self.joined[first:last]).nonzero()[0], last)
        cuts = self.ends[bounds - 1].tolist()
        if first == 0:
            cuts[0] = 0
        return [self.text[start:end] for start, end in pairwise(cuts)], bounds
