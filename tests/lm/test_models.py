"""The one call on a language model, against transformers' own outputs."""

import pytest
import torch
import transformers as hf
from support import TEXTS, tiny_language_model, tiny_tokenizer

import fewbits as fb
from fewbits.lm.analysis import losses
from fewbits.lm.models import products, weights
from fewbits.lm.models.load import language_model
from fewbits.lm.models.sites import EMBEDDING, FINAL, Site

IDS = torch.tensor([[0, 5, 9, 77, 300, 12], [0, 8, 8, 41, 2, 200]])
TRANSFORMERS = ["gpt2", "neox", "llama", "opt", "qwen", "gemma", "olmo"]


def viewed(family):
    network = tiny_language_model(family)
    return network, language_model(network, tiny_tokenizer())


def saved(network, folder):
    network.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_attention_and_mlp_are_read_as_they_are_added_to_the_stream(family):
    network, model = viewed(family)
    parts = [Site(layer, name) for layer in (0, 1) for name in ("attention", "mlp_out")]
    result = model.run(IDS, [EMBEDDING, *parts, FINAL], logits=True)
    expected = network(IDS, output_hidden_states=True)
    stream = result.activations[EMBEDDING] + sum(result.activations[site] for site in parts)
    torch.testing.assert_close(stream, expected.hidden_states[2])
    torch.testing.assert_close(result.logits, expected.logits)
    torch.testing.assert_close(model.head(result.activations[FINAL][0]), expected.logits[0])


