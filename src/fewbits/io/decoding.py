"""A text file's characters and lines, read as a stream."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from fewbits.io.suffixes import COMPRESSED
from fewbits.runtime.errors import InputError, first_line

LONGEST_LINE = 2**28


def _encoding(name: str) -> webencodings.Encoding:
    """The web's meaning of a name comes first, since it is the superset that Windows writes under that name."""
    if known := webencodings.lookup(name):
        return known
    try:
        "a".encode(name)  # Python also has codecs that are not of text, such as hex
    except (LookupError, ValueError) as error:
        raise InputError(f"{name!r} is not a known encoding. Try utf-8, windows-1252, shift_jis or euc-kr.") from error
    return webencodings.Encoding(name, codecs.lookup(name))


def decoded(path: Path, encoding: str = "utf-8", errors: str = "strict", translate: bool = True) -> Iterator[str]:
    """The file's text in chunks, by default with Unix line ends. A byte-order mark overrides `encoding`."""
    if path.suffix.lower() in COMPRESSED:
        raise InputError(f"{path} is compressed. Unpack it first.")
    codec = _encoding(encoding)
    line_ends = io.IncrementalNewlineDecoder(None, translate)
    with path.open("rb") as file:
        try:
            for chunk in webencodings.iter_decode(iter(partial(file.read, 2**20), b""), codec, errors)[0]:
                if "\0" in chunk:
                    raise InputError(f"{path} has NUL bytes: it is not text, or is UTF-16 with no byte-order mark.")
                yield line_ends.decode(chunk)
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {encoding} text ({first_line(error)}). "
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
