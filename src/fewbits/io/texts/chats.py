"""Conversations, in the form that chat templates take."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fewbits.runtime.errors import InputError

LISTS = list | tuple | np.ndarray  # pandas reads Parquet's lists as arrays
WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
EXAMPLE = '{"role": "user", "content": "..."}'


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, object]]
    tools: list[object] | None = None


def _in_usual_form(message: object) -> object:
    """ShareGPT's form has other names for the role and the content."""
    if isinstance(message, Mapping) and isinstance(speaker := message.get("from"), str) and "value" in message:
        return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
    return message


def is_messages(value: object) -> bool:
    first = _in_usual_form(value[0]) if isinstance(value, LISTS) and len(value) else None
    return isinstance(first, Mapping) and "role" in first


def holds_messages(cell: object) -> bool:
    """A list of messages, or one that was written into a cell of text, as JSON or by pandas."""
    return is_messages(cell) or (isinstance(cell, str) and bool(WRITTEN_MESSAGES.match(cell)))


def _parsed(cell: str, place: object) -> object:
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(cell)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise InputError(f"{place} has messages or tools that cannot be read. Save the chats as JSON Lines or Parquet.")


def _content(content: object, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, LISTS) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    raise InputError(f"{place} has content that is not text. Each message must be like {EXAMPLE}.")


def read_chat(messages: object, place: object, tools: object = None) -> Chat:
    """`place` is for error messages."""
    if isinstance(messages, str):
        messages = _parsed(messages, place)
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = _parsed(tools, place)
    if not isinstance(messages, LISTS) or not len(messages):
        raise InputError(f"{place} has no messages. A chat is a list of messages like {EXAMPLE}.")
    checked, place = [], str(place).rstrip(",")
    for number, message in enumerate(map(_in_usual_form, messages), 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'{place}, message {number}, has no "role". Each message must be like {EXAMPLE}.')
        if "content" not in message and "tool_calls" not in message:
            raise InputError(f'{place}, message {number}, has no "content". Each message must be like {EXAMPLE}.')
        # Arrow gives every message every field that any has, and templates ask only whether a field is there.
        fields = {name: value for name, value in message.items() if value is not None}
        checked.append(fields | {"content": _content(message.get("content"), f"{place}, message {number},")})
    return Chat(checked, list(tools) if isinstance(tools, LISTS) and len(tools) else None)
