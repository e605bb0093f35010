"""fewbits trace"""

from pathlib import Path

from fewbits.cli.options import Overwrite, options_of
from fewbits.cli.questions import Chat, Device, MovedModel, PromptText, load_language_model, open_runs, read_prompt
from fewbits.io.outputs import claim, paths_among
from fewbits.lm.analysis.trace.graph import SUFFIXES, Graph
from fewbits.lm.runs.folder import files_of
from fewbits.lm.runs.sweep import Sweep
from fewbits.runtime.errors import InputError

LISTED = 8


def _summarise(graph: Graph) -> None:
    nodes = graph.nodes
    likeliest = nodes[nodes["kind"] == "logit"].iloc[0]
    n_features = int((nodes["kind"] == "feature").sum())
    print(f"Next token: {likeliest['label']!r}, with probability {likeliest['activation']:.3f}")
    if graph.left_out:
        print(f"Of {n_features + graph.left_out:,} active features, the {n_features:,} most influential are kept.")
    baseline = "the skips alone" if graph.has_skip else "no features"
    print(f"Replacement {graph.replacement:.2f} ({graph.skip_alone.replacement:.2f} with {baseline})")
    print(f"Completeness {graph.completeness:.2f} ({graph.skip_alone.completeness:.2f} with {baseline})")
    if leading := nodes.dropna(subset="measured").nlargest(LISTED, "measured").to_dict("records"):
        print("\nmeasured is the fall in that token's log-probability when a node is taken from the real model.")
        print("measured  influence  layer  position  feature  label")
        for node in leading:
            figures = "{measured:8.3f} {influence:10.4f} {layer:6} {position:9}".format_map(node)
            print(figures, f"{node['feature'] if node['kind'] == 'feature' else '':8}  {node['label']!r}")


@options_of(Sweep.trace)
def trace(
    run: Path,
    /,
    *,
    out: Path,
    prompt: PromptText = None,
    chat: Chat = None,
    model: MovedModel = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    **options: int,
) -> None:
    """Draw the attribution graph of a prompt: how the model gets from its tokens to the next one.

    Parameters
    ----------
    run
        The folder that fewbits features --site transcoder --layer all wrote.
    out
        A page (.html), or the graph for Neuronpedia (.json).
    """
    opening = read_prompt(prompt, chat)
    with claim(out, [*files_of(run), *paths_among(model, chat)], overwrite=overwrite, suffixes=SUFFIXES) as path:
        if not isinstance(sweep := open_runs(run), Sweep):
            raise InputError(
                f"{run} is not a sweep of transcoders. Make one with fewbits features MODEL TEXT --site transcoder "
                "--layer all; add --dictionary for transcoders that you already have."
            )
        load_language_model(sweep, model, device)
        graph = sweep.trace(opening, **options)
        graph.save(path, overwrite=overwrite)
    _summarise(graph)
    print(f"\n{'Open' if path.suffix.lower() == '.html' else 'Wrote'} {out}")
