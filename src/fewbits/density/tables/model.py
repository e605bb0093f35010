"""A density model of a table as people keep it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, asdict
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fewbits.density.calibration import held_out_sizes, p_values_among
from fewbits.density.tables.closeness import COMPARED_CELLS, nearest_distances
from fewbits.density.tables.columns import Categories, Column, Numbers
from fewbits.density.tables.frames import Sheet, as_frame, given_row, places_of, typed
from fewbits.density.tables.kinds import CATEGORIES, KINDS, LEFT_OUT, NUMBERS, column_of, kind_of
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.oddness import GROUP_ROWS, GROUPS, Oddness, standardised
from fewbits.density.tables.reasoning import Block
from fewbits.density.tables.spelling import Cells, Spelling, inert
from fewbits.density.torch_density import TorchDensity
from fewbits.density.vectors.networks.any_order import random_masks
from fewbits.estimator import options, seed_from
from fewbits.io.model_files import digest
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.progress import console
from fewbits.runtime.threads import blocks
from fewbits.training import ranks
from fewbits.training.devices import to_device

LEAST_ROWS, BLOCK_ROWS, COMPARED_ROWS = 10, 2048, 500
LEAST_CALIBRATION = 20  # with fewer rows, no p-value is below 0.05
ORDERED_SHARE = 0.3  # of the tasks follow the table's own order, which scoring and sampling use
FEW_ROWS, MANY_ROWS = 50, 20_000
SETTINGS = {  # for few rows and for many
    "width": (128, 256),
    "dropout": (0.4, 0.02),
    "noise": (0.15, 0.01),
    "decay": (1.0, 0.03),
    "tasks": (256, 768),
    "steps": (200, 1800),
}


@options
class TableModel(TorchDensity[TableNetwork]):
    """Any column given any others. X is a DataFrame, or the path of a CSV, TSV or Parquet file.

    `kinds_` says what each column was taken for.

    Parameters
    ----------
    kinds
        The kind of any column that is not to be inferred: category, boolean, integer, real or date; or identifier,
        text or ignored, which are left out of the model.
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
    """

    kinds: dict[str, str] | None = None
    _: KW_ONLY
    width: int | None = None
    depth: int = 3
    dropout: float | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    _default_rate, _max_default_epochs = 0.015, 10**6

    def check_options(self) -> None:
        super().check_options()
        check_choice("decimal", self.decimal or ".", (".", ","))
        if not isinstance(self.kinds or {}, Mapping):
            raise InputError("kinds must map the names of columns to kinds.")
        for name, kind in (self.kinds or {}).items():
            check_choice(f"the kind of {name!r}", kind, KINDS)

    @property
    def kinds_(self) -> dict[Any, str]:
        return {column["name"]: column["kind"] for column in self.columns_}

    def _new_network(self) -> TableNetwork:
        return TableNetwork(self.modelled, int(self.settings_["width"]), self.depth, self.settings_["dropout"])

    def _infer_columns(self, frame: pd.DataFrame) -> None:
        names, spelling, asked = list(frame.columns), self.spelling(), self.kinds or {}
        places_of([name for name in names if str(name).strip()], names)
        given, cells = dict(zip(places_of(asked, names), asked.values())), [Cells(own) for _, own in frame.items()]
        spelling.learn(own for own in cells if not own.is_number and own.share(own.maybe_numeric) == 1)
        self.columns_, self.modelled = [], list[Column]()
        for place, own in enumerate(cells):
            name = own.column.name = names[place] if type(names[place]) is int else str(names[place]).strip()
            kind = given[place] if place in given and not own.blank.all() else kind_of(own, spelling)
            if kind not in LEFT_OUT:
                self.modelled.append(column_of(own, kind, spelling))
            self.columns_.append({"name": name, "kind": kind} if kind in LEFT_OUT else asdict(self.modelled[-1]))
        for kind in KINDS if self.verbose else ():
            if listed := [repr(name) for name, own in self.kinds_.items() if own == kind]:
                console.print(f"{kind}{' (left out)' * (kind in LEFT_OUT)}: {', '.join(listed)}")
        if not self.modelled:
            raise InputError("every column is an identifier, free text or empty. Give some another kind with --kinds.")

    def fit(self, X: Any, y: None = None, X_valid: Any = None, checkpoint: Location | None = None) -> Self:
        """Learn from the rows of X, holes and all.

        A tenth of X is set aside for validation and another to calibrate `p_values`; or X_valid is halved for those.
        """
        self.check_options()
        self.__dict__.pop("calibration_", None)
        frame, seed = as_frame(X, self.encoding), self._resumable_seed(checkpoint)
        if len(frame) < LEAST_ROWS:
            raise InputError(f"the table has {len(frame)} rows, and at least {LEAST_ROWS} are needed.")
        self._infer_columns(frame)
        self.n_features_in_, generator = frame.shape[1], np.random.default_rng(seed)
        train = generator.permutation(Sheet(frame, self.modelled, self.spelling()).values)
        if X_valid is None:
            n_valid = held_out_sizes(len(train))[0]
            held, train = np.split(train, [n_valid + max(n_valid, min(LEAST_CALIBRATION, len(train) // 5))])
        else:
            held = generator.permutation(Sheet(as_frame(X_valid, self.encoding), self.modelled, self.spelling()).values)
            n_valid = -(-len(held) // 2)
        valid, calibration = np.split(held, [n_valid])
        self._learn(train, valid, seed, checkpoint)
        usual, numeric = train[: 4 * BLOCK_ROWS], np.array([isinstance(own, Numbers) for own in self.modelled])
        points = [standardised(self.modelled, own) for own in (usual, self._draw(GROUPS * GROUP_ROWS, seed))]
        self.oddness_ = vars(Oddness.of(self._in_blocks(Block.judged, usual), points[0], points[1], numeric))
        self.calibration_ = np.sort(self._scores(calibration)[:, 1])
        self.trained_on_ = {"rows": len(train), "validation_rows": len(valid), "calibration_rows": len(calibration)}
        real = held[: int(np.clip(COMPARED_CELLS // (2 * train.size), 20, COMPARED_ROWS))]
        drawn = self.drawn(len(real), 0)
        drawn[np.isnan(real)] = np.nan  # holes alone would set real rows apart
        distances = nearest_distances(self.modelled, np.r_[drawn, real], train)
        self.closeness_ = dict(zip(("drawn", "held_out"), np.split(distances, 2)))
        return self

    def _learn(self, train: np.ndarray, valid: np.ndarray, seed: int, checkpoint: Location | None) -> None:
        sizes = np.log(len(train)), np.log([FEW_ROWS, MANY_ROWS])
        self.settings_ = settings = {
            name: float(np.exp(np.interp(*sizes, np.log(ends)))) for name, ends in SETTINGS.items()
        }
        settings["width"] = 32 * round(max(settings["width"], min(2 * train.shape[1], 1024)) / 32)
        settings |= {name: getattr(self, name) for name in ("width", "dropout") if getattr(self, name) is not None}
        self._default_steps, self._weight_decay = settings["steps"], settings["decay"]
        batch_size = self.batch_size or min(len(train), int(settings["tasks"]))
        copies = max(1, round(settings["tasks"] / len(train)))
        cells, held = (np.stack([c.encode(v).T for c, v in zip(self.modelled, own.T)], 1) for own in (train, valid))

        def cost(rows: np.ndarray, seed: int, own: slice = slice(None), noise: float = 0.0) -> Tensor:
            generator, device = np.random.default_rng(seed), self._module.bias.device
            seen, shares = random_masks(generator, len(rows), rows.shape[1], int(ORDERED_SHARE * len(rows)))
            rows, blur = generator.permutation(rows), np.zeros_like(rows)
            blur[:, :, 1] = noise * generator.standard_normal(seen.shape, np.float32)
            task = [to_device(np.ascontiguousarray(part[own].T), device) for part in (rows, seen, blur, shares)]
            return (self._module(*task[:3]) * task[3]).sum() / len(rows)

        def loss(batch: np.ndarray, seed: int) -> Tensor:
            own, weight = ranks.share_of(len(batch) * copies)
            return cost(cells[batch].repeat(copies, axis=0), seed, own, settings["noise"]) * weight

        @torch.no_grad()
        def validate() -> float:
            return float(cost(held.repeat(-(-int(settings["tasks"]) // len(held)), axis=0), 0))

        def data_digest() -> str:
            return digest(None, {"train": cells, "valid": held})

        task = np.arange(len(train)), batch_size, loss, validate, seed, checkpoint, data_digest
        self.history_ = self._train(*task, lambda network: network.start_from(cells[:, :, 0]))

    def spelling(self) -> Spelling:
        return Spelling(self.decimal, self.day_first)

    def sheet(self, X: Any, spelling: Spelling | None = None) -> Sheet:
        """X, read. Every method takes the result in place of X."""
        self._require_fit()
        return (
            X if isinstance(X, Sheet) else Sheet(as_frame(X, self.encoding), self.modelled, spelling or self.spelling())
        )

    @torch.no_grad()
    def _in_blocks(self, work: Callable[[Block], np.ndarray], values: np.ndarray) -> np.ndarray:
        network = self.network
        size = max(64, min(BLOCK_ROWS * (1 if self._device() == "cpu" else 16), 2**25 // len(network.write)))
        return np.concatenate([work(Block(network, values[part].copy())) for part in blocks(len(values), size)])

    def _scores(self, values: np.ndarray) -> np.ndarray:
        """Each row's log p, and minus its oddness."""

        def work(block: Block) -> np.ndarray:
            judged, points = block.judged(), standardised(self.modelled, block.values)
            return -np.c_[np.nansum(judged[:, :, 0], axis=1), Oddness(**self.oddness_)(judged, points)]

        return self._in_blocks(work, values) if len(values) else np.empty((0, 2))

    def surprise(self, X: Any) -> pd.DataFrame:
        """−log p of each cell given those before it. It is NaN for holes, and for columns that are left out."""
        found = np.full((sheet := self.sheet(X)).frame.shape, np.nan)
        found[:, sheet.places] = self._in_blocks(lambda block: block.judged()[:, :, 0], sheet.values)
        return pd.DataFrame(found, sheet.frame.index, sheet.frame.columns)

    def score_samples(self, X: Any) -> np.ndarray:
        """log p of each row's known cells, in nats."""
        return self._in_blocks(lambda block: -np.nansum(block.judged()[:, :, 0], axis=1), self.sheet(X).values)

    def calibrate(self, X: Any) -> Self:
        """Base `p_values` on these rows instead. They must be ordinary ones that played no part in `fit`."""
        self.calibration_ = np.sort(self._scores(self.sheet(X).values)[:, 1])
        return self

    def p_values(self, X: Any) -> np.ndarray:
        """Small for unusual rows: a fresh, ordinary one has p ≤ a with a chance of at most a."""
        return self.explain(X, columns=False)["p_value"].to_numpy()

    def explain(self, X: Any, columns: bool = True) -> pd.DataFrame:
        """Each row's `log_probability` and `p_value`; and its `odd_column` and the value `expected` there, as text."""
        scores, standing = self._scores((sheet := self.sheet(X)).values).T
        # A fraction of one rank is added, so that rows beyond all the held-out ones are still in order.
        p_values = p_values_among(self.calibration_, standing) + 1 / (1 - standing) / (len(self.calibration_) + 1)
        found = pd.DataFrame({"log_probability": scores, "p_value": p_values.clip(max=1)}, sheet.frame.index)
        if columns:
            (places, values), texts = self._in_blocks(Block.oddest, sheet.values).T, np.full((2, len(found)), None)
            for t, column in enumerate(self.modelled):
                texts[0, places == t] = str(sheet.frame.columns[sheet.places[t]]).strip()
                texts[1, places == t] = column.spelled(values[places == t], sheet.spelling.mark)
            found["odd_column"], found["expected"] = (pd.array(own, "string") for own in texts)
        return found

    def fillings(
        self, values: np.ndarray, generator: Any = None, temperature: float = 1.0, ahead: bool = True
    ) -> np.ndarray:
        """The values with their holes drawn or, with no generator, at their best."""
        check_amount("temperature", temperature, zero=True)
        return self._in_blocks(
            lambda b: b.filled(generator, temperature, ahead) if generator else b.likeliest(), values
        )

    def impute(self, X: Any, draws: int | None = None, random_state: Any = None) -> Any:
        """X with each hole at its likeliest category or mean number, given the known cells; or a list of draws."""
        check_count("draws", draws, optional=True)
        sheet, generator = self.sheet(X), np.random.default_rng(seed_from(random_state)) if draws else None
        found = [sheet.filled(self.fillings(sheet.values, generator)) for _ in range(draws or 1)]
        return found if draws else found[0]

    def complete(self, X: Any, random_state: Any = None, temperature: float = 1.0) -> pd.DataFrame:
        """X with each hole drawn given only the cells before it."""
        sheet, generator = self.sheet(X), np.random.default_rng(seed_from(random_state))
        return sheet.filled(self.fillings(sheet.values, generator, temperature, ahead=False))

    def _draw(self, n: int, random_state: Any, temperature: float = 1.0, row: Any = np.nan) -> np.ndarray:
        generator = np.random.default_rng(seed_from(random_state))
        return self.fillings(np.full((n, len(self.modelled)), row), generator, temperature)

    def drawn(self, n: int, random_state: Any, temperature: float = 1.0, given: Mapping | None = None) -> np.ndarray:
        """The values of `sample`."""
        self._require_fit()
        check_count("n", n)
        require_memory(32 * n * len(self.modelled), f"{n:,} rows")
        return self._draw(n, random_state, temperature, given_row(self.modelled, given or {}, self.spelling()))

    def frame(self, values: np.ndarray, for_csv: bool = False) -> pd.DataFrame:
        """Whole rows as a table. The columns that were left out of the model are empty."""
        known = {
            column.name: list(map(inert, column.spelled(own))) if for_csv else typed(column, own)
            for column, own in zip(self.modelled, values.T)
        }
        blank = pd.array([None] * len(values), "string")
        return pd.DataFrame({inert(name) if for_csv else name: known.get(name, blank) for name in self.kinds_})

    def sample(
        self, n: int = 1, random_state: Any = None, temperature: float = 1.0, *, given: Mapping | None = None
    ) -> pd.DataFrame:
        """n new rows with no holes. `given` maps some columns to the values that they are to have."""
        return self.frame(self.drawn(n, random_state, temperature, given))

    def _check_restored(self) -> None:
        self.check_options()
        codecs: dict[str, Any] = dict.fromkeys(CATEGORIES, Categories) | dict.fromkeys(NUMBERS, Numbers)
        self.modelled = [codecs[own["kind"]](**own) for own in self.columns_ if own["kind"] not in LEFT_OUT]
        width, numbers = len(self.modelled), sum(isinstance(own, Numbers) for own in self.modelled)
        if [own.shape for own in vars(Oddness(**self.oddness_)).values()] != [
            (width,),
            (width,),
            (GROUPS * GROUP_ROWS, numbers),
            (),
        ]:
            raise InputError("oddness_ does not fit the columns")
        self._require_shapes(calibration_=(len(self.calibration_),))
        self._set_weights(self.weights_)
