import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewbits as fb
from fewbits.cli.inputs import dictionary_rows
from fewbits.io.arrays import read_named
from fewbits.io.shards import ShardedRows
from fewbits.io.text import documents

TEXT = "Café “one”\n\ntwo\n"


def read_rows(path, key=None):
    return dictionary_rows(path, key, None)[0]


def read(texts, **options):
    return ["".join(document) for document in documents(texts, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(tmp_path, encoding, line_end):
    (tmp_path / "A.TXT").write_text(TEXT, encoding, newline=line_end)
    (tmp_path / "b.jsonl").write_text('{"Text": "é"}\n\n"two"\n', encoding, newline=line_end)
    (tmp_path / "._A.TXT").write_bytes(b"\0")
    assert read(tmp_path) == read(str(tmp_path)) == [TEXT, "é", "two"]


def test_an_old_encoding_is_asked_for_not_guessed(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "cp1252")
    with pytest.raises(fb.InputError, match="--encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding="windows-1252") == [TEXT]


def test_a_line_of_a_corpus_cannot_name_a_file(tmp_path):
    (tmp_path / "private.txt").write_text("secret")
    assert read([str(tmp_path / "private.txt")]) == ["secret"]
    assert read(["some words", str(tmp_path / "private.txt")])[1].endswith("private.txt")
    with pytest.raises(fb.InputError, match="no such file"):
        read(["missing.txt"])


@pytest.mark.parametrize(
    ("content", "message"), [('"a"\n{"body": 1}', 'line 2, has no "text"'), ("{", "line 1, is not JSON")]
)
def test_bad_json_lines(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(fb.InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2\n3,40",
        "Größen, 2024\n\na,b\r\n1.5,-2\r\n,\r\n3,4e1\r\n",
        "sep=;\na;b\n1,5;-2\n3;40\n",
        '"a","b"\n"1,5","-2"\n"3","40"\n',
        "a\tb\t\n1.5\t-2\t\n3\t40\t\n",
        "# note\n  1.5   -2\n  3     40\n",
        ",0,1\n0,1.5,-2\n1,3,40\n",
        "0,1\n1.5,-2\n3,40\n",
    ],
)
def test_numbers_as_people_save_them(tmp_path, content, encoding):
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    assert read_rows(tmp_path / "a.csv").tolist() == [[1.5, -2], [3, 40]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("1,2\n3\n", "line 2"),
        ("1,x\n3,4\n5,6\n", "line 1, column 2"),
        ("1,2\n3,\n5,6\n", "line 2, column 2"),
        ("1,234;5\n2,500;6\n", "decimals or thousands"),
        ("1,2\nnan,4\n", "NaN in row 1"),
    ],
)
def test_bad_numbers(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(fb.InputError, match=message):
        read_rows(tmp_path / "a.csv")


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "two.npz", a=np.eye(2), b=np.eye(3))
    assert read_rows(tmp_path / "two.npz", "b").shape == (3, 3)
    with pytest.raises(fb.InputError, match=r"a, b\. Choose"):
        read_rows(tmp_path / "two.npz")
    np.save(tmp_path / "objects.npy", np.array([[print]]))
    with pytest.raises(fb.InputError, match="Python objects"):
        read_rows(tmp_path / "objects.npy")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    whole, folder = np.arange(60, dtype=np.float32).reshape(20, 3), tmp_path_factory.mktemp("shards")
    for number, part in enumerate(np.split(whole, [3, 12])):
        np.save(folder / f"{number}.npy", part)
    return whole, ShardedRows(sorted(folder.iterdir()), [3, 9, 8], 3)


@given(st.slices(20) | st.integers(-20, 19) | st.lists(st.integers(-20, 19), min_size=1))
def test_shards_index_like_an_array(shards, key):
    whole, sharded = shards
    np.testing.assert_array_equal(sharded[key], whole[key])
    np.testing.assert_array_equal(sharded[key, 1:], whole[key, 1:])


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 1"])
def test_a_bad_first_row_is_not_taken_for_a_header(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"a,b,c\n{cell},0,1\n0,,1\n1,1,1\n")
    with pytest.raises(fb.InputError, match="line 2, column 1"):
        read_named(tmp_path / "a.csv", holes=True)


def test_a_gap_in_the_first_row_is_not_a_label(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c\n,0,1\n0,1,1\n")
    np.testing.assert_equal(read_named(tmp_path / "a.csv", holes=True), ([[np.nan, 0, 1], [0, 1, 1]], ["a", "b", "c"]))
