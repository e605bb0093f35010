"""Damaged and oversized files, in a process that may use little memory."""

import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fewbits.io.model_files import load_arrays, save_arrays

FORMATS = Path(__file__).parents[1] / "formats"
KSVD, MADE, RNN = (FORMATS / f"0.1.0/{name}.safetensors" for name in ("ksvd", "made", "rnn"))
TABLE, CAP = FORMATS / "0.2.0/table.safetensors", 6 * 2**30
RUNNER = """
import json, sys
from fewbits.cli import main
for words in json.loads(sys.argv[1]):
    try:
        main([*words, "--overwrite"])
    except SystemExit as stop:
        print(stop.code)
"""


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :]


def hollow(path, start, size):
    """A huge file that takes no room on disk."""
    Path(path).write_bytes(start)
    os.truncate(path, len(start) + size)


def huge_header(file, shape):
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})


def cases():
    np.save("rows.npy", rows := np.random.default_rng(0).random((500, 4)))
    np.savez("rows.npz", rows)
    pd.DataFrame(rows).to_parquet("rows.parquet")
    Image.fromarray(np.uint8(rows * 255).reshape(40, 50)).save("photo.png")
    Image.new("1", (20_000, 20_000)).save("vast.png")
    for source in KSVD, MADE, TABLE, *map(Path, ("rows.npy", "rows.npz", "rows.parquet", "photo.png")):
        content = source.read_bytes()
        Path(f"cut-{source.name}").write_bytes(content[: len(content) // 2])
        place = {".npy": 12, ".parquet": len(content) - 6}.get(source.suffix, len(content) // 2)
        Path(f"flip-{source.name}").write_bytes(flipped(content, place))
    for damage in "cut", "flip":
        yield from ((["report", f"{damage}-{own.name}", "rows.npy"], "damaged") for own in (KSVD, MADE, TABLE))
        yield from ((["encode", KSVD, f"{damage}-rows.{suffix}"], "damaged") for suffix in ("npy", "npz"))
        yield ["fit", "table", f"{damage}-rows.parquet"], "damaged"
        yield ["denoise", f"{damage}-photo.png"], "photo.png"
    hollow("vast.safetensors", KSVD.read_bytes(), 2 * CAP)
    yield ["encode", "vast.safetensors", "rows.npy"], "GiB of memory"
    for source, options in (MADE, {"hidden": [10**11]}), (RNN, {"depth": 10**8}):
        facts, arrays = load_arrays(source)
        save_arrays(source.stem, facts | {"options": facts["options"] | options}, arrays)
        yield ["sample", source.stem], "at most"
    with zipfile.ZipFile("vast.npz", "w") as archive, archive.open("rows.npy", "w") as file:
        huge_header(file, (10**11, 4))
    yield ["encode", KSVD, "vast.npz"], "memory"
    hollow("vast.csv", b"a,b\n", 2 * CAP)
    yield from (([*words, "vast.csv"], "NUL") for words in (["encode", KSVD], ["score", TABLE], ["fit", "rnn"]))
    Path("wide.csv").write_text((",".join(f"c{n}" for n in range(5000)) + "\n") * 3)
    yield ["fit", "table", "wide.csv"], "the most is 4,096"
    yield ["denoise", "vast.png"], "pixels"
    yield ["fit", "sae", "rows.npy", "--components", 10**8], "GiB of memory"
    yield ["sample", MADE, "-n", 10**10], "GiB of memory"


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_each_gets_one_clear_line_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands, causes = zip(*cases())
    commands = [[*map(str, words), "--out", "out.csv" if TABLE in words else "out.npy"] for words in commands]
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, json.dumps(commands)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.split() == ["1"] * len(commands), done.stderr
    for line, cause in zip(done.stderr.splitlines(), causes, strict=True):
        assert line.startswith("error: ") and cause in line
    assert not list(tmp_path.glob("*out*"))
