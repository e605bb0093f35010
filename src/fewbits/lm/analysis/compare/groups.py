"""The documents to compare, and the group that each is in."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fewbits.io.texts.chats import Chat
from fewbits.io.texts.documents import (
    Document,
    Source,
    Texts,
    documents,
    has_columns,
    is_missing,
    paths_in,
    short_names,
)
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.models.tokenizers import Tokenizer
from fewbits.runtime.errors import InputError

LEAST_DOCUMENTS = 10  # with fewer on each side, no difference could be significant among thousands of features
MOST_GROUPS, MOST_NAMED = 1000, 5
LETTERS, LONGEST_WORD = re.compile("[A-Za-z\u00c0-\u052f]+"), 20  # Latin, Greek and Cyrillic
SHORTEST_COPY = 60  # characters: two people may well give the same shorter answer
BLANK_LINES = re.compile(r"(\n\s*\n)")


def _named(groups: list[Hashable]) -> str:
    return ", ".join(map(repr, groups[:MOST_NAMED])) + (", ..." if len(groups) > MOST_NAMED else "")


def _side_names(sides: tuple[Texts, Texts]) -> list[str]:
    paths = [paths_in(side) for side in sides]
    names = ["texts", "other_texts"]
    single = [number for number in range(2) if len(paths[number]) == 1]
    for number, name in zip(single, short_names([paths[number][0] for number in single])):
        names[number] = name
    return names if names[0] != names[1] else ["texts", "other_texts"]


def _group(cell: object) -> Hashable | None:
    if isinstance(cell, str):
        return cell.strip() or None
    if is_missing(cell):
        return None
    return cell if isinstance(cell, Hashable) else str(cell)


@dataclass
class GroupReader:
    """`notes` tell the user what was assumed or left out."""

    tokenizer: Tokenizer
    column: Hashable | None
    encoding: str
    notes: list[str] = field(default_factory=list)

    def read(self, texts: Texts, other_texts: Texts | None, by: Hashable | None, context: int) -> "GroupedCorpus":
        if (other_texts is None) == (by is None):
            raise InputError("give either two bodies of text, or one table and the column to group it --by.")
        members = self._one_table(texts, by) if other_texts is None else self._two_sides((texts, other_texts))
        return GroupedCorpus(members, self.tokenizer, context, self.notes)

    def _independent(self, members: Iterable[Document], name: str) -> list[Document]:
        """Without blank documents, or copies within a group, which the tests would count as further evidence."""
        kept, seen, n_copies = [], set(), 0
        for member in members:
            if isinstance(member.content, Chat):
                text = repr(member.content)
            else:
                text = member.text()
                member = replace(member, content=[text])  # a file yields its text only once
            if (member.group, text.strip()) in seen:
                n_copies += 1
            elif text.strip():
                kept.append(member)
                if len(text) >= SHORTEST_COPY:
                    seen.add((member.group, text.strip()))
        if n_copies:
            self.notes.append(
                f"{n_copies:,} documents of {name} are copies of others in their group, and are left out."
            )
        return kept

    def _parts(self, file: Document) -> Iterator[Document]:
        """A lone file's chats, or its paragraphs or, if it has hardly any, its lines."""
        text, template = file.text(), self.tokenizer.template
        if template and template.rendered(text):
            parts, unit = template.conversations(text), "chat"
        else:
            parts, unit = BLANK_LINES.split(text), "paragraph"
            if len(parts[::2]) < LEAST_DOCUMENTS:
                parts, unit = text.splitlines(keepends=True), "line"
        self.notes.append(f"{file.source.file} is one file, so each {unit} of it is taken for a document.")
        line = 1
        for part in parts:
            if part.strip():
                yield Document([part if unit == "chat" else part.rstrip()], Source(file.source.file, line))
            line += part.count("\n")

    def _two_sides(self, sides: tuple[Texts, Texts]) -> list[Document]:
        grouped = []
        tabular = [self.column is not None and has_columns(side) for side in sides]
        for side, name, is_table in zip(sides, _side_names(sides), tabular):
            column = self.column if is_table or not any(tabular) else None  # a table may be compared with prose
            members = list(documents(side, self.encoding, column))
            if len(members) == 1 and members[0].is_file:
                members = list(self._parts(members[0]))
            members = self._independent(members, name)
            if len(members) < LEAST_DOCUMENTS:
                raise InputError(
                    f"{name} has {len(members)} documents, blanks and copies aside, but each side needs at least "
                    f"{LEAST_DOCUMENTS}. Give more, or one file, whose paragraphs are then the documents."
                )
            grouped += [replace(member, group=name) for member in members]
        return grouped

    def _one_table(self, table: Texts, by: Hashable) -> list[Document]:
        rows = [replace(row, group=_group(row.group)) for row in documents(table, self.encoding, self.column, by)]
        rows = self._independent(rows, "the table")
        sizes = Counter(row.group for row in rows)
        if n_ungrouped := sizes.pop(None, 0):
            self.notes.append(f"{n_ungrouped:,} documents have no {by!r}, and are left out.")
        small = [group for group, size in sizes.items() if size < LEAST_DOCUMENTS]
        if not 2 <= len(sizes) - len(small) <= MOST_GROUPS:
            counts = ", ".join(f"{group!r} has {size:,}" for group, size in sizes.most_common(MOST_NAMED))
            raise InputError(
                f"{by!r} must make from 2 to {MOST_GROUPS:,} groups of at least {LEAST_DOCUMENTS} documents, "
                f"but makes {len(sizes) - len(small):,} ({counts or 'it is empty'}). Give more rows, or another --by."
            )
        if small:
            self.notes.append(f"Groups of under {LEAST_DOCUMENTS} documents are left out: {_named(small)}.")
        return [row for row in rows if sizes[row.group] >= LEAST_DOCUMENTS]


class GroupedCorpus:
    """Document d is tokens starts[d] to starts[d + 1], and is in the group names[groups[d]]. None is blank."""

    def __init__(self, members: list[Document], tokenizer: Tokenizer, context: int, notes: list[str]) -> None:
        self.notes = notes
        self.corpus = Corpus.of_documents(tokenizer, members, context)
        numbers, firsts = np.unique(self.corpus.document_of(self.corpus.starts[:-1]), return_index=True)
        self.starts = np.append(self.corpus.starts[firsts], len(self.corpus.ids))
        self.lengths = np.diff(self.starts)
        places: dict[object, int] = {}
        self.groups = np.array([places.setdefault(members[number].group, len(places)) for number in numbers.tolist()])
        self.names = list(places)

    def word(self, token: int) -> str:
        """The whole word that a token is part of, in scripts that have spaces between them."""
        corpus, document = self.corpus, self.starts.searchsorted(token, "right") - 1
        (piece,), (_, last) = corpus.whole_characters(token, token + 1)
        end = corpus.ends[last - 1]
        start = end - len(piece)
        lowest = corpus.ends[self.starts[document] - 1] if document else 0
        highest = corpus.ends[self.starts[document + 1] - 1]
        before = LETTERS.match(corpus.text[max(lowest, start - LONGEST_WORD) : start][::-1])
        after = LETTERS.match(corpus.text[end : min(highest, end + LONGEST_WORD)])
        if before and LETTERS.match(piece):
            piece = before[0][::-1] + piece
        if after and LETTERS.match(piece[-1:]):
            piece += after[0]
        return piece.strip() or ascii(piece)

    def document_of(self, tokens: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(tokens, "right") - 1
