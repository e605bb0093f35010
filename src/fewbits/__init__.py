"""Short descriptions of data, learned fast. Names load on first use, so that importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbits.density.auto import AutoDensity as AutoDensity
    from fewbits.density.bayes_net import BayesNet as BayesNet
    from fewbits.density.causality import causality_leaks as causality_leaks
    from fewbits.density.chain_rule import ChainRuleTable as ChainRuleTable
    from fewbits.density.defend import PixelDefend as PixelDefend
    from fewbits.density.fvsbn import FVSBN as FVSBN
    from fewbits.density.made import MADE as MADE
    from fewbits.density.nade import NADE as NADE
    from fewbits.density.pixelcnn import PixelCNN as PixelCNN
    from fewbits.density.rnn import RNN as RNN
    from fewbits.density.transformer import Transformer as Transformer
    from fewbits.dictionary.coders import sparse_code as sparse_code
    from fewbits.dictionary.dct import dct_dictionary as dct_dictionary
    from fewbits.dictionary.kmeans import KMeans as KMeans
    from fewbits.dictionary.ksvd import KSVD as KSVD
    from fewbits.dictionary.lasso import LassoDictionary as LassoDictionary
    from fewbits.errors import InputError as InputError
    from fewbits.images.frames import overlap_add as overlap_add
    from fewbits.images.frames import patches as patches
    from fewbits.images.frames import whiten as whiten
    from fewbits.images.restore import denoise as denoise
    from fewbits.images.restore import estimate_sigma as estimate_sigma
    from fewbits.images.restore import inpaint as inpaint
    from fewbits.lm.features import features as features
    from fewbits.lm.harvest import harvest as harvest
    from fewbits.lm.loading import load as load
    from fewbits.ranks import joined as joined
    from fewbits.reports.models import report as report
    from fewbits.sae.centred import CentredDictionary as CentredDictionary
    from fewbits.sae.estimator import SparseAutoencoder as SparseAutoencoder
    from fewbits.sae.exchange import export as export
    from fewbits.tables.model import TableModel as TableModel

__version__ = "0.2.0"

_HOMES = {
    "TableModel": "tables.model",
    "export": "sae.exchange",
    "CentredDictionary": "sae.centred",
    "joined": "ranks",
    "RNN": "density.rnn",
    "Transformer": "density.transformer",
    "PixelCNN": "density.pixelcnn",
    "PixelDefend": "density.defend",
    "ChainRuleTable": "density.chain_rule",
    "BayesNet": "density.bayes_net",
    "FVSBN": "density.fvsbn",
    "NADE": "density.nade",
    "MADE": "density.made",
    "AutoDensity": "density.auto",
    "causality_leaks": "density.causality",
    "denoise": "images.restore",
    "inpaint": "images.restore",
    "estimate_sigma": "images.restore",
    "patches": "images.frames",
    "overlap_add": "images.frames",
    "whiten": "images.frames",
    "report": "reports.models",
    "KMeans": "dictionary.kmeans",
    "KSVD": "dictionary.ksvd",
    "LassoDictionary": "dictionary.lasso",
    "dct_dictionary": "dictionary.dct",
    "sparse_code": "dictionary.coders",
    "InputError": "errors",
    "SparseAutoencoder": "sae.estimator",
    "features": "lm.features",
    "harvest": "lm.harvest",
    "load": "lm.loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fewbits.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
