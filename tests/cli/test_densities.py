import numpy as np
import pytest
from PIL import Image

import fewbits as fb

X = np.random.default_rng(0).integers(2, size=(300, 3))[:, [0, 0, 1, 2]]


def save(path, rows=X, header="a,b,<i>c</i>,=d"):
    np.savetxt(path, rows, "%d", ",", header=header, comments="")
    return path


@pytest.fixture
def fitted(command, tmp_path):
    assert (
        command("fit", "chain-rule", save(tmp_path / "x.csv"), "--seed", 0, "--out", tmp_path / "m.safetensors")[0] == 0
    )
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["chain-rule", "--order", "2,0,1,3"], fb.ChainRuleTable(order=[2, 0, 1, 3])),
        (["bayes-net", "--parents", '{"0": [1, 2]}'], fb.BayesNet({0: [1, 2]})),
        (["fvsbn", "--n-values", 3], fb.FVSBN(n_values=3)),
        (["nade", "--hidden", 9], fb.NADE(9)),
        (["made", "--hidden", "9,8", "--no-direct", "--order", "any"], fb.MADE((9, 8), direct=False, order="any")),
        (["auto", "--max-models", 4], fb.AutoDensity(max_models=4)),
    ],
)
def test_fit_score_and_sample_match_python(command, tmp_path, arguments, expected):
    data, model = tmp_path / "x.npz", tmp_path / "m.safetensors"
    np.savez(data, train=X, valid=X[:50])
    assert (
        command("fit", *arguments, data, "--key", "train", "--valid-key", "valid", "--seed", 0, "--out", model)[0] == 0
    )
    scores = expected.set_params(random_state=0).fit(X, X_valid=X[:50]).score_samples(X)
    _, printed, _ = command("score", model, data, "--key", "train", "--out", tmp_path / "s.csv")
    assert f"{-scores.mean():.4f} nats or {-scores.mean() / np.log(2):.4f} bits" in printed
    table = np.genfromtxt(tmp_path / "s.csv", delimiter=",", names=True)
    assert np.array_equal(table["log_probability"], scores) and np.array_equal(table["p_value"], expected.p_values(X))
    command("sample", model, "-n", 7, "--seed", 1, "--out", tmp_path / "n.npy")
    assert np.array_equal(np.load(tmp_path / "n.npy"), expected.sample(7, 1))
    assert (
        command("info", model)[0] == command("report", model, data, "--key", "valid", "--out", tmp_path / "r")[0] == 0
    )


@pytest.mark.parametrize(
    "text", ["a,b,<i>c</i>,=d\n,1,0,1\n\n0,,1,0\n", "?;1;0;1\r\n0;NA;1;0\r\n", ",1,0,1\n0,nan,1,0"]
)
def test_gaps_as_people_spell_them(command, fitted, tmp_path, text):
    (tmp_path / "gaps.csv").write_text(text)
    assert command("impute", fitted, tmp_path / "gaps.csv", "--out", tmp_path / "o.csv")[0] == 0
    assert (tmp_path / "o.csv").read_text() == "a,b,<i>c</i>,'=d\n1,1,0,1\n0,0,1,0\n"


def test_completing_columns_that_are_all_empty(command, fitted, tmp_path):
    (tmp_path / "gaps.csv").write_text("1,,,\n0,,,\n")
    command("complete", fitted, tmp_path / "gaps.csv", "--temperature", 0, "--out", tmp_path / "o.npy")
    assert np.load(tmp_path / "o.npy")[:, :2].tolist() == [[1, 1], [0, 0]]


def test_surprise_and_a_numbered_header(command, fitted, tmp_path):
    command("score", fitted, save(tmp_path / "y.csv", header="0,1,2,3"), "--surprise", "--out", tmp_path / "o.npy")
    assert np.array_equal(np.load(tmp_path / "o.npy"), fb.load(fitted).surprise(X))


def test_wrong_data_is_refused(command, fitted, tmp_path):
    for rows, header, message in (
        (X * 255, "", "255 in row"),
        (X[:, :3], "", "3 features"),
        (X, "b,a,c,d", "has no column '<i>c</i>'"),
    ):
        status, _, errors = command(
            "score", fitted, save(tmp_path / "y.csv", rows, header), "--out", tmp_path / "o.csv"
        )
        assert status == 1 and message in errors and not (tmp_path / "o.csv").exists()
    assert "not for" in command("encode", fitted, tmp_path / "x.csv", "--out", tmp_path / "o.csv")[2]


