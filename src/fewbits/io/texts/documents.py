"""Documents from text files, JSON Lines, tables, folders, strings and chats. Each knows where it came from."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fewbits.io.decoding import decoded, lines
from fewbits.io.folders import files_in, is_hidden, matching
from fewbits.io.suffixes import COMPRESSED, EXCEL, PARQUET
from fewbits.io.tabular.names import name_key
from fewbits.io.texts.chats import LISTS, Chat, holds_messages, is_messages, read_chat
from fewbits.io.texts.columns import PROBED_ROWS, USUAL_NAMES, named_column, only_text_column, text_columns
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import console

if TYPE_CHECKING:
    import pandas as pd

PromptLike = str | Mapping[str, object] | Sequence[Mapping[str, object]]  # a text, {"messages": [...]}, or messages
Texts = PromptLike | os.PathLike[str] | Iterable[PromptLike | os.PathLike[str]]  # a DataFrame or Dataset too
JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *PARQUET, *EXCEL)
PROSE = (".txt", ".md")
WITH_COLUMNS = (".json", *JSON_LINES, *TABLES)
MOST_ENDINGS = 8
ANY_NAME = re.compile(r"\*\.\w+$|[/\\]\*$")  # how a pattern ends


@dataclass(frozen=True)
class Source:
    """A place in the user's text. Lines and rows count from 1 in a file, and from 0 in memory, with no file."""

    file: str
    number: int
    unit: Literal["line", "row", "text"] = "line"

    def __str__(self) -> str:
        if not self.file:
            return f"{self.unit} {self.number}"
        return f"{self.file}:{self.number}" if self.unit == "line" else f"{self.file}:{self.unit} {self.number}"

    def describe(self) -> str:
        """As the subject of an error message."""
        return f"{self.file}, {self.unit} {self.number}," if self.file else str(self)


@dataclass(frozen=True)
class Document:
    """A chat, or a text in chunks, which a file yields only once. `group` is its cell in the column `by`."""

    content: Iterable[str] | Chat
    source: Source
    is_file: bool = False  # so its lines are counted
    group: object = None

    def text(self) -> str:
        if isinstance(self.content, Chat):
            raise InputError(f"{self.source.describe()} is a chat, but only plain text can be used here.")
        return "".join(self.content)


def _is_dataframe(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)  # importing it is slow


def is_missing(cell: object) -> bool:
    if isinstance(cell, LISTS):
        return not len(cell)
    import pandas as pd

    return pd.isna(cell) is True


def _field(record: Mapping[str, object], name: Hashable) -> Hashable | None:
    return name if name in record else next((key for key in record if name_key(key) == name_key(name)), None)


def read_prompt(item: object, place: str = "the prompt") -> str | Chat:
    if isinstance(item, str):
        return item
    if isinstance(item, Mapping) and "messages" in item:
        return read_chat(item["messages"], place, item.get("tools"))
    if isinstance(item, LISTS):
        return read_chat(item, place)
    raise InputError(f'{place} must be a string or {{"messages": [...]}}, not {type(item).__name__}.')


def document(item: object, source: Source | None = None) -> Document:
    """One string or chat. A string is never taken for the name of a file."""
    content = read_prompt(item, source.describe() if source else "the text")
    return Document([content] if isinstance(content, str) else content, source or Source("", 0, "text"))


