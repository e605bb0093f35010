"""Every command, thrown at odd --out paths. No input or foreign file changes, and each output is whole or absent."""

import inspect
import os
import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import TEXTS

import fewbits as fb
from fewbits.cli import COMMANDS, KINDS
from fewbits.io.output_folders import claim_folder
from fewbits.io.outputs import claim

FORMATS = Path(__file__).parents[1] / "formats"
BRIEF = "--max-epochs 1"
# What follows the command's name, and the suffix of its output. A slash stands for a folder.
RECIPES = {
    "features": [("lm books --components 8 -k 2 --context 16 --tokens 2000 --max-epochs 1", "/")],
    "export": [("topk --to saelens", "/"), ("run --to sparsify", "/")],
    "compare": [("run books book.txt", ".csv")],
    "explain": [("run --prompt The", ".html")],
    "trace": [("transcoders --prompt The", ".html")],
    "encode": [("ksvd rows.npy", ".npy"), ("ksvd rows.csv", ".csv"), ("ksvd rows.npy", ".npz")],
    "score": [("made bits.npy", ".npy"), ("table table.csv", ".csv"), ("table table.csv", ".parquet")],
    "sample": [("pixelcnn --seed 0", ".png"), ("rnn -n 2 --length 40 --seed 0", ".txt")],
    "complete": [("made bits.npy", ".npy")],
    "predict": [("labelled bits.npy", ".csv")],
    "impute": [("made bits.npy", ".csv"), ("table table.csv", ".csv")],
    "audit": [("table.csv", ".csv")],
    "defend": [("pixelcnn squares.npy", ".npz")],
    "denoise": [("photos/0.png", ".jpg"), ("photos/0.png", ".tif")],
    "inpaint": [("photos/0.png --missing mask.png", ".png")],
    "report": [("ksvd rows.npy", ".html")],
    "fit ksvd": [("photos --components 4 -k 2 --patches 50", ".png")],
    "fit lasso": [("rows.npy --components 4", ".npy")],
    "fit kmeans": [("rows.csv", "")],
    "fit sae": [(f"rows.npy --components 4 -k 2 {BRIEF}", "")],
    "fit transcoder": [(f"rows.npy bits.npy --components 4 -k 2 {BRIEF}", "")],
    "fit chain-rule": [("bits.npy", "")],
    "fit bayes-net": [("bits.npy --valid more.npy", "")],
    **{f"fit {kind}": [(f"bits.npy {BRIEF}", "")] for kind in ("fvsbn", "nade", "made")},
    "fit auto": [("bits.npy --max-models 1", "")],
    "fit table": [(f"table.csv {BRIEF}", "")],
    **{f"fit {kind}": [(f"book.txt --width 8 --depth 1 {BRIEF}", "")] for kind in ("rnn", "transformer")},
    "fit pixelcnn": [(f"squares.npy --width 2 --depth 1 {BRIEF}", "")],
}
NAMES = [*COMMANDS, *(f"fit {kind}" for kind in KINDS)]
CASES = [(name, *recipe) for name in NAMES for recipe in RECIPES.get(name, [])]


