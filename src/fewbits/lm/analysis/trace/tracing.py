"""From a prompt and a transcoder for each layer to a graph."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from fewbits.lm.analysis.trace import MAX_FEATURES, MEASURED_NODES, ablation
from fewbits.lm.analysis.trace.attribution import Attribution
from fewbits.lm.analysis.trace.graph import Graph
from fewbits.lm.analysis.trace.influence import influence, scores, scores_without_features
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.tokenizers import Prompt, piece_labels
from fewbits.reports.graph import FeaturePage
from fewbits.runtime.errors import InputError, check_count
from fewbits.runtime.memory import gpu_memory
from fewbits.runtime.threads import serial_blas
from fewbits.sae.formats.names import public_name
from fewbits.sae.transcoder import Transcoder

MOST_TOKENS = 1024
Titles = Mapping[int, str]  # by feature


def _nodes(model: LanguageModel, attribution: Attribution, prompt: Prompt, titles: Sequence[Titles]) -> pd.DataFrame:
    ids = prompt.ids
    rows: list[tuple[str, int, int, int, str, float]] = []
    for layer, sources in enumerate(attribution.layers):
        active = zip(sources.positions.tolist(), sources.features.tolist(), sources.activations.tolist())
        rows += [("feature", layer, at, feature, titles[layer].get(feature, ""), size) for at, feature, size in active]
    rows += [("error", layer, at, -1, "error", np.nan) for layer in range(model.n_layers) for at in range(len(ids))]
    labels = piece_labels(prompt.pieces)
    rows += [("token", -1, at, token, labels[at], np.nan) for at, token in enumerate(ids)]
    spellings = model.tokenizer.names(attribution.logit_tokens)
    logits = zip(attribution.logit_tokens, spellings, attribution.probabilities.tolist())
    rows += [("logit", model.n_layers, len(ids) - 1, *logit) for logit in logits]
    return pd.DataFrame(rows, columns=["kind", "layer", "position", "feature", "label", "activation"])


@gpu_memory("tracing", "Shorten the prompt, or use the CPU.")
def attribution_graph(
    model: LanguageModel,
    transcoders: Sequence[Transcoder],
    prompt: Prompt,
    max_features: int = MAX_FEATURES,
    measure: int = MEASURED_NODES,
    titles: Sequence[Titles] | None = None,
    feature_page: FeaturePage = lambda layer, feature: None,
) -> Graph:
    """`transcoders` and their features' `titles` are in order of layer."""
    ids = prompt.ids
    check_count("max_features", max_features)
    check_count("measure", measure, least=0)
    if len(ids) < 2:
        raise InputError("the prompt is empty. Give the text whose next token you want explained.")
    if len(ids) > (limit := min(MOST_TOKENS, model.max_context or MOST_TOKENS)):
        raise InputError(f"the prompt has {len(ids):,} tokens, and a graph can have {limit:,}. Shorten it.")
    tensor = torch.tensor(ids)
    with serial_blas():  # NumPy's idle threads would spin beside PyTorch's
        attribution = Attribution(model, transcoders, tensor)
        if attribution.n_features > max_features:
            attribution.keep_most_influential(max_features)
        edges = attribution.edges()
        nodes = _nodes(model, attribution, prompt, titles or [{}] * model.n_layers)
        nodes["influence"] = total = influence(nodes, edges)

        removable = total[: attribution.n_features + model.n_layers * len(ids)]
        leading = np.argsort(-removable, kind="stable")[: min(measure, np.count_nonzero(removable))]
        effects = np.full((len(nodes), 2), np.nan)
        effects[leading] = ablation.measure(model, tensor, attribution, leading)
        nodes["measured"], nodes["divergence"] = effects.T
    return Graph(
        public_name(model.name) or "the model",
        prompt.pieces,
        nodes,
        edges,
        *scores(nodes, total),
        skip_alone=scores_without_features(nodes, edges),
        left_out=attribution.n_active - attribution.n_features,
        has_skip=any(transcoder.skip_ is not None for transcoder in transcoders),
        feature_page=feature_page,
    )
