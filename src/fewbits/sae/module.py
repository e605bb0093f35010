"""A fitted autoencoder as a PyTorch module."""

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.sae.kinds import TopK


class AutoencoderModule(nn.Module):
    """Takes raw activations of any leading shape. Codes are dense here, so that gradients reach every feature."""

    def __init__(self, kind: TopK, mean: np.ndarray, threshold: np.ndarray | None, *weights: np.ndarray) -> None:
        super().__init__()
        self.kind = kind
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32))
        self.threshold = None if threshold is None else nn.Buffer(torch.tensor(threshold))
        parameters = (nn.Parameter(torch.tensor(weight, dtype=torch.float32)) for weight in weights)
        self.encoder, self.encoder_bias, self.decoder, self.decoder_bias = parameters

    def encode(self, x: Tensor) -> Tensor:
        centred = x.to(self.mean.dtype) - self.mean
        return self.kind.activate(nn.functional.linear(centred, self.encoder, self.encoder_bias), self.threshold)

    def decode(self, codes: Tensor) -> Tensor:
        return codes @ self.decoder + self.decoder_bias

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x)).to(x.dtype)
