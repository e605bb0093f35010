"""A fitted autoencoder or transcoder as a PyTorch module."""

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.sae.kinds import TopK
from fewbits.sae.state import Weights


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array, dtype=torch.float32))


class AutoencoderModule(nn.Module):
    """Takes raw activations of any leading shape. Codes are dense here, so that gradients reach every feature."""

    def __init__(self, kind: TopK, mean: np.ndarray, weights: Weights) -> None:
        super().__init__()
        self.kind = kind
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32))
        self.threshold = nn.Buffer(torch.tensor(weights.threshold)) if kind.has_threshold else None
        self.encoder, self.encoder_bias = _parameter(weights.encoder), _parameter(weights.encoder_bias)
        self.decoder, self.decoder_bias = _parameter(weights.decoder), _parameter(weights.decoder_bias)
        self.skip = None if weights.skip is None else _parameter(weights.skip)

    def encode(self, x: Tensor) -> Tensor:
        centred = x.to(self.mean.dtype) - self.mean
        return self.kind.activate(nn.functional.linear(centred, self.encoder, self.encoder_bias), self.threshold)

    def decode(self, codes: Tensor) -> Tensor:
        """Without a transcoder's skip, which needs the inputs."""
        return codes @ self.decoder + self.decoder_bias

    def forward(self, x: Tensor) -> Tensor:
        predicted = self.decode(self.encode(x))
        if self.skip is not None:
            predicted = predicted + x.to(self.skip.dtype) @ self.skip.T
        return predicted.to(x.dtype)
