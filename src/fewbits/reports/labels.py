"""The user's names for a run's features, in labels.csv.

Each row says which dictionary it was written for. Rows of other dictionaries stay in the file and are not shown.
A row that was added by hand says nothing, and is for the dictionary that the folder holds.
"""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits.dictionary.base import Dictionary
from fewbits.io.decoding import lines
from fewbits.io.model_files import digest
from fewbits.io.outputs import begins_with, claim, write_text
from fewbits.io.tabular.cells import inert
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

LABELS, SCRIPT = "labels.csv", "labels.js"
COLUMNS = ["feature", "label", "dictionary"]
LONGEST_LABEL = 1000
DICTIONARY_NAME = re.compile("d[0-9a-f]{12}")  # the letter keeps a spreadsheet from taking the digest for a number
UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class NotLabels(InputError):
    """The table is of something else."""


def script(function: str, *arguments: object) -> str:
    """A page that is opened from disk may load scripts, but may not fetch JSON."""
    return f"{function}({','.join(json.dumps(value, separators=(',', ':')) for value in arguments)});\n"


def write_script(folder: Path, dictionary: str, texts: Mapping[int, str]) -> None:
    """The copy that the pages load."""
    write_text(folder / SCRIPT, script("labelled", dictionary, dict(texts)))


