"""The features' pages in a run's folder, with their titles and the user's labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fewbits.io.outputs import Json
from fewbits.reports.labels import Labels
from fewbits.runtime.errors import InputError, first_line

FEATURES_PER_FILE = 64
CACHED_FILES = 64
TITLE_FIRES, TITLE_PROMOTES = 4, 3
SNIPPET_BEFORE, SNIPPET_AFTER = 6, 3  # tokens
WORD_START, WORD_END = re.compile(r"\w*$"), re.compile(r"\w*")


def page_file(folder: Path, feature: int) -> Path:
    return folder / "features" / f"{feature // FEATURES_PER_FILE}.js"


def folded(token: str) -> str:
    """One form for " The" and "the"."""
    return token.strip().lower() or token


def distinct(tokens: list[str], most: int) -> list[str]:
    first_forms: dict[str, str] = {}
    for token in tokens:
        first_forms.setdefault(folded(token), token)
    return list(first_forms.values())[:most]


def title_tokens(page: Json) -> tuple[list[str], list[str]]:
    """The main tokens that a feature fires on, and those that it promotes."""
    fires, promotes = page.get("title_tokens") or (page["tokens"][:TITLE_FIRES], [])  # runs before 0.3.0 have none
    return fires, promotes


def title(page: Json) -> str:
    fires, promotes = (" ".join(token.strip() or ascii(token) for token in side) for side in title_tokens(page))
    if promotes:
        return f"{fires} → {promotes}"
    return fires or "never fires"


class SearchEntry(NamedTuple):
    fires: list[str]  # tokens, and the whole words that they are in
    promotes: list[str]
    snippets: list[str]


def search_entry(page: Json) -> SearchEntry:
    words: Counter[str] = Counter()
    snippets: dict[str, None] = {}
    for example in page["strongest"]:
        tokens, peak = example["tokens"], example["peak"]
        before = "".join(tokens[max(0, peak - SNIPPET_BEFORE) : peak])
        after = "".join(tokens[peak + 1 : peak + 1 + SNIPPET_AFTER])
        snippets[before + tokens[peak] + after] = None
        start = "" if tokens[peak][:1].isspace() else WORD_START.findall(before)[0]
        end = "" if tokens[peak][-1:].isspace() else WORD_END.findall(after)[0]
        if re.search(r"\w", tokens[peak]):
            words[start + tokens[peak] + end] += 1
    main, followers = title_tokens(page)
    fires = [*main, *(word for word, _ in words.most_common()), *page["tokens"]]
    promoted = [*followers, *(token for token, _ in page["promotes"] if page["count"])]
    return SearchEntry(distinct(fires, len(fires)), distinct(promoted, len(promoted)), list(snippets))


def _read(path: Path) -> dict[str, Json]:
    try:
        return dict(json.loads(path.read_text("utf-8").removeprefix("loaded(").removesuffix(");\n")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}).") from error


class Catalogue:
    def __init__(self, folder: Path, labels: Labels) -> None:
        self.folder, self.labels, self.titles = folder, labels, _Titles(self)
        self._group = lru_cache(CACHED_FILES)(_read)

    def find(self, feature: int) -> Json | None:
        path = page_file(self.folder, feature)
        return self._group(path).get(str(feature)) if path.exists() else None

    def page(self, feature: int) -> Json:
        if (page := self.find(feature)) is None:
            raise InputError(f"feature {feature} has no page in {self.folder}. Repeat the run with it among --pages.")
        return page

    def pages(self) -> Iterator[tuple[int, Json]]:
        files = (path for path in self.folder.glob("features/*.js") if path.stem.isdecimal())
        for path in sorted(files, key=lambda path: int(path.stem)):
            yield from ((int(feature), page) for feature, page in self._group(path).items())


class _Titles(Mapping[int, str]):
    """Each feature's label or, if it has none, its automatic title."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    def __getitem__(self, feature: int) -> str:
        if label := self._catalogue.labels.get(feature):
            return label
        if (page := self._catalogue.find(feature)) is None:
            raise KeyError(feature)
        return title(page)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self._catalogue.labels, *(feature for feature, _ in self._catalogue.pages())}))

    def __len__(self) -> int:
        return sum(1 for _ in self)
