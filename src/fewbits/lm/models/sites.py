"""The places in a language model where activations are read and edited."""

from dataclasses import dataclass
from typing import Literal

SiteName = Literal["embedding", "attention", "mlp_in", "mlp", "mlp_out", "residual", "final"]
DictionarySite = Literal["residual", "mlp", "attention", "mlp_out", "transcoder"]

DESCRIPTIONS: dict[DictionarySite, str] = {
    "residual": "the residual stream after",
    "mlp": "the MLP's hidden layer in",
    "attention": "the attention output of",
    "mlp_out": "the MLP's output in",
    "transcoder": "the MLP, from input to output, of",
}


@dataclass(frozen=True)
class Site:
    """A place in block `layer`, counted from 0.

    attention and mlp_out are what those parts add to the stream, after any norm of their own. mlp_in is the MLP's
    input and mlp its hidden layer. residual is the block's output.
    """

    layer: int
    name: SiteName


EMBEDDING = Site(0, "embedding")  # the stream before block 0
FINAL = Site(0, "final")  # the normed stream that the head reads


def describe_place(layers: list[int], site: DictionarySite) -> str:
    return f"{DESCRIPTIONS[site]} block{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"


def dictionary_sites(layer: int, site: DictionarySite) -> tuple[Site, Site]:
    """Where a dictionary reads its inputs, and where it writes. They are one place but for a transcoder."""
    if site == "transcoder":
        return Site(layer, "mlp_in"), Site(layer, "mlp_out")
    return Site(layer, site), Site(layer, site)
