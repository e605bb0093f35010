"""The documents to compare, and the group that each is in."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fewbits.io.documents import Document, Source, Texts, documents, has_columns, is_missing, paths_in, short_names
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.models.tokenizers import Tokenizer
from fewbits.runtime.errors import InputError

LEAST_DOCUMENTS = 10  # with fewer on each side, no difference could be significant among thousands of features
MOST_GROUPS, MOST_NAMED = 1000, 5
PARAGRAPH, LINE = re.compile(r"(?:.*\S.*(?:\n|$))+"), re.compile(r".*\S.*")


def _named(groups: list[Hashable]) -> str:
    return ", ".join(map(repr, groups[:MOST_NAMED])) + (", ..." if len(groups) > MOST_NAMED else "")


def _parts(file: Document, notes: list[str]) -> Iterator[Document]:
    """A lone file's paragraphs or, if it has hardly any, its lines."""
    text = file.text()
    parts, unit = list(PARAGRAPH.finditer(text)), "paragraph"
    if len(parts) < LEAST_DOCUMENTS:
        parts, unit = list(LINE.finditer(text)), "line"
    notes.append(f"{file.source.file} is one file, so each {unit} of it is taken for a document.")
    line, counted = 1, 0
    for part in parts:
        line += text.count("\n", counted, part.start())
        counted = part.start()
        yield Document([part[0].rstrip()], Source(file.source.file, line))


def _side_names(sides: tuple[Texts, Texts]) -> list[str]:
    paths = [paths_in(side) for side in sides]
    names = ["texts", "other_texts"]
    single = [number for number in range(2) if len(paths[number]) == 1]
    for number, name in zip(single, short_names([paths[number][0] for number in single])):
        names[number] = name
    return names if names[0] != names[1] else ["texts", "other_texts"]


def _of_two_sides(
    sides: tuple[Texts, Texts], column: Hashable | None, encoding: str, notes: list[str]
) -> list[Document]:
    grouped, tabular = [], [column is not None and has_columns(side) for side in sides]
    for side, name, is_table in zip(sides, _side_names(sides), tabular):
        members = list(documents(side, encoding, column if is_table or not any(tabular) else None))
        if len(members) == 1 and members[0].is_file:
            members = list(_parts(members[0], notes))
        if len(members) < LEAST_DOCUMENTS:
            raise InputError(
                f"{name} has {len(members)} documents, but each side needs at least {LEAST_DOCUMENTS}: a difference is "
                "tested across documents. Give more, or one file, whose paragraphs are then the documents."
            )
        grouped += [replace(member, group=name) for member in members]
    return grouped


def _group(cell: object) -> Hashable | None:
    if isinstance(cell, str):
        return cell.strip() or None
    if is_missing(cell):
        return None
    return cell if isinstance(cell, Hashable) else str(cell)


def _of_one_table(
    table: Texts, column: Hashable | None, by: Hashable, encoding: str, notes: list[str]
) -> list[Document]:
    rows = [replace(row, group=_group(row.group)) for row in documents(table, encoding, column, by)]
    sizes = Counter(row.group for row in rows)
    if n_ungrouped := sizes.pop(None, 0):
        notes.append(f"{n_ungrouped:,} documents have no {by!r}, and are left out.")
    small = [group for group, size in sizes.items() if size < LEAST_DOCUMENTS]
    if not 2 <= len(sizes) - len(small) <= MOST_GROUPS:
        counts = ", ".join(f"{group!r} has {size:,}" for group, size in sizes.most_common(MOST_NAMED))
        raise InputError(
            f"the column {by!r} must make from 2 to {MOST_GROUPS:,} groups of at least {LEAST_DOCUMENTS} documents, "
            f"but makes {len(sizes) - len(small):,} ({counts or 'it is empty'}). Give more rows, or another --by."
        )
    if small:
        notes.append(f"Groups of under {LEAST_DOCUMENTS} documents are left out: {_named(small)}.")
    return [row for row in rows if sizes[row.group] >= LEAST_DOCUMENTS]


@dataclass
class GroupedDocuments:
    """`notes` tell the user what was assumed or left out."""

    documents: list[Document]
    notes: list[str]

    @classmethod
    def read(
        cls, texts: Texts, other_texts: Texts | None, column: Hashable | None, by: Hashable | None, encoding: str
    ) -> "GroupedDocuments":
        notes: list[str] = []
        if other_texts is not None and by is None:
            return cls(_of_two_sides((texts, other_texts), column, encoding, notes), notes)
        if other_texts is None and by is not None:
            return cls(_of_one_table(texts, column, by, encoding, notes), notes)
        raise InputError("give either two bodies of text, or one table and the column to group it --by.")


class GroupedCorpus:
    """The documents that have any tokens. Document d is tokens starts[d] to starts[d + 1], and is in names[groups[d]]."""

    def __init__(self, grouped: GroupedDocuments, tokenizer: Tokenizer, context: int) -> None:
        self.corpus = Corpus.of_documents(tokenizer, grouped.documents, context)
        numbers, firsts = np.unique(self.corpus.document_of(self.corpus.starts[:-1]), return_index=True)
        self.starts = np.append(self.corpus.starts[firsts], len(self.corpus.ids))
        self.lengths = np.diff(self.starts)
        self.names = list(dict.fromkeys(document.group for document in grouped.documents))
        places = {name: place for place, name in enumerate(self.names)}
        self.groups = np.array([places[grouped.documents[number].group] for number in numbers.tolist()], np.int64)
        sizes = np.bincount(self.groups, minlength=len(self.names))
        if sizes.min() < LEAST_DOCUMENTS:
            raise InputError(
                f"{self.names[sizes.argmin()]!r} has only {sizes.min()} documents that are not blank, but a group "
                f"needs {LEAST_DOCUMENTS}. Give more, or leave it out."
            )

    def document_of(self, tokens: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(tokens, "right") - 1
