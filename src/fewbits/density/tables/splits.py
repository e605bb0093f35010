"""Which of a table's rows train, validate and calibrate. The schema is never fitted on rows that will be judged."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewbits.density.calibration import halved_sizes, held_out_sizes, split_by_hash
from fewbits.density.tables.data.cells import Spelling
from fewbits.density.tables.data.frames import Sheet
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.schema import Schema
from fewbits.runtime.errors import InputError

FOLDS = 3


@dataclass
class Parts:
    """`train` and `valid` are (rows, columns) values. The `unseen` rows are for calibration, or for an audit."""

    schema: Schema
    train: np.ndarray
    valid: np.ndarray
    unseen: Sheet


def _parts(survey: Survey, train: np.ndarray, valid: np.ndarray, unseen: np.ndarray) -> Parts:
    schema, values = Schema.of_survey(survey, np.union1d(train, valid))
    sheet = Sheet(survey.frame.iloc[unseen], schema.columns, survey.spelling)
    return Parts(schema, values[train], values[valid], sheet)


def split_table(survey: Survey, seed: int) -> Parts:
    split = survey.split(seed)
    return _parts(survey, split.train, split.valid, split.calibration)


def split_held_out(survey: Survey, held_out: pd.DataFrame, spelling: Spelling, seed: int) -> Parts:
    """The whole table trains, and the user's own `held_out` rows are halved."""
    if len(held_out) < 2:
        raise InputError("X_valid needs at least two rows: one to validate and one to calibrate.")
    schema, train = Schema.of_survey(survey, np.arange(len(survey.frame)))
    values = Sheet(held_out, schema.columns, spelling).values
    hashes = pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy()
    split = split_by_hash(hashes, seed, *halved_sizes(len(hashes)))
    return Parts(schema, train, values[split.valid], Sheet(held_out.iloc[split.calibration], schema.columns, spelling))


def folds(survey: Survey, seed: int) -> list[np.ndarray]:
    size = len(survey.frame) // FOLDS
    split = split_by_hash(survey.hashes(), seed, size, size)
    return [split.train, split.valid, split.calibration]


def split_without(survey: Survey, fold: np.ndarray, seed: int) -> Parts:
    others = np.setdiff1d(np.arange(len(survey.frame)), fold)
    n_valid = max(1, held_out_sizes(len(others))[0])
    split = split_by_hash(survey.hashes()[others], seed, n_valid, 0)
    return _parts(survey, others[split.train], others[split.valid], fold)
