"""Graphs are compared with the frozen model run forwards, on its eager attention, with nothing of the tracer's."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TEXTS, random_transcoders, tiny_language_model, tiny_tokenizer
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import fewbits as fb
from fewbits.lm.analysis.trace import attribution
from fewbits.lm.analysis.trace.gain import fold_gain
from fewbits.lm.analysis.trace.tracing import attribution_graph
from fewbits.lm.models.load import language_model
from fewbits.lm.models.sites import EMBEDDING, FINAL, Site

PROMPT = "The value of the expression is"


def shaken(family, attention="sdpa"):
    """Fresh models have no biases and norms of gain 1, which would hide mistakes."""
    network = tiny_language_model(family)
    for weight in network.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    network.set_attn_implementation("eager" if family == "gemma" else attention)  # fused attention has no cap
    return network


@cache
def model_of(family, attention="sdpa"):
    return language_model(shaken(family, attention), tiny_tokenizer())


def graph_of(model, transcoders, text=PROMPT, **options):
    return attribution_graph(model, transcoders, model.tokenizer.prompt(text), **options)


class Replay(TorchFunctionMode):
    """Records patterns and scales in a first pass, and uses them again in every later one."""

    def __init__(self):
        super().__init__()
        self.recorded = []

    def __enter__(self):
        self.calls = 0
        return super().__enter__()

    def _frozen(self, value):
        if self.calls == len(self.recorded):
            self.recorded.append(value)
        self.calls += 1
        return self.recorded[self.calls - 1]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.layer_norm:
            x, given = args[0], dict(zip(("shape", "weight", "bias", "eps"), args[1:])) | (kwargs or {})
            scale = self._frozen((x.var(-1, correction=0, keepdim=True) + given["eps"]).rsqrt())
            return (x - x.mean(-1, keepdim=True)) * scale * given["weight"] + given["bias"]
        result = func(*args, **(kwargs or {}))
        is_scale = func is torch.pow and args[1] == -0.5
        return self._frozen(result) if is_scale or func in (F.softmax, torch.rsqrt) else result


class Reference:
    """The targets' pre-activations in the frozen model, when only some of the sources are there."""

    def __init__(self, family, transcoders, graph):
        self.model, self.transcoders, self.nodes = model_of(family, "eager"), transcoders, graph.nodes
        self.ids = torch.tensor(graph.nodes.query("kind == 'token'")["feature"].to_numpy())[None]
        self.sites = [EMBEDDING, FINAL, *(Site(n, name) for n in range(3) for name in ("mlp_in", "mlp_out"))]
        self.model.run(self.ids, self.sites)
        with (replay := Replay()):
            self.replay, self.clean = replay, self.model.run(self.ids, self.sites).activations

    def linear_part(self, layer, inputs):
        transcoder = self.transcoders[layer]
        skip = torch.zeros(32, 32) if transcoder.skip_ is None else torch.tensor(transcoder.skip_)
        return inputs @ skip.T + torch.tensor(transcoder.decoder_bias_).float()

    def pre_activations(self, activations):
        unembedding, values = self.model.unembedding, np.zeros(len(self.nodes))
        for node in self.nodes.itertuples():
            if node.kind == "feature":
                transcoder, x = self.transcoders[node.layer], activations[Site(node.layer, "mlp_in")][0, node.position]
                values[node.Index] = (x.numpy() - transcoder.mean_) @ transcoder.encoder_[node.feature]
                values[node.Index] += transcoder.encoder_bias_[node.feature]
            elif node.kind == "logit":
                values[node.Index] = activations[FINAL][0, -1] @ (unembedding[node.feature] - unembedding.mean(0))
        return values

    def with_only(self, source=None):
        embeddings, written, seen = torch.zeros_like(self.clean[EMBEDDING]), torch.zeros(3, *self.ids.shape, 32), {}
        for layer in range(3):  # all that an MLP writes at the start token counts as a bias
            inputs, outputs = (self.clean[Site(layer, name)][0, 0] for name in ("mlp_in", "mlp_out"))
            written[layer, 0, 0] = outputs - self.linear_part(layer, inputs)
        if source is not None and source.kind == "token":
            embeddings[0, source.position] = self.clean[EMBEDDING][0, source.position]
        elif source is not None:
            atom = self.transcoders[source.layer].scaled_atoms()[source.feature]
            written[source.layer, 0, source.position] = source.activation * torch.tensor(atom)
        edits = {EMBEDDING: lambda _: embeddings}
        for n in range(3):
            edits[Site(n, "mlp_in")] = lambda inputs, n=n: seen.setdefault(n, inputs)
            edits[Site(n, "mlp_out")] = lambda _, n=n: self.linear_part(n, seen[n]) + written[n]
        with self.replay:
            activations = self.model.run(self.ids, self.sites, edits).activations
        return self.pre_activations(activations)


