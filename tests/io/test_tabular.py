"""CSV, Excel and Parquet files, read as matrices and as tables."""

import csv
import io
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fewbits as fb
from fewbits.io.arrays import CsvOptions, read_named
from fewbits.io.tabular.cells import inert, is_number, plain_numbers, to_numbers
from fewbits.io.tabular.tables import TableFile, write_table

NAN = float("nan")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "a.csv"

    def save(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2\n3,4", [[1, 2], [3, 4]]),
        ("1,2,3\n4,5,6", [[1, 2, 3], [4, 5, 6]]),
        ("1,NA,NA\n2,3,4\n5,6,7", [[1, NAN, NAN], [2, 3, 4], [5, 6, 7]]),
        ("?,NA,-\n2,3,4", [[NAN, NAN, NAN], [2, 3, 4]]),
        (",,1\n2,3,4\n5,6,7", [[NAN, NAN, 1], [2, 3, 4], [5, 6, 7]]),
        ("a,b,c\n,,1\n2,3,4\n5,6,7", [[NAN, NAN, 1], [2, 3, 4], [5, 6, 7]]),
        (",0,1\n0,5,9\n1,7,7", [[5, 9], [7, 7]]),
        (",a\nx,5\ny,7", [[5], [7]]),
        ("0,1,2\n1,0,1\n0,0,1", [[1, 0, 1], [0, 0, 1]]),
        ("id,2019,2020\n1,5,9", [[1, 5, 9]]),
        ('"x" "y"\n"1" 5 9\n"2" 7 7', [[5, 9], [7, 7]]),
        ("# x y\n5 9\n7 7", [[5, 9], [7, 7]]),
        ("Run 4, 2024\n5,9,1\n7,7,1", [[5, 9, 1], [7, 7, 1]]),
        ("2024,,\na,b,c\n5,9,1\n7,7,1", [[5, 9, 1], [7, 7, 1]]),
        ("Device,Scope\nRate,100\ntime,volts\ns,V\n5,9\n7,7", [[5, 9], [7, 7]]),
        ("id,price,cost\n,$,$\n1,5,9\n2,7,7", [[1, 5, 9], [2, 7, 7]]),
        ("Readings\nvalue\n5\n9", [[5], [9]]),
        ('a,b\n"1,234.5",(232.72)\n$7,8-', [[1234.5, -232.72], [7, -8]]),
        ("a;b\n2.500;1\n1.234,5;−2", [[2500, 1], [1234.5, -2]]),
        ("a\tb\n2.500\t1\n1\u00a0234,5\t2", [[2500, 1], [1234.5, 2]]),
        ("1,5 2,5\n3,5 4,25", [[1.5, 2.5], [3.5, 4.25]]),
        ("Unnamed: 0,a\n0,5\n1,7", [[5], [7]]),
        ("# rate 200\n5 9\n7 7", [[5, 9], [7, 7]]),
        ("a,b\nTrue,FALSE\nfalse,NA", [[1, 0], [0, NAN]]),
        ("True,False\nFalse,False", [[1, 0], [0, 0]]),
        ("5, 9, 1\n7, 7, 1", [[5, 9, 1], [7, 7, 1]]),
    ],
)
def test_matrices(saved, monkeypatch, text, expected):
    monkeypatch.setattr("fewbits.io.tabular.matrix.BLOCK_CELLS", 1)
    np.testing.assert_equal(read_named(saved(text), allow_missing=True)[0], expected)


