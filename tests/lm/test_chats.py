"""Chats reach the model as transformers' apply_chat_template gives them."""

import copy

import numpy as np
import pytest
import torch
from support import TEXTS, tiny_language_model, tiny_tokenizer

import fewbits as fb
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.models.tokenizers import HuggingFaceTokenizer

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
SYSTEM = "{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.<|over|>\n{% endif %}"
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}<|over|>{% endif %}{% endfor %}"
)
TEMPLATES = {  # the start token, and the template
    "each turn opens with the start token": ("<|turn|>", SYSTEM + TURNS + REPLY),
    "writes no start token": ("<|end|>", SYSTEM + TURNS + REPLY),
    "writes its own start token": ("<|end|>", "{{ bos_token }}" + TURNS + REPLY),
    "markers of plain text": ("<|end|>", BRACKETS),
}


def chat(question, answer="It is 한 value."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module", params=TEMPLATES)
def reference(request):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<|turn|>", "<|over|>", "<|spare|>"], special_tokens=True)
    tokenizer.bos_token, tokenizer.chat_template = TEMPLATES[request.param]
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer(reference):
    return HuggingFaceTokenizer(reference, 512)


def ids_of(reference, messages, **options):
    return reference.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def windows_of(corpus):
    return [[corpus.openings[w], *ids.tolist()] for w, ids in enumerate(np.split(corpus.ids, corpus.starts[1:-1]))]


def test_a_prompt_is_exactly_its_templates_tokens(reference, tokenizer):
    asked = chat("What is it?")[:1]
    expected = ids_of(reference, asked, add_generation_prompt=True)
    text = reference.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    for form in asked, {"messages": asked}, text, reference.bos_token + text, "\n" + text:
        prompt = tokenizer.prompt(form)
        assert prompt.is_chat and prompt.ids == expected
        assert "".join(prompt.pieces) == text and len(prompt.pieces) == len(expected)
    if reference.chat_template.startswith("{{ bos_token }}"):
        assert tokenizer.prompt(text.removeprefix(reference.bos_token)).ids == expected
    assert tokenizer.prompt(chat("What?")).ids == ids_of(reference, chat("What?"))
    assert tokenizer.prompt(chat("What?"), continued=True).text.endswith("value.")


@pytest.mark.parametrize(
    "text", ["<|turn|> opens a turn.", "Write <|turn|>user\nHi<|over|>\n", "system\nof a down", ""]
)
def test_prose_that_quotes_a_marker_stays_prose(tokenizer, text):
    prompt = tokenizer.prompt(text)
    assert not prompt.is_chat and prompt.ids[0] == tokenizer.start_token
    assert not set(prompt.ids[1:]) & set(tokenizer.forbidden_tokens)
    assert Corpus.of(tokenizer, [text], 64).ids.tolist() == prompt.ids[1:]


def test_ends_and_markers(reference, tokenizer):
    end, turn, over, spare = reference.convert_tokens_to_ids(["<|end|>", "<|turn|>", "<|over|>", "<|spare|>"])
    assert tokenizer.end_tokens == [end, over]
    assert tokenizer.forbidden_tokens == [end, turn, over, spare, *range(len(reference), 512)]


def test_each_conversation_is_a_window(reference, tokenizer, tmp_path):
    chats = [chat(text[:60]) for text in TEXTS[:9]]
    expected = [ids_of(reference, messages) for messages in chats]
    rendered = reference.apply_chat_template(chats, tokenize=False)
    (tmp_path / "all.txt").write_text("".join(rendered), "utf-8")
    for form in chats, [{"messages": messages} for messages in chats], rendered, tmp_path / "all.txt":
        assert windows_of(Corpus.of(tokenizer, form, 128)) == expected


def test_a_long_conversation_loses_no_token_and_doubles_no_start(reference, tokenizer):
    messages = chat("Why?") * 4
    for context in range(3, 40):
        windows = windows_of(Corpus.of(tokenizer, messages, context))
        assert [windows[0][0], *(token for window in windows for token in window[1:])] == ids_of(reference, messages)
        assert all(window[0] != window[1] and len(window) <= context for window in windows)


def test_a_harvest_of_a_chat_is_the_models_own_pass(reference):
    model, messages = tiny_language_model("llama"), chat("What is it?")
    activations = fb.harvest(model, {"messages": messages}, tokenizer=reference, layer=0, verbose=False)
    hidden = model(torch.tensor([ids_of(reference, messages)]), output_hidden_states=True).hidden_states[1]
    np.testing.assert_allclose(activations, hidden[0, 1:].detach(), atol=1e-6)


def test_a_chat_that_the_model_cannot_take(reference):
    with pytest.raises(fb.InputError, match="no chat template"):
        HuggingFaceTokenizer(tiny_tokenizer(), 512).prompt(chat("Hi"))
    if reference.chat_template == BRACKETS:
        with pytest.raises(fb.InputError, match=r"text 1 is refused.*No system role"):
            Corpus.of(HuggingFaceTokenizer(reference, 512), [chat("Hi"), [{"role": "system", "content": "Hi"}]], 32)
