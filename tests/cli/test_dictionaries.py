import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from sklearn.datasets import load_sample_image
from support import planted

import fewbits as fb


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["ksvd", "-k", 3, "--coder", "ols", "--no-escape"], fb.KSVD(k=3, coder="ols", escape=False)),
        (["lasso", "--alpha", 0.3, "--init", "dct"], fb.LassoDictionary(alpha=0.3, init="dct")),
        (["kmeans"], fb.KMeans()),
    ],
)
def test_fit_encode_and_report_match_python(command, page, tmp_path, arguments, expected):
    X, data, model = planted(300)[0].astype(float), tmp_path / "x.csv", tmp_path / "m.safetensors"
    np.savetxt(data, X, delimiter=";")
    assert command("fit", *arguments, data, "--components", 20, "--max-iter", 3, "--seed", 0, "--out", model)[0] == 0
    assert command("encode", model, data, "--out", tmp_path / "z.npz")[0] == 0
    expected.set_params(n_components=20, max_iter=3, random_state=0).fit(X)
    assert (sparse.load_npz(tmp_path / "z.npz") != expected.transform(X)).nnz == 0
    assert command("report", model, data, "--out", tmp_path / "report")[0] == 0
    page.goto((tmp_path / "report/index.html").as_uri())
    assert float(page.inner_text("#fvu")) == pytest.approx(1 - expected.score(X), rel=0.01)
    assert page.locator("#worst svg").count() == 4 and page.locator("svg").count() == 8


def test_a_folder_of_grey_and_colour_photos(command, tmp_path):
    photos, model = tmp_path / "photos", tmp_path / "m.safetensors"
    photos.mkdir()
    Image.fromarray(load_sample_image("china.jpg")[:60, :80]).save(photos / "a.JPG")
    Image.fromarray(load_sample_image("flower.jpg")[200:240, 300:340]).convert("L").save(photos / "b.png")
    (photos / "notes.txt").write_text("not a photo")
    assert command("fit", "ksvd", photos, "--size", 4, "--patches", 900, "--components", 20, "--out", model)[0] == 0
    assert fb.load(model).components_.shape == (20, 48)
    assert command("encode", model, photos / "b.png", "--out", tmp_path / "z.npy")[0] == 0
    assert np.load(tmp_path / "z.npy").shape == (100, 20)
    assert command("report", model, photos, "--out", tmp_path / "page.html")[0] == 0
    assert (tmp_path / "page.html").read_text().count('class="sheet" alt') == 2 + 2 * 4  # and the worst rows, rebuilt


def test_a_report_replaces_only_a_report(tmp_path):
    X = planted(100, dim=2)[0]
    model = fb.KSVD(3, 1).fit(X)
    assert fb.report(model, X, tmp_path) == fb.report(model, X[:1], tmp_path)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(fb.InputError, match="overwrite=True"):
        fb.report(model, X, tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.filterwarnings("error::UserWarning")
def test_column_names_carry_between_the_command_and_python(command, tmp_path):
    frame = pd.DataFrame(planted(60, dim=3)[0].astype(float), columns=["a", "b", "c"])
    data, model, codes = tmp_path / "x.csv", tmp_path / "m.safetensors", tmp_path / "z.npy"
    frame.to_csv(data, index=False)
    assert "--whiten is for image" in command("fit", "kmeans", data, "--whiten", "--out", model)[2]
    assert command("fit", "kmeans", data, "--out", model)[0] == 0
    np.testing.assert_array_equal(fb.load(model).predict(frame), fb.load(model).predict(frame.to_numpy()))
    with pytest.raises(fb.InputError, match="column_names"):
        fb.load(model).predict(frame[["c", "a", "b"]])

    fitted = fb.KMeans(3, init=frame[:3]).fit(frame[["c", "a", "b"]])
    fitted.save(model)
    assert command("encode", model, data, "--out", codes)[0] == 0
    np.testing.assert_array_equal(np.load(codes).argmax(axis=1), fitted.predict(frame[["c", "a", "b"]]))
