"""A run's folder. Its manifest lists the files that fewbits wrote, and no other is ever replaced or deleted.

Work goes into a hidden subfolder, so that an earlier result stays whole until a new one is.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fewbits.io.model_files import check_version
from fewbits.io.output_folders import check_folder, move_files, obstacle, visible_files
from fewbits.io.outputs import LOCK, PARTIAL, Inputs, Json, Location, locked, read_json, refuse_inputs, write_json
from fewbits.reports.labels import LABELS, SCRIPT
from fewbits.runtime.errors import InputError
from fewbits.training import ranks

MANIFEST, MODEL, METRICS = "run.json", "model.safetensors", "metrics.json"
# The files of every run. A clash with one of these, or with a page of features, is refused before the work.
RESULTS = ("index.html", METRICS, MODEL, MANIFEST)
# In the work folder: the run being made, and the files that are ours while there is no manifest to say so.
PLAN, JOURNAL = "plan.json", ".journal.json"
NOT_RESULTS = PLAN, LABELS, "checkpoint"


def _is_manifest(content: Json) -> bool:
    return {"format_version", "activations", "settings"} <= content.keys() and isinstance(content["settings"], dict)


def read_manifest(folder: Path) -> Json:
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds no finished run. If one was interrupted, repeat its command.")
    manifest = read_json(folder / MANIFEST)
    if "format_version" not in manifest:
        raise InputError(f"{folder / MANIFEST} was not written by fewbits. Give the folder of a run.")
    check_version(folder / MANIFEST, manifest["format_version"])
    return manifest


def _without_files(manifest: Json) -> Json:
    return {key: value for key, value in manifest.items() if key != "files"}


def _feature_pages(folder: Path) -> list[str]:
    return [f"features/{path.name}" for path in folder.glob("features/*.js") if path.stem.isdecimal()]


def files_of(path: Path) -> list[Path]:
    """What a run or a sweep is made of, as inputs to `claim`, so that other outputs can be kept in its folder.

    Any other path stands for itself.
    """
    runs = [manifest.parent for pattern in (MANIFEST, f"*/{MANIFEST}") for manifest in path.glob(pattern)]
    files = [path / "sweep.json", path / "index.html"]
    for run in runs:
        listed = read_json(run / MANIFEST).get("files") or [*RESULTS, *_feature_pages(run)]
        files += [run / str(name) for name in (*listed, LABELS)]
    return files if runs else [path]


def _in_the_way(path: Path) -> InputError:
    return InputError(f"{path} is in the way, and is not part of a run. Move it, or choose another --out.")


class RunFolder:
    def __init__(self, path: Location, overwrite: bool, inputs: Inputs = ()) -> None:
        self.inputs, self.overwrite = list(inputs), overwrite
        self.path = check_folder(path, self.inputs)
        self.work = self.path / ".unfinished"
        if ranks.is_leader():  # the others could look while it moves files
            self._check_work()
            self._check_room([*RESULTS, "search.js", SCRIPT, "features/0.js", *_feature_pages(self.path)])

    def _stored(self, path: Path) -> Json | None:
        """The manifest or plan at `path`, if there is one."""
        if not path.exists():
            return None
        with suppress(InputError):
            if _is_manifest(content := read_json(path)):
                return content
        raise _in_the_way(path)

    def _check_work(self) -> None:
        if self.work.is_symlink() or self.work.is_file():
            raise _in_the_way(self.work)
        others = [path for path in self.work.glob("*") if path.name != JOURNAL and path.suffix != PARTIAL]
        if others and self._stored(self.work / PLAN) is None:
            raise _in_the_way(self.work)

    def _listed(self, manifest: Json) -> list[str]:
        if "files" in manifest:
            return self._inside(manifest["files"])
        # Before 0.3.0 there was no list, and always these files.
        pages = self._inside(_feature_pages(self.path))
        return [*RESULTS, *(name for name in pages if (self.path / name).read_bytes().startswith(b"loaded("))]

    def _inside(self, names: Iterable[object]) -> list[str]:
        """A manifest may come from anyone, so it is not trusted to name what lies outside its folder."""
        paths = [Path(str(name)) for name in names]
        plain = [path.as_posix() for path in paths if not path.anchor and ".." not in path.parts]
        return [name for name in plain if name != LABELS and not obstacle(self.path, name, [name])]

    def _ours(self) -> set[str]:
        manifest = self._stored(self.path / MANIFEST)
        ours = {MANIFEST, *self._listed(manifest)} if manifest else set()
        if (self.work / JOURNAL).exists():
            ours.update(self._inside(read_json(self.work / JOURNAL)["files"]))
        return ours

    def _check_room(self, names: Iterable[str]) -> None:
        ours = self._ours()
        refuse_inputs([self.path / name for name in ours], self.inputs, inside_folders=False)
        for name in names:
            if path := obstacle(self.path, name, ours):
                raise _in_the_way(path)

    def _refuse_other(self, stored: Json, manifest: Json, what: str) -> None:
        if _without_files(stored) != manifest and not self.overwrite:
            theirs, ours = stored["settings"], manifest["settings"]
            differences = ", ".join(f"{name} {theirs.get(name)}" for name in ours if theirs.get(name) != ours[name])
            raise InputError(
                f"{self.path} holds {what} ({differences or 'other text or weights'}). "
                "Choose another --out, or pass --overwrite."
            )

    def has_finished(self, manifest: Json) -> bool:
        """Whether the folder holds this run, whole. Raises if it holds another that may not be replaced."""
        if self.overwrite or (stored := self._stored(self.path / MANIFEST)) is None:
            return False
        self._refuse_other(stored, manifest, "another run")
        return all((self.path / name).exists() for name in self._listed(stored))

    @contextmanager
    def working(self, manifest: Json) -> Iterator[bool]:
        """Yields whether there are results still to write into `work`, and then moves them into place.

        The results are the files left there, other than hidden ones and checkpoints.
        """
        with self._leading(manifest) if ranks.is_leader() else nullcontext(False) as unfinished:
            yield ranks.broadcast(unfinished)
        ranks.barrier()

    @contextmanager
    def _leading(self, manifest: Json) -> Iterator[bool]:
        with locked(self.path / LOCK, self.path):
            self.has_finished(manifest)  # another process may have written a run since this one looked
            self._begin(manifest)
            unfinished = not (self.work / MANIFEST).exists()
            yield unfinished
            if unfinished:
                results = [name for name in visible_files(self.work) if not name.startswith(NOT_RESULTS)]
                write_json(self.work / MANIFEST, manifest | {"files": [*results, MANIFEST]})
            self._publish()

    def _begin(self, manifest: Json) -> None:
        plan = self._stored(self.work / PLAN)
        if plan is not None and plan != manifest:
            if any(self.work.glob("*.safetensors")):  # a run that stopped before it trained has nothing to lose
                self._refuse_other(plan, manifest, "another, unfinished run")
            self._clear_work(keep=(PLAN, JOURNAL))
        write_json(self.work / PLAN, manifest)

    def _clear_work(self, keep: tuple[str, ...]) -> None:
        (self.work / MANIFEST).unlink(missing_ok=True)  # first, since it vouches for the rest
        for path in self.work.iterdir():
            if path.name not in keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _publish(self) -> None:
        """Every step may be interrupted and repeated. The folder has no manifest while it is a mixture."""
        names = read_json(self.work / MANIFEST)["files"]
        self._check_room(names)
        earlier = self._ours()
        write_json(self.work / JOURNAL, {"files": sorted({*earlier, *names})})
        for name in MANIFEST, *earlier.difference(names):
            (self.path / name).unlink(missing_ok=True)
        move_files(self.work, self.path, [name for name in names if (self.work / name).exists()])
        self._clear_work(keep=(PLAN,))
        shutil.rmtree(self.work)
