"""A density model of a table as people keep it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict
from os import PathLike
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from fewbits.density.calibration import warn_if_unable_to_flag
from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.cells import Name, Spelling
from fewbits.density.tables.data.frames import Sheet, Table, as_frame, classes_of, given_row, typed
from fewbits.density.tables.data.kinds import KINDS, LEFT_OUT
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.findings import worst_cells
from fewbits.density.tables.inference.block import Sampler
from fewbits.density.tables.inference.closeness import closeness
from fewbits.density.tables.inference.joint import Joint
from fewbits.density.tables.inference.ranking import Ranking, p_values_of
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.schema import Schema, codec_from
from fewbits.density.tables.splits import Parts, split_held_out, split_table
from fewbits.density.tables.training import Settings, Tasks
from fewbits.density.torch_density import TorchDensity
from fewbits.estimator import Seed, options, seed_from
from fewbits.io.outputs import Json, Location
from fewbits.io.tabular.cells import inert
from fewbits.io.tabular.names import places_of
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.progress import console

NO_P_VALUES = (
    "this model was saved by fewbits 0.2.0, which ranked rows in another way, so it has no p-values. Fit it again, or "
    "call calibrate() with ordinary rows that it was not fitted on."
)


def sampler_for(random_state: Seed, temperature: float = 1.0, looks_ahead: bool = True) -> Sampler:
    check_amount("temperature", temperature, zero=True)
    return Sampler(np.random.default_rng(seed_from(random_state)), temperature, looks_ahead)


@options
class TableModel(TransformerMixin, TorchDensity[TableNetwork]):
    """Any column given any others. X is a DataFrame, an array, or the path of a CSV, TSV, Excel or Parquet file.

    `kinds_` says what each column was taken for, and `rules_` what nearly all rows keep to.

    Parameters
    ----------
    kinds
        The kind of any column that is not to be inferred: category, boolean, integer, real or date; or identifier,
        text or ignored, which are left out of the model.
    missing
        More values that mean a missing cell, such as -200.
    width
        Units in a hidden layer. By default it is set from the number of rows.
    depth
        Hidden layers.
    dropout
        The share of hidden units dropped in training. By default it is set from the number of rows.
    decimal
        The decimal mark, a point or a comma, for a table whose numbers do not show it.
    day_first
        Whether 01/02/2024 is in February, for a table whose dates do not show it.
    encoding
        The encoding of files that have no byte-order mark.
    header
        Whether a file has a line of column names, where that is in doubt.
    """

    kinds: dict[Name, str] | None = None
    _: KW_ONLY
    missing: Sequence[str | float] | None = None
    width: int | None = None
    depth: int = 3
    dropout: float | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    _default_rate, _max_default_epochs = 0.015, 10**6

    def check_options(self) -> None:
        super().check_options()
        check_choice("decimal", self.decimal or ".", (".", ","))
        if not isinstance(self.kinds or {}, Mapping):
            raise InputError("kinds must map the names of columns to kinds.")
        for name, kind in (self.kinds or {}).items():
            check_choice(f"the kind of {name!r}", kind, KINDS)
        if not isinstance(self.missing, list | tuple | None):
            raise InputError(f"missing must be a list of markers, such as [-200], not {self.missing!r}.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def kinds_(self) -> dict[Name, str]:
        return {column["name"]: column["kind"] for column in self.columns_}

    @property
    def rules_(self) -> pd.DataFrame:
        """Each rule's `kind`, its `column`, the `rule` in words, and the share of rows in which it `holds`."""
        return pd.DataFrame(self._schema.describe(), columns=["kind", "column", "rule", "holds"])

    @property
    def joint(self) -> Joint:
        self._require_fit()
        return Joint(self._schema, self.network)

    def spelling(self) -> Spelling:
        return Spelling(self.decimal, self.day_first, self.missing or ())

    def _read(self, X: Table) -> pd.DataFrame:
        return as_frame(X, self.encoding, self.header)

    def sheet(self, X: Table | Sheet, spelling: Spelling | None = None) -> Sheet:
        """X, read. Every method takes the result in place of X."""
        self._require_fit()
        if isinstance(X, Sheet):
            return X
        return Sheet(self._read(X), self._schema.columns, spelling or self.spelling())

    def fit(self, X: Table, y: object = None, X_valid: Table | None = None, checkpoint: Location | None = None) -> Self:
        """Learn from the rows of X, missing cells and all.

        A tenth of X is set aside for validation and another to calibrate `p_values`; or X_valid is halved for those.
        """
        self.check_options()
        seed = self._resumable_seed(checkpoint)
        frame = self._read(X)
        survey = Survey(frame, self.kinds or {}, self.spelling())
        for row in survey.totals:
            place = f"{frame.index.name or 'row'} {frame.index[row]}"
            logging.getLogger("fewbits").warning(f"{place} is a row of totals, and is left out.")

        if X_valid is None:
            parts = split_table(survey, seed)
        else:
            parts = split_held_out(survey, self._read(X_valid), self.spelling(), seed)

        self.learn(survey, parts, seed, checkpoint)
        self.calibrate(parts.unseen)
        self.trained_on_ = {
            "rows": len(parts.train),
            "validation_rows": len(parts.valid),
            "calibration_rows": len(parts.unseen.values),
        }
        self.closeness_ = closeness(self.joint, parts.train, np.r_[parts.unseen.values, parts.valid], sampler_for(0))
        return self

    def learn(
        self, survey: Survey, parts: Parts, seed: int, checkpoint: Location | None = None, step_share: float = 1.0
    ) -> None:
        """The part of `fit` that an audit needs too: the network and the ranking, with no p-values."""
        schema, n_rows = parts.schema, len(parts.train)
        self._schema, self.schema_, self.n_features_in_ = schema, schema.stored(), len(survey.kinds)
        modelled = iter(schema.columns)
        self.columns_: list[Json] = [
            {"name": cells.name, "kind": kind} if kind in LEFT_OUT else asdict(next(modelled))
            for cells, kind in zip(survey.cells, survey.kinds)
        ]
        if self.verbose:
            self._announce()

        settings = Settings.for_shape(n_rows, len(schema.variables))
        settings.width = self.width or settings.width
        settings.dropout = settings.dropout if self.dropout is None else self.dropout
        self.settings_ = asdict(settings)
        self._default_steps, self._weight_decay = step_share * settings.steps, settings.decay
        tasks = Tasks(schema, settings, parts.train, parts.valid)
        self.history_ = self._train(
            np.arange(n_rows),
            batch_size=self.batch_size or min(n_rows, int(settings.tasks)),
            loss=lambda batch, seed: tasks.loss(self._module, batch, seed),
            validate=lambda: tasks.validation_loss(self._module),
            seed=seed,
            checkpoint=checkpoint,
            data_digest=tasks.digest,
            prepare=lambda network: network.start_from(tasks.train[:, :, 0]),
        )
        # Where people repeat, a group of near rows could be one person's.
        rows = None if len(survey.people) else np.r_[parts.train, parts.valid]
        self.ranking_ = vars(Joint(schema, self.network).fit_ranking(seed, rows))
        self.calibration_ = np.empty(0)

    def _announce(self) -> None:
        for kind in KINDS:
            if names := [repr(name) for name, taken_for in self.kinds_.items() if taken_for == kind]:
                console.print(f"{kind}{' (left out)' * (kind in LEFT_OUT)}: {', '.join(names)}")
        for rule in self.rules_["rule"]:
            console.print(f"rule: {rule!r}")

    def _new_network(self) -> TableNetwork:
        codecs, settings = [variable.codec for variable in self._schema.variables], Settings(**self.settings_)
        return TableNetwork(codecs, int(settings.width), self.depth, settings.components, settings.dropout)

    def surprise(self, X: Table | Sheet) -> pd.DataFrame:
        """−log p of each cell given those before it. It is NaN for missing cells, and for columns that are left out."""
        sheet = self.sheet(X)
        surprise = np.full(sheet.frame.shape, np.nan)
        surprise[:, sheet.positions] = self.joint.chain_surprise(sheet.values)
        return pd.DataFrame(surprise, sheet.frame.index, sheet.frame.columns)

    def score_samples(self, X: Table | Sheet) -> np.ndarray:
        """log p of each row's known cells, in nats."""
        return -np.nansum(self.joint.chain_surprise(self.sheet(X).values), axis=1)

    def judge(self, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        """Each row's outlier score, and each modelled cell's part in it; see `ranking`."""
        return self.joint.judge(Ranking(**self.ranking_), sheet.values, np.isfinite(sheet.intended))

    def calibrate(self, X: Table | Sheet) -> Self:
        """Base `p_values` on these rows instead. They must be ordinary ones that played no part in `fit`."""
        self.calibration_ = np.sort(-self.judge(self.sheet(X))[0])
        warn_if_unable_to_flag(len(self.calibration_))
        return self

    def p_values_for(self, scores: np.ndarray) -> np.ndarray:
        """Of outlier scores; NaN for a model with no calibration."""
        return p_values_of(scores, self.calibration_)

    def _require_p_values(self) -> None:
        self._require_fit()
        if not len(self.calibration_):
            raise InputError(NO_P_VALUES)

    def p_values(self, X: Table | Sheet) -> np.ndarray:
        """Small for unusual rows: a fresh, ordinary one has p ≤ a with a chance of at most a."""
        self._require_p_values()
        return self.p_values_for(self.judge(self.sheet(X))[0])

    def explain(self, X: Table | Sheet, columns: bool = True) -> pd.DataFrame:
        """Each row's `log_probability` and `p_value`; and its `odd_column` and the value `expected` there, as text."""
        self._require_p_values()
        return self.explained(self.sheet(X), columns)

    def explained(self, sheet: Sheet, columns: bool) -> pd.DataFrame:
        """`explain`, even for a model with no p-values."""
        scores, terms = self.judge(sheet)
        table = pd.DataFrame(
            {"log_probability": self.score_samples(sheet), "p_value": self.p_values_for(scores)}, sheet.frame.index
        )
        if columns:
            table["odd_column"], table["expected"] = worst_cells(self.joint, sheet, terms)
        return table

    def impute(
        self, X: Table | Sheet, draws: int | None = None, random_state: Seed = None
    ) -> pd.DataFrame | list[pd.DataFrame]:
        """X with each missing cell at its likeliest category or mean number, given the rest; or a list of draws."""
        check_count("draws", draws, optional=True)
        sheet = self.sheet(X)
        if draws is None:
            return sheet.filled(self.joint.fill(sheet.values))
        sampler = sampler_for(random_state)
        return [sheet.filled(self.joint.fill(sheet.values, sampler)) for _ in range(draws)]

    def transform(self, X: Table) -> pd.DataFrame | np.ndarray:
        """`impute`, as a step of a scikit-learn pipeline. An array gives an array."""
        sheet = self.sheet(X)
        filled = sheet.filled(self.joint.fill(sheet.values))
        return filled if isinstance(X, pd.DataFrame | str | PathLike) else filled.to_numpy()

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        self._require_fit()
        names = [column["name"] for column in self.columns_]
        names = [f"x{name}" if isinstance(name, int) else name for name in names]
        return np.array(names if input_features is None else input_features, object)

    def complete(self, X: Table | Sheet, random_state: Seed = None, temperature: float = 1.0) -> pd.DataFrame:
        """X with each missing cell sampled given only the cells before it, and the rules."""
        sheet = self.sheet(X)
        return sheet.filled(self.joint.fill(sheet.values, sampler_for(random_state, temperature, looks_ahead=False)))

    def _without(self, X: Table, name: Name) -> tuple[Sheet, int]:
        """X with one column emptied, or added if it has none; and that column's number."""
        self._require_fit()
        name = list(self.kinds_)[places_of([name], list(self.kinds_), "the model")[0]]
        if self.kinds_[name] in LEFT_OUT:
            raise InputError(f"{name!r} was left out as {self.kinds_[name]}. Fit with another kind for it in kinds.")
        c = [column.name for column in self._schema.columns].index(name)
        return Sheet(self._read(X), self._schema.columns, self.spelling(), without=c), c

    def predict(self, X: Table, column: Name) -> pd.Series:
        """One column's likeliest category or mean number in each row, from the other cells. X need not have it."""
        sheet, c = self._without(X, column)
        codec = self._schema.columns[c]
        return typed(codec, self.joint.best(sheet.values, c)).set_axis(sheet.frame.index).rename(codec.name)

    def predict_proba(self, X: Table, column: Name) -> pd.DataFrame:
        """The chance of each of a column's categories or few values, or else of ten intervals, in each row."""
        sheet, c = self._without(X, column)
        codec = self._schema.columns[c]
        if isinstance(codec, Categories) and not codec.values:
            raise InputError(f"no value of {codec.name!r} is common enough to be predicted.")
        labels, edges = classes_of(codec)
        return pd.DataFrame(self.joint.probabilities(sheet.values, c, edges), sheet.frame.index, labels)

    def sampled_values(
        self, n: int, sampler: Sampler, given: Mapping[Name, object] | None = None, gaps: bool = True
    ) -> np.ndarray:
        joint = self.joint
        check_count("n", n)
        require_memory(32 * n * len(joint.schema.columns), f"{n:,} rows")
        if not given:
            return joint.sample(n, sampler, gaps)
        return joint.sample_given(n, sampler, gaps, given_row(joint.schema.columns, given, self.spelling()))

    def frame(self, values: np.ndarray, for_csv: bool = False) -> pd.DataFrame:
        """Rows of values as a table. The columns that were left out of the model are empty."""
        modelled = {
            column.name: list(map(inert, column.spelled(cells))) if for_csv else typed(column, cells)
            for column, cells in zip(self._schema.columns, values.T)
        }
        blank = pd.array([None] * len(values), "string")
        return pd.DataFrame({inert(name) if for_csv else name: modelled.get(name, blank) for name in self.kinds_})

    def sample(
        self,
        n: int = 1,
        random_state: Seed = None,
        temperature: float = 1.0,
        *,
        given: Mapping[Name, object] | None = None,
        gaps: bool = True,
    ) -> pd.DataFrame:
        """n new rows. `given` maps some columns to their values. With `gaps`, cells are missing as in the data."""
        return self.frame(self.sampled_values(n, sampler_for(random_state, temperature), given, gaps))

    def _check_restored(self) -> None:
        self.check_options()
        is_from_0_2 = self.__dict__.pop("oddness_", None) is not None
        if is_from_0_2:  # its variables are its columns. Its calibration scores were of another ranking.
            self.schema_, self.calibration_ = Schema([]).stored(), np.empty(0)
        columns = [codec_from(facts) for facts in self.columns_ if facts["kind"] not in LEFT_OUT]
        self._schema = Schema.restore(columns, self.schema_)
        self._require_shapes(calibration_=(len(self.calibration_),))
        self._set_weights(self.weights_)
        if is_from_0_2:
            self.ranking_ = vars(self.joint.fit_ranking(0))
        Ranking(**self.ranking_).check(self._schema)
