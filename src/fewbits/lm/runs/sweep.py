"""Several runs from one harvest, and how their features relate."""

from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fewbits.io.model_files import FORMAT_VERSION, check_version
from fewbits.io.outputs import Location, read_json, write_json, write_text
from fewbits.lm.runs.run import Run
from fewbits.reports.features import read_summaries
from fewbits.reports.sweep import sweep_page
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import map_blocks

SWEEP = "sweep.json"
SWEPT = "kind", "n_components", "k", "random_state"
SPLIT_COSINE, SAME_COSINE = 0.5, 0.7


def check_sweep_folder(folder: Path, names: list[str]) -> None:
    """A folder holds one run, whose name is empty, or one sweep."""
    is_sweep = (folder / SWEEP).exists()
    if names == [""] and is_sweep:
        raise InputError(f"{folder} holds a sweep. Choose another --out.")
    if names != [""] and not is_sweep and (folder / "index.html").exists():
        raise InputError(f"{folder / 'index.html'} is in the way. Move it, or choose another --out.")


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


class Sweep:
    """The folder that `features` wrote for lists of options: its `runs`, a `table` of them, and the `report`'s path."""

    def __init__(self, folder: Location, runs: list[Run] | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.report = self.folder / "index.html"
        if runs is None:
            manifest = read_json(self.folder / SWEEP)
            check_version(self.folder / SWEEP, manifest.get("format_version"))
            runs = [Run(self.folder / Path(str(row.get("name"))).name) for row in manifest.get("runs", [])]
        self.runs = runs

    def __repr__(self) -> str:
        return f"<{len(self.runs)} runs: {self.report}>"

    @property
    def table(self) -> list[dict[str, Any]]:
        def row(run: Run) -> dict[str, Any]:
            total, l0 = run.settings["n_components"], run.metrics["l0"]
            dead = round(run.metrics["dead_fraction"] * total)
            return (
                {"name": run.folder.name, **{name: run.settings[name] for name in SWEPT}}
                | {name: run.metrics[name] for name in ("l0", "fvu", "fvu_without_outliers", "loss_recovered")}
                | {
                    "live": total - dead,
                    "dead": dead,
                    "bits": code_bits(l0, total),
                    "live_bits": code_bits(l0, total - dead),
                }
            )

        return list(map(row, self.runs))

    def splits(self, small: Run, large: Run) -> dict[int, list[int]]:
        """For each feature of `small`, those of `large` that have it as their nearest, closest first."""
        parents, cosines = nearest(large.dictionary.components_, small.dictionary.components_)
        children = [child for child in np.lexsort((-cosines, parents)).tolist() if cosines[child] >= SPLIT_COSINE]
        return {int(parent): list(own) for parent, own in groupby(children, parents.__getitem__)}

    def _alike(self, run: Run, apart_from: str) -> list[Run]:
        def others(run: Run) -> list[Any]:
            return [run.settings[name] for name in SWEPT if name != apart_from]

        return [other for other in self.runs if others(other) == others(run)]

    def recurring(self, run: Run) -> np.ndarray:
        """True for each feature that every other seed has too: the two are close, and each other's nearest."""
        if len(seeds := self._alike(run, "random_state")) < 2:
            raise InputError("this sweep has one seed. Give random_state a list.")
        atoms, found = run.dictionary.components_, True
        for other in (other.dictionary.components_ for other in seeds if other is not run):
            twins, cosines = nearest(atoms, other)
            found &= (cosines >= SAME_COSINE) & (nearest(other, atoms)[0][twins] == np.arange(len(atoms)))
        return np.asarray(found)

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
                    "tokens": read_summaries(run.folder),
                    "recurs": None if recurs is None else np.flatnonzero(recurs).tolist(),
                    "larger": self.runs.index(larger) if larger else None,
                    "splits": self.splits(run, larger) if larger else {},
                }
            )
        page = sweep_page(self.runs[0].settings, table, details, SPLIT_COSINE, SAME_COSINE)
        write_json(self.folder / SWEEP, {"format_version": FORMAT_VERSION, "runs": table})
        write_text(self.report, page)
