import random
import shutil
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from playwright.sync_api import expect
from scipy import sparse, stats
from support import TEXTS

import fewbits as fb
from fewbits.lm.analysis.compare.enrichment import Presence, length_strata

WORDS = " ".join(TEXTS[:40]).split()
TOPIC = "한국어 {{x}} 문장"


def snippets(n, words, seed):
    rng = random.Random(seed)
    starts = (rng.randrange(len(WORDS) - 100) for _ in range(n))
    return [" ".join(WORDS[start : start + rng.randint(*words)]) for start in starts]


def planted(texts, every):
    return [f"{text} {TOPIC}" if number % every == 0 else text for number, text in enumerate(texts)]


@given(st.integers(0, 10**6), st.integers(1, 30), st.sampled_from([0.01, 0.1, 0.6]), st.sampled_from([0.05, 0.5]))
def test_p_values_are_close_to_the_exact_ones(seed, n_strata, rate, share):
    rng = np.random.default_rng(seed)
    strata, in_group = rng.integers(n_strata, size=400), rng.random(400) < share
    has = rng.random(400) < rate + rng.uniform(0.05, 0.5) * in_group
    log_p = Presence(sparse.csr_array(has[:, None].astype(int)), strata).matched(in_group).log_p[0]
    assume(log_p < 0)
    counts = (np.bincount(strata, weights).astype(int) for weights in (None, has, in_group))
    masses = [stats.hypergeom.pmf(np.arange(inside + 1), n, have, inside) for n, have, inside in zip(*counts)]
    exact = reduce(np.convolve, masses)[np.count_nonzero(has & in_group) :].sum()
    assert np.exp(log_p) == pytest.approx(exact, rel=0.25, abs=0)


def test_a_planted_topic_is_found_though_it_makes_its_documents_the_longest(run):
    texts, others = planted(snippets(100, (8, 8), 0), 3), snippets(100, (8, 8), 1)
    table = run.compare(texts, others, verbose=False)
    assert list(table) == ["feature", "label", "group", "rate", "other_rate", "p_value"]
    assert table["p_value"].is_monotonic_increasing and table["p_value"].max() <= 0.05
    first = table.iloc[0]
    assert first["group"] == "texts" and any(word in TOPIC for word in first["label"].split())
    assert first["rate"] > 0.1 > first["other_rate"]
    assert any(first["feature"] in token.features for token in run.active(f"the {TOPIC}")[1:])


def test_a_topic_is_found_where_it_lengthens_documents_whose_lengths_already_vary():
    rng, in_group = np.random.default_rng(0), np.arange(2000) < 1000
    has_topic = np.arange(2000) < 50
    lengths = rng.geometric(0.15, 2000) + 20 + 8 * has_topic
    presence = Presence(sparse.csr_array((has_topic | (rng.random(2000) < 0.01))[:, None] * 1), length_strata(lengths))
    assert presence.length_bounded(in_group, lengths).log_p[0] < np.log(1e-6)
    # Here length is the cause: the group has the longer documents, and so has a feature of long documents.
    in_group = rng.random(2000) < np.where(lengths > 24, 0.7, 0.3)
    presence = Presence(sparse.csr_array((lengths > 30)[:, None] * 1), length_strata(lengths))
    assert presence.length_bounded(in_group, lengths).log_p[0] == 0


def test_rates_and_p_values_are_fishers_where_lengths_are_equal(run):
    rng = random.Random(0)
    texts, others = (["".join(rng.choices(signs, k=5)) for _ in range(30)] for signs in ("@#$^", "@#$%"))
    tokens = [run.active(text) for text in texts + others]
    assert {len(text) for text in tokens} == {5}
    peaks = pd.concat([pd.DataFrame([token.features for token in text]).max() for text in tokens], axis=1).T.fillna(0)
    present = peaks > peaks.max() / 3
    table = run.compare(texts, others, verbose=False)
    assert set(table["group"]) == {"texts", "other_texts"}
    for row in table.itertuples():
        here, elsewhere = present[row.feature].to_numpy().reshape(2, 30).sum(1)[:: 1 if row.group == "texts" else -1]
        assert (row.rate, row.other_rate) == pytest.approx((here / 30, elsewhere / 30))
        exact = stats.fisher_exact([[here, 30 - here], [elsewhere, 30 - elsewhere]], "greater").pvalue
        assert row.p_value == pytest.approx(exact * 4 * peaks.shape[1], rel=0.25, abs=0)


@pytest.mark.parametrize(("short", "long"), [((3, 20), (3, 20)), ((3, 20), (8, 30)), ((3, 6), (25, 30))])
def test_length_alone_makes_no_difference(run, short, long):
    table = run.compare(snippets(250, short, 0), snippets(250, long, 1), verbose=False)
    assert table.empty
    assert bool(table.attrs["notes"]) == (short[1] < long[0])


def test_a_few_much_longer_documents_make_no_difference(run):
    assert run.compare(
        snippets(170, (3, 5), 0) + snippets(80, (12, 14), 2), snippets(250, (3, 5), 1), verbose=False
    ).empty


def test_a_topic_is_still_found_in_much_longer_documents(run):
    long = [f"{TOPIC} {text}" for text in snippets(30, (40, 50), 0)]
    assert "texts" in set(run.compare(long, snippets(30, (6, 9), 1), verbose=False)["group"])


def test_a_topic_is_found_at_the_end_of_every_document(run):
    table = run.compare(planted(snippets(80, (6, 6), 0), 1), snippets(80, (6, 6), 1), verbose=False)
    assert table.attrs["notes"] and table["group"][0] == "texts" and table["rate"][0] > 0.9


