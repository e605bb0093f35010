"""Finding columns by name."""

import re
from collections.abc import Iterable, Sequence

from fewbits.runtime.errors import InputError


def name_key(name: object) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_-]+", " ", str(name).strip().strip(" '\"\ufeff")).casefold()


def places_of(names: Iterable[object], among: Sequence[object], what: str = "the table") -> list[int]:
    """Where each column is. Case, spaces and underscores matter only where two names differ in nothing else."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for place, name in enumerate(among):
        exact.setdefault(str(name), []).append(place)
        loose.setdefault(name_key(name), []).append(place)
    places: dict[int, None] = {}
    for name in names:
        matches = exact.get(str(name)) or loose.get(name_key(name), [])
        if not matches or matches[0] in places:
            raise InputError(f"{what} has no column {name!r}. Its columns are {repr(list(among))[1:-1][:300]}.")
        if len(matches) > 1:
            raise InputError(f"{what} has {len(matches)} columns named {name!r}. Give each a name of its own.")
        places[matches[0]] = None
    return list(places)
