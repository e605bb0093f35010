"""The plain form that every tool's reader returns and every writer takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save

from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory
from fewbits.sae.autoencoder import SparseAutoencoder
from fewbits.sae.formats.hooks import Origin
from fewbits.sae.formats.names import public_name
from fewbits.sae.transcoder import Transcoder

Arrays = dict[str, np.ndarray]
Config = dict[str, Any]  # another tool's JSON or YAML
Files = dict[str, bytes]  # by their path inside a folder
ORIGIN_KEYS = "layer", "site", "hook", "model", "context", "centred", "before_gain"


@dataclass
class Weights:
    """z = activate((x − mean) @ encoder.T + encoder_bias), and y = z @ decoder + decoder_bias + x @ skip.T."""

    encoder: np.ndarray  # (features, inputs)
    encoder_bias: np.ndarray
    decoder: np.ndarray  # (features, outputs)
    decoder_bias: np.ndarray
    kind: str
    k: int | None = None
    threshold: np.ndarray | None = None
    mean: np.ndarray | float = 0.0
    skip: np.ndarray | None = None  # (outputs, inputs)
    transcodes: bool = False
    origin: Origin = field(default_factory=dict)

    @classmethod
    def of(cls, fitted: SparseAutoencoder | Transcoder) -> Self:
        origin = {key: value for key, value in fitted.trained_on_.items() if key in ORIGIN_KEYS and value is not None}
        if "model" in origin:
            origin["model"] = public_name(origin["model"])
        return cls(
            fitted.encoder_,
            fitted.encoder_bias_,
            fitted.scaled_atoms(),
            fitted.decoder_bias_,
            fitted.kind,
            int(fitted.k),
            fitted.threshold_,
            fitted.mean_,
            fitted.skip_ if isinstance(fitted, Transcoder) else None,
            isinstance(fitted, Transcoder),
            origin,
        )

    def dictionary(self) -> SparseAutoencoder | Transcoder:
        arrays = self.encoder, self.encoder_bias, self.decoder, self.decoder_bias, self.mean, self.threshold
        options: Config = {"kind": self.kind} | ({"k": self.k} if self.k else {})
        fitted: SparseAutoencoder | Transcoder
        if self.transcodes:
            fitted = Transcoder.from_weights(*arrays, skip=self.skip, **options)
        else:
            fitted = SparseAutoencoder.from_weights(*arrays, **options)
        fitted.trained_on_ |= self.origin
        return fitted

    @property
    def model(self) -> str | None:
        return str(self.origin["model"]) if "model" in self.origin else None

    def folded_bias(self, subtracts_decoder_bias: bool) -> np.ndarray:
        """The encoder's bias for a tool that subtracts the decoder's bias from the input, or nothing."""
        subtracted = np.float32(self.decoder_bias) if subtracts_decoder_bias else np.zeros(self.encoder.shape[1])
        return self.encoder_bias + self.encoder @ np.float32(subtracted - self.mean)

    def centring_inputs(self) -> Self:
        """The same dictionary, if it is first to subtract each row's own mean: w·(x − x̄) = (w − w̄)·x."""
        encoder = self.encoder - self.encoder.mean(axis=1, keepdims=True)
        origin = self.origin | {"centred": True}
        return replace(self, encoder=encoder, encoder_bias=self.folded_bias(False), mean=0.0, origin=origin)

    def dividing_inputs(self, gain: np.ndarray) -> Self:
        """The same transcoder, for inputs that have been multiplied by a norm's gain."""
        inverse = np.divide(1, gain, out=np.zeros_like(gain), where=gain != 0)
        return replace(
            self,
            encoder=self.encoder * inverse,
            mean=self.mean * gain,
            skip=None if self.skip is None else self.skip * inverse,
            origin={key: value for key, value in self.origin.items() if key != "before_gain"},
        )


def described(tool: str, model: object, context: object = None) -> Origin:
    """The part of an origin that is not the place, without what the file leaves blank."""
    origin: Origin = {"from": tool}
    if isinstance(model, str) and model:
        origin["model"] = model
    if isinstance(context, int):
        origin["context"] = context
    return origin


def require(config: Config, **allowed: Collection[object]) -> None:
    """Refuse a setting that is present and is none of those allowed."""
    for name, values in allowed.items():
        if config.get(name) and config[name] not in values:
            raise InputError(f"it has {name} = {config[name]!r}, which fewbits cannot represent exactly")


def require_used(arrays: Arrays) -> None:
    """Refuse the arrays that a reader has not taken, but for SAELens's old scaling factors if they are all 1."""
    for name, array in sorted(arrays.items()):
        if name != "scaling_factor" or np.any(array != 1):
            raise InputError(f"it has {name}, which fewbits cannot represent exactly")


def read_safetensors(path: Path) -> Arrays:
    from safetensors.torch import load_file  # NumPy has no bfloat16

    require_memory(3 * path.stat().st_size, f"the weights in {path}")
    return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}


def safetensors_bytes(arrays: Mapping[str, np.ndarray | None]) -> bytes:
    return save({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items() if array is not None})
