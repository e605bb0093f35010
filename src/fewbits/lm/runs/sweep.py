"""Several runs from one pass over the text, and how their features relate."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewbits.io.model_files import FORMAT_VERSION, check_version
from fewbits.io.outputs import Json, Location, begins_with, read_json, write_json, write_text
from fewbits.io.texts.documents import PromptLike
from fewbits.lm.models.load import StudiedModel
from fewbits.lm.runs.folder import MANIFEST
from fewbits.lm.runs.run import MEASURED, Run, explain_runs
from fewbits.reports.catalogue import title_tokens
from fewbits.reports.page import page_mark
from fewbits.reports.sweep import sweep_page, sweep_summary
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import map_blocks

if TYPE_CHECKING:
    from fewbits.lm.analysis.explain import Explanation
    from fewbits.lm.analysis.trace.graph import Graph
    from fewbits.lm.models.protocol import LanguageModel

SWEEP = "sweep.json"
SWEPT = "kind", "n_components", "k", "random_state"
PLACE = "layer", "site", "tokens"
SPLIT_COSINE, SAME_COSINE = 0.5, 0.7


def _read_sweep(folder: Path) -> Json:
    manifest = read_json(folder / SWEEP)
    rows = manifest.get("runs")
    if "format_version" not in manifest or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{folder / SWEEP} was not written by fewbits. Move it, or choose another folder.")
    check_version(folder / SWEEP, manifest["format_version"])
    return manifest


def _names(manifest: Json) -> list[str]:
    return [Path(str(row.get("name"))).name for row in manifest["runs"]]


def earlier_runs(folder: Path) -> list[str]:
    """The names of those that a sweep in this folder lists, and that are still there."""
    names = _names(_read_sweep(folder)) if (folder / SWEEP).exists() else []
    return [name for name in names if (folder / name / MANIFEST).exists()]


def check_sweep_folder(folder: Path, is_sweep: bool) -> None:
    """A folder holds one run or one sweep."""
    page = folder / "index.html"
    if not is_sweep and (folder / SWEEP).exists():
        raise InputError(f"{folder} holds a sweep. Choose another --out.")
    if is_sweep and (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds a single run, and a sweep needs a folder of its own. Choose another --out.")
    if is_sweep and (
        page.is_symlink() or page.is_dir() or (page.exists() and not begins_with(page, page_mark("sweep")))
    ):
        raise InputError(f"{page} is in the way. Move it, or choose another --out.")
    if is_sweep:
        earlier_runs(folder)


def code_bits(l0: float, n_features: int) -> float:
    """What naming a token's active features costs, their values aside."""
    return l0 * float(np.log2(max(n_features, 1)))


