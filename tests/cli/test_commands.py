import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import sparse
from support import TEXTS, planted

import fewbits as fb
from fewbits.cli import COMMANDS, KINDS

ROWS = planted(500)[0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Too short.")
    return tmp_path


def test_help_loads_nothing_heavy():
    code = "import sys, fewbits.cli; fewbits.cli.main(['--help']); assert not {'torch', 'numpy'} & set(sys.modules)"
    assert "features" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", [*COMMANDS, *(f"fit {kind}" for kind in KINDS)])
def test_every_command_has_help(command, name):
    status, out, _ = command(*name.split(), "--help")
    assert status == 0
    assert f"fewbits {name}" in out


def test_fit_encode_info(command):
    assert command("fit", "sae", "rows.npy", "--out", "m", "--components", 32, "-k", 3, "--seed", 1)[0] == 0
    expected = fb.SparseAutoencoder(32, 3, random_state=1).fit(ROWS).transform(ROWS).toarray()
    for name in "z.npz", "z.npy", "z.csv":
        assert command("encode", "m", "rows.npy", "--out", name)[0] == 0
    np.testing.assert_array_equal(sparse.load_npz("z.npz").toarray(), expected)
    np.testing.assert_array_equal(np.load("z.npy"), expected)
    rows, atoms, values = np.loadtxt("z.csv", np.float32, delimiter=",", skiprows=1).T
    np.testing.assert_array_equal(expected[rows.astype(int), atoms.astype(int)], values)
    assert json.loads(command("info", "m")[1])["options"]["k"] == 3
    assert "--overwrite" in command("encode", "m", "rows.npy", "--out", "z.npz")[2]
    assert "also an input" in command("encode", "m", "rows.npy", "--out", "rows.npy", "--overwrite")[2]


def test_features_gives_what_python_gives(command, tiny_model, run):
    status, out, _ = command(
        "features", tiny_model, "text.jsonl", "--out", "run", "--components", 200, "-k", 6, "--context", 32
    )
    assert status == 0
    assert "index.html" in out
    assert json.loads(command("info", "run")[1])["metrics"] == run.metrics


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("features ./nowhere/model text.jsonl", "cannot load the model"),
        ("features BROKEN text.jsonl", "cannot load the model"),
        ("features MODEL text.jsonl --layer 9", "out of range"),
        ("features MODEL empty.txt", "empty"),
        ("features MODEL", "empty"),
        ("features MODEL short.txt", "too little text"),
        ("features MODEL absent.txt", "no such file"),
        ("features MODEL text.jsonl -k 9 --components 8", "only 8 features"),
        ("features MODEL text.jsonl --site heads", "heads"),
        ("fit sae short.txt", "no rows of numbers"),
        ("encode rows.npy rows.npy", "not a fewbits file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tiny_model, folder, arguments, message):
    broken = shutil.copytree(tiny_model, folder / "BROKEN") / "model.safetensors"
    broken.write_bytes(broken.read_bytes()[:-100])
    status, _, errors = command(*[tiny_model if a == "MODEL" else a for a in arguments.split()], "--out", "out.npz")
    assert status != 0
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert message in errors
    assert not (folder / "out.npz").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_fit_resumes(command, folder, how):
    arguments = ["fit", "sae", "rows.npy", "--out", "m", "--components", "64", "--max-epochs", "600", "--seed", "0"]
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from fewbits.training import loop; loop.CHECKPOINT_SECONDS = 0; from fewbits.cli import main; main()"
    )
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (folder / "m.checkpoint").exists():
        time.sleep(0.005)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1]
    assert not (folder / "m").exists()
    assert command(*arguments)[0] == 0
    whole = fb.SparseAutoencoder(64, max_epochs=600, random_state=0).fit(ROWS)
    np.testing.assert_array_equal(fb.load("m").components_, whole.components_)
    assert not (folder / "m.checkpoint").exists()
