"""Documents from text files, JSON Lines files, folders and strings, read as streams."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import webencodings

from fewbits.io.folders import files_in
from fewbits.runtime.errors import InputError

Texts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
JSON_LINES = (".jsonl", ".ndjson")
FOLDER_SUFFIXES = (".txt", ".md", *JSON_LINES)
LONGEST_LINE = 2**28


def decoded(path: Path, encoding: str = "utf-8", errors: str = "strict", translate: bool = True) -> Iterator[str]:
    """The file's text in chunks, by default with Unix line ends. A byte-order mark overrides `encoding`."""
    if webencodings.lookup(encoding) is None:
        raise InputError(f"{encoding!r} is not a known encoding. Try utf-8, windows-1252, shift_jis or euc-kr.")
    line_ends = io.IncrementalNewlineDecoder(None, translate)
    with path.open("rb") as file:
        try:
            for chunk in webencodings.iter_decode(iter(partial(file.read, 2**20), b""), encoding, errors)[0]:
                if "\0" in chunk:
                    raise InputError(f"{path} has NUL bytes: it is not text, or is UTF-16 with no byte-order mark.")
                yield line_ends.decode(chunk)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} is not {error.encoding} text (byte 0x{error.object[error.start]:02x}). "
                "Save it as UTF-8, or name its encoding, as in --encoding windows-1252."
            ) from error
    yield line_ends.decode("", final=True)


def lines(path: Path, encoding: str = "utf-8", errors: str = "strict") -> Iterator[str]:
    """Each with its own line end."""
    unfinished: list[str] = []
    for chunk in decoded(path, encoding, errors, translate=False):
        for line in io.StringIO(chunk, newline=""):
            unfinished.append(line)
            if line[-1] in "\r\n":
                yield "".join(unfinished)
                unfinished = []
        if sum(map(len, unfinished)) > LONGEST_LINE:
            raise InputError(f"{path} has a line of over {LONGEST_LINE:,} characters. Split it.")
    yield "".join(unfinished)


def _json_documents(path: Path, encoding: str) -> Iterator[str]:
    for number, line in enumerate(lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}, is not JSON. Put one whole object on each line.") from error
        if isinstance(record, dict):
            record = next((value for key, value in record.items() if key.strip().lower() == "text"), None)
        if not isinstance(record, str):
            raise InputError(f'{path}, line {number}, has no "text". Each line must be like {{"text": "..."}}.')
        yield record


def _is_path(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    named_like_a_file = item.lower().endswith(FOLDER_SUFFIXES) and len(item.split()) == 1
    return named_like_a_file or (bool(item.strip("./")) and os.path.exists(item))  # noqa: PTH110  (Path would raise)


def documents(texts: Texts, encoding: str = "utf-8") -> Iterator[Iterable[str]]:
    """Each document as chunks of its text.

    Strings are paths only if all of them are, as from `glob`: one line of a corpus must not get a local file read.
    """
    if isinstance(texts, str | os.PathLike):
        texts = [texts]
    if isinstance(texts, list | tuple) and all(map(_is_path, texts)):
        texts = [Path(t) for t in texts]
    for item in texts:
        if isinstance(item, str):
            yield [item]
        elif not isinstance(item, os.PathLike):
            raise InputError(f"texts must be strings or paths, not {type(item).__name__}.")
        else:
            for path in files_in(Path(item), FOLDER_SUFFIXES):
                if path.suffix.lower() in JSON_LINES:
                    yield from ([text] for text in _json_documents(path, encoding))
                else:
                    yield decoded(path, encoding)
