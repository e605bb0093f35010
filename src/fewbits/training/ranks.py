"""The processes of one torchrun job. Outside `joined`, there is one, and every function here is trivial."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import numpy as np

from fewbits.runtime.errors import InputError
from fewbits.training.streams import Array

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

PULSE_SECONDS, SILENT_SECONDS = 1, 40
LOST = "another process of this job has stopped or cannot be reached. Repeat the command to go on from its checkpoint."
rank, size = 0, 1


def is_leader() -> bool:
    """Only the leader writes results."""
    return rank == 0


def _watch(group: "ProcessGroup", ending: threading.Event, failed: threading.Event) -> None:
    """Ranks may wait long for one another's work, so it is this pulse that tells a dead one from a busy one."""
    import torch

    while True:
        counts = torch.tensor([ending.wait(PULSE_SECONDS), failed.is_set()], dtype=torch.int32)
        try:
            torch.distributed.all_reduce(counts, group=group)
        except RuntimeError:
            counts[1] = 1
        if counts[1] and not ending.wait(PULSE_SECONDS):  # this rank may be about to meet the same error itself
            print(f"error: {LOST}", file=sys.stderr, flush=True)
            os._exit(1)
        if counts[1] or counts[0] == size:
            return
        time.sleep(0.02)


@contextmanager
def joined(init_method: str | None = None) -> Iterator[None]:
    """Under torchrun, share the work of each fit and harvest in this block. Every process must make the same calls."""
    global rank, size
    if size > 1 or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    import torch
    from torch import distributed

    from fewbits.runtime.progress import console

    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    init_method = init_method or os.environ.get("FEWBITS_RENDEZVOUS", "env://")
    distributed.init_process_group(backend, init_method, timedelta(days=1), **place)  # type: ignore[arg-type]
    (rank, size), ending, failed = place.values(), threading.Event(), threading.Event()
    group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=SILENT_SECONDS))
    console.quiet = rank > 0
    (pulse := threading.Thread(target=_watch, args=(group, ending, failed), daemon=True)).start()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            failed.set()
        raise
    finally:
        ending.set()
        pulse.join()
        distributed.destroy_process_group()
        rank, size, console.quiet = 0, 1, False


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(LOST) from error


def part_of(total: int, owner: int | None = None) -> slice:
    """The part of range(total) that falls to a rank, by default to this one."""
    owner = rank if owner is None else owner
    return slice(total * owner // size, total * (owner + 1) // size)


def share_of(total: int) -> tuple[slice, int]:
    """This rank's part of a batch, and its weight: an idle rank takes the first item at no weight."""
    part = part_of(total)
    return (part, 1) if part.stop > part.start else (slice(1), 0)


def all_gather(*arrays: Array) -> list[Array]:
    """Each array or tensor, joined along its first axis with those of the other ranks, in their order."""
    if size == 1:
        return list(arrays)
    import torch

    lengths = np.zeros((size, len(arrays)), np.int64)
    lengths[rank] = [len(array) for array in arrays]
    (lengths,) = all_reduce(lengths)
    results = []
    for array, counts in zip(arrays, lengths.T.tolist()):
        local = torch.as_tensor(array)
        padded = local.new_empty(size + 1, max(1, *counts), *local.shape[1:])
        padded[size, : len(local)] = local
        with _collective():
            torch.distributed.all_gather(list(padded[:size]), padded[size])
        whole = torch.cat([part[:count] for part, count in zip(padded, counts)])
        results.append(whole if torch.is_tensor(array) else whole.numpy())
    return results


def all_reduce(*arrays: Array) -> list[Array]:
    """Each array or tensor, summed over the ranks. They travel together, so they must be of one type."""
    if size == 1:
        return list(arrays)
    import torch

    tensors = [torch.as_tensor(array) for array in arrays]
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    with _collective():
        torch.distributed.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    sums = [part.view_as(tensor) for part, tensor in zip(parts, tensors)]
    return [total if torch.is_tensor(array) else total.numpy() for total, array in zip(sums, arrays)]


def gather_rows(part: np.ndarray, total: int) -> np.ndarray | None:
    """On the leader, the array of which each rank holds the rows `part_of(total)`. Elsewhere, None."""
    if size == 1:
        return part
    import torch

    with _collective():
        if not is_leader():
            torch.distributed.send(torch.from_numpy(np.ascontiguousarray(part)), 0)
            return None
        whole = np.empty((total, *part.shape[1:]), part.dtype)
        whole[: len(part)] = part
        for sender in range(1, size):
            torch.distributed.recv(torch.from_numpy(whole[part_of(total, sender)]), sender)
    return whole


def broadcast[Number: (bool, int, float)](number: Number) -> Number:
    """The leader's number. No rank goes on until all have come here."""
    return number if size == 1 else all_gather(np.array([number]))[0][0].item()


def barrier() -> None:
    """Wait until every rank has come here."""
    all_reduce(np.zeros(1))


def require_alike(key: Callable[[], str], what: str) -> None:
    """key() is a digest."""
    if size > 1 and len(set(all_gather(np.array([int(key()[:15], 16)]))[0].tolist())) > 1:
        raise InputError(f"the processes of this job differ in {what}. Give all the same command and shared folders.")
