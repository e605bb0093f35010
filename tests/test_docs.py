"""The manual's snippets, on small made-up files, with a tiny language model and short training."""

import re
import shlex
from glob import glob
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import TEXTS

import fewbits as fb
from fewbits.training.loop import Budget

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]


def write_files(page):
    rng = np.random.default_rng(0)
    for folder in "books", "images", "photos":
        Path(folder).mkdir()
    for name in "books/a", "book", "other", "prompt":
        Path(f"{name}.txt").write_text("\n".join(TEXTS[: 1 if name in ("other", "prompt") else 25]), "utf-8")
    for n, image in enumerate(images := rng.integers(90, 110, (20, 6, 6), np.uint8)):
        Image.fromarray(image).save(f"images/{n}.png")
    for name in "photo", "photos/a", "mask":
        Image.fromarray(np.uint8(rng.random((40, 40)) ** 9 * 255)).save(f"{name}.png")
    questions = {
        "id": range(len(TEXTS)),
        "body": [text[:600] for text in TEXTS],
        "category": ["a", "b"] * (len(TEXTS) // 2),
    }
    pd.DataFrame(questions).to_csv("questions.csv", index=False)
    for name in "test", "suspect":
        np.save(name, images)
    table = pd.DataFrame(rng.integers(2, size=(200, 3)), columns=["a", "b", "seats"])
    if page.stem in ("tables", "README"):
        table = table.assign(plan=["basic", "plus"] * 100)
    for name in "customers", "new", "rows", "signals":
        table.to_csv(f"{name}.csv", index=False)
    table.mask(table.index.to_numpy()[:, None] % 9 == range(table.shape[1])).to_csv("gaps.csv", index=False)


@pytest.mark.parametrize(
    "page", [own for own in PAGES if re.search("```(python|sh)", own.read_text("utf-8"))], ids=lambda own: own.stem
)
def test_snippets_run(page, tmp_path, monkeypatch, command, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewbits.training.loop.Budget.__init__", brief(Budget.__init__))
    write_files(page)
    monkeypatch.setattr(fb.SparseAutoencoder.__init__, "__defaults__", (64, 8, "topk"))
    monkeypatch.setattr(fb.Transcoder.__init__, "__defaults__", (64, 8, "topk", True))
    text, names, ran = page.read_text("utf-8").replace("EleutherAI/pythia-70m", str(tiny_model)), {}, 0
    for language, snippet in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(snippet, names)
            Path("model.safetensors").unlink(missing_ok=True)
            ran += 1
        for line in re.findall(r"^(?:torchrun .* -m )?fewbits (.*)", snippet, re.MULTILINE):
            words = [own for word in shlex.split(line, comments=True) for own in glob(word) or [word]]  # noqa: PTH207
            status, _, errors = command(*words)
            assert status == 0, f"{line}: {errors}"
            ran += 1
    assert ran


def brief(start):
    return lambda self, batch_size, epochs, seconds: start(self, batch_size, min(epochs or 2, 2), None)


def test_links_and_pictures_exist():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name}: {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
