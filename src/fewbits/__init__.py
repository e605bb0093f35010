"""Short descriptions of data, learned fast. Names load on first use, so that importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbits.density.causality import causality_leaks as causality_leaks
    from fewbits.density.pixels.defend import PixelDefend as PixelDefend
    from fewbits.density.pixels.pixelcnn import PixelCNN as PixelCNN
    from fewbits.density.sequences.rnn import RNN as RNN
    from fewbits.density.sequences.transformer import Transformer as Transformer
    from fewbits.density.tables.audit import audit as audit
    from fewbits.density.tables.model import TableModel as TableModel
    from fewbits.density.vectors.auto import AutoDensity as AutoDensity
    from fewbits.density.vectors.bayes_net import BayesNet as BayesNet
    from fewbits.density.vectors.chain_rule import ChainRuleTable as ChainRuleTable
    from fewbits.density.vectors.fvsbn import FVSBN as FVSBN
    from fewbits.density.vectors.made import MADE as MADE
    from fewbits.density.vectors.nade import NADE as NADE
    from fewbits.dictionary.coders import sparse_code as sparse_code
    from fewbits.dictionary.dct import dct_dictionary as dct_dictionary
    from fewbits.dictionary.kmeans import KMeans as KMeans
    from fewbits.dictionary.ksvd import KSVD as KSVD
    from fewbits.dictionary.lasso import LassoDictionary as LassoDictionary
    from fewbits.images.denoise import denoise as denoise
    from fewbits.images.denoise import estimate_sigma as estimate_sigma
    from fewbits.images.frames import overlap_add as overlap_add
    from fewbits.images.frames import patches as patches
    from fewbits.images.frames import whiten as whiten
    from fewbits.images.inpaint import inpaint as inpaint
    from fewbits.lm.activations.store import harvest as harvest
    from fewbits.lm.runs.features import features as features
    from fewbits.lm.runs.load import load as load
    from fewbits.reports.models import report as report
    from fewbits.runtime.errors import InputError as InputError
    from fewbits.sae.autoencoder import SparseAutoencoder as SparseAutoencoder
    from fewbits.sae.centred import CentredDictionary as CentredDictionary
    from fewbits.sae.formats.exchange import export as export
    from fewbits.sae.transcoder import Transcoder as Transcoder
    from fewbits.training.ranks import joined as joined

__version__ = "0.3.0"

_HOMES = {
    "TableModel": "density.tables.model",
    "audit": "density.tables.audit",
    "export": "sae.formats.exchange",
    "CentredDictionary": "sae.centred",
    "joined": "training.ranks",
    "RNN": "density.sequences.rnn",
    "Transformer": "density.sequences.transformer",
    "PixelCNN": "density.pixels.pixelcnn",
    "PixelDefend": "density.pixels.defend",
    "ChainRuleTable": "density.vectors.chain_rule",
    "BayesNet": "density.vectors.bayes_net",
    "FVSBN": "density.vectors.fvsbn",
    "NADE": "density.vectors.nade",
    "MADE": "density.vectors.made",
    "AutoDensity": "density.vectors.auto",
    "causality_leaks": "density.causality",
    "denoise": "images.denoise",
    "inpaint": "images.inpaint",
    "estimate_sigma": "images.denoise",
    "patches": "images.frames",
    "overlap_add": "images.frames",
    "whiten": "images.frames",
    "report": "reports.models",
    "KMeans": "dictionary.kmeans",
    "KSVD": "dictionary.ksvd",
    "LassoDictionary": "dictionary.lasso",
    "dct_dictionary": "dictionary.dct",
    "sparse_code": "dictionary.coders",
    "InputError": "runtime.errors",
    "Transcoder": "sae.transcoder",
    "SparseAutoencoder": "sae.autoencoder",
    "features": "lm.runs.features",
    "harvest": "lm.activations.store",
    "load": "lm.runs.load",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fewbits.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
