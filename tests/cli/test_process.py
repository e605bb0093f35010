"""The command as a process: signals, rivals, pipes and shells."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewbits as fb

KSVD = Path(__file__).parents[1] / "formats/0.1.0/ksvd.safetensors"
# Stops with its output written but not yet in place, says so, and waits.
PAUSING = """
import os, sys
os.fsync = lambda _: (print("writing", flush=True), sys.stdin.read())
from fewbits.cli import main
main()
"""


def start(program, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], text=True, **pipes)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_second_writer_is_refused_and_a_stopped_one_leaves_nothing(tmp_path, command, number):
    np.save(rows := tmp_path / "rows.npy", np.eye(4))
    words = "fit", "kmeans", rows, "--components", 2, "--quiet", "--out", tmp_path / "model"
    with start(PAUSING, *words) as first:
        assert first.stdout.readline() == "writing\n"
        assert "another process" in command(*words)[2]
        first.send_signal(number)
        status = first.wait()
        if number == signal.SIGTERM:
            assert status == 143 and first.stderr.read().startswith("error: interrupted")
            assert list(tmp_path.iterdir()) == [rows]
    assert command(*words)[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.npy"]


@pytest.mark.parametrize("module", ["cyclopts", "numpy"])
def test_ctrl_c_while_importing_gets_one_line(module):
    program = f"""
import signal, sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == {module!r} and signal.raise_signal(2))
signal.signal(2, signal.default_int_handler)
from fewbits.cli import main
main()
"""
    with start(program, "info", KSVD) as process:
        errors = process.communicate()[1]
    assert process.returncode == 130 and len(errors.splitlines()) == 1


def test_any_text_reaches_an_8_bit_pipe(tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(4))
    words = [sys.executable, "-m", "fewbits", "report", KSVD, "rows.npy", "--out", "한국어"]
    output = subprocess.check_output(words, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "한국어" in output.decode("unicode_escape")


def test_patterns_that_the_shell_left(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a", "b":
        Path(f"{name}.txt").write_text(name * 200)
        Image.new("L", (9, 9)).save(f"{name}.png")
    assert command("fit", "rnn", "*.txt", "--width", 4, "--max-epochs", 1, "--out", "model")[0] == 0
    assert fb.load("model").trained_on_["sequences"] == 2
    assert "also an input" in command("fit", "ksvd", "*.png", "--out", "b.png", "--overwrite")[2]


def test_a_command_ends_quietly_once_triton_is_loaded():
    pytest.importorskip("triton")
    code = "import triton; from fewbits.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], check=True, capture_output=True, text=True)
    assert not done.stderr