def test_no_command_is_left_out():
    for name in set(NAMES) - set(RECIPES):
        module, _, function = (COMMANDS[name][0] if name in COMMANDS else f"fit:{name[4:]}").partition(":")
        parameters = inspect.signature(getattr(import_module(f"fewbits.cli.{module}"), function)).parameters
        assert "out" not in parameters, f"{name} needs a line in RECIPES"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_model, run, layers):
    rng = np.random.default_rng(0)
    with chdir(folder := tmp_path_factory.mktemp("inputs")):
        for name in "ksvd", "made", "rnn", "pixelcnn", "topk":
            shutil.copy(FORMATS / f"0.1.0/{name}.safetensors", name)
        shutil.copy(FORMATS / "0.3.0/labelled-made.safetensors", "labelled")
        np.save("rows.npy", rows := rng.random((60, 4)))
        np.savetxt("rows.csv", rows, delimiter=",")
        for name, values in {"bits": rows > 0.5, "more": rows > 0.4, "squares": rows.reshape(-1, 2, 2) * 49}.items():
            np.save(name, values.astype(int))
        pd.DataFrame({"size": rows[:, 0].round(2), "kind": ["a", "b"] * 30}).to_csv("table.csv", index=False)
        fb.TableModel(max_epochs=1).fit("table.csv").save("table")
        for name in "photos", "books":
            Path(name).mkdir()
        for n in range(2):
            Image.fromarray(rng.integers(256, size=(24, 24), dtype=np.uint8)).save(f"photos/{n}.png")
        Image.fromarray(rng.random((24, 24)) < 0.1).save("mask.png")
        for n, text in enumerate(TEXTS[:30]):
            Path(f"books/{n}.txt").write_text(text)
        Path("book.txt").write_text(TEXTS[30])
        shutil.copytree(tiny_model, "lm")
        shutil.copytree(run.folder, "run")
        shutil.copytree(layers.folder, "transcoders")
    return folder


def snapshot(folder):
    """Unfinished work that a later command resumes is no output."""
    paths = (path for path in folder.rglob("*") if ".unfinished" not in path.parts and path.suffix != ".checkpoint")
    files = (path for path in paths if path.is_symlink() or not path.is_dir())
    return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in files}


def spell(target, how, suffix):
    """Another way to say `target`, if it can be said so."""
    alias = Path(f"alias{suffix}")
    match how:
        case "detour":
            return "nope/.." / target
        case "absolute":
            return target.absolute()
        case "linked folder":
            Path("here").symlink_to(".")
            return "here" / target
        case "link":
            alias.symlink_to(target)
            return alias
        case "hard link" if os.path.isfile(target):  # noqa: PTH113  (Path would raise at a long name)
            alias.hardlink_to(target)
            return alias
    return target


def prepare(where, suffix, is_folder, sources, choice):
    """A place to write, and whether the command may: always, never, or with --overwrite."""
    target, source = Path(f"out{suffix}"), sources[choice % len(sources)]
    match where:
        case "input":
            return source, "never"
        case "inside an input":
            members = sorted(path for path in source.rglob("*") if path.is_file()) or [source]
            return members[choice % len(members)], "never"
        case "the user's file":
            target.write_text("mine")
            return target, "never" if is_folder else "with --overwrite"
        case "beside the user's files":
            Path("mine/features").mkdir(parents=True)
            for name in "notes.txt", "features/notes.csv":
                Path("mine", name).write_text("mine")
            return Path("mine") if is_folder else "mine" / target, "always"
        case "under a file":
            Path("file").write_text("mine")
            return "file" / target, "never"
        case "loop":
            target.symlink_to(target)
            return target, "never"
        case "long name":
            return Path("é" * 117 + suffix), "always"
        case "too long a name":
            return Path("é" * 128 + suffix), "never"
    return "new/deep" / target, "always"


@contextmanager
def rival(out, is_folder):
    """Another writer, which has claimed the same place."""
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        claimed = claim_folder(out) if is_folder else claim(out, overwrite=True)
        thread.submit(claimed.__enter__).result()
        stack.callback(lambda: thread.submit(claimed.__exit__, None, None, None).result())
        yield


@contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_whole(name, out):
    if name.startswith(("fit", "features", "export")):
        fb.load(out)
    elif out.suffix == ".html":
        assert out.read_text().rstrip().endswith("</html>")
    elif out.suffix in (".png", ".jpg", ".tif"):
        Image.open(out).load()
    else:
        {".npy": np.load, ".npz": np.load, ".parquet": pd.read_parquet}.get(out.suffix, Path.read_text)(out)


PLACES = ["new", "input", "inside an input", "the user's file", "beside the user's files", "under a file", "loop"]
PLACES += ["long name", "too long a name"]
SPELLINGS = ["plain", "detour", "absolute", "linked folder", "link", "hard link"]


