"""A first look at a table to learn from: its kinds, its spellings, its people, and the rows that only sum others."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fewbits.density.calibration import Split, held_out_sizes, split_by_hash
from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.cells import Cells, Name, Spelling
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.identifiers import people_of
from fewbits.density.tables.data.kinds import CATEGORIES, LEFT_OUT, NUMBERS, kinds_of
from fewbits.density.tables.data.numbers import Numbers
from fewbits.io.tabular.names import places_of
from fewbits.runtime.errors import InputError

MIN_ROWS = 10
MAX_PERSON_SHARE = 0.05  # of the rows, for a split by person
TOTAL = re.compile(r"(?i)(grand |sub ?-?)?(totals?|totale|sum|summe|gesamt|average|mean)\s*:?")


class Survey:
    """`frame` is the table less its `totals` rows, and `rows` says where each of its rows was."""

    def __init__(self, frame: pd.DataFrame, kinds: Mapping[Name, str], spelling: Spelling) -> None:
        if len(frame) < MIN_ROWS:
            raise InputError(f"the table has {len(frame)} rows, and at least {MIN_ROWS} are needed.")
        names = list(frame.columns)
        places_of([name for name in names if str(name).strip()], names)
        self.given = dict(zip(places_of(kinds, names), kinds.values()))
        self.spelling = spelling
        self._look_at(frame)
        self.totals = self._find_totals()
        self.rows = np.setdiff1d(np.arange(len(frame)), list(self.totals))
        if self.totals:
            self._look_at(frame.iloc[self.rows])
        if all(kind in LEFT_OUT for kind in self.kinds):
            raise InputError("every column is an identifier, free text or empty. Give some another kind with --kinds.")

        # A column that the user leaves out can still say which rows are one person's.
        identifiers = [
            cells
            for cells, kind in zip(self.cells, self.kinds)
            if kind == "identifier" or (kind in LEFT_OUT and kinds_of([cells], spelling, {}) == ["identifier"])
        ]
        self.people = people_of(identifiers, len(self.frame))
        self.numbers: dict[int, tuple[Numbers, np.ndarray]] = {}
        for position, (cells, kind) in enumerate(zip(self.cells, self.kinds)):
            if kind in NUMBERS:
                column = Numbers.spelled_like(cells, kind, spelling)
                values = column.read(cells, spelling)
                if np.isnan(values).all():
                    raise InputError(f"no cell of the column {cells.name!r} can be read as {kind}. Change --kinds.")
                self.numbers[position] = column, values

    def _look_at(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.cells = [Cells(column, self.spelling.missing) for _, column in frame.items()]
        texts = [cells for cells in self.cells if not cells.is_number and not cells.is_date]
        self.spelling.learn(cells for cells in texts if cells.share(cells.maybe_numeric) > 0.9)
        self.kinds = kinds_of(self.cells, self.spelling, self.given)

    def _find_totals(self) -> dict[int, int]:
        """Maps each such row to the column that gives it away.

        It has a label such as Total and no other words; or it is the last, and holds the sums of the columns above.
        """
        n_rows, lenient = len(self.frame), self.spelling.lenient()
        amounts = [c for c, kind in enumerate(self.kinds) if kind in ("integer", "real")]
        labels = np.full(n_rows, -1)
        n_words = np.zeros(n_rows, int)
        for c, cells in enumerate(self.cells):
            is_label = np.zeros(n_rows, bool)
            if not cells.is_number and not cells.is_date:
                is_label = cells.by_row(cells.texts.str.fullmatch(TOTAL.pattern).to_numpy(bool)) == 1
                labels[is_label & (labels < 0)] = c
            n_words += (c not in amounts) & (cells.by_row(cells.blank) == 0) & ~is_label
        has_other_words = np.mean(n_words[labels < 0] > 1) > 0.5 if np.any(labels < 0) else False
        rows = np.flatnonzero((labels >= 0) & (n_words == 0) & bool(amounts))
        totals = {int(row): int(labels[row]) for row in rows if has_other_words or row >= n_rows - 3 >= len(rows) * 20}

        sums = []
        for c in amounts:
            numbers = self.cells[c].by_row(lenient.numbers(self.cells[c]))
            above = np.delete(numbers, [*totals, n_rows - 1])
            if np.sum(above > 0) >= 5 and not np.any(above < 0) and np.isclose(numbers[-1], np.nansum(above), 1e-3, 0):
                sums.append(c)
        if sums:
            totals[n_rows - 1] = int(labels[-1]) if labels[-1] >= 0 else sums[0]
        elif amounts and labels[-1] >= 0 and n_words[-1] == 0 and np.sum(labels >= 0) == 1:
            totals[n_rows - 1] = int(labels[-1])
        return totals

    def hashes(self) -> np.ndarray:
        """Of each row's modelled cells, however the file spells them."""
        columns = {position: values for position, (_, values) in self.numbers.items()}
        for position, (cells, kind) in enumerate(zip(self.cells, self.kinds)):
            if kind in CATEGORIES:
                hashes = pd.util.hash_array(cells.texts.str.casefold().to_numpy(object))
                columns[position] = cells.by_row(hashes.astype(float))
        return pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()

    def split(self, seed: int) -> Split:
        """A person's rows stay together. Otherwise validation would reward a network for remembering people."""
        hashes, groups = self.hashes(), np.arange(len(self.frame))
        for person in self.people:
            _, codes, counts = np.unique(person, return_inverse=True, return_counts=True)
            if counts.max() <= MAX_PERSON_SHARE * len(person) and len(counts) <= groups.max():
                groups = codes
        group_hashes = np.zeros(groups.max() + 1, np.uint64)
        np.add.at(group_hashes, groups, hashes)
        n_valid, n_calibration = held_out_sizes(len(group_hashes))
        split = split_by_hash(group_hashes, seed, n_valid, max(n_calibration, min(len(group_hashes) // 5, 20)))
        return Split(*(np.flatnonzero(np.isin(groups, part)) for part in (split.train, split.valid, split.calibration)))

    def fit_columns(self, rows: np.ndarray) -> tuple[list[Column], np.ndarray]:
        """The modelled columns, fitted on these rows alone; and the values of all the rows."""
        columns: list[Column] = []
        table = []
        for position, (cells, kind) in enumerate(zip(self.cells, self.kinds)):
            if kind in CATEGORIES:
                columns.append(Categories.fit(cells, kind, rows, self.people))
                table.append(columns[-1].read(cells, self.spelling))
            elif kind in NUMBERS:
                column, values = self.numbers[position]
                used = rows if np.isfinite(values[rows]).any() else slice(None)
                columns.append(column.fitted(values[used], self.people[:, used]))
                table.append(values)
        return columns, np.stack(table, axis=1)
