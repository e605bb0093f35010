"""A model's chat template: rendering chats, and telling text that it has rendered from prose."""

import re
from typing import TYPE_CHECKING

from fewbits.io.texts.chats import Chat
from fewbits.runtime.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

PLACEHOLDER = "PLACEHOLDER7"
PROBES = ("user", "assistant", "user"), ("system", "user"), ("user", "assistant")


def _first_line(text: str) -> str:
    """Later lines may hold a default system message, or today's date."""
    line, end, _ = text.lstrip().partition("\n")
    return line + end if end else line.rstrip()


class ChatTemplate:
    """What the template writes round its messages is learned by rendering chats of placeholders."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        two_turns, with_system, replied = map(self._between_messages, PROBES)
        self.reply_end = replied[-1] if replied else ""
        beginnings = {_first_line(gaps[0]) for gaps in (two_turns, with_system) if gaps} - {""}
        self._start = tokenizer.bos_token or ""
        if not all(beginning.startswith(self._start) for beginning in beginnings):
            self._start = ""
        # A chat of the same family may lack the default system message, and so begin as a later turn does.
        turn = _first_line(two_turns[2].removeprefix(self.reply_end)) if len(two_turns) == 4 else ""
        openers = {*beginnings, turn, *(beginning.removeprefix(self._start) for beginning in beginnings)}
        self._openers = tuple(o for o in openers if o in beginnings or o.startswith(("<", "[")))
        later_turns = "".join(two_turns[1:] + with_system[1:])
        self._beginnings = sorted(beginning for beginning in beginnings if beginning not in later_turns)

    def _between_messages(self, roles: tuple[str, ...]) -> list[str]:
        try:
            return self.render(Chat([{"role": role, "content": PLACEHOLDER} for role in roles])).split(PLACEHOLDER)
        except InputError:  # some take no system message
            return []

    def render(self, chat: Chat, place: str = "the chat", **options: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(chat.messages, tools=chat.tools, tokenize=False, **options)
        except Exception as error:  # a template is a small program, and may fail in any way
            raise InputError(f"{place} is refused by the model's chat template ({first_line(error)}).") from error

    def rendered(self, text: str) -> str | None:
        """If the text opens as a chat does: that chat, with its start token once if the template writes one."""
        text = text.lstrip()
        start = self._tokenizer.bos_token
        while start and text.startswith(start) and text[len(start) :].startswith((start, *self._openers)):
            text = text[len(start) :]
        if not text.startswith(self._openers):
            return None
        return text if text.startswith(self._start) else self._start + text

    def conversations(self, text: str) -> list[str]:
        """Rendered chats that were written one after another, cut apart."""
        if not self._beginnings:
            return [text]
        return re.split(f"(?={'|'.join(map(re.escape, self._beginnings))})", text)
