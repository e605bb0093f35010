"""How well a dictionary stands in for the activations, on held-out text, beside baselines."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fewbits.dictionary.base import Dictionary
from fewbits.dictionary.metrics import Reconstruct, measure, pca_coder
from fewbits.io.outputs import Json
from fewbits.io.rows import Rows
from fewbits.lm.activations.store import Activations
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.analysis.splicing import SplicedLoss, StandIn
from fewbits.runtime.progress import progress
from fewbits.sae.autoencoder import SparseAutoencoder
from fewbits.sae.coding import PreparedCoder
from fewbits.sae.transcoder import Transcoder, fit_skip
from fewbits.training.devices import to_device
from fewbits.training.streams import Array, sample_batch

SAMPLE_VALUES, LEAST_SAMPLE = 2**23, 8192  # of the training rows, for the mean and the baselines


class Coder(NamedTuple):
    reconstruct: Reconstruct
    stand_in: StandIn


def prepared(dictionary: Dictionary) -> Dictionary | PreparedCoder:
    return dictionary.prepared() if isinstance(dictionary, SparseAutoencoder | Transcoder) else dictionary


def beside_model(placed: PlacedDictionary) -> Dictionary:
    """A dictionary that was loaded from a file is on the CPU, wherever the model is."""
    if placed.model.device.type == "cpu" or not isinstance(placed.dictionary, SparseAutoencoder | Transcoder):
        return placed.dictionary
    return copy(placed.dictionary).set_params(device=str(placed.model.device))


def _on_host(reconstruct: Reconstruct) -> Coder:
    return Coder(reconstruct, lambda rows: rows.new_tensor(reconstruct(rows.cpu().numpy())[1]))


def coder_of(dictionary: Dictionary) -> Coder:
    coder = prepared(dictionary)
    if not isinstance(coder, PreparedCoder):
        return _on_host(coder.reconstruct)

    def reconstruct(rows: np.ndarray) -> tuple[sparse.csr_array, Array]:
        codes = coder.encode(rows)
        predicted = coder.decode(codes, rows)
        return coder.to_host(codes, np.float32), predicted

    return Coder(reconstruct, lambda rows: torch.as_tensor(coder.predict(rows), device=rows.device))


def _measure(coder: Coder, inputs: Rows, targets: Rows, device: torch.device) -> dict[str, float]:
    """The sums are in float64, so they are made on the host unless the device is a CUDA GPU."""

    def widen(rows: Array) -> Array:
        if device.type != "cuda":
            return np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows, np.float64)
        return (rows.to(device) if isinstance(rows, Tensor) else to_device(rows, device)).double()

    return measure(coder.reconstruct, inputs, None if targets is inputs else targets, widen)


def _sample(activations: Activations) -> tuple[np.ndarray, np.ndarray | None]:
    targets = None if activations.targets is None else activations.targets.train
    size = max(SAMPLE_VALUES // activations.shape[1], LEAST_SAMPLE)
    return sample_batch(activations.train, targets, size, np.random.default_rng(0))


def _mean(inputs: np.ndarray, targets: np.ndarray | None) -> StandIn:
    mean = (inputs if targets is None else targets).mean(axis=0, dtype=np.float64)

    def stand_in(rows: Tensor) -> Tensor:
        return rows.new_tensor(mean).expand(len(rows), -1)

    return stand_in


def _baselines(dictionary: Dictionary, inputs: np.ndarray, targets: np.ndarray | None, l0: float) -> dict[str, Coder]:
    k, n_features = dictionary.get_params().get("k") or max(1, round(l0)), len(dictionary.components_)
    like = dictionary if isinstance(dictionary, SparseAutoencoder | Transcoder) else None
    like = copy(like or SparseAutoencoder(n_features, min(k, n_features)))
    like.set_params(random_state=like.random_state or 0)
    if isinstance(like, Transcoder):
        assert targets is not None
        skip = fit_skip(inputs, targets)
        return {"skip": _on_host(skip.reconstruct), "random": coder_of(like.untrained(inputs, targets))}
    coders = {} if like.coder == "encoder" else {"encoder": coder_of(copy(like).set_params(coder="encoder"))}
    return coders | {"pca": _on_host(pca_coder(inputs, k)[0]), "random": coder_of(like.untrained(inputs))}


def comparable(dictionary: Dictionary, targets: Rows) -> Rows:
    """The targets as this dictionary rebuilds them. A centred one leaves out each row's mean, which no block reads."""
    if not dictionary.trained_on_.get("centred"):
        return targets
    rows = targets[:]
    return rows - rows.mean(axis=1, keepdims=True)


def evaluate(placed: PlacedDictionary, activations: Activations, loss: SplicedLoss, verbose: bool) -> Json:
    with progress("Evaluating", verbose) as update:
        dictionary, device = beside_model(placed), placed.model.device
        coder, sample = coder_of(dictionary), _sample(activations)
        inputs = activations.held_out
        targets = inputs if activations.targets is None else activations.targets.held_out
        figures = _measure(coder, inputs, comparable(dictionary, targets), device)
        baselines = _baselines(dictionary, *sample, figures["l0"])
        stand_ins = {name: baseline.stand_in for name, baseline in baselines.items()}
        stand_ins |= {"dictionary": coder.stand_in, "mean": _mean(*sample)}
        spliced, of_baselines = loss.measure({name: [(placed, rule)] for name, rule in stand_ins.items()}, update)
        for name, baseline in baselines.items():
            of_baselines[name] = _measure(baseline, inputs, targets, device) | of_baselines[name]
    return figures | spliced | {"held_out_tokens": len(activations.held_out), "baselines": of_baselines}


def evaluate_together(
    transcoders: Sequence[tuple[PlacedDictionary, Activations]], loss: SplicedLoss, update: Callable[[float], None]
) -> Json:
    """The loss with all these MLPs replaced at once, each transcoder reading what the ones before it wrote."""
    splices: dict[str, list[tuple[PlacedDictionary, StandIn]]] = {"dictionary": [], "skip": [], "mean": []}
    for placed, activations in transcoders:
        inputs, targets = _sample(activations)
        assert targets is not None
        splices["dictionary"].append((placed, coder_of(beside_model(placed)).stand_in))
        splices["skip"].append((placed, _on_host(fit_skip(inputs, targets).reconstruct).stand_in))
        splices["mean"].append((placed, _mean(inputs, targets)))
    figures, baselines = loss.measure(splices, update)
    return {"layers": [placed.layer for placed, _ in transcoders]} | figures | {"baselines": baselines}