@dataclass(frozen=True)
class _Reader:
    encoding: str
    column: Hashable | None
    by: Hashable | None

    def cell(self, cell: object, source: Source, group: object, tools: object = None) -> Iterator[Document]:
        """A document, or none if the cell is empty."""
        if holds_messages(cell):
            yield Document(read_chat(cell, source.describe(), tools), source, group=group)
        elif isinstance(cell, str):
            yield Document([cell], source, group=group)
        elif not is_missing(cell):
            raise InputError(
                f"{source.describe()} has a value of type {type(cell).__name__}, which is neither text nor a list of "
                'messages with a "role" and "content". Choose another --column.'
            )

    def table(self, blocks: Iterable["pd.DataFrame"], file: str, unit: Literal["line", "row"]) -> Iterator[Document]:
        """Each block's index is its lines or rows."""
        place, column = file or "the table", self.column
        for block in blocks:
            names = list(block.columns)
            if column is None:
                column = only_text_column(self.sample(block, place), place)
            cells = block[named_column(names, column, place)].tolist()
            groups = [None] * len(block) if self.by is None else block[named_column(names, self.by, place)].tolist()
            tools = block["tools"].tolist() if names.count("tools") == 1 else [None] * len(block)
            for number, cell, group, row_tools in zip(block.index.tolist(), cells, groups, tools):
                yield from self.cell(cell, Source(file, number, unit), group, row_tools)

    def sample(self, block: "pd.DataFrame", place: str) -> dict[Hashable, list[object]]:
        by = None if self.by is None else named_column(list(block.columns), self.by, place)
        return {name: cells.tolist() for name, cells in block.head(PROBED_ROWS).items() if name != by}

    def fields(self, head: list[object], place: str) -> Sequence[Hashable]:
        """Where these records keep their text: in the first of these fields that each has."""
        records = [record for record in head if isinstance(record, Mapping)]
        names = list(dict.fromkeys(chain.from_iterable(records)))
        if self.by is not None:
            names.remove(named_column(names, self.by, place))
        if self.column is not None and records:
            return [named_column(names, self.column, place)]
        if not isinstance(head[0], Mapping) or any(name_key(name) in USUAL_NAMES for name in names):
            return USUAL_NAMES
        return [only_text_column({name: [record.get(name) for record in records] for name in names}, place)]

    def records(self, records: Iterator[tuple[object, Source]], place: str) -> Iterator[Document]:
        """Strings, chats, paths, and mappings that hold a text or chat."""
        head = list(islice(records, PROBED_ROWS))
        fields = self.fields([record for record, _ in head], place) if head else []
        for record, source in chain(head, records):
            if isinstance(record, os.PathLike):
                yield from self.files([Path(record)])
            elif isinstance(record, Mapping):
                key = next((key for name in fields if (key := _field(record, name)) is not None), None)
                if key is None:
                    raise InputError(f'{source.describe()} has no "{fields[0]}". Give every record that field.')
                group = None if self.by is None else record.get(_field(record, self.by))
                yield from self.cell(record[key], source, group, record.get("tools"))
            elif record is not None:
                yield document(record, source)

    def json_lines(self, path: Path, file: str) -> Iterator[tuple[object, Source]]:
        for number, line in enumerate(lines(path, self.encoding), 1):
            try:
                if line.strip():
                    yield json.loads(line), Source(file, number)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}, is not JSON. Put one whole object on each line.") from error

    def json(self, path: Path, file: str) -> Iterator[tuple[object, Source]]:
        text = "".join(decoded(path, self.encoding))
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError):
            return self.json_lines(path, file)  # as the datasets library writes its .json files
        records = whole if isinstance(whole, list) and not is_messages(whole) else [whole]
        return ((record, Source(file, number, "row")) for number, record in enumerate(records, 1))

    def table_file(self, path: Path, file: str, optional: bool) -> Iterator[Document]:
        from fewbits.io.tabular.tables import TableFile

        blocks = iter(TableFile(path, self.encoding))
        first = next(blocks)
        if optional and not text_columns(self.sample(first, file)):
            console.print(f"{path} has no column of sentences, so it is left out.")
            return
        has_lines = str(first.index.name).endswith("line")
        yield from self.table(chain([first], blocks), file, "line" if has_lines else "row")

    def files(self, paths: list[Path]) -> Iterator[Document]:
        wants_columns = self.column is not None or self.by is not None
        suffixes = (*(() if wants_columns else PROSE), *JSON_LINES, *TABLES)
        # Each once, since a shell's ** gives both a folder and its files.
        files = list(dict.fromkeys(file for path in paths for file in _files(path, suffixes)))
        if wants_columns and not any(file.suffix.lower() in WITH_COLUMNS for file in files):
            raise InputError(f"{files[0]} is plain text, with no columns. If it is a table, name it .csv or .tsv.")
        _note_unread(paths, set(files))
        needs_every_table = wants_columns or all(file.suffix.lower() in TABLES for file in files)
        folders = {path for path in paths if path.is_dir()}
        for path, name in zip(files, short_names(files)):
            suffix = path.suffix.lower()
            if suffix in TABLES:  # a folder of texts may have a table of facts about them
                in_folder = not folders.isdisjoint(path.parents)
                yield from self.table_file(path, name, optional=in_folder and not needs_every_table)
            elif suffix in JSON_LINES:
                yield from self.records(self.json_lines(path, name), name)
            elif suffix == ".json":
                yield from self.records(self.json(path, name), name)
            else:
                yield Document(decoded(path, self.encoding), Source(name, 1), is_file=True)


def _is_partitioned(path: Path) -> bool:
    return path.suffix.lower() in PARQUET and path.is_dir()


def _files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path] if _is_partitioned(path) else files_in(path, suffixes)


