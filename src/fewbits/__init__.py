"""Short descriptions of data, learned fast. Names load on first use, so that importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbits.dictionary.kmeans import KMeans as KMeans
    from fewbits.dictionary.ksvd import KSVD as KSVD
    from fewbits.dictionary.lasso import LassoDictionary as LassoDictionary
    from fewbits.dictionary.dct import dct_dictionary as dct_dictionary
    from fewbits.dictionary.coders import sparse_code as sparse_code
    from fewbits.errors import InputError as InputError
    from fewbits.lm.features import features as features
    from fewbits.lm.harvest import harvest as harvest
    from fewbits.loading import load as load
    from fewbits.sae.estimator import SparseAutoencoder as SparseAutoencoder

__version__ = "0.1.0"

_HOMES = {
    "KMeans": "dictionary.kmeans",
    "KSVD": "dictionary.ksvd",
    "LassoDictionary": "dictionary.lasso",
    "dct_dictionary": "dictionary.dct",
    "sparse_code": "dictionary.coders",
    "InputError": "errors",
    "SparseAutoencoder": "sae.estimator",
    "features": "lm.features",
    "harvest": "lm.harvest",
    "load": "loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fewbits.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
