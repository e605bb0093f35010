"""Stored rows on a GPU. Gathering a batch on the host takes several times as long as the step that uses it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fewbits.io.rows import Rows
from fewbits.io.shards import ShardedRows
from fewbits.runtime.threads import blocks
from fewbits.training.devices import to_device, torch_device
from fewbits.training.streams import Batch, StoredRows, Stream, shuffled_indices

FREE_SHARE = 0.5  # of the GPU's free memory; the rest is for the step
UPLOAD_BYTES = 2**25


def _stored(rows: Rows) -> tuple[np.ndarray, np.ndarray | None]:
    """The values as they are kept, and each row's scale if there is one."""
    if isinstance(rows, ShardedRows):
        return rows.records["values"], rows.records["scale"] if rows.file.half else None
    return rows, None


def _uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = to_device(array[:0], device).new_empty(array.shape)
    for part in blocks(len(array), max(1, UPLOAD_BYTES // max(array[:1].nbytes, 1))):
        tensor[part] = to_device(array[part], device)
    return tensor


class DeviceRows:
    """A copy of some rows, in the 16 or 32 bits that they are stored in. Indexing gives float32."""

    def __init__(self, rows: Rows, device: torch.device, part: slice = slice(None)) -> None:
        values, scales = _stored(rows)
        self.values = _uploaded(values[part], device)
        self.scales = None if scales is None else _uploaded(scales[part], device)

    def __getitem__(self, places: Tensor | slice) -> Tensor:
        values = self.values[places]
        return values.float() if self.scales is None else values * self.scales[places, None]


class ResidentRows(Stream):
    """The batches of a `StoredRows`, gathered on the device."""

    def __init__(self, stored: Stream, inputs: DeviceRows, targets: DeviceRows | None) -> None:
        self.shape, self.sample, self.sample_targets = stored.shape, stored.sample, stored.sample_targets
        self.inputs, self.targets = inputs, targets

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], Batch]:
        return partial(self._batch, shuffled_indices(len(self), seed, epoch))

    def _batch(self, indices: Callable[[int, int], np.ndarray], start: int, stop: int) -> Batch:
        places = to_device(indices(start, stop), self.inputs.values.device)
        return self.inputs[places], None if self.targets is None else self.targets[places]


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def resident(streams: Sequence[Stream], device_name: str) -> list[Stream]:
    """The same streams, with their stored rows on the device if all fit. Rows that several share are copied once."""
    device = torch_device(device_name)
    arrays = {
        id(rows): rows for stream in streams for rows in (stream.sample, stream.sample_targets) if rows is not None
    }
    stored = [_stored(rows)[0] for rows in arrays.values()]
    # Wider types are centred on the host, before they are rounded.
    suitable = all(isinstance(stream, StoredRows) for stream in streams) and all(
        values.dtype in (np.float16, np.float32) for values in stored
    )
    if not suitable or sum(values.nbytes for values in stored) > FREE_SHARE * _free_bytes(device):
        return list(streams)
    copies = {key: DeviceRows(rows, device) for key, rows in arrays.items()}
    return [
        ResidentRows(stream, copies[id(stream.sample)], copies.get(id(stream.sample_targets))) for stream in streams
    ]