def test_one_document_cannot_make_a_difference(run):
    assert run.compare([TOPIC * 3, *snippets(40, (20, 30), 0)], snippets(40, (20, 30), 1), verbose=False).empty


def test_copies_of_a_document_count_once(run):
    texts = [f"{TOPIC} {snippets(1, (20, 20), 2)[0]}"] * 30 + snippets(60, (15, 30), 0)
    table = run.compare(texts, snippets(60, (15, 30), 1), verbose=False)
    assert table.empty and "29 documents of texts are copies" in table.attrs["notes"][0]


def test_short_answers_may_repeat_and_blank_ones_are_skipped(run):
    answers = {"a": [TOPIC] * 30, "b": snippets(30, (4, 8), 0), "silent": [" "] * 9 + ["a word"] * 3}
    rows = pd.DataFrame([(text, name) for name, texts in answers.items() for text in texts], columns=["text", "by"])
    table = run.compare(rows, by="by", verbose=False)
    assert (table["group"][0], table["rate"][0]) == ("a", 1) and "left out: 'silent'" in table.attrs["notes"][0]


@pytest.fixture
def table():
    groups = {"=SUM(1)": planted(snippets(40, (5, 9), 0), 1), "</script><img src=x onerror=window.hacked=1>": None}
    groups |= {"third": snippets(40, (5, 20), 2), "few": snippets(3, (5, 9), 3), "": snippets(2, (5, 9), 4)}
    rows = [(text, name) for name, texts in groups.items() for text in texts or snippets(40, (5, 20), 1)]
    return pd.DataFrame(rows, columns=["body", "kind"])


def test_the_command_writes_what_python_gives(run, table, tmp_path, command):
    table.to_csv(tmp_path / "a.csv", index=False)
    expected = run.compare(table, column="body", by="kind", verbose=False)
    assert expected["group"][0] == "=SUM(1)"
    arguments = "compare", run.folder, tmp_path / "a.csv", "--by", "kind", "--out"
    status, output, errors = command(*arguments, tmp_path / "out.csv", "--quiet")
    assert status == 0 and "=SUM(1)" in output
    assert "left out: 'few'" in errors and "2 documents have no 'kind'" in errors
    written = pd.read_csv(tmp_path / "out.csv")
    assert written["group"][0] == "'=SUM(1)"
    pd.testing.assert_frame_equal(written.drop(columns=["group", "label"]), expected.drop(columns=["group", "label"]))
    assert "exists" in command(*arguments, tmp_path / "out.csv")[2]
    with pytest.raises(fb.InputError, match="exists"):  # its labels may have been edited
        run.compare(table, by="kind", out=tmp_path / "out.csv")
    for target in tmp_path / "a.csv", run.report:
        assert "also an input" in command(*arguments, target, "--overwrite")[2]


def test_the_page_shows_examples_as_text(run, table, tmp_path, page):
    first = run.compare(table, by="kind", out=tmp_path / "a.html", verbose=False).iloc[0]
    page.goto((tmp_path / "a.html").as_uri())
    expect(page.locator("section")).to_have_count(3)
    opened = page.locator("details[open]").first
    expect(opened.locator("summary")).to_contain_text(f"#{first['feature']}")
    expect(opened.locator(".here")).to_have_text(f"{100 * first['rate']:.1f} %")
    example = opened.locator(".example").first
    assert (
        example.locator(".passage").inner_text() in table["body"][int(example.locator("bdi").inner_text().split()[1])]
    )
    page.fill("#filter", "ONERROR")
    expect(page.locator("h3:visible")).to_have_text(table["kind"][40])
    assert not page.evaluate("window.hacked")
    page.set_viewport_size({"width": 320, "height": 600})
    page.fill("#filter", "")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_label_stands_in_for_the_words(run, table, tmp_path):
    copy = fb.load(shutil.copytree(run.folder, tmp_path / "run"))
    copy.label(run.compare(table, by="kind", verbose=False)["feature"][0], "Korean")
    assert copy.compare(table, by="kind", verbose=False)["label"][0] == "Korean"


def test_a_lone_file_is_compared_by_its_paragraphs_or_lines(run, tmp_path):
    texts, others = planted(snippets(40, (5, 9), 0), 1), snippets(40, (5, 20), 1)
    (tmp_path / "a.txt").write_text("\n\n".join(texts), "utf-8")
    (tmp_path / "b.txt").write_text("\n".join(others), "utf-8")
    table = run.compare(tmp_path / "a.txt", tmp_path / "b.txt", verbose=False)
    expected = run.compare(texts, others, verbose=False)
    assert table["group"][0] == "a.txt" and table.drop(columns="group").equals(expected.drop(columns="group"))
    mixed = run.compare(tmp_path / "a.txt", pd.DataFrame({"x": others, "y": texts}), column="x", verbose=False)
    assert mixed["p_value"].equals(expected["p_value"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"other_texts": TEXTS[:3]}, "other_texts has 3 documents"),
        ({"other_texts": [" "] * 12}, "has 0 documents"),
        ({}, "two bodies of text"),
        ({"by": "kind"}, "no column 'kind'"),
        ({"texts": pd.DataFrame({"text": TEXTS, "id": range(60)}), "by": "id"}, "makes 0"),
        ({"other_texts": TEXTS, "alpha": 5}, "at most 1"),
        ({"other_texts": TEXTS, "out": "a.pdf"}, "must end in"),
    ],
)
def test_bad_input(run, arguments, message):
    with pytest.raises(fb.InputError, match=message):
        run.compare(**{"texts": TEXTS} | arguments)
