"""Which column of a table holds its text."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence

from fewbits.io.tabular.names import name_key, places_of
from fewbits.io.texts.chats import holds_messages
from fewbits.runtime.errors import InputError

PROBED_ROWS, PROBED_CHARACTERS = 1000, 200
USUAL_NAMES = ("text", "messages")
LEAST_WORDS = 3  # in a mean cell of text; names and labels have fewer
MOST_LISTED = 20
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # scripts that write no spaces
WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\W\d_]\S*")
Sample = Mapping[Hashable, Sequence[object]]  # each column's first cells


def _listed(names: Iterable[Hashable]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:MOST_LISTED]) + (", ..." if len(shown) > MOST_LISTED else "")


def named_column(names: Sequence[Hashable], wanted: Hashable, place: object) -> Hashable:
    return names[places_of([wanted], names, str(place))[0]]


def _mean_words(cells: Sequence[object]) -> float:
    counts = [len(WORD.findall(cell[:PROBED_CHARACTERS])) for cell in cells if isinstance(cell, str) and cell.strip()]
    return sum(counts) / max(1, len(counts))


def _is_label(cells: Sequence[object]) -> bool:
    """A few short phrases, each used many times, as in "neither agree nor disagree"."""
    phrases = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    return 4 * len(set(phrases)) <= len(phrases) and _mean_words(phrases) < 2 * LEAST_WORDS


def text_columns(sample: Sample) -> list[Hashable]:
    """The columns of sentences or chats."""
    return [
        name
        for name, cells in sample.items()
        if name_key(name) in USUAL_NAMES
        or any(map(holds_messages, cells))
        or (_mean_words(cells) >= LEAST_WORDS and not _is_label(cells))
    ]


def only_text_column(sample: Sample, place: object) -> Hashable:
    candidates = text_columns(sample)
    if not candidates and len(sample) == 1:
        candidates = [name for name, cells in sample.items() if _mean_words(cells)]
    if not candidates:
        raise InputError(f"{place} has no column of sentences. Choose one with --column: {_listed(sample)}.")
    if len(candidates) > 1:
        raise InputError(f"{place} has several columns of text. Choose one with --column: {_listed(candidates)}.")
    return candidates[0]
