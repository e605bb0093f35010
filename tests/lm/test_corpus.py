"""The split, windows, and where each token came from."""

import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TEXTS, tiny_tokenizer

import fewbits as fb
from fewbits.io.texts.documents import document, documents
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.models.tokenizers import HuggingFaceTokenizer

WORDS = ["the", "a", "value", "of", "object", "name", "is", "each", "list", "when", "not"]


@pytest.fixture(scope="module")
def tokenizer():
    return HuggingFaceTokenizer(tiny_tokenizer(), 512)


def sentence(number, length):
    """It can be told by its first word."""
    return " ".join([f"#{number}", *random.Random(number).choices(WORDS, k=length)]) + "."


def sides(tokenizer, texts, tokens=None):
    corpus = Corpus.split(tokenizer, documents(texts), 32, tokens)
    cut = corpus.ends[corpus.n_train - 1]
    parts = corpus.text[:cut], corpus.text[cut:]
    return [{piece.split()[0] for piece in part.split("#")[1:] if " " in piece} for part in parts]


@pytest.mark.parametrize("separator", [None, "\n\n", "\n"], ids=["documents", "paragraphs", "lines"])
def test_a_side_depends_on_content_alone(tokenizer, separator):
    def arranged(numbers):
        texts = [sentence(number, 3 + number % 40) for number in numbers]
        return [separator.join(texts)] if separator else texts

    train, held_out = sides(tokenizer, arranged(range(1000)))
    assert len(train) + len(held_out) == 1000 and 70 < len(held_out) < 130
    more = arranged(random.Random(0).sample(range(1010), 1010))
    new_train, new_held_out = sides(tokenizer, more)
    assert train <= new_train and held_out <= new_held_out
    few_train, few_held_out = sides(tokenizer, more, tokens=3000)
    assert few_train <= new_train and few_held_out and few_held_out <= new_held_out


def test_words_put_before_one_long_line_move_little_of_it(tokenizer):
    line = " ".join(sentence(number, 20) for number in range(3000))
    train, _ = sides(tokenizer, [line])
    _, held_out = sides(tokenizer, ["Some more words at the start. " * 30 + line])
    assert len(held_out) > 100 and len(held_out & train) < 0.2 * len(held_out)


def test_copies_of_a_text_never_straddle_the_split(tokenizer):
    train, held_out = sides(tokenizer, [sentence(number, 9) for number in range(200)] * 3)
    assert held_out and not train & held_out


@pytest.mark.parametrize("first", range(0, 33, 4))
def test_a_small_text_still_has_some_held_out(tokenizer, first):
    Corpus.split(tokenizer, documents(TEXTS[first : first + 8]), 32, None).check_enough(1000)


@pytest.mark.parametrize(
    "texts",
    [["The same old line.\n" * 2000], ["over and " * 5000], [TEXTS[0]] * 50, ["no stop\n" * 5000]],
    ids=["lines", "one line", "documents", "unpunctuated"],
)
def test_a_text_of_repeats_says_so(tiny_model, tmp_path, texts):
    with pytest.raises(fb.InputError, match="repeats itself"):
        fb.features(tiny_model, texts, tmp_path / "run", n_components=64, k=4, context=32, verbose=False)


def test_every_token_knows_its_file_and_line(tokenizer, tmp_path):
    lines = [sentence(number, number % 30) if number % 4 else "" for number in range(1, 400)]
    (tmp_path / "a.txt").write_text("\n".join(lines), newline="\r\n")
    rows = [sentence(number, 9) + "\nand more" for number in range(1000, 1050)]
    pd.DataFrame({"id": range(50), "text": rows}).to_csv(tmp_path / "b.csv", index=False)
    expected = {number: f"a.txt:{number}" for number in range(1, 400) if number % 4}
    expected |= {1000 + row: f"b.csv:{2 + 2 * row}" for row in range(50)}
    corpus, sources = Corpus.split(tokenizer, documents(tmp_path), 32, None), {}
    tokens = np.flatnonzero(corpus.ids == tiny_tokenizer().convert_tokens_to_ids("#"))
    for token, source, first, last in zip(tokens, corpus.sources(tokens), *corpus.passages(tokens, 16, 16)):
        number = int(corpus.text[corpus.ends[token] :].split()[0].rstrip("."))
        sources[number] = str(source)
        assert corpus.document_of(token) == max(0, number - 999)
        passage = "".join(corpus.whole_characters(first, last)[0])
        assert passage in ("\n".join(lines) if number < 1000 else rows[number - 1000])
    assert sources == expected


def test_an_unsplit_corpus_is_the_texts_in_order(tokenizer):
    texts = ["one", "", "\n\n".join(TEXTS[:9]), "two"]
    corpus = Corpus.of(tokenizer, texts, 16)
    assert corpus.text == "".join(texts) and corpus.n_train == len(corpus.ids)
    assert np.unique(corpus.document_of(np.arange(len(corpus.ids)))).tolist() == [0, 2, 3]
    assert str(corpus.sources([len(corpus.ids) - 1])[0]) == "text 3"
    assert not len(Corpus.of(tokenizer, [""], 16).ids)


@given(st.text(st.sampled_from("ab \n한글🙂é<|end>"), min_size=1, max_size=200), st.integers(0, 500))
def test_pieces_are_whole_characters_of_the_text(tokenizer, text, place):
    corpus = Corpus.of_documents(tokenizer, [document(text + "<|end|>")], 8)
    assert tokenizer.start_token not in corpus.ids
    assert "".join(corpus.whole_characters(0, len(corpus.ids))[0]) == text + "<|end|>"
    token = place % len(corpus.ids)
    (piece,), (first, last) = corpus.whole_characters(token, token + 1)
    assert piece == tiny_tokenizer().decode(corpus.ids[first:last])
