"""A density model whose network is a PyTorch module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewbits.density.values import MOST_UNITS
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_count, first_line
from fewbits.runtime.memory import keep_freed_memory, require_memory
from fewbits.training.devices import to_device, torch_device
from fewbits.training.loop import Budget, State, train
from fewbits.training.muon import Muon
from fewbits.training.options import ByGradient

LEAST_STEPS = 200
MOST_LAYERS = 1000


class _WithinMemory(TorchFunctionMode):
    """Refuses a network as soon as it outgrows memory. The meta device would do, but takes a second to load."""

    def __init__(self, bytes_per_weight: int) -> None:
        self.each, self.size = bytes_per_weight, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.randn):
            self.size += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            require_memory(self.each * self.size, f"the first {self.size:,} weights")
        return function(*args, **kwargs or {})


class Deep(ByGradient):
    """`weights_` holds the parameters, and `network` is the module, on `device`."""

    _rate: ClassVar[float]
    _decay: float
    _steps: float  # the default length of a run, within the two limits below
    _most_epochs: ClassVar[int]
    width: Any
    depth: int
    weights_: State

    def check_options(self) -> None:
        super().check_options()
        check_count("width", self.width, optional=type(self).width is None, most=MOST_UNITS)
        check_count("depth", self.depth, most=MOST_LAYERS)

    def _new_network(self) -> Any:
        raise NotImplementedError

    def _hold(self, weights: State) -> None:
        with torch.random.fork_rng([]), _WithinMemory(8):
            network = self._new_network()
        tensors = {name: torch.from_numpy(np.array(own, np.float32)) for name, own in weights.items()}
        try:
            network.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise InputError(f"the weights do not fit the options: {first_line(error)}") from error
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("the weights are not finite")
        self.weights_, self._module = {name: own.numpy() for name, own in tensors.items()}, network.eval()

    @property
    def network(self) -> Any:
        keep_freed_memory()
        return self._module.to(torch_device(self.device))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, next(self._module.parameters()).device).long()

    def _train(
        self,
        items: np.ndarray,
        batch_size: int,
        loss: Callable[[np.ndarray, int], Tensor],
        validate: Callable[[], float],
        seed: int,
        checkpoint: Location | None,
        data_digest: Callable[[], str],
        prepare: Callable[[Any], None] = lambda network: None,
    ) -> list[dict[str, float]]:
        """loss(batch of items, seed) is this rank's part of a mean over values. Returns the history."""
        n_batches, epochs = -(-len(items) // batch_size), self.max_epochs
        if epochs is None and self.max_seconds is None:
            epochs = max(min(round(self._steps / n_batches), self._most_epochs), -(-LEAST_STEPS // n_batches))

        def start(seed: int, state: State | None) -> Muon:
            torch.manual_seed(seed)
            with _WithinMemory(24):
                self._module = self._new_network()
            prepare(self._module)
            return Muon(self.network, loss, validate, self.learning_rate or self._rate, self._decay, seed, state)

        def identity() -> str:
            return self._run_identity(data_digest())  # type: ignore[attr-defined]

        device = torch_device(self.device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the user's generator is left alone
            budget = Budget(batch_size, epochs, self.max_seconds)
            learner, history = train(start, items, budget, seed, checkpoint, identity, self.verbose)
        self._hold(learner.best)
        return history

    @property
    def n_parameters_(self) -> int:
        return sum(weight.size for weight in self.weights_.values())
