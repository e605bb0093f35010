"""The processes of one torchrun job. Outside `joined`, there is one, and every function here is trivial."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np

from fewbits.runtime.errors import InputError, first_line

PULSE_SECONDS, SILENT_SECONDS = 1, 40
LOST = "another process of this job has stopped or cannot be reached. Repeat the command to go on from its checkpoint."
rank, size = 0, 1


def is_leader() -> bool:
    """Only the leader writes results."""
    return rank == 0


def _watch(group: Any, ending: threading.Event, failed: threading.Event) -> None:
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
def joined(init_method: str = "env://") -> Iterator[None]:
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


def _together(name: str, *arguments: Any) -> None:
    from torch import distributed

    try:
        getattr(distributed, name)(*arguments)
    except RuntimeError as error:
        raise ConnectionError(f"{LOST[:-1]} ({first_line(error)[-120:]})") from error


def some_of(total: int) -> tuple[slice, int]:
    """This rank's part of range(total), and its weight: an idle rank takes the first item at no weight."""
    own = slice(total * rank // size, total * (rank + 1) // size)
    return (own, 1) if own.stop > own.start else (slice(1), 0)


def gathered(*arrays: Any) -> list[Any]:
    """Each array or tensor, joined along its first axis with those of the other ranks, in their order."""
    if size == 1:
        return list(arrays)
    import torch

    lengths, found = torch.zeros(size, len(arrays), dtype=torch.long), []
    lengths[rank] = torch.tensor([len(array) for array in arrays])
    _together("all_reduce", lengths)
    for array, counts in zip(arrays, lengths.T.tolist()):
        own = torch.as_tensor(array)
        parts = own.new_empty(size + 1, max(1, *counts), *own.shape[1:])
        parts[size, : len(own)] = own
        _together("all_gather", list(parts[:size]), parts[size])
        whole = torch.cat([part[:count] for part, count in zip(parts, counts)])
        found.append(whole if torch.is_tensor(array) else whole.numpy())
    return found


def summed(*tensors: Any) -> list[Any]:
    if size == 1:
        return list(tensors)
    import torch

    _together("all_reduce", flat := torch.cat([tensor.flatten() for tensor in tensors]))
    return [part.view_as(like) for part, like in zip(flat.split([tensor.numel() for tensor in tensors]), tensors)]


def first(number: Any = 0) -> Any:
    """The leader's number. No rank goes on until all have come here."""
    return number if size == 1 else gathered(np.array([number]))[0][0].item()


def require_alike(key: Callable[[], str], what: str) -> None:
    """key() is a digest."""
    if size > 1 and len(set(gathered(np.array([int(key()[:15], 16)]))[0].tolist())) > 1:
        raise InputError(f"the processes of this job differ in {what}. Give all the same command and shared folders.")
