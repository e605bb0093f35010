"""Labels and search."""

import csv
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import TEXTS

import fewbits as fb

OPTIONS = {"n_components": 200, "k": 6, "context": 32, "verbose": False, "overwrite": True}


@pytest.fixture
def mine(run, tmp_path):
    return fb.load(shutil.copytree(run.folder, tmp_path / "run"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(st.sampled_from(["=1+1", "'", '"', ",", ";", "NA", "3", "-", "한글", "</script>", " x", "\t"]), min_size=1)
)
def test_any_text_comes_back_and_no_spreadsheet_runs_it(mine, pieces):
    text = " ".join("".join(pieces).split())
    mine.label(5, "kept")
    mine.label(7, text)
    labels = fb.load(mine.folder).labels
    assert labels.pop(7, "").lstrip("'") == text.lstrip("'") and labels == {5: "kept"}
    with (mine.folder / "labels.csv").open(encoding="utf-8", newline="") as file:
        assert not any(row["label"].startswith("=") for row in csv.DictReader(file))


def test_labels_show_everywhere(mine, command):
    feature = int(mine.explain("The value of the").table["feature"][0])
    assert command("label", mine.folder, feature, "purple elephants")[0] == 0
    assert mine.labels == {feature: "purple elephants"} and mine.page(feature)["label"] == "purple elephants"
    assert mine.explain("The value of the").table["label"][0] == "purple elephants"
    assert mine.search("elephant").iloc[0][["feature", "label"]].tolist() == [feature, "purple elephants"]
    assert "purple elephants" in command("steer", mine.folder, "--feature", feature, "--prompt", "a", "--length", 2)[1]
    assert "purple elephants" in command("label", mine.folder)[1]
    mine.label(feature, "关于月亮的诗")  # no spaces mark its words
    assert mine.search("月亮")["feature"][0] == feature
    mine.label(feature, "")
    assert not mine.labels and mine.titles[feature] == mine.page(feature)["title"]


def test_labels_in_bulk_and_the_users_own_columns(mine, command, tmp_path):
    (mine.folder / "labels.csv").write_text("feature,label,who\n1,old,me\n2,other,you\n")
    (tmp_path / "more.csv").write_bytes(
        "My labels\r\n\r\nFeature;Label\r\n1;café, tea\r\n3.0;three\r\n4;\r\n".encode("utf-16")
    )
    assert command("label", mine.folder, "--from", tmp_path / "more.csv")[0] == 0
    assert mine.labels == {1: "café, tea", 2: "other", 3: "three"}
    before = (mine.folder / "labels.csv").read_text("utf-8")
    assert '1,"café, tea",me' in before
    for content, message in [
        ("feature,label\n5,a\n200,b\n", "line 3: there is no feature"),
        ("feature,label\n5,a\n5,b\n", "another label"),
        ("id,name\n5,a\n", "column named feature"),
        ("feature,label,dictionary\n5,a,d0123456789ab\n6,added by hand,\n", "another dictionary"),
    ]:
        (tmp_path / "bad.csv").write_text(content)
        assert message in command("label", mine.folder, "--from", tmp_path / "bad.csv")[2]
    assert (mine.folder / "labels.csv").read_text("utf-8") == before


def test_rows_added_by_hand(mine, command):
    path = mine.folder / "labels.csv"
    mine.label(1, "one")
    marked = path.read_text("utf-8")
    path.write_text(marked + '\n2,cats; dogs\n3, "a, b"\n,,\n4\n')
    assert mine.labels == {1: "one", 2: "cats; dogs", 3: "a, b"}
    assert command("label", mine.folder)[0] == 0 and "cats" in (mine.folder / "labels.js").read_text()
    for content, message in [
        (marked + "2,cats, dogs\n", "line 3, has more than a label"),
        (marked + '2,"cats\n3,dogs\n', "line 3, is not CSV"),
        (marked + "1,uno\n", "another label above"),
        ("2,with no header\n", "column named feature"),
    ]:
        path.write_text(content)
        assert message in command("label", mine.folder, 9, "nine")[2] and path.read_text() == content
    path.write_text("feature;label;who\n;;\n")
    mine.label(9, "nine")
    assert mine.labels == {9: "nine"} and "who" in path.read_text()


def test_the_file_is_read_once_for_all_its_labels(mine, monkeypatch):
    (mine.folder / "labels.csv").write_text("feature,label\n" + "".join(f"{n},x{n}\n" for n in range(200)))
    assert len(mine.labels) == 200
    monkeypatch.delattr("fewbits.reports.labels.lines")
    assert mine.labels[199] == "x199"


def test_a_labelled_feature_needs_no_page(mine):
    feature = int(mine.explain("The value of the").table["feature"][0])
    mine.label(feature, "pageless")
    (mine.folder / f"features/{feature // 64}.js").unlink()
    assert "pageless" in mine.explain("The value of the")._repr_html_()
    assert mine.steer("The value of the", feature, remove=True, length=2).plain


def test_a_terminal_gets_every_script_but_no_control_character(mine, command):
    mine.label(1, "می\u200cخواهم \x1b[2J\u202e")
    assert command("label", mine.folder)[1].endswith("می\u200cخواهم \\x1b[2J\\u202e\n")


def test_overwriting_keeps_labels_and_does_not_move_them(mine, tiny_model, capsys):
    (mine.folder / "labels.csv").write_text("feature,label,dictionary\n3,typed by hand\n")
    other = fb.features(tiny_model, TEXTS, mine.folder, **OPTIONS | {"max_epochs": 1})
    assert "1 of the labels" in capsys.readouterr().err
    with pytest.raises(fb.InputError, match="replaced by another run"):
        mine.examples(3)
    assert other.labels == {} and "typed" not in (mine.folder / "labels.js").read_text()
    other.label(3, "of the second")
    again = fb.features(tiny_model, TEXTS, mine.folder, **OPTIONS)
    assert again.labels == {3: "typed by hand"} and "typed" in (mine.folder / "labels.js").read_text()
    assert "of the second" in (mine.folder / "labels.csv").read_text()


def test_a_run_of_an_earlier_release_takes_labels(tmp_path):
    old = fb.load(shutil.copytree(Path(__file__).parents[1] / "formats/0.1.0/run", tmp_path / "run"))
    old.label(1, "first")
    assert dict(old.titles)[1] == "first" and old.page(0)["title"] and old.examples(0)[0].source is None


def test_search_finds_what_fires_on_a_word_or_a_sentence(tiny_model, tmp_path, command):
    # The shared run is too small to be sure of five features of whole words.
    run = fb.features(tiny_model, TEXTS, tmp_path / "run", n_components=500, k=6, context=32, random_state=0)
    of_words = [f for f in range(500) if re.fullmatch(r" \w{4,}", "".join(run.page(f)["tokens"][:1]))]
    word = run.page(max(of_words, key=lambda f: run.page(f)["explained"] or 0))["tokens"][0].strip()
    results = run.search(word, n=5)
    assert list(results) == ["feature", "label", "score", "reason"] and results["score"].is_monotonic_decreasing
    assert any(word in example.token for example in run.examples(results["feature"][0]))
    assert word in results["reason"][0]
    hits = [f in run.search([f"See the{run.page(f)['tokens'][0]} here."])["feature"].tolist() for f in of_words]
    assert len(hits) >= 5 and sum(hits) > len(hits) / 2  # one in 25 would be chance
    assert str(results["feature"][0]) in command("search", run.folder, word)[1]
    with pytest.raises(fb.InputError, match="not empty"):
        run.search(" ")
    with pytest.raises(fb.InputError, match="256 different words"):
        run.search(" ".join(map(str, range(300))))
    assert len(run.search("object \udce9"))  # as a byte that is not UTF-8 comes from a command line
