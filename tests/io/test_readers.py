import numpy as np
import pytest
from scipy import sparse

import fewbits as fb
from fewbits.cli.inputs import dictionary_rows
from fewbits.io.arrays import read_named


def read_rows(path, key=None):
    return dictionary_rows(path, key, None)[0]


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
    sparse.save_npz(tmp_path / "codes.npz", sparse.csr_array(np.eye(2)))
    with pytest.raises(fb.InputError, match="toarray"):
        read_rows(tmp_path / "codes.npz")
    np.save(tmp_path / "objects.npy", np.array([[print]]))
    with pytest.raises(fb.InputError, match="Python objects"):
        read_rows(tmp_path / "objects.npy")


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 1"])
def test_a_bad_first_row_is_not_taken_for_a_header(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"a,b,c\n{cell},0,1\n0,,1\n1,1,1\n")
    with pytest.raises(fb.InputError, match="line 2, column 1"):
        read_named(tmp_path / "a.csv", allow_missing=True)


def test_a_gap_in_the_first_row_is_not_a_label(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c\n,0,1\n0,1,1\n")
    np.testing.assert_equal(
        read_named(tmp_path / "a.csv", allow_missing=True), ([[np.nan, 0, 1], [0, 1, 1]], ["a", "b", "c"])
    )
