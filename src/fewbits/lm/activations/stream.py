"""Activations that are computed as training needs them, and never stored."""

import hashlib
import tempfile
from array import array
from collections.abc import Callable
from functools import lru_cache
from itertools import islice

import numpy as np

from fewbits.io.model_files import digest
from fewbits.io.text import Texts
from fewbits.lm.activations.corpus import Corpus, stretches_of
from fewbits.lm.activations.store import Activations, run_windows
from fewbits.runtime.progress import progress
from fewbits.training import ranks
from fewbits.training.streams import Batch, Stream

STORED_TOKENS = 500_000  # for the first weights, the metrics and the examples
BUFFER_VALUES = 2**26  # 256 MiB


class ActivationStream(Stream):
    """Every token of the text but those that `stored` holds out. Only their numbers are kept, in a temporary file.

    Each epoch deals the windows at random into buffers, and shuffles each buffer's rows. So a batch depends only on its
    place in the run, and a checkpoint need not hold the buffer.
    """

    def __init__(
        self, stored: Activations, texts: Texts, context: int, tokens: int | None, encoding: str, verbose: bool
    ) -> None:
        self.stored, self.sample, total, starts = stored, stored.train, hashlib.sha256(), array("q")
        waiting = (text for text in stretches_of(texts, context, encoding) if text not in stored.corpus.held_out)
        stored.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=stored.folder) as file, progress("Tokenising", verbose) as update:
            while group := list(islice(waiting, 64)):
                for ids, _ in stored.model.tokenizer.tokenise(group):
                    starts.extend(range(file.tell() // 4, file.tell() // 4 + len(ids), context - 1))
                    file.write(data := ids.astype(np.int32).tobytes())
                    total.update(data)
                update(0, f"{file.tell() // 4:,} tokens")
            starts.append(file.tell() // 4)
            file.flush()
            none = np.empty(0, int)
            self.corpus = Corpus(
                "", np.asarray(np.memmap(file, np.int32, "r")), none, none, np.array(starts), starts[-1]
            )
        self.lengths = np.diff(self.corpus.starts)
        windows = np.random.default_rng(0).permutation(len(self.lengths))
        self.windows = windows[: self.lengths[windows].cumsum().searchsorted(tokens or starts[-1]) + 1]
        self.shape = int(self.lengths[self.windows].sum()), stored.shape[1]
        self.key = digest([stored.key, total.hexdigest(), self.shape], {"starts": self.corpus.starts})

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], Batch]:
        order = np.random.default_rng([seed, epoch]).permutation(self.windows)
        ends = np.r_[0, self.lengths[order].cumsum()]
        n_buffers = -(-len(self) * self.shape[1] // BUFFER_VALUES)
        cuts = np.unique(ends.searchsorted(np.linspace(0, len(self), n_buffers + 1)))

        @lru_cache(1)
        def buffer(number: int) -> np.ndarray:
            windows = order[cuts[number] : cuts[number + 1]]
            parts = [(np.empty(0, np.int64), np.empty((0, self.shape[1]), np.float32))]
            parts += run_windows(self.stored.model, self.stored.site, self.corpus, windows, shared=True)
            tokens, values = ranks.all_gather(*map(np.concatenate, zip(*parts)))
            del parts
            return values[np.random.default_rng([seed, epoch, number]).permutation(np.argsort(tokens))]

        def rows(start: int, stop: int) -> Batch:
            firsts = ends[cuts]
            numbers = range(firsts.searchsorted(start, "right") - 1, firsts.searchsorted(stop))
            parts = [buffer(n)[max(0, start - firsts[n]) : stop - firsts[n]].copy() for n in numbers]
            return np.concatenate(parts), None

        return rows