def assert_adds_up(family, transcoders, graph):
    reference = Reference(family, transcoders, graph)
    biases, whole = reference.with_only(), reference.pre_activations(reference.clean)
    np.testing.assert_allclose(graph.edges.sum(1) + biases, whole, atol=2e-3)
    features = graph.nodes.query("kind == 'feature'")
    np.testing.assert_allclose(features["activation"], whole[features.index], atol=1e-3)
    return reference, biases


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "qwen", "gemma", "olmo", "opt"])
def test_edges_and_biases_add_up_to_each_pre_activation(family, attention):
    transcoders = random_transcoders(skip=attention == "sdpa")
    graph = graph_of(model_of(family, attention), transcoders, measure=0)
    reference, biases = assert_adds_up(family, transcoders, graph)
    sources = graph.nodes.query("kind in ('feature', 'token')").groupby("layer").nth(2)
    for source in sources.itertuples():
        np.testing.assert_allclose(graph.edges[:, source.Index], reference.with_only(source) - biases, atol=1e-3)


@settings(max_examples=8)
@given(st.text(min_size=1, max_size=6), st.sampled_from(["topk", "relu", "jumprelu"]), st.integers(1, 200))
def test_any_prompt_adds_up_however_many_features_are_kept(text, kind, max_features):
    transcoders = random_transcoders(kind)
    graph = graph_of(model_of("neox"), transcoders, text, max_features=max_features, measure=3)
    assert (graph.nodes["kind"] == "feature").sum() <= max_features
    assert_adds_up("neox", transcoders, graph)


@pytest.fixture(scope="module")
def graph():
    return graph_of(model_of("llama"), random_transcoders(), measure=12)


def test_a_long_prompts_way_gives_the_same_edges(graph, monkeypatch):
    monkeypatch.setattr(attribution, "FORWARD_TOKENS", 0)
    monkeypatch.setattr(attribution, "TARGETS", 5)
    np.testing.assert_allclose(graph_of(model_of("llama"), random_transcoders()).edges, graph.edges, atol=1e-4)


def by_definition(nodes, edges):
    shares = np.abs(edges) / np.abs(edges).sum(1, keepdims=True).clip(1e-10)
    weights = np.where(nodes["kind"] == "logit", nodes["activation"], 0)
    influence = weights @ (np.linalg.inv(np.eye(len(edges)) - shares) - np.eye(len(edges)))
    is_error, is_token = (nodes["kind"].to_numpy() == kind for kind in ("error", "token"))
    replacement = influence[is_token].sum() / influence[is_token | is_error].sum()
    return influence, (replacement, np.average(1 - shares[:, is_error].sum(1), weights=influence + weights))


def test_influence_and_scores_follow_their_definitions(graph):
    influence, scores = by_definition(graph.nodes, graph.edges)
    np.testing.assert_allclose(graph.nodes["influence"], influence, atol=1e-6)
    assert (graph.replacement, graph.completeness) == pytest.approx(scores, abs=1e-5)
    silent = random_transcoders()
    for transcoder in silent:
        transcoder.encoder_bias_ -= 1e4
    alone = graph_of(model_of("llama"), silent)
    assert graph.skip_alone == pytest.approx(by_definition(alone.nodes, alone.edges)[1], abs=1e-5)


