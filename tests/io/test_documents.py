import json

import pandas as pd
import pytest

import fewbits as fb
from fewbits.io.texts.documents import documents

TEXT = "Café “one”\n\ntwo\n"
SENTENCES = ["My card, which is new, has not come.", 'She said "no".\nThen she left.', "Where is the nearest branch?"]
TABLE = pd.DataFrame({"id": [7, 8, 9], "body": SENTENCES, "label": ["card arrival", "NA", "branch"]}, index=[5, 3, 1])
CHAT = [{"role": "user", "content": "Hello, it's me."}, {"role": "assistant", "content": "Hi."}]


def read(texts, **options):
    return [document.text() for document in documents(texts, **options)]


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
    with pytest.raises(fb.InputError, match="text 2, 'typo', is no file"):
        read([str(tmp_path), str(tmp_path / "private.txt"), "typo"])


@pytest.mark.parametrize(
    ("content", "message"), [('"a"\n{"body": 1}', 'line 2, has no "text"'), ("{", "line 1, is not JSON")]
)
def test_bad_json_lines(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(fb.InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "cp949", "utf_16_le"])
def test_encodings_go_by_pythons_names(tmp_path, encoding):
    text = "한국어" if encoding == "cp949" else "Café"
    (tmp_path / "a.txt").write_text(text, encoding)
    assert read(tmp_path, encoding=encoding) == [text]
    with pytest.raises(fb.InputError, match="not a known encoding"):
        read(tmp_path, encoding="hex")


def save(table, path):
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix in (".jsonl", ".json"):
        table.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    else:
        table.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    return path


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("a.csv", "a.csv:5"),
        ("a.tsv", "a.tsv:5"),
        ("a.parquet", "a.parquet:row 3"),
        ("a.jsonl", "a.jsonl:3"),
        ("a.json", "a.json:row 3"),
    ],
)
def test_a_file_with_columns_gives_its_text_column(tmp_path, name, last):
    path = save(TABLE, tmp_path / name)
    assert read(path) == read(str(path), column="Body") == SENTENCES
    assert name == "a.json" or read(tmp_path) == SENTENCES
    assert read(path, column="label") == TABLE["label"].tolist()
    *_, document = documents(path, by="label")
    assert (str(document.source), document.group) == (last, "branch")
    with pytest.raises(fb.InputError, match=r"no column 'text'.*'id', 'body', 'label'"):
        read(path, column="text")
    with pytest.raises(fb.InputError, match=r"several columns of text.*--column: 'body', 'reply'"):
        read(save(TABLE.assign(reply=SENTENCES[::-1]), path))


def test_a_space_after_each_comma_is_not_text(tmp_path):
    (tmp_path / "a.csv").write_text("id, text\n1, It is here.\n2, It is not.\n")
    assert read(tmp_path) == ["It is here.", "It is not."]
    spaced = [" = A title = ", " As in WikiText ."]
    assert read(save(pd.DataFrame({"id": [1, 2], "text": spaced}), tmp_path / "a.csv")) == spaced


def test_partitioned_parquet(tmp_path):
    TABLE.to_parquet(tmp_path / "a.parquet", partition_cols=["id"])
    assert [(document.text(), document.group) for document in documents(tmp_path / "a.parquet", by="id")] == list(
        zip(SENTENCES, [7, 8, 9])
    )


def test_tables_in_memory():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_pandas(TABLE)
    gaps = pd.Series([None, *SENTENCES, float("nan")])
    for texts in TABLE, TABLE["body"], TABLE.to_dict("records"), dataset, dataset.to_iterable_dataset(), gaps:
        assert read(texts) == SENTENCES
    assert read(gaps.to_frame("body")) == SENTENCES
    assert [str(document.source) for document in documents(TABLE)] == ["row 0", "row 1", "row 2"]
    with pytest.raises(fb.InputError, match="one split"):
        read(datasets.DatasetDict(train=dataset))
    with pytest.raises(fb.InputError, match="neither text"):
        read(TABLE, column="id")


