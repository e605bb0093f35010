"""The user's names for a run's features, in labels.csv.

Each row says which dictionary it was written for. Rows of other dictionaries stay in the file and are not shown.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits.io.outputs import claim, write_text
from fewbits.io.tabular.cells import inert
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

LABELS, SCRIPT = "labels.csv", "labels.js"
COLUMNS = ["feature", "label", "dictionary"]
LONGEST_LABEL = 1000


def _read_table(path: Path, encoding: str = "utf-8") -> "pd.DataFrame":
    """Text cells, with our columns under their plain names. The index is the line."""
    from fewbits.io.tabular.tables import TableFile

    table = TableFile(path, encoding).whole().astype("string").fillna("")
    table = table.rename(columns=lambda name: name.strip().lower() if name.strip().lower() in COLUMNS else name)
    if not {"feature", "label"} <= set(table.columns) or table.columns.has_duplicates:
        raise InputError(f"{path} needs one column named feature and one named label, not {list(table.columns)}.")
    return table if "dictionary" in table else table.assign(dictionary="")


def _as_typed(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if inert(cell[1:]) == cell else cell


def write_script(folder: Path, dictionary: str, texts: Mapping[int, str]) -> None:
    """The copy that the pages load."""
    write_text(folder / SCRIPT, f"labelled({json.dumps(dictionary)},{json.dumps(dict(texts))});\n")


class Labels(Mapping[int, str]):
    """`dictionary` names the weights. The file is read again whenever it has changed."""

    def __init__(self, folder: Path, dictionary: str, n_features: int) -> None:
        self.path, self.dictionary, self.n_features = folder / LABELS, dictionary, n_features
        self._cached: tuple[bytes, dict[int, str]] = b"", {}

    def _content(self) -> bytes:
        """Empty if there are no rows."""
        content = self.path.read_bytes() if self.path.exists() else b""
        return content if len(content.strip().splitlines()) > 1 else b""

    def _current(self) -> dict[int, str]:
        if (content := self._content()) != self._cached[0]:
            table = _read_table(self.path) if content else None
            texts = {} if table is None else self._parsed(table[self._is_ours(table)])
            self._cached = content, {feature: text for feature, text in texts.items() if text}
        return self._cached[1]

    def __getitem__(self, feature: int) -> str:
        return self._current()[feature]

    def __iter__(self) -> Iterator[int]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def _is_ours(self, table: "pd.DataFrame") -> "pd.Series":
        return table["dictionary"].str.strip().isin(["", self.dictionary])

    def _feature(self, cell: str, place: str) -> int:
        digits = cell.strip().removeprefix("#").removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 18 or int(digits) >= self.n_features:
            raise InputError(f"{place}: there is no feature {cell[:40]!r}. They are 0 to {self.n_features - 1}.")
        return int(digits)

    def _parsed(self, table: "pd.DataFrame") -> dict[int, str]:
        texts: dict[int, str] = {}
        for line, cell, label in zip(table.index, table["feature"], table["label"]):
            place, text = f"{table.index.name} {line}", _as_typed(label.strip())
            if texts.setdefault(feature := self._feature(cell, place), text) != text:
                raise InputError(f"{place}: feature {feature} has another label above. Keep one of them.")
        return texts

    def read_from(self, path: Path, encoding: str) -> dict[int, str]:
        """The labels in another file, which must not all have been written for another dictionary."""
        table = _read_table(path, encoding)
        marks = table["dictionary"].str.strip()
        if not self._is_ours(table).all():  # then an unmarked row could be for either
            table = table[marks == self.dictionary]
        if table.empty:
            raise InputError(
                f"{path} labels another dictionary, whose features have other meanings. "
                "If you are sure that they are the same, delete its column named dictionary."
            )
        return {feature: text for feature, text in self._parsed(table).items() if text}

    def update(self, texts: Mapping[int, str]) -> None:
        """Set these labels, or remove the empty ones. Rows that were added by hand are marked as this dictionary's."""
        import pandas as pd

        from fewbits.io.tabular.tables import write_table

        for feature, text in texts.items():
            if not isinstance(text, str) or len(text) > LONGEST_LABEL:
                raise InputError(f"the label of feature {feature} must be text of at most {LONGEST_LABEL} characters.")
        with claim(self.path, overwrite=True):
            table = _read_table(self.path) if self._content() else pd.DataFrame(columns=COLUMNS, dtype="string")
            ours = self._is_ours(table)
            is_changed = bool(texts) or (table["dictionary"][ours] != self.dictionary).any()
            table.loc[ours, "dictionary"] = self.dictionary
            features = {
                line: self._feature(cell, f"{self.path}, line {line}") for line, cell in table["feature"][ours].items()
            }
            cells = {feature: inert(" ".join(text.split())) for feature, text in texts.items()}
            changed = [line for line, feature in features.items() if feature in cells]
            table.loc[changed, "label"] = [cells[features[line]] for line in changed]
            present = set(features.values())
            added = [(str(feature), cell, self.dictionary) for feature, cell in cells.items() if feature not in present]
            table = pd.concat([table, pd.DataFrame(added, columns=COLUMNS)], ignore_index=True).fillna("")
            has_content = (table.drop(columns=["feature", "dictionary"]) != "").any(axis=1)
            if is_changed:
                write_table(self.path, [table[has_content]])
            script = self.path.with_name(SCRIPT)
            if script.is_file() and script.read_bytes().startswith(b"labelled("):  # older pages read none
                write_script(self.path.parent, self.dictionary, self)
