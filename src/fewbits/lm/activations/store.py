"""A model's activations on some text, kept on disk."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np
import platformdirs
import torch
from filelock import FileLock

from fewbits.io.model_files import FORMAT_VERSION, digest
from fewbits.io.outputs import Location, remove_leftovers, replacing, require_space
from fewbits.io.shards import ShardedRows
from fewbits.io.text import Texts
from fewbits.lm.activations.corpus import Corpus, shuffled_stretches
from fewbits.lm.models.load import language_model
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import Site, SiteName
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.runtime.memory import keep_freed_memory
from fewbits.runtime.progress import console, progress
from fewbits.training import ranks

SHARD_VALUES = 2**24  # 64 MiB
BATCH_TOKENS = 1024  # on a CPU, larger batches fall out of the cache


def _is_whole(path: Path, shape: tuple[int, int]) -> bool:
    try:
        return np.load(path, mmap_mode="r").shape == shape
    except (OSError, ValueError, EOFError):
        return False


class Activations(ShardedRows):
    """One row for each token of `corpus`. The rows are `train` and then `held_out`, which share no stretch of text."""

    def __init__(self, model: LanguageModel, site: Site, corpus: Corpus, cache: Location | None) -> None:
        self.model, self.site, self.corpus = model, site, corpus
        width = model.width(site)
        source = [FORMAT_VERSION, model.fingerprint(), model.start_token, asdict(site), corpus.n_train]
        self.key = digest(source, {"ids": corpus.ids, "starts": corpus.starts})[:32]
        self.folder = Path(cache or platformdirs.user_cache_dir("fewbits")) / f"activations-{self.key}"
        marks = [*range(0, len(corpus.ids), max(1, SHARD_VALUES // width)), corpus.n_train, len(corpus.ids)]
        self._first_windows = np.unique(np.searchsorted(corpus.starts, marks))
        lengths = np.diff(corpus.starts[self._first_windows]).tolist()
        super().__init__([self.folder / f"{number:05}.npy" for number in range(len(lengths))], lengths, width)
        split = int(np.searchsorted(self.offsets, corpus.n_train))
        self.train = ShardedRows(self.paths[:split], lengths[:split], width)
        self.held_out = ShardedRows(self.paths[split:], lengths[split:], width)

    def _missing(self) -> list[tuple[Path, int, Any]]:
        shards = zip(self.paths, self.lengths, pairwise(self._first_windows))
        return [shard for shard in shards if not _is_whole(shard[0], (shard[1], self.shape[1]))]

    def fill(self, verbose: bool) -> None:
        """Compute the shards that are not on disk yet."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # activations give the text away
        with FileLock(self.folder / "lock") if ranks.is_leader() else nullcontext():
            if ranks.is_leader():
                remove_leftovers(self.folder)
            ranks.barrier()
            missing = self._missing()
            ranks.require_alike(lambda: digest([self.key, len(missing)]), "model, text or cached activations")
            wanted = sum(length for _, length, _ in missing)
            size = 4 * wanted * self.shape[1]
            require_space(self.folder, size, "the activations", "Ask for fewer --tokens, or put --cache elsewhere.")
            if verbose:
                console.print(f"{len(self):,} tokens, {len(self) - wanted:,} of them already in {self.folder}")
            done = 0
            with progress("Harvesting", verbose and wanted > 0) as update:
                for path, length, (first, last) in missing[ranks.rank :: ranks.size]:
                    shard = np.empty((length, self.shape[1]), np.float32)
                    for rows, values in run_windows(self.model, self.site, self.corpus, np.arange(first, last)):
                        shard[rows - self.corpus.starts[first]] = values
                        done += len(rows)
                        update(min(1, done * ranks.size / wanted))
                    with replacing(path) as temporary, temporary.open("wb") as file:
                        np.save(file, shard)
            ranks.barrier()
        if ranks.size > 1 and self._missing():
            raise InputError(
                f"this process cannot see what the others wrote to {self.folder}. Give --cache a shared folder."
            )


def run_windows(
    model: LanguageModel, site: Site, corpus: Corpus, windows: np.ndarray, shared: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Token numbers and their activations, a batch at a time; if `shared`, only this rank's batches."""
    keep_freed_memory()
    batches = corpus.batches(windows, BATCH_TOKENS * (1 if model.device.type == "cpu" else 16), model.start_token)
    for ids, rows in islice(batches, ranks.rank, None, ranks.size) if shared else batches:
        values = model.run(torch.from_numpy(ids), [site]).activations[site].cpu().numpy()[rows >= 0]
        if not np.isfinite(values).all():
            raise InputError(f"{model.name} gives NaN or infinity at layer {site.layer}. Check its weights and dtype.")
        yield rows[rows >= 0], values


def plan_harvest(
    model: Any,
    texts: Texts,
    layer: int | None,
    site: SiteName,
    tokens: int | None,
    context: int,
    cache: Location | None,
    device: str,
    encoding: str,
    tokenizer: Any,
) -> Activations:
    """Check everything, cheapest first, and lay out the shards without computing any."""
    check_choice("site", site, get_args(SiteName))
    check_count("layer", layer, least=0, optional=True)
    check_count("tokens", tokens, optional=True)
    check_count("context", context, least=2)
    stretches = shuffled_stretches(texts, context, tokens, encoding)
    view = language_model(model, tokenizer, device)  # takes seconds, so the text is checked first
    layer = (view.n_layers - 1) // 2 if layer is None else int(layer)
    if layer >= view.n_layers:
        raise InputError(f"layer {layer} is out of range: {view.name} has layers 0 to {view.n_layers - 1}.")
    if view.max_context and context > view.max_context:
        raise InputError(f"context {context} is too long: {view.name} reads at most {view.max_context} tokens.")
    return Activations(view, Site(layer, site), Corpus.tokenise(view, stretches, context, tokens), cache)


def harvest(
    model: Any,
    texts: Texts,
    *,
    layer: int | None = None,
    site: SiteName = "residual",
    tokens: int | None = None,
    context: int = 128,
    cache: Location | None = None,
    device: str = "cpu",
    encoding: str = "utf-8",
    tokenizer: Any = None,
    verbose: bool = True,
) -> Activations:
    """The activations of `model` on `texts`, as an array on disk. The options are those of `features`."""
    activations = plan_harvest(model, texts, layer, site, tokens, context, cache, device, encoding, tokenizer)
    activations.fill(verbose)
    return activations