def _column_names(header: list[str], path: Path) -> list[str]:
    """With ours in their plain spelling."""
    names = [name.strip().lower() if name.strip().lower() in COLUMNS else name for name in header]
    if names.count("feature") != 1 or names.count("label") != 1 or names.count("dictionary") > 1:
        raise NotLabels(
            f"{path} needs one column named feature and one named label, not {header}. "
            "Name them in its first line, or move it if it holds something else."
        )
    return names


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line number and its cells, but for blank lines."""
    header = next(filter(str.strip, lines(path)), "")
    separator = max(",;\t", key=header.count)
    reader = csv.reader(lines(path), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}, is not CSV ({error}). Check its quotation marks.") from error


def _read_edited(path: Path) -> "pd.DataFrame":
    """A run's file, by line. People add to it by hand, so unlike any other table's its rows may stop early."""
    import pandas as pd

    records = _records(path) if path.exists() else iter([])
    _, header = next(records, (1, COLUMNS))
    names = _column_names(header, path)
    n_named = len(names)
    names += [] if "dictionary" in names else ["dictionary"]
    rows = {}
    for line, cells in records:
        rows[line] = (cells + [""] * len(names))[: len(names)]
        dictionary = rows[line][names.index("dictionary")].strip()
        if "".join(cells[n_named:]).strip() or (dictionary and not DICTIONARY_NAME.fullmatch(dictionary)):
            raise InputError(
                f"{path}, line {line}, has more than a label. Put quotation marks round a label that holds a comma, "
                "and leave the column named dictionary empty."
            )
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=f"{path}, line"), names, "string")


def _as_typed(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if inert(cell[1:]) == cell else cell


def _as_cell(feature: int, text: object) -> str:
    if not isinstance(text, str) or len(text) > LONGEST_LABEL or UNSTORABLE.search(text):
        raise InputError(f"the label of feature {feature} must be text of at most {LONGEST_LABEL:,} characters.")
    return inert(" ".join(text.split()))


class Labels(Mapping[int, str]):
    """Those of one dictionary. The file is read again whenever it has changed."""

    def __init__(self, folder: Path, dictionary: Dictionary) -> None:
        self.path, self._atoms = folder / LABELS, dictionary.components_
        self._texts: dict[int, str] = {}
        self._version: tuple[int, ...] = ()

    @cached_property
    def dictionary(self) -> str:
        """A name for the weights."""
        return "d" + digest(None, {"atoms": self._atoms})[:12]

    def _current(self) -> dict[int, str]:
        if not self.path.exists():
            return {}
        status = self.path.stat()
        if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._version:
            self._texts = self._parsed(_read_edited(self.path))
            self._version = version
        return self._texts

    def __getitem__(self, feature: int) -> str:
        return self._current()[feature]

    def __iter__(self) -> Iterator[int]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def _is_ours(self, table: "pd.DataFrame") -> "pd.Series":
        return table["dictionary"].str.strip().isin(["", self.dictionary])

    def _features(self, table: "pd.DataFrame") -> dict[int, int]:
        """By line, for this dictionary's rows."""
        features, n_features = {}, len(self._atoms)
        cells = table["feature"][self._is_ours(table)]
        for line, cell in zip(cells.index.tolist(), cells.tolist()):
            digits = cell.strip().removeprefix("#").removesuffix(".0")
            if not digits.isdecimal() or len(digits) > 18 or int(digits) >= n_features:
                raise InputError(
                    f"{table.index.name} {line}: there is no feature {cell[:40]!r}. They are 0 to {n_features - 1}."
                )
            features[line] = int(digits)
        return features

    def _parsed(self, table: "pd.DataFrame") -> dict[int, str]:
        texts: dict[int, str] = {}
        cells = table["label"].to_dict()
        for line, feature in self._features(table).items():
            text = _as_typed(cells[line].strip())
            if text and texts.setdefault(feature, text) != text:
                raise InputError(
                    f"{table.index.name} {line}: feature {feature} has another label above. Keep one of them."
                )
        return texts

    def hidden_note(self) -> str:
        """Empty if no label is hidden."""
        n_hidden = int((~self._is_ours(_read_edited(self.path))).sum()) if self.path.exists() else 0
        note = f"{n_hidden:,} of the labels in {self.path} are for another dictionary, so they are kept but not shown."
        return note if n_hidden else ""

    def read_from(self, path: Path, encoding: str) -> dict[int, str]:
        """The labels in another file, which must not all have been written for another dictionary."""
        from fewbits.io.tabular.tables import TableFile

        table = TableFile(path, encoding).whole().astype("string").fillna("")
        table.columns = _column_names(list(table.columns), path)
        if "dictionary" not in table:
            table["dictionary"] = ""
        if not self._is_ours(table).all():  # then an unmarked row could be for either
            table = table[table["dictionary"].str.strip() == self.dictionary]
        if table.empty:
            raise InputError(
                f"{path} labels another dictionary, whose features have other meanings. "
                "If you are sure that they are the same, delete its column named dictionary."
            )
        return self._parsed(table)

    def _write(self, table: "pd.DataFrame") -> None:
        """Rows that were added by hand are marked as this dictionary's."""
        from fewbits.io.tabular.tables import write_table

        table.loc[self._is_ours(table), "dictionary"] = self.dictionary
        has_content = (table.drop(columns=["feature", "dictionary"]) != "").any(axis=1)
        write_table(self.path, [table[has_content]])

    def mark(self) -> None:
        """Before the folder gets another dictionary, which rows that were added by hand would otherwise pass to."""
        with claim(self.path, overwrite=True):
            table = _read_edited(self.path)
            if (table["dictionary"].str.strip() == "").any():
                self._write(table)

    def update(self, texts: Mapping[int, str]) -> None:
        """Set these labels, or remove the empty ones."""
        import pandas as pd

        cells = {feature: _as_cell(feature, text) for feature, text in texts.items()}
        with claim(self.path, overwrite=True):
            table = _read_edited(self.path)
            features = self._features(table)
            changed = [line for line, feature in features.items() if feature in cells]
            table.loc[changed, "label"] = [cells[features[line]] for line in changed]
            self._parsed(table)  # raises before anything is written
            present = set(features.values())
            added = [feature for feature in cells if feature not in present]
            rows = pd.DataFrame("", range(len(added)), table.columns, "string")
            rows["feature"] = list(map(str, added))
            rows["label"] = [cells[feature] for feature in added]
            self._write(pd.concat([table, rows], ignore_index=True))
            self.update_pages()

    def update_pages(self) -> None:
        path = self.path.with_name(SCRIPT)
        if not path.is_file() or not begins_with(path, b"labelled("):  # the pages of earlier releases load none
            return
        if path.read_text("utf-8") != script("labelled", self.dictionary, self._current()):  # it may be read-only
            write_script(path.parent, self.dictionary, self._current())