@pytest.mark.parametrize(("name", "arguments", "suffix"), CASES)
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    where=st.sampled_from(PLACES),
    how=st.sampled_from(SPELLINGS),
    overwrite=st.booleans(),
    trouble=st.sampled_from([None, None, "rival", "full disk"]),
    choice=st.integers(0, 9),
)
@example(where="input", how="link", overwrite=True, trouble=None, choice=0)
@example(where="input", how="detour", overwrite=False, trouble=None, choice=1)
@example(where="inside an input", how="hard link", overwrite=True, trouble=None, choice=1)
@example(where="the user's file", how="plain", overwrite=True, trouble="full disk", choice=0)
@example(where="beside the user's files", how="plain", overwrite=True, trouble="full disk", choice=0)
@example(where="new", how="detour", overwrite=True, trouble="rival", choice=0)
@example(where="beside the user's files", how="plain", overwrite=True, trouble=None, choice=0)
def test_nothing_is_lost(inputs, command, name, arguments, suffix, where, how, overwrite, trouble, choice):
    is_folder, suffix = suffix == "/", suffix.strip("/")
    sources = [Path(word) for word in arguments.split() if (inputs / word).exists()]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for top in {source.parts[0] for source in sources}:
            (shutil.copytree if (inputs / top).is_dir() else shutil.copy)(inputs / top, top)
        target, allowed = prepare(where, suffix, is_folder, sources, choice)
        out = spell(target, how, suffix)
        landing, before = Path(os.path.realpath(out)), snapshot(Path.cwd())
        may_write = allowed == "always" or (allowed == "with --overwrite" and overwrite)
        with ExitStack() as stack:
            if trouble and may_write:
                stack.enter_context(rival(out, is_folder) if trouble == "rival" else full_disk(40))
            status, _, errors = command(*name.split(), *arguments.split(), "--out", out, *["--overwrite"] * overwrite)
        after = snapshot(Path.cwd())
        if may_write and not trouble:
            assert status == 0, errors
            assert_whole(name, landing)
            before.pop(landing, None)
            assert after.items() >= before.items()
            assert all(path.is_relative_to(landing) and path.name[0] != "." for path in after.keys() - before.keys())
        else:
            assert status == 1 and errors.splitlines()[-1].startswith("error: ")
            assert after == before


def test_a_report_spares_its_runs_page(run, tmp_path, command):
    shutil.copytree(run.folder, tmp_path / "run")
    np.save(tmp_path / "x.npy", np.ones((9, 32)))
    assert command("report", tmp_path / "run", tmp_path / "x.npy", "--out", tmp_path / "run", "--overwrite")[0] == 1
    assert (tmp_path / "run/index.html").read_bytes() == run.report.read_bytes()
    for _ in range(2):
        words = "report", tmp_path / "run", tmp_path / "x.npy", "--out", tmp_path / "run/rows.html", "--overwrite"
        assert command(*words)[0] == 0


def test_python_goes_through_the_same_door(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "copy"))
    before, model, rows = snapshot(Path.cwd()), fb.load("topk"), np.load("rows.npy", mmap_mode="r")
    Path("page.html").symlink_to("rows.npy")
    for attempt in (
        lambda: model.save("nope/../rows.npy"),
        lambda: model.save("lm/model.safetensors"),
        lambda: fb.report(model, rows, "page.html", overwrite=True),
        lambda: fb.report(model, rows, "run"),
        lambda: fb.features("lm", "books", "lm", overwrite=True),
        lambda: fb.features("lm", "books", "nope/../books", overwrite=True),
        lambda: fb.features("lm", "books", "run", dictionary="run", overwrite=True),
    ):
        with pytest.raises(fb.InputError, match="out"):
            attempt()
    Path("page.html").unlink()
    assert snapshot(Path.cwd()) == before
    model.save("ksvd")
    assert isinstance(fb.load("ksvd"), fb.SparseAutoencoder)
