"""circuit-tracer's side of tracing.py. It reads fewbits's export with its own loader."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.graph import compute_graph_scores
from circuit_tracer.transcoder.activation_functions import TopK
from circuit_tracer.utils.hf_utils import load_transcoders
from harness import timed

folder = Path(sys.argv[1])
job, config = json.loads((folder / "job.json").read_text()), yaml.safe_load((folder / "config.yaml").read_text())
paths = [str(folder / f"layer_{layer}.safetensors") for layer in range(len(list(folder.glob("layer_*"))))]
transcoders = load_transcoders(config | {"transcoders": paths, "scan": "fewbits"}, lazy_decoder=False)
for transcoder in transcoders if job["k"] else ():
    transcoder.activation_function = torch.nn.Sequential(torch.nn.ReLU(), TopK(job["k"]))
model = ReplacementModel.from_pretrained_and_transcoders(config["model_name"], transcoders, backend="transformerlens")
attribute(torch.tensor(job["ids"][:4]), model, batch_size=32)  # warms up

results = {}
for length in job["lengths"]:
    ids, seconds = torch.tensor(job["ids"][:length]), {}
    for batch in job["batches"] * (3 if length <= 16 else 1):
        took, graph = timed(lambda ids=ids, batch=batch: attribute(ids, model, batch_size=batch))
        seconds[batch] = min(took, seconds.get(batch, took))
    logits = [target.vocab_idx for target in graph.logit_targets]
    np.savez(folder / f"theirs-{length}", edges=graph.adjacency_matrix.numpy(), logits=logits)
    results[length] = {"seconds": seconds, "scores": compute_graph_scores(graph)}
(folder / "theirs.json").write_text(json.dumps(results))
