"""Runs every speed benchmark, showing each one's own table, and then prints the table of ratios.

A benchmark whose peer or input is not given is left out, and named at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import AVX2, header, row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="the data sets; each script's --help names its files")
parser.add_argument("--nanogpt", help="a checkout of nanoGPT")
parser.add_argument("--generative", help="a checkout of pytorch-generative")
parser.add_argument("--circuit-tracer", help="the Python of an environment with circuit-tracer 0.5.0")
parser.add_argument("--sweep", help="for tracing: the folder of fewbits features --site transcoder --layer all")
parser.add_argument("--beside", help="for the main job: the src folder of another version of fewbits")
parser.add_argument("--avx2", action="store_true", help="hold every side to AVX2")
parser.add_argument("--only", nargs="+", help="the names of some of the scripts")
options = parser.parse_args()

data, text = ["--data", options.data], options.data / "text"
runs = [
    ("main_job", "EleutherAI/pythia-70m", text / "books", "--beside", options.beside),
    ("main_job", "distilbert/distilgpt2", text / "wikitext2_test.txt", "--beside", options.beside),
    ("harvesting",),
    ("sae_quality", *data),
    ("sae_transcoders", *data),
    ("sae_step",),
    ("sae_kinds", *data),
    ("sae_wide",),
    ("tracing", "--sweep", options.sweep, "--peer", options.circuit_tracer),
    ("denoising", *data),
    ("coding", *data),
    ("learning", *data),
    ("density_speed", *data, "--peer", options.generative),
    ("text", *data, "--peer", options.nanogpt, "--models"),
]
if unknown := set(options.only or ()) - {name for name, *_ in runs}:
    parser.error(f"there is no benchmark named {min(unknown)}")
runs = [run for run in runs if not options.only or run[0] in options.only]

ratios = {}
with tempfile.TemporaryDirectory() as folder:
    (log := Path(folder, "ratios")).touch()
    environment = os.environ | {"FEWBITS_RATIOS": str(log)} | (AVX2 if options.avx2 else {})
    for name, *arguments in (run for run in runs if None not in run):
        print(f"\n{name}.py\n", flush=True)
        subprocess.run(
            [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments], env=environment, check=True
        )
    for job, peer, value in map(json.loads, log.read_text().splitlines()):
        ratios.setdefault((job, peer), []).append(value)

print()
header("Job", "Beside", "Times as fast")
for (job, peer), values in ratios.items():
    ends = (f"{value:.{int(value < 10)}f}" for value in (min(values), max(values)))
    row(job, peer, "–".join(dict.fromkeys(ends)))
if left_out := dict.fromkeys(run[0] for run in runs if None in run):
    print(f"\nLeft out, for lack of a peer or an input: {', '.join(left_out)}")
