"""Between text and a language model's tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewbits.density.sequences.vocabulary import BYTES
from fewbits.io.texts.chats import Chat
from fewbits.io.texts.documents import PromptLike, read_prompt
from fewbits.lm.models.templates import ChatTemplate
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from fewbits.density.sequences.transformer import Transformer

SURROGATES = re.compile("[\ud800-\udfff]")
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
MARKER = re.compile(r"<[|｜].*[|｜]>|<unused\d+>|<(start|end)_of_\w+>")  # some tokenizers do not flag these as special


class Tokens(NamedTuple):
    ids: np.ndarray  # (n,)
    spans: np.ndarray  # (n, 2), in characters

    def ends(self, length: int) -> np.ndarray:
        """Where to cut a text of this length so that its pieces, one for each token, make the whole of it."""
        ends = np.maximum.accumulate(self.spans[:, 1])
        ends[-1:] = length
        return ends


@dataclass(frozen=True)
class Prompt:
    """`ids` are exactly what the model reads: first the start token, or a chat template's own first token.

    `pieces` has each one's text. A character of several tokens goes to the first of them. `text` is a chat as rendered.
    """

    ids: list[int]
    pieces: list[str]
    text: str
    is_chat: bool


def piece_labels(pieces: Sequence[str]) -> list[str]:
    """What each position of a prompt is on: for the later tokens of a character, that character."""
    return list(accumulate(pieces, lambda previous, piece: piece or previous[-1:]))


def whole_characters(text: str) -> str:
    """JSON and command lines can hold half of a character; tokenizers cannot."""
    return text if text.isascii() else SURROGATES.sub("\ufffd", text)


class Tokenizer(ABC):
    start_token: int

    @property
    def template(self) -> ChatTemplate | None:
        return None

    @property
    @abstractmethod
    def end_tokens(self) -> list[int]:
        """Those that end a text or a reply."""

    @property
    @abstractmethod
    def forbidden_tokens(self) -> list[int]:
        """Those that generated text must not hold: the ends, all other markers, and numbers that are no token."""

    @abstractmethod
    def encode(self, texts: Sequence[str], markers: bool = False) -> list[Tokens]:
        """Nothing is added. "<|endoftext|>" is text like any other, unless the texts are chats with `markers`."""

    @abstractmethod
    def spell(self, ids: Sequence[int]) -> list[str]:
        """The text of each token on its own."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def _spell_fragment(self, token: int) -> str:
        """Of a token that holds only part of a character."""
        return self.spell([token])[0]

    def names(self, ids: Sequence[int]) -> list[str]:
        """As `spell`, but no two alike: part of a character shows its bytes, and a second spelling its number."""
        names: list[str] = []
        for token, text in zip(ids, self.spell(ids)):
            name = self._spell_fragment(token) if "\ufffd" in text else text
            names.append(f"{name}<#{token}>" if name in names else name)
        return names

    def render(self, chat: Chat, place: str, **options: bool) -> str:
        if self.template is None:
            raise InputError(
                f"{place} is a chat, but this model has no chat template. Give plain text, or a model tuned for chat."
            )
        return self.template.render(chat, place, **options)

    def prompt(self, prompt: PromptLike, continued: bool = False) -> Prompt:
        """A string or a chat. A chat that awaits the assistant ends with the opening of its reply.

        If `continued`, a last message of the assistant's is left open, for the model to go on with it.
        """
        content = read_prompt(prompt)
        if isinstance(content, Chat):
            replied = content.messages[-1]["role"] == "assistant"
            ending = {"add_generation_prompt": not replied, "continue_final_message": replied and continued}
            text, is_chat = self.render(content, "the prompt", **ending), True
        else:
            rendered = self.template and self.template.rendered(content)
            text, is_chat = rendered or content, bool(rendered)
        return self.encode_prompt(whole_characters(text), is_chat)

    def encode_prompt(self, text: str, is_chat: bool) -> Prompt:
        (tokens,) = self.encode([text], markers=is_chat)
        ids = tokens.ids.tolist()
        pieces = [text[first:last] for first, last in pairwise([0, *tokens.ends(len(text)).tolist()])]
        if is_chat and ids:
            return Prompt(ids, pieces, text, True)
        return Prompt([self.start_token, *ids], [*self.spell([self.start_token]), *pieces], text, False)


class HuggingFaceTokenizer(Tokenizer):
    """`stops` are the tokens that the model's own generation settings end on."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", n_logits: int, stops: Sequence[int | None] = ()) -> None:
        self.wrapped, self._n_logits, self._stops = tokenizer, n_logits, stops
        starts = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0
        self.start_token = next(token for token in starts if token is not None)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate(self.wrapped) if self.wrapped.chat_template else None

    @cached_property
    def _markers(self) -> set[int]:
        added = self.wrapped.added_tokens_decoder
        flagged = (number for number, token in added.items() if token.special or MARKER.fullmatch(token.content))
        return {*self.wrapped.all_special_ids, *flagged}

    @cached_property
    def end_tokens(self) -> list[int]:
        closing = self.encode([self.template.reply_end], markers=True)[0].ids.tolist() if self.template else []
        end_of_turn = [token for token in closing if token in self._markers][:1]
        tokens = {self.wrapped.eos_token_id, *self._stops, *end_of_turn}
        return sorted(token for token in tokens if token is not None and token < self._n_logits)

    @cached_property
    def forbidden_tokens(self) -> list[int]:
        tokens = {*self._markers, *self.end_tokens, *range(len(self.wrapped), self._n_logits)}
        return sorted(token for token in tokens if token < self._n_logits)

    def encode(self, texts: Sequence[str], markers: bool = False) -> list[Tokens]:
        if not texts:
            return []
        encoded = self.wrapped(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=not markers,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return [
            Tokens(np.array(ids, np.int32), np.fromiter(chain.from_iterable(spans), np.int64).reshape(-1, 2))
            for ids, spans in zip(encoded["input_ids"], encoded["offset_mapping"])
        ]

    def spell(self, ids: Sequence[int]) -> list[str]:
        # After an anchor, because SentencePiece drops the space at the start of a text.
        anchor = self.encode(["a"])[0].ids.tolist()
        backend = self.wrapped.backend_tokenizer
        lead = len(backend.decode(anchor))
        return [text[lead:] for text in backend.decode_batch([[*anchor, token] for token in ids], False)]

    def _spell_fragment(self, token: int) -> str:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        # Byte-level BPE keeps a letter for each byte. SentencePiece's own <0xE6> passes through unchanged.
        entry = self.wrapped.backend_tokenizer.id_to_token(token)
        byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
        text = b"".join(byte_of.get(letter, letter.encode()) for letter in entry).decode(errors="surrogateescape")
        return ESCAPED_BYTE.sub(lambda match: f"<0x{ord(match[0]) & 0xFF:02X}>", text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.wrapped.backend_tokenizer.decode(list(ids), False)


class BuiltinTokenizer(Tokenizer):
    def __init__(self, model: "Transformer") -> None:
        self.model, self.start_token = model, model.start_token

    @property
    def end_tokens(self) -> list[int]:
        return [self.start_token] if self.model.ends_ else []

    @property
    def forbidden_tokens(self) -> list[int]:
        return [*range(BYTES), *self.end_tokens]

    def encode(self, texts: Sequence[str], markers: bool = False) -> list[Tokens]:
        return [Tokens(*self.model.vocabulary.encode(text)) for text in texts]

    def spell(self, ids: Sequence[int]) -> list[str]:
        pieces = self.model.vocabulary.pieces
        return [pieces[token] if token < len(pieces) else "<end>" for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.spell(ids))
