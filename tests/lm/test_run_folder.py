"""A run's folder is shared with its owner's files."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest

import fewbits as fb
from fewbits.lm.runs.folder import RunFolder

FORMATS = Path(__file__).parents[1] / "formats"
MINE = dict.fromkeys(("features/notes.csv", "features/old/0.js", "labels.csv", "notes.txt", ".lock"), b"mine")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def results(pages):
    names = "index.html", "metrics.json", "model.safetensors", *(f"features/{n}.js" for n in range(pages))
    return dict.fromkeys((*names, f"extra{pages}.bin"), f"loaded({pages})".encode())


def write_run(out, pages, overwrite=False, inputs=()):
    manifest = {"format_version": 1, "activations": "key", "settings": {"pages": pages}}
    folder = RunFolder(out, overwrite, inputs)
    if not folder.has_finished(manifest):
        with folder.working(manifest) as unfinished:
            if unfinished:
                put(folder.work, results(pages) | {"checkpoint.safetensors": b""})


def assert_holds(out, pages, others):
    files = contents(out)
    assert set(json.loads(files.pop("run.json"))["files"]) == {*results(pages), "run.json"}
    assert files == results(pages) | others


def test_only_listed_files_are_replaced_or_deleted(tmp_path):
    put(tmp_path, MINE)
    write_run(tmp_path, 3)
    assert_holds(tmp_path, 3, MINE)
    write_run(tmp_path, 1, overwrite=True)
    assert_holds(tmp_path, 1, MINE)
    (tmp_path / "features/0.js").unlink()
    write_run(tmp_path, 1)
    assert_holds(tmp_path, 1, MINE)


@pytest.mark.parametrize("old", ["0.1.0/run", "0.2.0/sweep/m2"])
def test_a_run_without_a_list_is_replaced_safely(tmp_path, old):
    out = shutil.copytree(FORMATS / old, tmp_path / "run")
    put(out, MINE | {"features/7.js": b"loaded({});\n"})
    write_run(out, 1, overwrite=True)
    assert_holds(out, 1, MINE)


@pytest.mark.parametrize(
    "name", ["run.json", "index.html", "model.safetensors", "features", "features/0.js", ".unfinished/draft.txt"]
)
def test_anothers_file_is_refused_before_the_work(tmp_path, name):
    put(tmp_path, theirs := {name: b'{"settings": {"rate": 1}}'})
    with pytest.raises(fb.InputError, match="in the way"):
        RunFolder(tmp_path, overwrite=True)
    assert contents(tmp_path) == theirs


def test_a_late_clash_keeps_the_work(tmp_path):
    put(tmp_path, {"extra1.bin": b"mine"})
    with pytest.raises(fb.InputError, match=r"extra1\.bin is in the way"):
        write_run(tmp_path, 1, overwrite=True)
    assert (tmp_path / ".unfinished/model.safetensors").exists()
    (tmp_path / "extra1.bin").rename(tmp_path / "moved.bin")
    write_run(tmp_path, 1)
    assert_holds(tmp_path, 1, {"moved.bin": b"mine"})


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    write_run(out := tmp_path / "run", 1)
    put(tmp_path, {"thesis/draft.tex": b"mine", "run/labels.csv": b"mine"})
    (out / "link").symlink_to(tmp_path / "thesis")
    manifest = json.loads((out / "run.json").read_text())
    manifest["files"] += ["../thesis/draft.tex", str(tmp_path / "thesis/draft.tex"), "link/draft.tex", "labels.csv"]
    (out / "run.json").write_text(json.dumps(manifest))
    write_run(out, 2, overwrite=True)
    assert (tmp_path / "thesis/draft.tex").exists() and (out / "labels.csv").exists()


def test_inputs_are_refused_but_may_lie_beside_the_run(tmp_path):
    write_run(out := tmp_path / "run", 1)
    put(out, {"book.txt": b"mine"})
    for source in out, out / "model.safetensors", tmp_path / "nope/../run/features/0.js":
        with pytest.raises(fb.InputError, match="also an input"):
            write_run(tmp_path / "nope/../run", 2, True, [source])
    write_run(out, 2, True, [out / "book.txt", tmp_path])
    assert_holds(out, 2, {"book.txt": b"mine"})


@pytest.mark.parametrize("then", [2, 4])
def test_an_interruption_at_any_move_is_recovered_from(tmp_path, monkeypatch, then):
    replace = Path.replace
    for allowed in count():
        put(out := tmp_path / str(allowed), MINE)
        write_run(out, 3)
        moves = count()

        def failing(path, target, moves=moves, allowed=allowed):
            if next(moves) == allowed:
                raise KeyboardInterrupt
            return replace(path, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", failing)
                write_run(out, 2, overwrite=True)
            break
        except KeyboardInterrupt:
            if (out / "run.json").exists():
                assert contents(out).items() >= results(3).items()
        write_run(out, then, overwrite=True)
        assert_holds(out, then, MINE)
    assert allowed > 7
