"""Documents, cut into stretches and split for evaluation.

1. A short document or a chat is one paragraph. A longer one is cut where its own text says, never at a count.
2. A paragraph is held out if its hash is in the lowest tenth. So its side depends on its text alone.
3. A document's paragraphs of one side are joined into stretches, so that both sides have windows of like length.
4. Stretches are put in the order of their hashes: a shuffle in which the order of the files is moot.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from fewbits.io.texts.chats import Chat
from fewbits.io.texts.documents import Document, Source
from fewbits.lm.models.tokenizers import Tokenizer, whole_characters

HELD_OUT_SHARE = 0.1
LONGEST_PARAGRAPH = 4096  # characters
LONGEST_WRAPPED_LINE = 120
MEAN_LINES = 32  # to a paragraph, where nothing in the text marks one
SENTENCE_ENDS = tuple('.!?"”’。！？')
STRETCH_CHARACTERS = 32  # for each token of context: about eight windows to a stretch
LONGEST_MEAN_TOKEN = 16  # characters; bounds the text that is kept when only some tokens are wanted
LEAST_HELD_OUT_CHARACTERS = 400


def _hash(text: str, seed: int = 0) -> float:
    """From 0 to 1."""
    return xxh3_64_intdigest(text.strip().encode(), seed) / 2**64


class Paragraph(NamedTuple):
    text: str
    line: int  # from 0 in its document
    number: int  # likewise
    hash: float


@dataclass(frozen=True)
class Stretch:
    """Paragraphs of one document, in their order, perhaps with gaps."""

    paragraphs: list[Paragraph]
    document: int
    source: Source
    is_file: bool
    is_chat: bool

    @property
    def text(self) -> str:
        return "".join(paragraph.text for paragraph in self.paragraphs)

    def side(self, held_out: bool, share: float) -> "Stretch":
        return replace(self, paragraphs=[p for p in self.paragraphs if (p.hash < share) == held_out])


def _cut(text: str) -> int:
    """A place in the second half, before a space if there is one. It stays put when text is added further up."""
    half = len(text) // 2
    codes = np.frombuffer(text[half:].encode("utf-32-le"), np.uint32)
    hashes = np.zeros(len(codes) - 8, np.uint32)
    for step in range(8):
        hashes = (hashes + codes[step : step - 8]) * np.uint32(0x9E3779B1)
    return half + int(np.argmin(hashes + 2.0**32 * (codes[:-8] != ord(" "))))


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Very long ones come in pieces."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while True:
            last = start + LONGEST_PARAGRAPH
            end = text.find("\n", start, last) + 1
            if not end and len(text) < last:
                break
            end = end or start + _cut(text[start:last])
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def _paragraph_texts(chunks: Iterable[str]) -> Iterator[str]:
    """A long line stands alone. Shorter ones run on to a blank line, or to one that ends a sentence."""
    paragraph, ended = "", False
    for line in _lines(chunks):
        words = line.strip()
        is_long = len(words) > LONGEST_WRAPPED_LINE
        if (words and (ended or is_long)) or len(paragraph) > LONGEST_PARAGRAPH:
            yield paragraph
            paragraph = ""
        paragraph += line
        ended = not words or is_long or words.endswith(SENTENCE_ENDS) or _hash(words, seed=1) < 1 / MEAN_LINES
    yield paragraph


def _numbered(texts: Iterable[str]) -> Iterator[Paragraph]:
    line = 0
    for number, text in enumerate(texts):
        if text.strip():
            yield Paragraph(text, line, number, _hash(text))
        line += text.count("\n")


def _paragraphs(document: Document, tokenizer: Tokenizer) -> tuple[Iterator[Paragraph], bool]:
    """And whether they are chats."""
    if isinstance(document.content, Chat):
        return _numbered([whole_characters(tokenizer.render(document.content, document.source.describe()))]), True
    head, chunks = "", map(whole_characters, document.content)
    while len(head) <= LONGEST_PARAGRAPH and (chunk := next(chunks, None)) is not None:
        head += chunk
    if (template := tokenizer.template) and template.rendered(head):
        text = head + "".join(chunks)
        chats = _numbered(template.conversations(text) if document.is_file else [text])
        return (chat._replace(text=template.rendered(chat.text) or "") for chat in chats), True
    return _numbered([head] if len(head) <= LONGEST_PARAGRAPH else _paragraph_texts(chain([head], chunks))), False


def stretches_of(
    documents: Iterable[Document], tokenizer: Tokenizer, context: int, share: float = HELD_OUT_SHARE
) -> Iterator[Stretch]:
    """Each is all of one side. With a `share` of 0 nothing is held out, and they are the text in its order."""
    for number, document in enumerate(documents):
        paragraphs, is_chat = _paragraphs(document, tokenizer)
        facts = number, document.source, document.is_file, is_chat
        waiting: list[list[Paragraph]] = [[], []]
        sizes = [0, 0]
        for paragraph in paragraphs:
            side = int(paragraph.hash < share)
            waiting[side].append(paragraph)
            sizes[side] += len(paragraph.text)
            if is_chat or sizes[side] >= STRETCH_CHARACTERS * context:
                yield Stretch(waiting[side], *facts)
                waiting[side], sizes[side] = [], 0
        yield from (Stretch(rest, *facts) for rest in waiting if rest)


class _Ranked(NamedTuple):
    hash: float
    tie_break: int
    length: int
    stretch: Stretch


def shuffled(stretches: Iterable[Stretch], tokens: int | None) -> list[Stretch]:
    """With `tokens`, only enough of each side is kept to give that many."""
    kept: list[list[_Ranked]] = [[], []]  # a heap for training, and one for held-out text
    sizes = [0, 0]
    for number, stretch in enumerate(stretches):
        side, text = int(stretch.paragraphs[0].hash < HELD_OUT_SHARE), stretch.text
        heapq.heappush(kept[side], _Ranked(_hash(text, seed=2), -number, len(text), stretch))
        sizes[side] += len(text)
        while tokens and sizes[side] - kept[side][0].length > LONGEST_MEAN_TOKEN * tokens:
            sizes[side] -= heapq.heappop(kept[side]).length
    return [ranked.stretch for ranked in sorted(chain(*kept), reverse=True)]


def held_out_share(stretches: list[Stretch]) -> float:
    """The usual one, or for a text so small that it gives too little, the least that gives enough."""
    lengths = {paragraph.hash: len(paragraph.text) for stretch in stretches for paragraph in stretch.paragraphs}
    hashes = np.array(sorted(lengths))
    running = np.cumsum([lengths[paragraph_hash] for paragraph_hash in hashes.tolist()])
    n_needed = running.searchsorted(LEAST_HELD_OUT_CHARACTERS) + 1
    if n_needed >= len(hashes):  # nothing would be left to train on
        return HELD_OUT_SHARE
    return max(HELD_OUT_SHARE, float(np.nextafter(hashes[n_needed - 1], 1)))


def one_side(stretches: Iterable[Stretch], held_out: bool, share: float) -> Iterator[Stretch]:
    return (part for stretch in stretches if (part := stretch.side(held_out, share)).paragraphs)