@pytest.mark.parametrize("family", [*TRANSFORMERS, "mamba", "bloom"])
def test_a_pass_goes_on_from_the_residual_stream_or_from_a_cache(family):
    network, model = viewed(family)
    site, expected, cache = Site(1, "residual"), network(IDS).logits, []
    stream = model.run(IDS, [site]).activations[site]
    assert model.can_skip(2)
    torch.testing.assert_close(model.run(IDS * 0, edits={site: lambda _: stream}, first_layer=2).logits, expected)
    steps = [model.run(ids, cache=cache).logits for ids in IDS.split([4, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network(IDS).logits, expected)


def test_gradients_reach_an_edit_and_not_the_weights():
    network, model = viewed("llama")
    site, shift = Site(1, "mlp_in"), torch.zeros(32, requires_grad=True)
    edits = {site: lambda values: values + shift}
    (gradient,) = torch.autograd.grad(model.run(IDS, edits=edits, grad=True).logits[0, -1, 7], shift)
    with network.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0] + shift):
        torch.testing.assert_close(gradient, torch.autograd.grad(network(IDS).logits[0, -1, 7], shift)[0])
    assert all(weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize("family", ["mamba", "bloom"])
def test_a_site_that_a_model_lacks_is_refused(family):
    with pytest.raises(fb.InputError, match="residual site"):
        viewed(family)[1].run(IDS, [Site(1, "mlp_out")])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scaled_addition_is_refused_even_beside_a_large_stream(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}

    def read(factor):
        config = hf.GraniteConfig(vocab_size=512, residual_multiplier=factor, embedding_multiplier=50, **sizes)
        language_model(hf.GraniteForCausalLM(config).to(dtype), tiny_tokenizer()).run(IDS, [Site(1, "mlp_out")])

    read(1.0)
    with pytest.raises(fb.InputError, match="residual site"):
        read(0.8)


def test_the_builtin_transformer_has_every_site():
    model = language_model(fb.Transformer(16, 2, heads=2, max_epochs=1, random_state=0).fit(TEXTS[:4]))
    sites = [Site(0, "residual"), Site(1, "attention"), Site(1, "mlp_out"), Site(1, "residual")]
    *parts, after = map(model.run(IDS % 256, sites).activations.get, sites)
    torch.testing.assert_close(sum(parts), after)
    assert model.can_skip(2)


def multimodal(family):
    text = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 16}
    text |= {"num_key_value_heads": 1, "intermediate_size": 48, "pad_token_id": 0}
    if family == "mistral3":
        vision = {"model_type": "pixtral", "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
        config = hf.Mistral3Config(text_config=text, vision_config=vision | {"num_attention_heads": 2})
        return hf.Mistral3ForConditionalGeneration(config)
    text |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 1}
    text |= {"layer_types": ["full_attention"] * 4, "activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 4}
    return hf.Gemma3nForCausalLM(hf.Gemma3nTextConfig(**text))


@pytest.mark.parametrize("family", ["mistral3", "gemma3n"])
def test_the_text_model_of_one_that_also_sees(family, tmp_path):
    from safetensors.torch import load_file, save_file

    network = multimodal(family).eval()
    saved(network, tmp_path)
    if family == "gemma3n":  # laid out as its makers publish it; the vision tower would need timm
        hf.Gemma3nConfig(text_config=network.config.to_dict()).save_pretrained(tmp_path)
        tensors = load_file(tmp_path / "model.safetensors")
        renamed = {name.replace("model.", "model.language_model.", 1): value for name, value in tensors.items()}
        save_file(renamed, tmp_path / "model.safetensors")
    model = language_model(tmp_path)
    torch.testing.assert_close(model.run(IDS, edits={Site(1, "residual"): lambda x: x}).logits, network(IDS).logits)
    assert model.can_skip(3) == (family == "mistral3")  # Gemma 3n's last block takes the keys of the one before
    assert len(fb.harvest(tmp_path, TEXTS[:6], context=16, verbose=False)) > 1000


def test_weights_stay_in_16_bits_only_where_float32_would_not_fit(tmp_path, monkeypatch):
    network = tiny_language_model("llama").bfloat16()
    saved(network, tmp_path)
    assert language_model(tmp_path).dtype == torch.float32
    assert language_model(tmp_path, dtype="float16").run(IDS).logits.isfinite().all()
    monkeypatch.setattr(weights, "total_memory", lambda: 3 * network.num_parameters())
    assert language_model(tmp_path).dtype == torch.bfloat16
    (tmp_path / "model.safetensors").unlink()  # a refusal comes before any weight is read
    with pytest.raises(fb.InputError, match=r"GiB as float32.*--dtype bfloat16"):
        language_model(tmp_path, dtype="float32")
    with pytest.raises(fb.InputError, match="by its name"):
        language_model(tmp_path, revision="step1000")


def test_the_fingerprint_follows_the_model_and_not_the_library(tmp_path, monkeypatch):
    network = tiny_language_model("llama")
    before = language_model(saved(network, tmp_path)).fingerprint()
    monkeypatch.setattr("transformers.configuration_utils.__version__", "99.0")
    monkeypatch.setattr(hf.LlamaConfig, "a_new_default", 1, raising=False)
    assert language_model(saved(network, tmp_path)).fingerprint() == before
    assert language_model(tmp_path, dtype="bfloat16").fingerprint() != before
    network.config.rms_norm_eps = 0.1
    assert language_model(saved(network, tmp_path)).fingerprint() != before


@pytest.mark.parametrize(("family", "is_tabled"), [("neox", True), ("gpt2", False), ("llama", False), ("mamba", False)])
def test_a_first_mlp_that_sees_only_the_token_is_computed_once(family, is_tabled):
    network, model = viewed(family)
    expected, calls = network(IDS).logits, []
    with model.many_batches(10**6):
        for module in network.modules():
            module.register_forward_hook(lambda module, *_: calls.append(module))
        torch.testing.assert_close(model.run(IDS).logits, expected)
    n_tabled = len(calls)
    model.run(IDS)
    assert (n_tabled < len(calls) - n_tabled) == is_tabled


@pytest.mark.parametrize("family", ["neox", "gpt2", "llama"])
@pytest.mark.parametrize("same_start", [True, False])
def test_many_short_windows_give_the_models_logits(family, same_start):
    network, model = viewed(family)
    ids = torch.randint(512, (40, 3), generator=torch.Generator().manual_seed(0))
    ids[: 40 if same_start else 39, 0] = 7
    with model.many_batches():
        torch.testing.assert_close(model.run(ids).logits, network(ids).logits)


@pytest.mark.parametrize("family", ["neox", "gemma"])
def test_the_loss_from_the_final_site_is_the_models(family, monkeypatch):
    monkeypatch.setattr(losses, "LARGE_VOCABULARY", 0)
    network, model = viewed(family)
    network.get_output_embeddings().weight.data += 1  # a large common part, as in Pythia
    ids = torch.randint(512, (8, 64), generator=torch.Generator().manual_seed(0))
    final = model.run(ids, [FINAL]).activations[FINAL]
    loss = losses.NextTokenLoss(model)(final[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) / (8 * 63)
    assert loss == pytest.approx(network(ids, labels=ids).loss.item(), abs=1e-3)


@pytest.mark.parametrize(("family", "is_linear"), [("llama", True), ("gemma", False)])
def test_16_bit_weights_are_multiplied_in_slabs(family, is_linear, monkeypatch):
    monkeypatch.setattr(products, "WIDENED_SLAB", 1000)
    monkeypatch.setattr(products, "NATIVE_SLAB", 1000)
    network = tiny_language_model(family).bfloat16()
    model = language_model(network, tiny_tokenizer())
    ids = torch.randint(512, (4, 32), generator=torch.Generator().manual_seed(0))
    expected, result = network(ids, labels=ids), model.run(ids, [FINAL], logits=True)
    assert (result.logits - expected.logits).norm() < 0.02 * expected.logits.norm()
    loss, final = losses.NextTokenLoss(model), result.activations[FINAL]
    assert loss.is_linear == is_linear
    mean = loss(final[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) / (4 * 31)
    assert mean == pytest.approx(expected.loss.item(), abs=0.01)
