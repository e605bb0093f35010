"""Between text and a language model's tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fewbits.density.sequences.vocabulary import BYTES

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from fewbits.density.sequences.transformer import Transformer


class Tokenizer(Protocol):
    start_token: int

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's token ids (n,) and their spans in characters (n, 2), with no special tokens."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The text of each token on its own."""

    def text(self, ids: Sequence[int]) -> str: ...

    def unwritten(self) -> list[int]:
        """The tokens that generated text must not hold: ends, and those that are not text."""


class HuggingFaceTokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", n_logits: int) -> None:
        self.wrapped, self.n_logits = tokenizer, n_logits
        starts = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0
        self.start_token: int = next(token for token in starts if token is not None)

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        # split_special_tokens: "<|endoftext|>" in a user's text is text.
        encoded = self.wrapped(
            list(texts), add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        return [
            (np.array(ids, np.int32), np.array(spans, np.int64).reshape(-1, 2))
            for ids, spans in zip(encoded["input_ids"], encoded["offset_mapping"])
        ]

    def spell(self, ids: Sequence[int]) -> list[str]:
        # After an anchor, because SentencePiece drops the space at the start of a text.
        anchor = self.tokenise(["a"])[0][0].tolist()
        backend = self.wrapped.backend_tokenizer
        lead = len(backend.decode(anchor))
        return [text[lead:] for text in backend.decode_batch([[*anchor, token] for token in ids], False)]

    def text(self, ids: Sequence[int]) -> str:
        return self.wrapped.backend_tokenizer.decode(list(ids), False)

    def unwritten(self) -> list[int]:
        return [*self.wrapped.all_special_ids, *range(len(self.wrapped), self.n_logits)]


class BuiltinTokenizer:
    def __init__(self, model: "Transformer") -> None:
        self.model, self.start_token = model, model.start_token

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.model.vocabulary.encode(text) for text in texts]

    def spell(self, ids: Sequence[int]) -> list[str]:
        pieces = self.model.vocabulary.pieces
        return [pieces[token] if token < len(pieces) else "<end>" for token in ids]

    def text(self, ids: Sequence[int]) -> str:
        return "".join(self.spell(ids))

    def unwritten(self) -> list[int]:
        return [*range(BYTES), *[self.start_token] * self.model.ends_]
