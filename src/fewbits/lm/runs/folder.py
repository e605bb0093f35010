"""A run's folder. Work goes into a hidden subfolder, so that an earlier result stays whole until a new one is."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fewbits.io.model_files import check_version
from fewbits.io.outputs import Location, read_json, write_json
from fewbits.runtime.errors import InputError
from fewbits.training import ranks

MANIFEST, MODEL, METRICS = "run.json", "model.safetensors", "metrics.json"
RESULTS = ("features", "index.html", METRICS, MODEL, MANIFEST)  # moved in this order: the manifest vouches for the rest


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds no finished run. If one was interrupted, repeat its command.")
    manifest = read_json(folder / MANIFEST)
    check_version(folder / MANIFEST, manifest.get("format_version"))
    return manifest


class RunFolder:
    def __init__(self, path: Location, overwrite: bool) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.work = self.path / ".unfinished"
        self._plan = self.work / "plan.json"
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{path} is a file, but a run needs a folder.")
        if not (self.path / MANIFEST).exists() and not self._plan.exists():
            for name in RESULTS:
                # A folder of the user's that only shares our name is never deleted.
                if (self.path / name).is_dir() or ((self.path / name).exists() and not overwrite):
                    raise InputError(f"{self.path / name} is in the way. Move it, or choose another --out.")

    def _refuse_other(self, found: dict[str, Any], manifest: dict[str, Any], what: str) -> None:
        if found != manifest and not self.overwrite:
            theirs, ours = found.get("settings", {}), manifest["settings"]
            differences = ", ".join(f"{name} {theirs.get(name)}" for name in ours if theirs.get(name) != ours[name])
            raise InputError(
                f"{self.path} holds {what} ({differences or 'other text or weights'}). "
                "Choose another --out, or pass --overwrite."
            )

    def has_finished(self, manifest: dict[str, Any]) -> bool:
        if self.overwrite or not (self.path / MANIFEST).exists():
            return False
        self._refuse_other(read_json(self.path / MANIFEST), manifest, "another run")
        return all((self.path / name).exists() for name in RESULTS)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(self.path / ".lock", blocking=False):
                yield
        except Timeout as error:
            raise InputError(
                f"another process is writing to {self.path}. Wait for it, or choose another --out."
            ) from error

    @contextmanager
    def working(self, manifest: dict[str, Any]) -> Iterator[bool]:
        """Yields whether there are results still to write into `work`, and then moves them into place."""
        with self._leading(manifest) if ranks.is_leader() else nullcontext(False) as unfinished:
            yield ranks.broadcast(unfinished)
        ranks.barrier()

    @contextmanager
    def _leading(self, manifest: dict[str, Any]) -> Iterator[bool]:
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self._plan.exists() and (plan := read_json(self._plan)) != manifest:
                # A run that stopped before it trained has nothing to lose.
                if any(self.work.glob("*.safetensors")):
                    self._refuse_other(plan, manifest, "another, unfinished run")
                shutil.rmtree(self.work)
            write_json(self._plan, manifest)
            yield not (self.work / MANIFEST).exists()
            write_json(self.work / MANIFEST, manifest)
            (self.path / MANIFEST).unlink(missing_ok=True)
            for name in RESULTS:
                if (self.work / name).exists():
                    if (self.path / name).is_dir():
                        shutil.rmtree(self.path / name)
                    (self.work / name).replace(self.path / name)
            shutil.rmtree(self.work)