def test_labels_of_several_words_and_scripts_without_spaces():
    texts = [f"今天的天气很好，我们去第{n}个公园散步吧。" for n in range(40)]
    assert (
        read(pd.DataFrame({"answer": ["neither agree nor disagree", "agree very much"] * 20, "said": texts})) == texts
    )


def test_what_a_folder_holds_besides_is_counted_and_a_pattern_reads_it(tmp_path, capsys):
    folder = tmp_path / "my code"
    (folder / "src").mkdir(parents=True)
    (folder / "README.md").write_text(TEXT)
    assert read(folder) == [TEXT] and not capsys.readouterr().err
    for name in "src/a.py", "b.py", "Makefile", ".hidden":
        (folder / name).write_text("x = 1")
    (tmp_path / "books").mkdir()
    (folder / "linked").symlink_to(tmp_path / "books")
    assert read(folder) == [TEXT]
    notes = capsys.readouterr().err
    assert "2 .py, 1 with no ending." in notes and "linked is a link" in notes
    assert read(notes.split('"')[1]) == ["x = 1"] * 2
    assert read(["ls *.py", "rm -r build/*"]) == ["ls *.py", "rm -r build/*"]


def test_a_table_of_facts_beside_the_texts_is_left_out(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXT)
    save(TABLE.drop(columns="body"), tmp_path / "facts.csv")
    assert read(tmp_path) == [TEXT]
    assert "facts.csv" in capsys.readouterr().err
    with pytest.raises(fb.InputError, match="no column of sentences"):
        read(tmp_path / "facts.csv")
    with pytest.raises(fb.InputError, match="no columns"):
        read(tmp_path / "a.txt", column="body")


def test_chats_in_every_form(tmp_path):
    table = pd.DataFrame({"id": [1], "messages": [CHAT]})
    forms = [CHAT, [CHAT], {"messages": CHAT}, [{"messages": CHAT}], table, table.assign(messages=json.dumps(CHAT))]
    forms += [save(table, tmp_path / name) for name in ("a.jsonl", "a.json", "a.parquet", "a.csv")]
    forms.append(pd.read_parquet(tmp_path / "a.parquet"))
    for form in forms:
        assert [document.content.messages for document in documents(form)] == [CHAT]
    with pytest.raises(fb.InputError, match='text 1, message 2, has no "role"'):
        list(documents([CHAT, [CHAT[0], {"content": "Hi."}]]))


def test_sources_have_only_the_folders_that_tell_files_apart(tmp_path):
    for name in "a/x.txt", "b/x.txt", "b/y.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(TEXT)
    for texts in tmp_path, iter(sorted(tmp_path.rglob("*.txt"))):
        assert [str(document.source) for document in documents(texts)] == ["a/x.txt:1", "b/x.txt:1", "y.txt:1"]


def test_each_file_is_read_once_however_it_is_named(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.txt").write_text(TEXT)
    names = (str(path) for path in tmp_path.rglob("*.txt"))
    for texts in tmp_path / "**/*", f"{tmp_path}/*", list(tmp_path.rglob("*")), names:
        assert read(texts) == [TEXT]
    (tmp_path / "a.jsonl.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(fb.InputError, match="Unpack"):
        read(tmp_path / "a.jsonl.gz")


def test_fields_are_found_as_columns_are():
    assert next(documents([{"text": TEXT, "My label": "a"}], by="my_label")).group == "a"


def test_sharegpt_chats_and_tools_written_as_json():
    turns = [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": CHAT[1]["content"]}]
    record = {"system": "You are here to help.", "conversations": turns, "tools": '[{"name": "add"}]'}
    with pytest.raises(fb.InputError, match="several columns"):
        read([record])
    chat = next(documents([record], column="conversations")).content
    assert (chat.messages, chat.tools) == (CHAT, [{"name": "add"}])
