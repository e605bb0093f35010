"""Runs every speed benchmark, showing each one's own table, and then prints the table of ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import header, row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="the folder of data sets; each script's --help names its files")
parser.add_argument("--nanogpt", help="a checkout of nanoGPT")
parser.add_argument("--generative", help="a checkout of pytorch-generative")
parser.add_argument("--only", nargs="+", help="the names of some of the scripts")
options = parser.parse_args()
data = ["--data", options.data]
scripts = {"sae_step": [], "sae_kinds": data, "sae_wide": [], "harvesting": [], "coding": data, "learning": data}
scripts |= {"denoising": data}
scripts |= {"sae_quality": data, "sae_transcoders": data}
scripts |= {"density_speed": [*data, "--peer", options.generative]} if options.generative else {}
scripts |= {"text": [*data, "--peer", options.nanogpt, "--models"]} if options.nanogpt else {}

with tempfile.TemporaryDirectory() as folder:
    log, found = Path(folder, "ratios"), {}
    for name in options.only or scripts:
        print(f"\n{name}.py\n", flush=True)
        command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *scripts[name]]
        subprocess.run(command, env=os.environ | {"FEWBITS_RATIOS": str(log)}, check=True)
    for job, peer, value in map(json.loads, log.read_text().splitlines()):
        found.setdefault((job, peer), []).append(value)

print()
header("Job", "Beside", "Times as fast")
for (job, peer), values in found.items():
    row(job, peer, "–".join(dict.fromkeys(f"{v:.{int(v < 10)}f}" for v in (min(values), max(values)))))
