import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fewbits as fb

LABELS = np.arange(24) % 3
IMAGES = np.eye(3, dtype=np.uint8)[LABELS][:, None].repeat(2, axis=1)  # the label is the column that is lit
TABLE = pd.DataFrame({"file": [f"{number}.png" for number in range(24)], "label": LABELS})


@pytest.fixture
def model(tmp_path):
    fitted = fb.FVSBN(max_epochs=30, learning_rate=0.1, random_state=0)
    fitted.fit(IMAGES.repeat(10, axis=0), labels=LABELS.repeat(10)).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name, image in zip(TABLE.file, IMAGES):
        Image.fromarray(image).save(tmp_path / "images" / name)
    return tmp_path / "images"


@pytest.mark.parametrize(
    "save",
    [
        lambda path: TABLE.to_csv(path),
        lambda path: TABLE.assign(**{"": ""}).to_csv(path, index=False),
        lambda path: TABLE[::-1].to_csv(path, index=False, header=False, sep=";"),
        lambda path: TABLE[["label"]].assign(id=range(24)).to_csv(path, index=False),
    ],
)
def test_a_folders_labels_go_by_file_name(command, model, folder, tmp_path, save):
    save(tmp_path / "labels.csv")
    printed = command("predict", model, folder, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "out.csv")[1]
    assert "100.00% of 24" in printed
    assert len(pd.read_csv(tmp_path / "out.csv").merge(TABLE)) == 24


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[["label"]], "could have 10.png before 2.png"),
        (TABLE.assign(note="seen"), "has 3 columns"),
        (TABLE.drop(5), "0 lines for 5.png"),
        (pd.concat([TABLE, TABLE[7:8]]), "2 lines for 7.png"),
    ],
)
def test_labels_that_could_go_astray_are_refused(command, model, folder, tmp_path, table, message):
    table.to_csv(tmp_path / "labels.csv", index=False)
    status, _, error = command(
        "predict", model, folder, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "o.csv"
    )
    assert status == 1 and message in error


def test_scores_and_the_report_name_the_files(command, model, folder, tmp_path):
    Image.fromarray(np.ones((2, 3), np.uint8)).save(folder / "9.png")
    assert command("score", model, folder, "--out", tmp_path / "scores.csv")[0] == 0
    assert pd.read_csv(tmp_path / "scores.csv", index_col="file").log_probability.idxmin() == "9.png"
    assert command("report", model, folder, "--out", tmp_path / "page.html")[0] == 0
    assert (tmp_path / "page.html").read_text().split("<figcaption>")[1].startswith("<b>9.png</b>")


def test_labels_as_numpy_and_pandas_write_them(command, model, tmp_path):
    np.save(data := tmp_path / "images.npy", IMAGES)
    arguments = "predict", model, data, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "o.csv", "--overwrite"
    np.savetxt(tmp_path / "labels.csv", LABELS)
    assert "100.00% of 24" in command(*arguments)[1]
    pd.Series(LABELS).to_csv(tmp_path / "labels.csv")
    assert "100.00% of 24" in command(*arguments)[1]
    pd.Series(LABELS).to_csv(tmp_path / "labels.csv", index=False)
    assert "is a heading" in command(*arguments)[2]
