"""One dirty table in, a ranked list of its suspect cells out.

The rows are dealt into folds, and each fold is judged by a model of the others. So no row can vouch for itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewbits.density.calibration import LEVEL
from fewbits.density.tables.data.cells import Name
from fewbits.density.tables.data.frames import Table, as_frame
from fewbits.density.tables.data.kinds import LEFT_OUT
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.findings import describe_cells
from fewbits.density.tables.inference.ranking import worst_columns
from fewbits.density.tables.model import TableModel
from fewbits.density.tables.splits import FOLDS, folds, split_without
from fewbits.estimator import seed_from
from fewbits.runtime.progress import progress

NOTABLE = 12.0  # nats: a cell this surprising is listed however many rows are worse
STEP_SHARE = 0.5  # of a fit's steps; the rest would refine samples, and find no more mistakes
COLUMNS = ["row", "column", "found", "expected", "reason", "p_value"]


@dataclass
class Audit:
    frame: pd.DataFrame
    findings: pd.DataFrame
    kinds: dict[Name, str]
    rules: pd.DataFrame
    modelled: list[int]  # the positions of the columns that were not left out


def _judge_fold(model: TableModel, survey: Survey, fold: np.ndarray, seed: int) -> tuple[np.ndarray, pd.DataFrame]:
    """The fold's scores, and its likely findings with the scores of their rows."""
    parts = split_without(survey, fold, seed)
    model.learn(survey, parts, seed, step_share=STEP_SHARE)
    sheet = parts.unseen
    scores, terms = model.judge(sheet)
    worst, rows = worst_columns(terms), np.arange(len(fold))
    is_notable = terms[rows, worst] >= NOTABLE
    chosen = (worst >= 0) & (is_notable | (scores >= np.quantile(scores, 1 - 2 * LEVEL)))
    listed = sheet.unreadable() | np.isfinite(sheet.intended)
    listed[rows[chosen], worst[chosen]] = True

    rows, columns = np.nonzero(listed)
    findings = describe_cells(model.joint, sheet, rows, columns)
    is_unreadable = np.isnan(sheet.values[rows, columns])
    findings["row"] = survey.rows[fold[rows]]
    findings["score"] = np.where(is_unreadable, np.inf, scores[rows])
    findings["term"] = np.where(is_unreadable, np.inf, terms[rows, columns])
    return scores, findings


def _of_totals(frame: pd.DataFrame, survey: Survey) -> pd.DataFrame:
    reason = "a row of totals, not a record; it was left out"
    records = [
        (row, str(frame.columns[c]).strip(), str(frame.iat[row, c]), "", reason, np.inf, np.inf)
        for row, c in survey.totals.items()
    ]
    return pd.DataFrame(records, columns=[*COLUMNS[:-1], "score", "term"])


def run_audit(table: Table, model: TableModel, verbose: bool = False) -> Audit:
    """`model` is unfitted, and holds the options."""
    model.check_options()
    frame = as_frame(table, model.encoding, model.header)
    seed = seed_from(model.random_state)
    survey = Survey(frame, model.kinds or {}, model.spelling().lenient())
    scores = []
    parts = [_of_totals(frame, survey)] if survey.totals else []
    with progress("Auditing", verbose) as update:
        for number, fold in enumerate(folds(survey, seed), 1):
            fold_scores, fold_findings = _judge_fold(model, survey, fold, seed)
            scores.append(fold_scores)
            parts.append(fold_findings)
            update(number / FOLDS, f"part {number} of {FOLDS}")

    findings = pd.concat(parts).sort_values(["score", "term"], ascending=False, kind="stable")
    ordered = np.sort(np.concatenate(scores))
    findings["p_value"] = 1 - ordered.searchsorted(findings["score"]) / len(ordered)
    findings = findings[(findings["p_value"] <= LEVEL) | (findings["term"] >= NOTABLE)]
    modelled = [position for position, kind in enumerate(survey.kinds) if kind not in LEFT_OUT]
    return Audit(frame, findings[COLUMNS].reset_index(drop=True), model.kinds_, model.rules_, modelled)


def audit(
    table: Table,
    *,
    kinds: dict[Name, str] | None = None,
    missing: Sequence[str | float] | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    device: str = "cpu",
    random_state: int | None = 0,
    verbose: bool = False,
) -> pd.DataFrame:
    """The suspect cells of a table, the oddest first. The options are those of `TableModel`.

    Each has its `row` from 0, its `column`, what was `found` and `expected`, a `reason`, and a `p_value`: the share of
    the table's rows that are as odd, or 0 for a cell that cannot be read.
    """
    model = TableModel(kinds, missing=missing, device=device, random_state=random_state)
    model.set_params(decimal=decimal, day_first=day_first, encoding=encoding, header=header)
    return run_audit(table, model, verbose).findings
