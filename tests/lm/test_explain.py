"""Explanations, against plain PyTorch hooks."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TEXTS, tiny_tokenizer
from transformers import AutoModelForCausalLM

import fewbits as fb

PROMPT = "The value of the first"


@pytest.fixture(scope="module")
def network(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


def log_probability(network, prompt, text, module=None, removed=None):
    """Of `text` after the prompt, where removed[position] is taken from the module's output."""
    ids, following = [0, *tiny_tokenizer().encode(prompt)], tiny_tokenizer().encode(text)

    def hook(module, inputs, output):
        return output - torch.nn.functional.pad(removed, (0, 0, 0, output.shape[1] - len(removed)))

    with (module or network.gpt_neox.emb_dropout).register_forward_hook(hook if module else lambda *_: None):
        logits = network(torch.tensor([ids + following])).logits[0, len(ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(following)), following].sum()


def by_hook(network, module, run, row, prompt, target, versus):
    removed = torch.zeros(row.position + 1, 32)
    removed[-1] = row.activation * torch.tensor(run.dictionary.components_[row.feature])

    def metric(share):
        rival = log_probability(network, prompt, versus, module, share * removed) if versus else 0
        return log_probability(network, prompt, target, module, share * removed) - rival

    share = torch.zeros((), requires_grad=True)
    return -float(torch.autograd.grad(metric(share), share)[0]), (metric(0) - metric(1)).item()


@pytest.mark.parametrize(
    ("target", "versus"), [(" object", None), (" object", " the"), (" zebra", " of"), (None, None)]
)
def test_effects_equal_a_plain_hook(run, network, target, versus):
    why = run.explain(PROMPT, target, versus)
    assert list(why.table) == ["layer", "position", "feature", "label", "activation", "attribution", "measured"]
    assert why.probability == pytest.approx(log_probability(network, PROMPT, why.target).exp().item(), rel=1e-3)
    assert why.table["measured"].abs().is_monotonic_decreasing
    assert target or why.target == next(iter(why.likeliest))
    active = run.active(PROMPT)
    assert len(why.table) == sum(len(token.features) for token in active)
    for row in why.table.iloc[::4].itertuples():
        assert row.activation == pytest.approx(active[row.position - 1].features[row.feature], rel=1e-4)
        expected = by_hook(network, network.gpt_neox.layers[1], run, row, PROMPT, why.target, versus)
        assert (row.attribution, row.measured) == pytest.approx(expected, abs=1e-3)


def test_the_errors_effect_is_that_of_splicing_the_reconstruction(run, network):
    why, block, seen = run.explain(PROMPT, " object"), network.gpt_neox.layers[1], []
    with block.register_forward_hook(lambda _, inputs, output: seen.append(output[0])):
        clean = log_probability(network, PROMPT, " object")
    error = (seen[0] - run.dictionary.to_torch()(seen[0]))[: len(why.tokens)]
    error[0] = 0
    expected = clean - log_probability(network, PROMPT, " object", block, error)
    assert why.errors["measured"].item() == pytest.approx(expected.item(), abs=1e-3)
    assert 0 < why.error_share < 1


def test_a_sweep_explains_with_every_layer(layers, network):
    why = fb.load(layers.folder).explain(PROMPT, " object", " the")
    assert set(why.table["layer"]) == set(why.errors["layer"]) == {0, 1, 2}
    for row in why.table.iloc[::5].itertuples():
        mlp = network.gpt_neox.layers[row.layer].mlp
        expected = by_hook(network, mlp, layers.runs[row.layer], row, PROMPT, " object", " the")
        assert (row.attribution, row.measured) == pytest.approx(expected, abs=1e-3)


@settings(max_examples=10)
@given(st.integers(0, 39), st.integers(0, 1000))
def test_a_short_list_holds_the_largest_effect(run, text, start):
    prompt = "A " + TEXTS[text][start : start + 50]
    every, few = (run.explain(prompt, n=n).table for n in (1000, 24))
    assert len(few) <= 24
    assert np.isclose(few["measured"][0], every["measured"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "word " * 200], "the most is 128"),
        (["--prompt", ""], "empty"),
        (["--prompt", PROMPT, "--target", ""], "must be some text"),
        (["--prompt", PROMPT, "--target", " a", "--versus", " a"], "are the same"),
        (["--chat", "Hello"], "no chat template"),
        (["--chat", "mesages.jsonl"], "mesages.jsonl"),
        ([], "one of --prompt and --chat"),
        (["--prompt", PROMPT, "--out", "why.txt"], ".html"),
    ],
)
def test_bad_input(run, command, arguments, message):
    status, _, errors = command("explain", run.folder, *arguments)
    assert status == 1 and message in errors


def test_the_command_writes_a_page_and_never_over_the_runs(run, command, tmp_path):
    status, out, _ = command("explain", run.folder, "--prompt", PROMPT, "--target", "-", "--out", tmp_path / "why.html")
    assert status == 0 and "p('-') =" in out and (tmp_path / "why.html").exists()
    assert "also an input" in command("explain", run.folder, "--prompt", PROMPT, "--out", run.report, "--overwrite")[2]
    with pytest.raises(fb.InputError, match="exists"):
        run.explain(PROMPT).save(run.report)


def test_tokens_that_print_alike_keep_their_own_probabilities(run, network, monkeypatch):
    monkeypatch.setattr("fewbits.lm.analysis.explain.LIKELIEST", network.config.vocab_size)
    why = run.explain(PROMPT, n=1)
    ids = torch.tensor([[0, *tiny_tokenizer().encode(PROMPT)]])
    expected = network(ids).logits[0, -1].softmax(-1).tolist()
    assert len(why.likeliest) == len(expected)
    for token, byte in zip(tiny_tokenizer().encode("月"), "月".encode()):
        assert why.likeliest[f"<0x{byte:02X}>"] == pytest.approx(expected[token], rel=1e-3)


def test_effects_on_the_later_bytes_of_a_character_are_shown_on_it(run, command, tmp_path):
    why = run.explain("月", " the")
    page = why.save(tmp_path / "why.html").read_text(encoding="utf-8")
    data = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])
    assert data["effects"] == pytest.approx([0, why.table["measured"].sum(), 0, 0])
    out = command("explain", run.folder, "--prompt", "月", "--target", " the")[1]
    assert " 3 '月'" in out


def test_a_space_that_ends_the_prompt_goes_to_the_target(run, network):
    why = run.explain(PROMPT + " ", "object", "the", n=1)
    assert ("".join(why.tokens[1:]), why.target, why.versus) == (PROMPT, " object", " the")
    assert why.probability == pytest.approx(log_probability(network, PROMPT, " object").exp().item(), rel=1e-3)
    assert run.explain(PROMPT + " ", "月", n=1).target == "月"  # no token joins a space to it


def test_a_word_without_its_space_gets_a_note(run, monkeypatch):
    monkeypatch.setattr("fewbits.lm.analysis.explain.FAR_LIKELIER", 0)  # the tiny model is sure of nothing
    assert "' the'" in repr(run.explain("The value of", "the", n=1))
    assert not run.explain("The value of", " the", n=1).note