def nearest(atoms: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each atom, the nearest of the others and its cosine."""

    def block(part: slice) -> tuple[np.ndarray, np.ndarray]:
        cosines = atoms[part] @ others.T
        return cosines.argmax(axis=1), cosines.max(axis=1)

    places, cosines = map(np.concatenate, zip(*map_blocks(block, len(atoms), max(1, 2**23 // len(others)))))
    return places, cosines


def open_runs(folder: Path, names: Iterable[str], studied: StudiedModel | None = None) -> list[Run]:
    """In order of layer, and sharing one language model."""
    runs = []
    for name in names:
        runs.append(Run(folder / name, studied))
        studied = runs[0].studied
    return sorted(runs, key=lambda run: run.settings["layer"])


class Sweep:
    """The folder that `features` wrote for lists of options: its `runs`, a `table` of them, and the `report`'s path.

    With a transcoder for each of several layers, `metrics` has the loss with all those MLPs replaced at once.
    """

    def __init__(self, folder: Location, runs: list[Run] | None = None, metrics: Json | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.report = self.folder / "index.html"
        if runs is None:
            manifest = _read_sweep(self.folder)
            runs, metrics = open_runs(self.folder, _names(manifest)), manifest.get("metrics")
        if not runs:
            raise InputError(f"{self.folder / SWEEP} lists no runs.")
        self.runs, self.metrics = runs, metrics or {}

    def __repr__(self) -> str:
        return f"<{len(self.runs)} runs: {self.report}>"

    def _repr_html_(self) -> str:
        return sweep_summary(self.table, self.report)

    @property
    def model(self) -> "LanguageModel":
        return self.runs[0].model

    def attach(self, model: object, tokenizer: object = None, device: str = "cpu") -> None:
        """Put every run's questions to this language model."""
        self.runs[0].attach(model, tokenizer, device)

    @property
    def has_one_run_a_layer(self) -> bool:
        layers, sites = ({run.settings[name] for run in self.runs} for name in ("layer", "site"))
        return len(layers) == len(self.runs) and len(sites) == 1

    def explain(
        self, prompt: PromptLike, target: str | None = None, versus: str | None = None, *, n: int = MEASURED
    ) -> "Explanation":
        """As `Run.explain`, among the features of every layer."""
        if not self.has_one_run_a_layer:
            raise InputError(
                f"{self.folder} does not have just one dictionary a layer, all at one site. "
                f"Explain with one of its runs, such as {self.runs[0].folder}."
            )
        return explain_runs(self.runs, prompt, target, versus, n)

    def trace(self, prompt: PromptLike, **options: int) -> "Graph":
        """The attribution graph of a text or chat. The options are `max_features` and `measure`."""
        from fewbits.lm.analysis.trace.tracing import trace

        return trace(self.runs, prompt, **options)

    @property
    def table(self) -> list[Json]:
        def row(run: Run) -> Json:
            total, l0 = run.settings["n_components"], run.metrics["l0"]
            dead = round(run.metrics["dead_fraction"] * total)
            return (
                {"name": run.folder.name}
                | {name: run.settings.get(name) for name in (*SWEPT, *PLACE)}
                | {name: run.metrics[name] for name in ("l0", "fvu", "fvu_without_outliers", "loss_recovered")}
                | {"live": total - dead, "dead": dead}
                | {"bits": code_bits(l0, total), "live_bits": code_bits(l0, total - dead)}
            )

        return list(map(row, self.runs))

    def splits(self, small: Run, large: Run) -> dict[int, list[int]]:
        """For each feature of `small`, those of `large` that have it as their nearest, closest first."""
        parents, cosines = nearest(large.dictionary.components_, small.dictionary.components_)
        children = [child for child in np.lexsort((-cosines, parents)).tolist() if cosines[child] >= SPLIT_COSINE]
        return {int(parent): list(group) for parent, group in groupby(children, parents.__getitem__)}

    def _alike(self, run: Run, apart_from: str) -> list[Run]:
        """One run for each value of that option, with all else as in `run`."""

        def others(run: Run) -> list[object]:
            return [run.settings.get(name) for name in (*SWEPT, *PLACE) if name != apart_from]

        alike = [other for other in self.runs if others(other) == others(run)]
        return list({other.settings.get(apart_from): other for other in [*alike, run]}.values())

    def recurring(self, run: Run) -> np.ndarray:
        """True for each feature that every other seed has too: the two are close, and each other's nearest."""
        if len(seeds := self._alike(run, "random_state")) < 2:
            raise InputError("this sweep has one seed. Give random_state a list.")
        atoms = run.dictionary.components_
        recurs = np.ones(len(atoms), bool)
        for other in (other.dictionary.components_ for other in seeds if other is not run):
            twins, cosines = nearest(atoms, other)
            recurs &= (cosines >= SAME_COSINE) & (nearest(other, atoms)[0][twins] == np.arange(len(atoms)))
        return recurs

    def write(self) -> None:
        table, details = self.table, []
        for run, row in zip(self.runs, table):
            sizes = sorted(self._alike(run, "n_components"), key=lambda other: other.settings["n_components"])
            larger = dict(pairwise(sizes)).get(run)
            recurs = self.recurring(run) if len(self._alike(run, "random_state")) > 1 else None
            row["recurring"] = None if recurs is None else float(recurs.mean())
            details.append(
                {
                    "name": row["name"],
                    "dictionary": run.catalogue.labels.dictionary,
                    "titles": {number: title_tokens(page) for number, page in run.catalogue.pages() if page["count"]},
                    "recurs": None if recurs is None else np.flatnonzero(recurs).tolist(),
                    "larger": self.runs.index(larger) if larger else None,
                    "splits": self.splits(run, larger) if larger else {},
                }
            )
        page = sweep_page(self.runs[0].settings["model"], table, details, self.metrics, SPLIT_COSINE, SAME_COSINE)
        write_json(self.folder / SWEEP, {"format_version": FORMAT_VERSION, "runs": table, "metrics": self.metrics})
        write_text(self.report, page)
