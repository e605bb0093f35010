"""Several runs from one pass over the text, and how their features relate."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewbits.io.model_files import FORMAT_VERSION, check_version
from fewbits.io.outputs import Json, Location, read_json, write_json, write_text
from fewbits.io.texts.documents import PromptLike
from fewbits.lm.analysis.trace import MAX_FEATURES, MEASURED_NODES
from fewbits.lm.runs.folder import MANIFEST
from fewbits.lm.runs.run import MEASURED, Run, explain_runs
from fewbits.reports.catalogue import title_tokens
from fewbits.reports.page import written_by
from fewbits.reports.sweep import sweep_page, sweep_summary
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import map_blocks
from fewbits.sae.transcoder import Transcoder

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


def earlier_runs(folder: Path) -> list[str]:
    """The names of those that a sweep in this folder lists, and that are still there."""
    rows = _read_sweep(folder)["runs"] if (folder / SWEEP).exists() else []
    names = [Path(str(row.get("name"))).name for row in rows]
    return [name for name in names if (folder / name / MANIFEST).exists()]


def check_sweep_folder(folder: Path, is_sweep: bool) -> None:
    """A folder holds one run or one sweep."""
    page = folder / "index.html"
    if not is_sweep:
        if (folder / SWEEP).exists():
            raise InputError(f"{folder} holds a sweep. Choose another --out.")
        return
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds a single run, and a sweep needs a folder of its own. Choose another --out.")
    if page.is_symlink() or page.is_dir() or (page.exists() and not written_by("sweep")(page)):
        raise InputError(f"{page} is in the way. Move it, or choose another --out.")
    earlier_runs(folder)  # raises if sweep.json is not ours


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


def open_runs(folder: Path, names: Iterable[str]) -> list[Run]:
    """In order of layer, and sharing one language model."""
    runs: list[Run] = []
    for name in names:
        runs.append(Run(folder / name, runs[0].studied if runs else None))
    return sorted(runs, key=lambda run: run.settings["layer"])


class Sweep:
    """The folder that `features` wrote for lists of options: its `runs`, a `table` of them, and the `report`'s path.

    With a transcoder for each of several layers, `metrics` has the loss with all those MLPs replaced at once.
    """

    def __init__(self, folder: Location, runs: list[Run] | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.report = self.folder / "index.html"
        metrics = None
        if runs is None:
            manifest = _read_sweep(self.folder)
            runs = open_runs(self.folder, earlier_runs(self.folder))
            is_as_written = [run.metrics["fvu"] for run in runs] == [row.get("fvu") for row in manifest["runs"]]
            metrics = manifest.get("metrics") if is_as_written else None  # a run may have been deleted or replaced
        if not runs:
            raise InputError(f"{self.folder} has none of the runs that its {SWEEP} lists. Repeat its command.")
        self.runs = runs
        self.metrics: Json = metrics or {}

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

    def trace(self, prompt: PromptLike, *, max_features: int = MAX_FEATURES, measure: int = MEASURED_NODES) -> "Graph":
        """The attribution graph of a text or chat.

        Parameters
        ----------
        max_features
            A prompt with more active features keeps this many, the most influential.
        measure
            How many of the leading nodes to take away, one at a time, in the real model.
        """
        advice = "Train them with fewbits features MODEL TEXT --site transcoder --layer all."
        transcoders = [run.dictionary for run in self.runs if isinstance(run.dictionary, Transcoder)]
        if len(transcoders) < len(self.runs):
            raise InputError(f"tracing needs transcoders, and this sweep has other dictionaries. {advice}")
        model, layers = self.model, [run.settings["layer"] for run in self.runs]
        if layers != list(range(model.n_layers)):
            raise InputError(
                f"tracing needs exactly one transcoder for each of the model's {model.n_layers} layers, but this "
                f"sweep's are for the layers {', '.join(map(str, layers))}. {advice}"
            )
        from fewbits.lm.analysis.trace.tracing import attribution_graph

        catalogues = [run.catalogue for run in self.runs]
        return attribution_graph(
            model,
            transcoders,
            model.tokenizer.prompt(prompt, continued=True),
            max_features,
            measure,
            titles=[catalogue.titles for catalogue in catalogues],
            feature_page=lambda layer, feature: catalogues[layer].find(feature),
        )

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
