"""score, impute, complete and sample with a TableModel. Files go through a block at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fewbits.density.tables.frames import Sheet
from fewbits.density.tables.model import TableModel
from fewbits.density.tables.spelling import inert
from fewbits.estimator import seed_from
from fewbits.io.arrays import PARQUET
from fewbits.io.tables import TableFile, write_table
from fewbits.runtime.errors import check_count
from fewbits.runtime.threads import blocks

DRAWN_ROWS = 2**16


def _is_csv(out: Path) -> bool:
    return out.suffix.lower() not in PARQUET


def _rewrite(model: TableModel, data: Path, out: Path, work: Callable[[Sheet], Iterator[pd.DataFrame]]) -> None:
    file, spelling = TableFile(data, model.encoding), model.spelling()
    write_table(out, (own for block in file for own in work(model.sheet(block, spelling))), file.separator)


def _beside(frame: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """The user's columns keep their names."""

    def unused(name: str) -> str:
        return unused(f"{name}_new") if name in frame.columns else name

    return pd.concat([frame, added.rename(columns=unused)], axis=1)


def score(model: TableModel, data: Path, out: Path, surprise: bool, explain: bool) -> None:
    totals = np.zeros(3)

    def spelled(column: pd.Series, decimal: str) -> pd.Series:
        if column.dtype.kind != "f":
            return column.map(inert, na_action="ignore")
        return column.map(lambda value: f"{value:.8g}".replace(".", decimal), na_action="ignore")

    def work(sheet: Sheet) -> Iterator[pd.DataFrame]:
        added = model.explain(sheet, explain)
        totals[:] += len(added), added["log_probability"].sum(), np.sum(added["p_value"] <= 0.05)
        if surprise:
            added = pd.concat([added, model.surprise(sheet).iloc[:, sheet.places].add_prefix("surprise_")], axis=1)
        yield _beside(sheet.frame, added.apply(spelled, decimal=sheet.spelling.mark) if _is_csv(out) else added)

    _rewrite(model, data, out, work)
    n, nats, flagged = totals
    print(f"{-nats / n:.4f} nats a row, over {n:,.0f}; {flagged / n:.1%} have p ≤ 0.05")


def fill(
    model: TableModel, data: Path, out: Path, draws: int | None, seed: int | None, temperature: float | None = None
) -> None:
    """Impute; or, with a temperature, complete."""
    check_count("draws", draws, optional=True)
    generator = np.random.default_rng(seed_from(seed)) if draws or temperature is not None else None

    def work(sheet: Sheet) -> Iterator[pd.DataFrame]:
        for draw in range(draws or 1):
            values = model.fillings(
                sheet.values, generator, 1 if temperature is None else temperature, temperature is None
            )
            found = sheet.filled(values, _is_csv(out))
            yield _beside(found, pd.DataFrame({"draw": draw + 1}, found.index)) if draws else found

    _rewrite(model, data, out, work)


def sample(model: TableModel, out: Path, n: int, seed: int | None, temperature: float, given: dict[str, str]) -> None:
    check_count("n", n)
    generator = np.random.default_rng(seed_from(seed))
    drawn = (model.drawn(part.stop - part.start, generator, temperature, given) for part in blocks(n, DRAWN_ROWS))
    write_table(out, (model.frame(values, _is_csv(out)) for values in drawn))