@pytest.mark.parametrize(
    ("text", "with_header", "without"),
    [
        (pd.DataFrame([[5, 9, 7]]).to_csv(index=False), [[5, 9, 7]], [[0, 1, 2], [5, 9, 7]]),
        ("2019,2020,2021\n5,9,7", [[5, 9, 7]], [[2019, 2020, 2021], [5, 9, 7]]),
        ("400,410,420\n0.5,0.1,0.7", [[0.5, 0.1, 0.7]], [[400, 410, 420], [0.5, 0.1, 0.7]]),
        (pd.Series([1.5, 2.0]).to_csv(index=False), [[1.5], [2]], [[0], [1.5], [2]]),
        ("Wert\n1,5\n2,25", [[1.5], [2.25]], [[1, 5], [2, 25]]),
    ],
)
def test_a_line_that_could_be_names_or_values_is_asked_about(saved, text, with_header, without):
    with pytest.raises(fb.InputError, match="--header"):
        read_named(saved(text))
    for header, expected in (True, with_header), (False, without):
        assert read_named(saved(text), options=CsvOptions(header))[0].tolist() == expected


def test_a_mark_in_doubt_is_asked_about(saved):
    with pytest.raises(fb.InputError, match=r"line 2, column 2.*--decimal"):
        read_named(path := saved("a;b\n1;2.500"))
    assert [read_named(path, options=CsvOptions(decimal=mark))[0][0, 1] for mark in ".,"] == [2.5, 2500]
    with pytest.raises(fb.InputError, match="line 3, column 1"):
        read_named(saved("a;b\n1,5;2\n0.25;2"))


@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e9, 1e9, width=32)),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), ("|", ".")]),
    st.booleans(),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pandas_writes_is_read_exactly(saved, values, marks, index, quoting):
    frame = pd.DataFrame(values).add_prefix("x")
    text = frame.to_csv(sep=marks[0], decimal=marks[1], index=index, quoting=quoting)
    matrix, names = read_named(saved(text), options=CsvOptions(header=True, decimal=marks[1]))
    assert matrix.tolist() == values.tolist() and names == list(frame)


@given(st.integers(-(10**17), 10**17), st.sampled_from(["{:,}", "{:d}", "${:,}", "{:,} €"]), st.booleans())
def test_numbers_keep_every_digit(number, form, in_brackets):
    text = f"({form.format(-number)})" if in_brackets and number < 0 else form.format(number)
    for spelled, mark in (text, "."), (text.replace(",", "."), ","), (text.replace(",", "\u202f"), ","):
        assert int(plain_numbers([spelled], mark)[0].as_py()) == number


@given(st.lists(st.text("019.,-−+()e$% '", max_size=7)), st.sampled_from(".,"))
def test_any_text_is_a_number_or_nan(texts, mark):
    assert (~np.isnan(to_numbers(pd.Series(texts, dtype="string"), mark)) == is_number(texts, mark)).all()


def test_the_command_matches_columns_by_name(saved, tmp_path, command):
    frame = pd.DataFrame(np.random.default_rng(0).normal(0, 3000, (30, 3)).round(2), columns=["a b", "größe", "c"])
    model, codes = tmp_path / "model", tmp_path / "codes.npy"
    assert command("fit", "kmeans", saved(frame.to_csv(index=False)), "--out", model)[0] == 0
    typed = frame.map(lambda x: f"({-x:,})" if x < 0 else f"{x:,}").assign(note="some words").iloc[:, ::-1]
    path = saved(typed.rename(columns={"a b": "A_B"}).to_csv(), "latin-1")
    assert command("encode", model, path, "--encoding", "latin-1", "--out", codes)[0] == 0
    np.testing.assert_array_equal(np.load(codes), fb.load(model).transform(frame.to_numpy()).toarray())
    assert "no column 'c'" in command("encode", model, saved("a b,größe,d\n1,5,2"), "--out", tmp_path / "a.npy")[2]
    assert command("encode", model, saved("0,1,2\n5,9,7"), "--header", "--out", codes, "--overwrite")[0] == 0
    assert len(np.load(codes)) == 1


@pytest.mark.parametrize(("encoding", "word"), [("latin-1", "größe"), ("utf-8-sig", "größe"), ("cp949", "한국어")])
def test_pythons_names_of_encodings(saved, encoding, word):
    assert TableFile(saved(f"{word},n\n{word}!,1\n", encoding), encoding).whole()[word].tolist() == [f"{word}!"]


