"""Activations that are computed as training needs them, and never stored or brought to the host.

Each epoch deals the windows at random into fillings of a shuffle buffer, and shuffles each filling's rows. So a batch
depends only on its place in the run, and a checkpoint need not hold the buffer.
"""

import hashlib
import tempfile
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fewbits.io.model_files import digest
from fewbits.io.texts.documents import Document, Texts, documents
from fewbits.lm.activations.corpus import Windows, encode
from fewbits.lm.activations.split import one_side, stretches_of
from fewbits.lm.activations.store import Activations, run_windows, with_targets
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import Site
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import progress
from fewbits.training import ranks
from fewbits.training.streams import Batch, Stream

STORED_TOKENS = 500_000  # for the first weights, the metrics and the examples
BUFFER_VALUES = 2**26  # for each site: 256 MiB in float32. It depends on no device, so a run can resume on another.
LEAST_BUFFER_WINDOWS = 256  # however wide the sites, a batch must mix many passages
MOST_BUFFER_SITES = 8  # more sites share the memory of these


def _training_windows(stored: Activations, texts: Iterable[Document], context: int, verbose: bool) -> Windows:
    """Every token that is not held out. Only their numbers are kept, in a temporary file."""
    tokenizer = stored.model.tokenizer
    stretches = stretches_of(texts, tokenizer, context)
    starts, openings, n_tokens = array("q"), array("i"), 0
    stored.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=stored.folder) as file, progress("Tokenising", verbose) as update:
        for part in encode(tokenizer, one_side(stretches, False, stored.corpus.share)):
            window_starts, window_openings = part.windows(context, tokenizer.start_token)
            starts.extend(n_tokens + start for start in window_starts)
            openings.extend(window_openings)
            file.write(part.tokens.ids.astype(np.int32).tobytes())
            n_tokens += len(part.tokens.ids)
            update(0, f"{n_tokens:,} tokens")
        if not n_tokens:
            raise InputError("the text leaves no tokens to train on. Give more, and more varied, text.")
        starts.append(n_tokens)
        file.flush()
        return Windows(np.asarray(np.memmap(file, np.int32, "r")), np.array(starts), np.array(openings))


class ShuffleBuffer:
    """The activations at several sites of the same shuffled tokens, on the model's device and in its number type."""

    def __init__(self, model: LanguageModel, widths: dict[Site, int], corpus: Windows, tokens: int | None) -> None:
        self.model, self.widths, self.corpus = model, widths, corpus
        self.lengths = np.diff(corpus.starts)
        windows = np.random.default_rng(0).permutation(len(self.lengths))
        self.windows = windows[: self.lengths[windows].cumsum().searchsorted(tokens or len(corpus.ids)) + 1]
        self.n_rows = int(self.lengths[self.windows].sum())
        n_values = self.n_rows * sum(widths.values())
        n_fillings = ceil(n_values / (BUFFER_VALUES * min(len(widths), MOST_BUFFER_SITES)))
        self.n_fillings = min(n_fillings, ceil(len(self.windows) / LEAST_BUFFER_WINDOWS))
        self.key = digest([hashlib.sha256(corpus.ids.data).hexdigest(), self.n_rows], {"starts": corpus.starts})
        self._dealt = lru_cache(1)(self._deal)
        self._filling: tuple[int, int, int] | None = None
        self._values: dict[Site, Tensor] = {}
        self._last_batch: tuple[tuple[int, int, int, int], dict[Site, Tensor]] | None = None

    def _deal(self, seed: int, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each filling's windows, and the row of the epoch that it starts at."""
        order = np.random.default_rng([seed, epoch]).permutation(self.windows)
        ends = np.append(0, self.lengths[order].cumsum())
        cuts = np.unique(ends.searchsorted(np.linspace(0, self.n_rows, self.n_fillings + 1)))
        return np.split(order, cuts[1:-1]), ends[cuts]

    def _fill(self, seed: int, epoch: int, number: int) -> None:
        """Each row is written straight to its shuffled place, so the buffer is never copied."""
        self._filling, self._values = None, {}
        windows = np.sort(self._dealt(seed, epoch)[0][number])
        starts, offsets = self.corpus.starts[windows], np.append(0, self.lengths[windows].cumsum())
        places = np.random.default_rng([seed, epoch, number]).permutation(offsets[-1])
        model, device = self.model, self.model.device
        buffers = {
            site: torch.zeros(len(places), width, dtype=model.dtype, device=device)
            for site, width in self.widths.items()
        }
        with model.many_batches(len(self.corpus.ids)):
            for tokens, values in run_windows(model, list(buffers), self.corpus, windows, shared=True):
                window = starts.searchsorted(tokens, "right") - 1
                rows = torch.from_numpy(places[offsets[window] + tokens - starts[window]]).to(device)
                for site, buffer in buffers.items():
                    buffer.index_copy_(0, rows, values[site].to(buffer.dtype))
        for site in list(buffers):  # each row is zero on all ranks but one
            (buffers[site],) = ranks.all_reduce(buffers[site])
        self._filling, self._values = (seed, epoch, number), buffers

    def batch(self, seed: int, epoch: int, start: int, stop: int) -> dict[Site, Tensor]:
        """Every site's rows at once, since a batch may span two fillings and each dictionary asks for it in turn."""
        if self._last_batch is not None and self._last_batch[0] == (seed, epoch, start, stop):
            return self._last_batch[1]
        firsts = self._dealt(seed, epoch)[1]
        parts: dict[Site, list[Tensor]] = {site: [] for site in self.widths}
        for number in range(firsts.searchsorted(start, "right") - 1, firsts.searchsorted(stop)):
            if self._filling != (seed, epoch, number):
                self._fill(seed, epoch, number)
            rows = slice(max(0, start - firsts[number]), stop - firsts[number])
            for site in parts:
                parts[site].append(self._values[site][rows].clone())  # a view would keep the old filling in memory
        batch = {site: torch.cat(some) if len(some) > 1 else some[0] for site, some in parts.items()}
        self._last_batch = (seed, epoch, start, stop), batch
        return batch


class ActivationStream(Stream):
    """One dictionary's inputs and targets, out of a buffer that it may share with others."""

    def __init__(self, stored: Activations, buffer: ShuffleBuffer) -> None:
        self.stored, self.buffer = stored, buffer
        self.shape = buffer.n_rows, stored.shape[1]
        self.sample = stored.train
        self.sample_targets = None if stored.targets is None else stored.targets.train
        self.key = digest([stored.key, buffer.key])

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], Batch]:
        def rows(start: int, stop: int) -> Batch:
            batch, targets = self.buffer.batch(seed, epoch, start, stop), self.stored.targets
            return batch[self.stored.site], None if targets is None else batch[targets.site]

        return rows


def activation_streams(
    stored: Sequence[Activations],
    texts: Texts,
    *,
    context: int,
    tokens: int | None = None,
    encoding: str = "utf-8",
    column: Hashable | None = None,
    verbose: bool = True,
) -> list[ActivationStream]:
    """A stream for each harvest of a part of `texts`. Read in step, they cost one pass of the model."""
    corpus = _training_windows(stored[0], documents(texts, encoding, column), context, verbose)
    widths = {harvest.site: harvest.shape[1] for harvest in with_targets(stored)}
    buffer = ShuffleBuffer(stored[0].model, widths, corpus, tokens)
    return [ActivationStream(harvest, buffer) for harvest in stored]
