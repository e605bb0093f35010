"""The base of the density models whose network is a PyTorch module: sequences, pixels and tables."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewbits.density.base import Density
from fewbits.density.values import MAX_UNITS
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_count, first_line
from fewbits.runtime.memory import keep_freed_memory, require_memory
from fewbits.training.devices import to_device, torch_device
from fewbits.training.loop import Budget, State, train
from fewbits.training.muon import MuonModule, MuonTrainer
from fewbits.training.options import ByGradient
from fewbits.training.seeding import seeded

MIN_DEFAULT_STEPS = 200
MAX_DEPTH = 1000
LOADING_BYTES, TRAINING_BYTES = 8, 24  # for each weight


class _WithinMemory(TorchFunctionMode):
    """Refuses a network as soon as it outgrows memory. The meta device would do, but takes a second to load."""

    def __init__(self, bytes_per_weight: int) -> None:
        self.bytes_per_weight = bytes_per_weight
        self.n_weights = 0

    def __torch_function__(
        self, function: Callable, types: object, args: Any = (), kwargs: dict | None = None
    ) -> object:
        if function in (torch.empty, torch.zeros, torch.randn):
            shape = args[0] if isinstance(args[0], Sequence) else args
            self.n_weights += math.prod(shape)
            require_memory(self.bytes_per_weight * self.n_weights, f"the first {self.n_weights:,} weights")
        return function(*args, **kwargs or {})


class TorchDensity[Network: MuonModule](ByGradient, Density):
    """`weights_` holds the parameters, and `network` is the module, on `device`."""

    _default_rate: ClassVar[float]
    _weight_decay: float
    _default_steps: float  # the length of a run with no budget, up to `_max_default_epochs`
    _max_default_epochs: ClassVar[int]
    _module: Network
    width: int | None
    depth: int
    weights_: State

    def check_options(self) -> None:
        super().check_options()
        check_count("width", self.width, optional=type(self).width is None, most=MAX_UNITS)
        check_count("depth", self.depth, most=MAX_DEPTH)

    def _new_network(self) -> Network:
        raise NotImplementedError

    def _set_weights(self, weights: State) -> None:
        with seeded(0), _WithinMemory(LOADING_BYTES):
            network = self._new_network()
        tensors = {name: torch.from_numpy(np.array(weight, np.float32)) for name, weight in weights.items()}
        try:
            network.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise InputError(f"the weights do not fit the options: {first_line(error)}") from error
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("the weights are not finite")
        self.weights_ = {name: tensor.numpy() for name, tensor in tensors.items()}
        self._module = network.eval()

    @property
    def network(self) -> Network:
        keep_freed_memory()
        return self._module.to(torch_device(self.device))

    def _tensor(self, array: np.ndarray) -> Tensor:
        """Whole numbers, on the network's device."""
        return to_device(array, next(self._module.parameters()).device).long()

    def _budget(self, n_items: int, batch_size: int) -> Budget:
        if self.max_epochs is not None or self.max_seconds is not None:
            return Budget(batch_size, self.max_epochs, self.max_seconds)
        n_batches = math.ceil(n_items / batch_size)
        epochs = min(round(self._default_steps / n_batches), self._max_default_epochs)
        return Budget(batch_size, max(epochs, math.ceil(MIN_DEFAULT_STEPS / n_batches)), None)

    def _train(
        self,
        items: np.ndarray,
        batch_size: int,
        loss: Callable[[np.ndarray, int], Tensor],
        validate: Callable[[], float],
        seed: int,
        checkpoint: Location | None,
        data_digest: Callable[[], str],
        prepare: Callable[[Network], None] = lambda network: None,
    ) -> list[dict[str, float]]:
        """loss(batch of items, seed) is this rank's part of a mean over values. Returns the history."""

        def start(seed: int, state: State | None) -> MuonTrainer:
            with seeded(seed), _WithinMemory(TRAINING_BYTES):
                self._module = self._new_network()
            prepare(self._module)
            rate = self.learning_rate or self._default_rate
            return MuonTrainer(self.network, loss, validate, rate, self._weight_decay, seed, state)

        def identity() -> str:
            return self._run_identity(data_digest())

        budget = self._budget(len(items), batch_size)
        trainer, history = train(start, items, budget, seed, checkpoint, identity, self.verbose)
        self._set_weights(trainer.best)
        return history

    @property
    def n_parameters_(self) -> int:
        return sum(weight.size for weight in self.weights_.values())