def test_pruning_keeps_what_is_influential_and_connected(graph):
    nodes, edges = graph.pruned(0.6, 0.9)
    inner = nodes["kind"].isin(["feature", "error"]).to_numpy()
    assert 0 < inner.sum() < len(graph.pruned()[0]) - (~inner).sum()
    assert edges[:, inner].any(0).all() and edges[nodes["kind"] == "feature"].any(1).all()
    assert np.array_equal(edges[edges != 0], graph.edges[np.ix_(nodes.index, nodes.index)][edges != 0])
    assert (
        graph.nodes["influence"][lambda all: all > nodes["influence"][inner].min()].sum()
        < 0.6 * graph.nodes["influence"].sum()
    )


def test_measured_effects_are_those_of_the_real_model(graph):
    network, transcoders = shaken("llama"), random_transcoders()
    ids = torch.tensor(graph.nodes.query("kind == 'token'")["feature"].to_numpy())[None]
    clean = network(ids).logits[0, -1].log_softmax(0).detach()
    checked = graph.nodes.dropna(subset="measured")
    assert set(checked.index) == set(graph.nodes.query("kind in ('feature', 'error')").nlargest(12, "influence").index)
    assert set(checked["kind"]) == {"feature", "error"}
    for node in checked.itertuples():

        def take_away(_, inputs, outputs, node=node, transcoder=transcoders[node.layer]):
            if node.kind == "error":
                outputs[0, node.position] = torch.tensor(transcoder.predict(inputs[0][0].numpy())[node.position])
            else:
                outputs[0, node.position] -= node.activation * torch.tensor(transcoder.scaled_atoms()[node.feature])

        with torch.no_grad(), network.model.layers[node.layer].mlp.register_forward_hook(take_away):
            fall = clean - network(ids).logits[0, -1].log_softmax(0)
        expected = float(fall[clean.argmax()]), float(fall @ clean.exp())
        assert (node.measured, node.divergence) == pytest.approx(expected, abs=1e-4)


def test_too_many_features_leave_the_most_influential(graph, tmp_path):
    cut = graph_of(model_of("llama"), random_transcoders(), max_features=20)
    leading = graph.nodes.query("kind == 'feature'").nlargest(20, "influence")
    assert len(leading.merge(cut.nodes, on=["kind", "layer", "position", "feature"])) == 20
    assert cut.left_out == (graph.nodes["kind"] == "feature").sum() - 20
    cut.save(tmp_path / "graph.html")
    assert "most influential" in repr(cut) and "20 most influential are kept" in (tmp_path / "graph.html").read_text()


def test_a_model_that_is_not_linear_is_refused_by_name():
    for change, cause in (
        (lambda block: block.self_attn.v_proj, "values of block 1"),
        (lambda block: block.post_attention_layernorm, "MLP input of block 1"),
    ):
        network = shaken("llama")
        network.name_or_path = "bent-llama"
        change(network.model.layers[1]).register_forward_hook(lambda _, inputs, outputs: outputs.tanh())
        with pytest.raises(fb.InputError, match=f"bent-llama cannot be traced.*{cause}"):
            graph_of(language_model(network, tiny_tokenizer()), random_transcoders())


def test_bad_prompts_are_refused():
    for text, cause in ("", "empty"), ("word " * 200, "Shorten"):
        with pytest.raises(fb.InputError, match=cause):
            graph_of(model_of("llama"), random_transcoders(), text)