@given(st.lists(st.text('ab ,;|\t"\n.', min_size=1).filter(str.strip), min_size=1, max_size=8), st.booleans())
def test_documents_come_back_whole_with_their_lines(saved, documents, alone):
    rows = [[document] if alone else [str(n), document] for n, document in enumerate(documents)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([["text"] if alone else ["id", "text"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewbits.io.tabular.tables.BLOCK_CELLS", 24)
        table = TableFile(saved(text.getvalue())).whole()
    assert table["text"].tolist() == documents
    assert table.index.tolist() == np.cumsum([2, *(1 + text.count("\n") for text in documents[:-1])]).tolist()


@pytest.mark.parametrize(
    "documents",
    [
        ["It rained, so we stayed in.", "It was dry, so we left.", "Later, it snowed."],
        ["one; two", "three", "four, five, six", "seven"],
        ['"Stop," she said.', "He went on."],
    ],
)
def test_one_column_of_sentences_needs_no_quotation_marks(saved, documents):
    assert TableFile(saved("\n".join(["text", *documents]))).whole()["text"].tolist() == documents


@given(
    st.lists(st.lists(st.sampled_from(["", "NA", "4", "1.5", "#3", "tea", "a b"]), min_size=3, max_size=3), min_size=1),
    st.sampled_from([2, 3]),
    st.sampled_from(["", "My labels\n\n"]),
    st.sampled_from(",;\t"),
)
@settings(max_examples=100)
def test_no_row_of_a_table_is_taken_for_a_title(saved, rows, width, title, separator):
    names, rows = ["x", "y", "z"][:width], [row[:width] for row in rows if any(row[:width])]
    assume(rows)
    table = TableFile(saved(title + "\n".join(map(separator.join, [names, *rows])))).whole()
    assert (list(table), table.to_numpy().tolist()) == (names, rows)


def test_spaces_after_every_separator_are_padding(saved):
    assert TableFile(saved('n, text\n1,"a, b"\n2, c\n')).whole()["text"].tolist() == ["a, b", "c"]
    assert TableFile(saved("n,text\n1,a\n2, c\n")).whole()["text"].tolist() == ["a", " c"]


def test_long_cells_and_bare_quotation_marks(saved):
    book = "A line, of a book.\n" * 20_000
    assert TableFile(saved(pd.DataFrame({"n": [1, 2], "text": book}).to_csv(index=False))).whole()["text"][2] == book
    table = TableFile(saved('text\tlabel\n"Stop," she said.\t1\nA 5" disk\t0\n')).whole()
    assert table["text"].tolist() == ['"Stop," she said.', 'A 5" disk']


def test_parquet_is_read_as_pandas_reads_it(tmp_path):
    frame = pd.DataFrame({"x": np.arange(9.0), "y": np.arange(9) ** 2, "year": [2023, 2024, 2024] * 3})
    frame[frame.y % 3 > 0].to_parquet(tmp_path / "filtered.parquet")
    frame.to_parquet(tmp_path / "parts.parquet", partition_cols=["year"])
    for path in tmp_path.iterdir():
        expected = pd.read_parquet(path).astype(float)
        assert list(TableFile(path).whole()) == list(expected)
        np.testing.assert_array_equal(TableFile(path).whole().astype(float), expected)
        np.testing.assert_array_equal(read_named(path, wanted=["Y", "x"])[0], expected[["y", "x"]])
    pd.DataFrame({"embedding": list(np.eye(3, dtype=np.float32))}).to_parquet(tmp_path / "lists.parquet")
    np.testing.assert_array_equal(read_named(tmp_path / "lists.parquet")[0], np.eye(3, dtype=np.float32), strict=True)
    frame[[]].to_parquet(tmp_path / "index.parquet", index=True)
    with pytest.raises(fb.InputError, match="no columns"):
        read_named(tmp_path / "index.parquet")
    frame.assign(blob=b"\xff").to_parquet(tmp_path / "binary.parquet")
    with pytest.raises(fb.InputError, match="column 'blob'"):
        read_named(tmp_path / "binary.parquet")


def test_excel(tmp_path):
    book = openpyxl.Workbook()
    rows = [["Sales"], [], ["day", "item", "price", "count"], [datetime(2024, 2, 1), "=1+1", 1.234, 3]]
    for row in [*rows, [datetime(2024, 2, 2, 9, 30), "NA", None, 4]]:
        book.active.append([None, *row])
    book.active["C4"].data_type = "s"
    book.save(path := tmp_path / "a.xlsx")
    file = TableFile(path)
    assert file.whole().index.tolist() == [4, 5] and file.whole()["price"][4] == 1.234
    write_table(tmp_path / "a.csv", file, file.separator)
    assert (tmp_path / "a.csv").read_text().splitlines()[1:] == [
        "2024-02-01,'=1+1,1.234,3",
        "2024-02-02 09:30:00,NA,,4",
    ]
    np.testing.assert_equal(read_named(path, allow_missing=True, wanted=["count", "price"])[0], [[3, 1.234], [4, NAN]])
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(fb.InputError, match="damaged"):
        TableFile(path)


def test_excels_errors_are_read_as_in_a_csv_file(tmp_path):
    book = openpyxl.Workbook()
    for row in ["price", "count"], [1.5, 3], ["#REF!", "#N/A"], ["#DIV/0!", 4]:
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    table = TableFile(path).whole()
    assert table["price"].tolist() == ["1.5", "#REF!", "#DIV/0!"] and table["count"].dropna().tolist() == [3, 4]


def test_formulas_are_made_inert_and_numbers_left_alone():
    assert list(map(inert, ["=1+1", " @a", "\t-x", "-1.5", "+1,5", 3])) == ["'=1+1", "' @a", "'\t-x", "-1.5", "+1,5", 3]


@pytest.mark.parametrize("axis", [np.linspace(4000, 400, 12).round(1), np.geomspace(400, 900, 12)])
def test_wavelengths_are_not_taken_for_a_spectrum(saved, axis):
    spectra = np.random.default_rng(0).random((5, 12))
    path = saved(pd.DataFrame(spectra, columns=axis).to_csv(index=False))
    with pytest.raises(fb.InputError, match="--header"):
        read_named(path)
    np.testing.assert_array_equal(read_named(path, options=CsvOptions(header=True))[0], spectra)
    sums = spectra.cumsum(axis=1)
    np.testing.assert_array_equal(read_named(saved(pd.DataFrame(sums).to_csv(index=False, header=False)))[0], sums)


@pytest.mark.parametrize("text", ["0,1\n0.1,0.99\n0.2,0.98\n0.3,0.96", "<0.1,3,4\n1,7,2\n5,3,2"])
def test_a_first_row_of_values_is_not_dropped(saved, text):
    with pytest.raises(fb.InputError, match="--no-header"):
        read_named(saved(text))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("row", [0, 1])
def test_a_row_of_missing_values_is_not_skipped_in_silence(saved, monkeypatch, capsys, width, row):
    monkeypatch.setattr("fewbits.io.tabular.matrix.BLOCK_CELLS", 1)
    frame = pd.DataFrame({"a": [5.5, 7, 2], "b": [3, 1, 9.5]}).iloc[:, :width]
    spaced = frame.to_csv(index=False).replace("\n", "\n" + " " * (width - 1) + "\n") + ",\n" * (width - 1)
    np.testing.assert_array_equal(read_named(saved(spaced), allow_missing=True)[0], frame)
    frame.iloc[row] = NAN
    path = saved(frame.to_csv(index=False))
    with pytest.raises(fb.InputError, match=f"line {row + 2}, has only empty cells"):
        read_named(path, allow_missing=True)
    np.testing.assert_array_equal(read_named(path)[0], frame.dropna())
    assert f"line {row + 2}" in capsys.readouterr().err


def test_a_blank_name_does_not_hide_the_order_of_the_others(saved):
    assert read_named(saved("b,,a\n0,5,3\n1,7,2"), wanted=["a", "b"])[0].tolist() == [[3, 0], [2, 1]]
