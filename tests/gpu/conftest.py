"""Without a GPU, a stand-in for CUDA graphs: it runs the recorded operations again, on the same memory."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# These wait for the device, have a shape that depends on the data, or copy from the host.
NOT_RECORDABLE = "_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "lift_fresh"


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.has_just_run = True  # unlike CUDA's, this recording runs, and so stands for the first replay

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        assert name not in NOT_RECORDABLE
        assert not name.startswith("index") or all(
            getattr(a, "dtype", None) != torch.bool for a in tree_leaves(arguments[1])
        )
        result = function(*arguments, **(options or {}))
        if not function.is_view:
            self.calls.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        calls, self.has_just_run = [] if self.has_just_run else self.calls, False
        with torch._C._AutoDispatchBelowADInplaceOrView():  # PyTorch does not count a replay's changes
            for function, arguments, options, result in calls:
                for recorded, fresh in zip(tree_leaves(result), tree_leaves(function(*arguments, **options))):
                    if recorded is not None:
                        recorded.copy_(fresh)


@contextmanager
def recording(graph, *_, **__):
    from fewbits.sae.backends import triton_launch, triton_select, triton_sparse

    def launch(*arguments, **options):
        with _disable_current_modes():
            triton_launch.launch(*arguments, **options)
        graph.calls.append((triton_launch.launch, arguments, options, None))

    with pytest.MonkeyPatch.context() as patch, graph:
        for module in triton_select, triton_sparse:
            patch.setattr(module, "launch", launch)
        yield


@pytest.fixture
def cuda_graphs(monkeypatch):
    if not torch.cuda.is_available():
        stand_ins = {
            "CUDAGraph": Graph,
            "graph": recording,
            "graph_pool_handle": int,
            "Stream": str,
            "device": nullcontext,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
