"""Text as tokens: characters or subwords, and bytes for any character that has no token."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from fewbits.runtime.errors import InputError

BYTES = 256  # the first tokens
MAX_CHARACTERS = 8000
CHUNK = 2**14
WORDS = r"\n| ?\p{L}[\p{L}\p{M}]{0,39}| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,8}|[^\S\n]{1,16}(?!\S)|\s"


def _chunks(text: str) -> Iterator[str]:
    """Cut at line ends, which no token crosses, since a tokenizer holds a hundred bytes for each token."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + CHUNK) + 1 or len(text)
        yield text[start:end]
        start = end


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS), "isolated")
    return tokenizer


def check_text(texts: Sequence[str]) -> None:
    for number, text in enumerate(texts):
        if match := re.search("[\ud800-\udfff]", text):
            raise InputError(f"text {number} has half of a character, at place {match.start()}. Decode it again.")


def learn_vocabulary(texts: Sequence[str], subwords: int | None) -> dict[str, list]:
    """`pieces` and `merges`. A character seen only once is left to the bytes, so that they are learned too."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    characters = sorted(c for c, n in counts.most_common(MAX_CHARACTERS) if n > 1 or len(counts) < 3)
    characters = characters or sorted(counts)[:MAX_CHARACTERS]
    if subwords is None:
        return {"pieces": characters, "merges": []}
    alphabet: dict = {"initial_alphabet": characters, "limit_alphabet": len(characters)}
    learner = _tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=subwords, min_frequency=2, show_progress=False, **alphabet)
    learner.train_from_iterator((chunk for text in texts for chunk in _chunks(text)), trainer)
    learned = json.loads(learner.to_str())["model"]
    return {"pieces": sorted(learned["vocab"], key=learned["vocab"].get), "merges": learned["merges"]}


class Vocabulary:
    def __init__(self, pieces: list[str], merges: list[list[str]]) -> None:
        self.pieces = [f"<0x{byte:02X}>" for byte in range(BYTES)] + pieces
        numbers = {piece: number for number, piece in enumerate(self.pieces)}
        if len(numbers) < len(self.pieces) or not all({a, b, a + b} <= numbers.keys() for a, b in merges):
            raise InputError("the vocabulary's pieces and merges do not fit together")
        self._tokenizer = _tokenizer(models.BPE(numbers, [(a, b) for a, b in merges], byte_fallback=True))

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Token ids (n,), and their spans in characters (n, 2). The bytes of one character share its span."""
        ids, spans, start = [np.empty(0, np.int32)], [np.empty((0, 2), np.int64)], 0
        for chunk in _chunks(text):
            encoding = self._tokenizer.encode(chunk)
            ids.append(np.array(encoding.ids, np.int32))
            spans.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + start)
            start += len(chunk)
        return np.concatenate(ids), np.concatenate(spans)

    def decode(self, ids: np.ndarray) -> str:
        return "".join(self.pieces[token] for token in ids.tolist())
