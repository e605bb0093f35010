"""A whole attribution graph, beside circuit-tracer 0.5.0 with the same model, transcoders and tokens.

circuit-tracer needs an older transformers, so it runs in an environment of its own, as tracing_peer.py.
"""

import argparse
import json
import subprocess
import tempfile
from copy import copy
from pathlib import Path

import numpy as np
from harness import alone, best_seconds, header, ratio, row, timed

TEXT = (
    "Mrs. Bennet was very pleased, because her eldest daughter had danced twice with their new neighbour, and because "
    "the whole of the assembly had seen it; but when she came home and told her husband about it, he would not listen "
    "to her, and went back to his library."
)


def ours(sweep, folder, lengths):
    import fewbits as fb
    from fewbits.lm.analysis.trace.tracing import attribution_graph
    from fewbits.lm.models.tokenizers import Prompt

    runs = fb.load(sweep).runs
    model, transcoders = runs[0].model, [run.dictionary for run in runs]
    # circuit-tracer's files cannot say topk, so the peer's script puts its own TopK in the place of the ReLU.
    k = transcoders[0].k if transcoders[0].kind == "topk" else None
    fb.export([copy(t).set_params(kind="relu") if k else t for t in transcoders], folder, "circuit-tracer")
    whole, results = model.tokenizer.prompt(TEXT), {}
    for length in lengths:
        prompt = Prompt(whole.ids[:length], whole.pieces[:length], "", False)
        first, graph = timed(lambda prompt=prompt: attribution_graph(model, transcoders, prompt, measure=0))
        logits = graph.nodes.query("kind == 'logit'")["feature"].to_numpy()
        np.savez(folder / f"ours-{length}", edges=graph.edges, logits=logits)
        results[length] = {
            "first": first,
            "seconds": best_seconds(lambda prompt=prompt: attribution_graph(model, transcoders, prompt, measure=0)),
            "checked": timed(lambda prompt=prompt: attribution_graph(model, transcoders, prompt))[0],
            "scores": [graph.replacement, graph.completeness],
        }
    return {"ids": whole.ids, "k": k}, results


def edges_in(path):
    """With the logits in order of token, since rounding can swap two that are about as likely."""
    with np.load(path) as saved:
        edges, order = saved["edges"], saved["logits"].argsort()
    edges[-len(order) :] = edges[-len(order) :][order]
    return edges


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", required=True, help="the folder of fewbits features --site transcoder --layer all")
    parser.add_argument("--peer", required=True, help="the Python of an environment with circuit-tracer 0.5.0")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 48])
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32, 64], help="the peer's, to try")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job, results = alone(ours, options.sweep, folder, options.tokens)
        (folder / "job.json").write_text(json.dumps(job | {"lengths": options.tokens, "batches": options.batches}))
        subprocess.run([options.peer, Path(__file__).with_name("tracing_peer.py"), folder], check=True)
        theirs = json.loads((folder / "theirs.json").read_text())
        names = "tokens", "nodes", "fewbits, s", "its first call", "with the check", "circuit-tracer, s, by batch size"
        header(*names, "ratio", "largest difference", "largest edge", "relative difference", "scores differ by")
        for length, result in results.items():
            peer = theirs[str(length)]
            edges, their_edges = (edges_in(folder / f"{side}-{length}.npz") for side in ("ours", "theirs"))
            row(
                length,
                f"{len(edges):,}",
                *(f"{result[name]:.2f}" for name in ("seconds", "first", "checked")),
                ", ".join(f"{batch}: {seconds:.2f}" for batch, seconds in peer["seconds"].items()),
                ratio("An attribution graph", "circuit-tracer", min(peer["seconds"].values()) / result["seconds"]),
                f"{np.abs(edges - their_edges).max():.1e}",
                f"{np.abs(edges).max():.1f}",
                f"{np.linalg.norm(edges - their_edges) / np.linalg.norm(edges):.0e}",
                f"{np.abs(np.subtract(result['scores'], peer['scores'])).max():.0e}",
            )