def test_the_report_names_the_odd_row_and_keeps_names_as_text(command, fitted, page, tmp_path):
    command("report", fitted, save(tmp_path / "y.csv", [*X[:9], [0, 1, 0, 0]]), "--out", tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    first = page.locator("#oddest tr").nth(1).inner_text()
    assert first.startswith("9") and "b = 1" in first and "<i>c</i>" in page.inner_text("#oddest")


def test_images_come_back_as_pictures(command, tmp_path):
    np.save(tmp_path / "x.npy", X.reshape(-1, 2, 2))
    command("fit", "bayes-net", tmp_path / "x.npy", "--out", tmp_path / "m.safetensors")
    command("sample", tmp_path / "m.safetensors", "-n", 16, "--out", tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").size == (11, 11)


@pytest.mark.parametrize("source", ["npy", "npz", "csv", "headed csv", "column"])
def test_labels_from_each_source_match_python(command, tmp_path, source):
    y = np.array(["=no", "yes sir"])[X[:, 0]] if source in ("headed csv", "column") else X[:, 0] + 3
    data, labels, model = tmp_path / "x.npz", tmp_path / "y.csv", tmp_path / "m.safetensors"
    np.savez(data, x=X, y=y)
    labels.write_text("kind\n" * (source == "headed csv") + "".join(f"{label}\n" for label in y))
    if source == "npy":
        np.save(labels := tmp_path / "y.npy", y)
    if source == "column":
        data = tmp_path / "x.csv"
        data.write_text("a,b,kind,c,d\n" + "".join(f"{a},{b},{k},{c},{d}\n" for (a, b, c, d), k in zip(X, y)))
    given = [data, "--key", "x", "--labels", {"npz": "y", "column": "kind"}.get(source, labels)]
    assert command("fit", "nade", *given, "--hidden", 9, "--max-epochs", 30, "--seed", 0, "--out", model)[0] == 0
    expected = fb.NADE(9, max_epochs=30, random_state=0).fit(X, labels=y)
    assert f"{-expected.score(X, labels=y):.4f} nats" in command("score", model, *given, "--out", tmp_path / "s.csv")[1]
    assert "100.00% of 300" in command("predict", model, *given, "--out", tmp_path / "p.csv")[1]
    predicted = [line.split(",")[0] for line in (tmp_path / "p.csv").read_text().splitlines()[1:]]
    assert predicted == [str(label).replace("=", "'=") for label in y]
    assert command("complete", model, *given, "--out", tmp_path / "c.npy")[0] == 0
    command("sample", model, "-n", 5, f"--labels={max(y)},{min(y)}", "--seed", 1, "--out", tmp_path / "n.npy")
    assert np.array_equal(np.load(tmp_path / "n.npy"), expected.sample(5, 1, labels=([max(y), min(y)] * 3)[:5]))
    assert "not among the model's labels" in command("sample", model, "--labels", 7, "--out", tmp_path / "o.npy")[2]


def test_labels_for_validation_and_where_they_do_not_belong(command, fitted, tmp_path):
    data, labels, out = tmp_path / "x.csv", tmp_path / "y.csv", tmp_path / "o.safetensors"
    labels.write_text("0\n1\n" * 150 + "0\n")
    assert command("fit", "made", data, "--labels", "a", "--valid", data, "--max-epochs", 1, "--out", out)[0] == 0
    assert fb.load(out).trained_on_["names"][0] == "b"
    for arguments, message in (
        (["fit", "made", data, "--labels", labels], "301 labels for 300 items"),
        (["fit", "made", data, "--labels", "nope"], "no column 'nope'"),
        (["fit", "made", data, "--labels", "nope.npy"], "no such file"),
        (["fit", "bayes-net", data, "--labels", "a"], "not BayesNet"),
        (["predict", fitted, data], "not ChainRuleTable"),
    ):
        assert message in command(*arguments, "--out", tmp_path / "new.csv")[2]
    assert command("predict", out, data, "--labels", labels, "--out", labels, "--overwrite")[0] == 1
    for content, message in (
        ("y\n" + "0\n" * 299, "there are 300 items"),
        ("y\na\n\n" + "b\n" * 298, "line 3, is empty"),
    ):
        labels.write_text(content)  # one label is missing, and the header must not stand in for it
        assert message in command("fit", "made", data, "--labels", labels, "--out", tmp_path / "new.csv")[2]