def _note_unread(paths: list[Path], read: set[Path]) -> None:
    """A folder of source code would otherwise be studied by its README alone, with no sign of it."""
    named = dict.fromkeys(match for path in paths for match in matching(path))
    for folder in named:
        if not folder.is_dir() or _is_partitioned(folder) or any(parent in named for parent in folder.parents):
            continue
        visible = (entry for entry in sorted(folder.rglob("*")) if not is_hidden(entry.relative_to(folder)))
        unread = [entry for entry in visible if entry not in read and entry not in named]
        for link in (entry for entry in unread if entry.is_symlink() and entry.is_dir()):
            console.print(f"{link} is a link to a folder, so it is left out. To read it, name it too.")
        if endings := Counter(entry.suffix for entry in unread if entry.is_file()).most_common(MOST_ENDINGS):
            counts = ", ".join(f"{n_files:,} {ending or 'with no ending'}" for ending, n_files in endings)
            pattern = folder / "**" / f"*{endings[0][0]}"
            console.print(f'Files left out of {folder}: {counts}. To read some, give a pattern such as "{pattern}".')


def has_columns(texts: Texts) -> bool:
    """False only for strings, chats and files of plain text."""
    if paths := paths_in(texts):
        files = (file for path in paths for file in _files(path, (*PROSE, *JSON_LINES, *TABLES)))
        return any(file.suffix.lower() in WITH_COLUMNS for file in files)
    items = texts if isinstance(texts, list | tuple) else [texts]
    return not all(isinstance(item, str) for item in items)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name, with only as many of its folders as tell it from the others: reports are sent to people."""
    parts = [Path(os.path.abspath(path)).parts[1:] for path in paths]  # noqa: PTH100  (links keep their names)
    uses = Counter(tail[-depth:] for tail in set(parts) for depth in range(1, len(tail) + 1))
    names = []
    for whole in parts:
        tails = (whole[-depth:] for depth in range(1, len(whole)))
        shortest = next((tail for tail in tails if uses[tail] == 1), whole)
        names.append("/".join(shortest).encode(errors="replace").decode())
    return names


def _is_path(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if item.strip("./") and os.path.lexists(item):
        return True
    is_one_word = item.split() == [item]
    if ANY_NAME.search(item):  # "my books/*.txt" is a pattern, and "rm -r build/*" is text
        return is_one_word or os.path.isdir(os.path.dirname(item.partition("*")[0]))  # noqa: PTH112, PTH120
    return is_one_word and item.lower().endswith((*PROSE, *WITH_COLUMNS, *COMPRESSED))


def paths_in(texts: Texts) -> list[Path]:
    """The files and folders that `texts` names. It reads no iterator.

    Strings are paths only if all of them are, as from `glob`: one line of a corpus must not get a local file read.
    """
    items = texts if isinstance(texts, list | tuple) else [texts]
    all_paths = all(map(_is_path, items))
    return [Path(item) for item in items if isinstance(item, os.PathLike) or (all_paths and isinstance(item, str))]


def _check_not_mostly_paths(items: Sequence[object]) -> None:
    """One missing file among many would otherwise get all their names studied as text."""
    head = items[:PROBED_ROWS]
    if 2 * sum(isinstance(item, str) and _is_path(item) for item in head) > len(head):
        number = next(number for number, item in enumerate(items) if not _is_path(item))
        raise InputError(
            f"most of the texts are paths, but text {number}, {str(items[number])[:80]!r}, is no file or folder. "
            "Correct it. To mix files with strings, give each file as a Path."
        )


def _listed_if_paths[T](items: Iterator[T]) -> Iterable[T]:
    """A list if they all are, as from `iglob`. Otherwise they stay a stream."""
    seen = []
    for item in items:
        seen.append(item)
        if not _is_path(item):
            return chain(seen, items)
    return seen


def documents(
    texts: Texts, encoding: str = "utf-8", column: Hashable | None = None, by: Hashable | None = None
) -> Iterator[Document]:
    """Each file of plain text, each row or record that is not empty, and each string or chat."""
    reader = _Reader(encoding, column, by)
    if _is_dataframe(texts):
        return reader.table([texts.reset_index(drop=True)], "", "row")  # type: ignore[union-attr]
    if isinstance(texts, Mapping) and not any(isinstance(v, str) or is_messages(v) for v in texts.values()):
        raise InputError(
            f"texts is a mapping of {', '.join(map(repr, islice(texts, 5)))}, but holds no text or chat. "
            'Give one split of a dataset, a DataFrame, or {"messages": [...]}.'
        )
    one_chat = isinstance(texts, list | tuple) and column is None and is_messages(texts)
    if one_chat or isinstance(texts, str | os.PathLike | Mapping):
        texts = [texts]  # type: ignore[list-item]
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise InputError(f"texts must be strings, chats, paths or a table, not {type(texts).__name__}.")
    if isinstance(texts, Iterator):
        texts = _listed_if_paths(texts)
    if isinstance(texts, list | tuple) and texts and len(paths := paths_in(texts)) == len(texts):
        return reader.files(paths)
    if isinstance(texts, list | tuple):
        _check_not_mostly_paths(texts)
    items = (None if not isinstance(item, str | Mapping) and is_missing(item) else item for item in texts)
    sources = (Source("", number, "text") for number in count())
    return reader.records(zip(items, sources), "the text")
