"""The default `fewbits features` command, from a cold cache and again from a full one, beside another checkout."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import header, ratio, row, timed

PHASES = "Harvesting", "Training", "Evaluating", "Finding examples", "Writing the report"
FIGURES = "loss_recovered", "fvu_without_outliers", "dead_fraction"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("texts", nargs="+")
parser.add_argument("--beside", type=Path, help="the src folder of another version of fewbits")
parser.add_argument("--keep", type=Path, help="a new folder, to keep the runs and caches in")
parser.add_argument("--states", nargs="+", default=["cold", "full"], help="of the cache")
parser.add_argument("--compiled", action="store_true", help="both versions have run before, so skip the warm-up")
options = parser.parse_args()


def features(source, *arguments):
    command = [sys.executable, "-m", "fewbits", "features", options.model, *options.texts, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    seconds, result = timed(
        lambda: subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    )
    return seconds, dict(re.findall(r"^(.*): done in ([\d.]+) s", result.stderr, re.MULTILINE))


header("Version", "Cache", "Seconds", *PHASES, *FIGURES)
sources = {"this": Path(__file__).parents[1] / "src"} | ({"other": options.beside} if options.beside else {})
totals = {}
with tempfile.TemporaryDirectory() as temporary:
    for name, source in sources.items():
        folder = (options.keep or Path(temporary)) / name
        small = "--tokens", 5000, "--components", 512, "--max-epochs", 1, "--overwrite"
        if not options.compiled:
            features(source, *small, "--out", folder / "compiling", "--cache", folder / "cache")
        for state in options.states:
            seconds, phases = features(source, "--out", folder / state, "--cache", folder / "cache")
            metrics = json.loads((folder / state / "metrics.json").read_text())
            figures = (f"{metrics[figure]:.4f}" for figure in FIGURES)
            row(name, state, f"{seconds:.0f}", *(phases.get(phase, "") for phase in PHASES), *figures)
            totals[name, state] = seconds
for state in options.states if options.beside else ():
    times = totals["other", state] / totals["this", state]
    ratio(f"The main job, from a {state} cache", "the other version", times)
    print(f"{times:.2f} times as fast from a {state} cache")
