"""Test negative log-likelihood, in nats a row, of default models on the binary benchmarks, beside published figures."""

import argparse
from pathlib import Path

import numpy as np
from harness import header, row, timed

import fewbits as fb

LAROCHELLE_MURRAY = "adult", "connect4", "dna", "mushrooms", "nips", "ocr_letters"
OTHERS = "nltcs", "plants", "audio", "jester", "accidents", "retail", "msweb", "book", "bbc", "ad"
PUBLISHED = {
    "FVSBN": (13.17, 12.39, 83.64, 10.27, 276.88, 39.30),
    "NADE": (13.19, 11.99, 84.81, 9.81, 273.08, 27.22),
    "MADE": (13.12, 11.90, 83.63, 9.68, 280.25, 28.34),
    "AutoDensity": (
        *(13.12, 11.90, 79.66, 9.68, 272.39, 27.22),
        *(5.99, 12.32, 38.67, 51.54, 26.42, 10.81, 9.59, 33.19, 240.94, 13.65),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds binary/*.npz")
    parser.add_argument("--models", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    parser.add_argument("--sets", nargs="+", default=LAROCHELLE_MURRAY + OTHERS)
    options = parser.parse_args()
    header("model", "set", "fewbits", "published", "difference", "seconds")
    for kind in options.models:
        for name, published in zip(LAROCHELLE_MURRAY + OTHERS, PUBLISHED[kind]):
            if name in options.sets:
                data, model = np.load(options.data / "binary" / f"{name}.npz"), getattr(fb, kind)(random_state=0)
                seconds, _ = timed(lambda data=data, model=model: model.fit(data["train"], X_valid=data["valid"]))
                loss = -model.score(data["test"])
                row(kind, name, f"{loss:.3f}", published, f"{loss / published - 1:+.2%}", f"{seconds:.0f}")
