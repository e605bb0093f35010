"""score, impute, complete and sample with a TableModel. Files go through a block at a time."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fewbits.density.calibration import LEVEL
from fewbits.density.tables.data.frames import Sheet
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.model import NO_P_VALUES, TableModel, sampler_for
from fewbits.io.tabular.cells import inert
from fewbits.io.tabular.tables import TableFile, is_parquet, write_table
from fewbits.runtime.errors import check_count
from fewbits.runtime.threads import blocks

SAMPLED_ROWS = 2**16


def _rewrite(model: TableModel, data: Path, out: Path, work: Callable[[Sheet], Iterator[pd.DataFrame]]) -> None:
    file, spelling = TableFile(data, model.encoding, model.header), model.spelling()
    write_table(out, (frame for block in file for frame in work(model.sheet(block, spelling))), file.separator)


def _beside(frame: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """The user's columns keep their names."""

    def unused(name: str) -> str:
        return unused(f"{name}_new") if name in frame.columns else name

    return pd.concat([frame, added.rename(columns=unused)], axis=1)


def _spelled(column: pd.Series, decimal: str) -> pd.Series:
    if column.dtype.kind != "f":
        return column.map(inert, na_action="ignore")
    texts = [f"{value:.8g}".replace(".", decimal) if value == value else "" for value in column.tolist()]
    return pd.Series(texts, column.index, object)


def _decimal(model: TableModel) -> str:
    """The mark of the table that the model was fitted on."""
    marks = {column.decimal for column in model.joint.schema.columns if isinstance(column, Numbers)}
    return "," if "," in marks else "."


def score(model: TableModel, data: Path, out: Path, surprise: bool, explain: bool) -> None:
    has_p_values = len(model.calibration_) > 0
    totals = np.zeros(3)

    def work(sheet: Sheet) -> Iterator[pd.DataFrame]:
        added = model.explained(sheet, explain)
        totals[:] += len(added), added["log_probability"].sum(), np.sum(added["p_value"] <= LEVEL)
        if surprise:
            added = pd.concat([added, model.surprise(sheet).iloc[:, sheet.positions].add_prefix("surprise_")], axis=1)
        if not is_parquet(out):
            added = added.apply(_spelled, decimal=sheet.spelling.decimal or _decimal(model))
        yield _beside(sheet.frame, added)

    _rewrite(model, data, out, work)
    if not has_p_values:
        logging.getLogger("fewbits").warning(f"p_value is left empty: {NO_P_VALUES}")
    n_rows, nats, n_flagged = totals
    flagged = f"; {n_flagged / n_rows:.1%} have p ≤ {LEVEL}" if has_p_values else ""
    print(f"{-nats / n_rows:.4f} nats a row, over {n_rows:,.0f}{flagged}")


def fill(
    model: TableModel, data: Path, out: Path, draws: int | None, seed: int | None, temperature: float | None = None
) -> None:
    """Impute; or, with a temperature, complete."""
    check_count("draws", draws, optional=True)
    sampler = sampler_for(seed) if draws else None
    if temperature is not None:
        sampler = sampler_for(seed, temperature, looks_ahead=False)

    def work(sheet: Sheet) -> Iterator[pd.DataFrame]:
        for draw in range(draws or 1):
            filled = sheet.filled(model.joint.fill(sheet.values, sampler), not is_parquet(out))
            yield _beside(filled, pd.DataFrame({"draw": draw + 1}, filled.index)) if draws else filled

    _rewrite(model, data, out, work)


def sample(
    model: TableModel, out: Path, n: int, seed: int | None, temperature: float, given: dict, gaps: bool = True
) -> None:
    check_count("n", n)
    sampler = sampler_for(seed, temperature)
    samples = (model.sampled_values(part.stop - part.start, sampler, given, gaps) for part in blocks(n, SAMPLED_ROWS))
    frames = (model.frame(values, not is_parquet(out)) for values in samples)
    write_table(out, frames, ";" if _decimal(model) == "," else ",")
