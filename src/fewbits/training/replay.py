"""A function of tensors, recorded once as a CUDA graph, so that a call costs the host one launch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fewbits.runtime.errors import InputError, first_line

MOST_GRAPHS = 4  # a run's batches have two sizes; those given to partial_fit may have any number
Signature = tuple[tuple[torch.Size, torch.dtype] | None, ...]


class Recording[Result](NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor | None]
    result: Result


class Replayed[Result]:
    """`function` must read no value back, and change its state only in place. The next call overwrites its result.

    The first call with each shape runs as usual, which compiles the kernels. The second is recorded.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.seen: set[Signature] = set()
        self.recordings: dict[Signature, Recording[Result]] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Tensor | None) -> Result:
        signature = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in arguments)
        with torch.cuda.device(self.device):
            if signature not in self.recordings:
                if signature not in self.seen or len(self.recordings) == MOST_GRAPHS:
                    self.seen.add(signature)
                    return self.function(*arguments)
                self.recordings[signature] = self._record(arguments)
            recording = self.recordings[signature]
            for recorded, tensor in zip(recording.arguments, arguments):
                if recorded is not None and tensor is not None:
                    recorded.copy_(tensor)
            recording.graph.replay()
            return recording.result

    def _record(self, arguments: tuple[Tensor | None, ...]) -> Recording[Result]:
        graph = torch.cuda.CUDAGraph()
        recorded = [None if tensor is None else tensor.clone() for tensor in arguments]
        # The default stream for recording belongs to the first GPU used. Other threads may be reading batches.
        recorder = torch.cuda.graph(graph, self.pool, torch.cuda.Stream(self.device), capture_error_mode="thread_local")
        try:
            with recorder:
                result = self.function(*recorded)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"a step cannot be recorded as a CUDA graph here ({first_line(error)[:200]}). "
                "Set the environment variable FEWBITS_TRITON=0 to use PyTorch alone."
            ) from error
        return Recording(graph, recorded, result)