def test_half_precision_is_close(graph):
    model = language_model(shaken("llama").bfloat16(), tiny_tokenizer())
    assert graph_of(model, random_transcoders()).replacement == pytest.approx(graph.replacement, abs=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_graph(graph):
    on_gpu = graph_of(language_model(shaken("llama").cuda(), tiny_tokenizer()), random_transcoders(), measure=12)
    np.testing.assert_allclose(on_gpu.edges, graph.edges, atol=1e-2)
    np.testing.assert_allclose(on_gpu.nodes["measured"], graph.nodes["measured"], atol=1e-2)
    assert graph_of(
        language_model(shaken("llama").cuda(), tiny_tokenizer()), random_transcoders(), max_features=9
    ).left_out


def test_neuronpedias_json_has_the_pruned_graph(graph, tmp_path):
    graph.save(tmp_path / "My graph.json")
    graph.save(tmp_path / "My graph.json")  # an earlier graph may be replaced
    content, (nodes, edges) = json.loads((tmp_path / "My graph.json").read_text()), graph.pruned()
    places = {node["node_id"]: place for place, node in enumerate(content["nodes"])}
    rebuilt = np.zeros((len(places), len(places)), np.float32)
    for link in content["links"]:
        rebuilt[places[link["target"]], places[link["source"]]] = link["weight"]
    assert np.array_equal(rebuilt, edges)
    assert [node["ctx_idx"] for node in content["nodes"]] == nodes["position"].tolist()
    required = {"node_id": str, "feature": int, "layer": str, "feature_type": str, "jsNodeId": str, "clerp": str}
    assert all(isinstance(node[key], kind) for node in content["nodes"] for key, kind in required.items())
    assert content["metadata"]["slug"] == "my-graph" and content["metadata"]["prompt"].endswith(PROMPT)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(fb.InputError, match="exists"):
        graph.save(tmp_path / "notes.json")


def test_gemma_scopes_input_before_the_gain():
    model, transcoder, seen = model_of("gemma"), random_transcoders("jumprelu")[1], []
    norm = model.network.model.layers[1].pre_feedforward_layernorm
    with norm.register_forward_hook(lambda _, inputs, outputs: seen.extend([norm._norm(inputs[0])[0], outputs[0]])):
        model.run(torch.arange(20)[None])
    np.testing.assert_allclose(fold_gain(transcoder, model, 1).predict(seen[1]), transcoder.predict(seen[0]), atol=1e-3)
    with pytest.raises(fb.InputError, match="RMS norm"):
        fold_gain(transcoder, model_of("gpt2"), 1)


def test_the_command_traces_a_sweep_with_its_labels(layers, run, tmp_path, command):
    sweep = fb.load(shutil.copytree(layers.folder, tmp_path / "sweep"))
    leader = sweep.trace(PROMPT).nodes.query("kind == 'feature'").nlargest(1, "influence").iloc[0]
    assert leader["label"] == sweep.runs[leader["layer"]].titles[leader["feature"]]
    sweep.runs[leader["layer"]].label(int(leader["feature"]), "a name of mine")
    arguments = "--prompt", PROMPT, "--out", tmp_path / "graph.html"
    status, printed, _ = command("trace", sweep.folder, *arguments, "--max-features", 30)
    assert status == 0 and "the 30 most influential are kept" in printed
    assert "a name of mine" in (tmp_path / "graph.html").read_text("utf-8")
    assert "exists" in command("trace", sweep.folder, *arguments)[2]
    assert "--site transcoder" in command("trace", run.folder, *arguments, "--overwrite")[2]
    shutil.rmtree(sweep.runs[0].folder)
    assert sweep.metrics and not fb.load(sweep.folder).metrics  # they were for all three
    with pytest.raises(fb.InputError, match="each of the model's 3 layers"):
        fb.load(sweep.folder).trace(PROMPT)


def test_exported_transcoders_give_the_same_graph(layers, tiny_model, tmp_path):
    fb.export(layers, tmp_path / "theirs", "sparsify")
    sweep = fb.features(tiny_model, TEXTS, tmp_path / "sweep", dictionary=tmp_path / "theirs", context=32, pages=[0])
    np.testing.assert_allclose(sweep.trace(PROMPT).edges, layers.trace(PROMPT).edges, atol=1e-3)
    sweep.trace(PROMPT).save(tmp_path / "graph.html")  # though most features have no page
