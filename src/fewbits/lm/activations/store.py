"""A model's activations on some text, kept on disk. One pass of the model fills any number of sites."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from torch import Tensor

from fewbits.io.model_files import digest
from fewbits.io.outputs import Location, require_space
from fewbits.io.shards import HALF_PEAK, RowFile, ShardedRows
from fewbits.io.texts.documents import Texts, documents
from fewbits.lm.activations.corpus import Corpus, Windows
from fewbits.lm.models.load import NumberType, language_model
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import DictionarySite, Site, dictionary_sites
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.runtime.memory import keep_freed_memory
from fewbits.runtime.progress import console, progress
from fewbits.training import ranks

CACHE_VERSION = 2
SHARD_TOKENS = 2**15
CPU_BATCH_TOKENS = 1536  # larger batches fall out of the cache
DEVICE_BATCH_VALUES = 2**26  # of all the sites that are read
DEVICE_BATCH_TOKENS = 2**14
MOST_FLOAT32_VALUES = 2**26  # 256 MiB; a larger harvest is kept in 16 bits
Layers = int | Iterable[int] | Literal["all"] | None


class Activations(ShardedRows):
    """One row for each token of `corpus`. The rows are `train` and then `held_out`, which share no paragraph.

    A transcoder's are the MLP's inputs, and `targets` has its outputs.
    """

    targets: "Activations | None" = None

    def __init__(self, model: LanguageModel, site: Site, corpus: Corpus, source: str, cache: Location | None) -> None:
        """`source` is a digest of the model and the corpus."""
        self.model, self.site, self.corpus = model, site, corpus
        self.key = digest([source, asdict(site)])[:32]
        self.folder = Path(cache or platformdirs.user_cache_dir("fewbits")) / f"activations-{self.key}"
        n_rows, width = len(corpus.ids), model.width(site)
        half = model.dtype.itemsize == 2 or n_rows * width > MOST_FLOAT32_VALUES
        super().__init__(RowFile(self.folder, n_rows, width, half), 0, n_rows, self.key)
        self.train = ShardedRows(self.file, 0, corpus.n_train, digest([self.key, "train"]))
        self.held_out = ShardedRows(self.file, corpus.n_train, n_rows, digest([self.key, "held out"]))
        self.is_filled = False

    def store(self, file: BinaryIO, tokens: np.ndarray, values: Tensor) -> None:
        if not self.file.half:
            return self.file.write(file, tokens, values.cpu().numpy(), None)
        exponents = torch.frexp(values.abs().amax(1)).exponent.clamp(min=-100)
        scales = torch.exp2(exponents - float(HALF_PEAK))
        return self.file.write(file, tokens, (values / scales[:, None]).half().cpu().numpy(), scales.cpu().numpy())


def with_targets(harvests: Sequence[Activations]) -> list[Activations]:
    """Every site of these, once."""
    every = [*harvests, *(harvest.targets for harvest in harvests if harvest.targets is not None)]
    return sorted({harvest.key: harvest for harvest in every}.values(), key=lambda harvest: harvest.key)


def run_windows(
    model: LanguageModel,
    sites: Sequence[Site],
    corpus: Windows,
    windows: np.ndarray | None = None,
    shared: bool = False,
) -> Iterator[tuple[np.ndarray, dict[Site, Tensor]]]:
    """Token numbers and their activations on the model's device, a batch at a time. If `shared`, only this rank's."""
    keep_freed_memory()
    size = CPU_BATCH_TOKENS
    if model.device.type != "cpu":
        size = min(DEVICE_BATCH_TOKENS, DEVICE_BATCH_VALUES // sum(map(model.width, sites)))
    batches = corpus.batches(np.arange(len(corpus.openings)) if windows is None else windows, size)
    for ids, rows in islice(batches, ranks.rank, None, ranks.size) if shared else batches:
        real = torch.from_numpy(np.flatnonzero(rows >= 0)).to(model.device)
        read = model.run(torch.from_numpy(ids), sites).activations
        values = {site: read[site].flatten(0, 1).index_select(0, real) for site in sites}
        for site in sites:
            if not values[site].sum(1).isfinite().all():
                raise InputError(
                    f"{model.name} gives NaN or infinity at layer {site.layer}. Check its weights, or its --dtype."
                )
        yield rows[rows >= 0], values


def _missing(stores: list[Activations], shards: list[slice]) -> list[tuple[slice, list[Activations]]]:
    """Each shard, as a slice of the windows, with the sites that lack it or whose copy is damaged."""
    starts = stores[0].corpus.starts
    lacking = (
        (shard, [store for store in stores if not store.file.is_whole(starts[shard.start], starts[shard.stop])])
        for shard in shards
    )
    return [(shard, some) for shard, some in lacking if some]


def _compute(stores: list[Activations], missing: list[tuple[slice, list[Activations]]], verbose: bool) -> None:
    model, corpus, folder = stores[0].model, stores[0].corpus, stores[0].folder
    lengths = [int(corpus.starts[shard.stop] - corpus.starts[shard.start]) for shard, _ in missing]
    size = sum(length * store.file.record.itemsize for length, (_, some) in zip(lengths, missing) for store in some)
    require_space(folder, size, "the activations", "Ask for fewer --tokens, or put --cache elsewhere.")
    if verbose:
        place = folder if len(stores) == 1 else folder.parent
        console.print(f"{len(corpus.ids):,} tokens, {len(corpus.ids) - sum(lengths):,} of them already in {place}")
    if not missing:
        return
    done = 0
    with progress("Harvesting", verbose) as update, model.many_batches(len(corpus.ids)), ExitStack() as stack:
        files = {store.key: stack.enter_context(store.file.writing()) for store in stores}
        for shard, some in missing[ranks.rank :: ranks.size]:
            windows = np.arange(shard.start, shard.stop)
            for tokens, values in run_windows(model, [store.site for store in some], corpus, windows):
                for store in some:
                    store.store(files[store.key], tokens, values[store.site])
                done += len(tokens)
                update(min(1, done * ranks.size / sum(lengths)))
            for store in some:
                store.file.seal(corpus.starts[shard.start], corpus.starts[shard.stop])


def fill(harvests: Sequence[Activations], verbose: bool) -> None:
    """Check what is on disk of these harvests of one corpus, and compute the rest in one pass."""
    stores = [store for store in with_targets(harvests) if not store.is_filled]
    if not stores:
        return
    corpus = stores[0].corpus
    marks = corpus.starts.searchsorted([*range(0, len(corpus.ids), SHARD_TOKENS), len(corpus.ids)])
    shards = [slice(first, last) for first, last in pairwise(np.unique(marks).tolist())]
    with ExitStack() as locks:
        for store in stores:  # in the order of their keys, so that two jobs cannot wait for each other
            store.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # activations give the text away
            if ranks.is_leader():
                locks.enter_context(FileLock(store.folder / "lock"))
        ranks.barrier()
        missing = _missing(stores, shards)
        state = [[store.key for store in stores], [(shard.start, len(some)) for shard, some in missing]]
        ranks.require_alike(lambda: digest(state), "model, text or cached activations")
        _compute(stores, missing, verbose)
        ranks.barrier()
    if ranks.size > 1 and _missing(stores, [shard for shard, _ in missing]):
        raise InputError(
            f"this process cannot see what the others wrote to {stores[0].folder}. Give --cache a shared folder."
        )
    for store in stores:
        store.is_filled = True


def _listed(layer: Layers) -> list[int] | None:
    """None where only the model can say."""
    if layer is None or (isinstance(layer, str) and layer == "all"):
        return None
    layers = list(layer) if isinstance(layer, Iterable) and not isinstance(layer, str) else [layer]
    if not layers:
        raise InputError('layer is an empty list. Give numbers of blocks, or "all".')
    for number in layers:
        check_count("layer", number, least=0)
    return [int(number) for number in layers]


def plan_harvest(
    model: object,
    texts: Texts,
    *,
    layer: Layers = None,
    site: DictionarySite = "residual",
    tokens: int | None = None,
    context: int = 128,
    cache: Location | None = None,
    device: str = "cpu",
    encoding: str = "utf-8",
    column: Hashable | None = None,
    dtype: NumberType | None = None,
    revision: str | None = None,
    tokenizer: object = None,
    verbose: bool = True,
) -> list[Activations]:
    """Check everything, cheapest first, and lay out each layer's activations without computing any."""
    check_choice("site", site, get_args(DictionarySite))
    layers = _listed(layer)
    check_count("tokens", tokens, optional=True)
    check_count("context", context, least=2)
    rest = documents(texts, encoding, column)
    first = list(islice(rest, 1))  # loading the model takes seconds, so a wrong path or column is found first
    view = language_model(model, tokenizer, device, dtype, revision)
    layers = layers or ([(view.n_layers - 1) // 2] if layer is None else list(range(view.n_layers)))
    if max(layers) >= view.n_layers:
        raise InputError(f"layer {max(layers)} is out of range: {view.name} has layers 0 to {view.n_layers - 1}.")
    if view.max_context and context > view.max_context:
        raise InputError(f"context {context} is too long: {view.name} reads at most {view.max_context} tokens.")
    corpus = Corpus.split(view.tokenizer, chain(first, rest), context, tokens)
    if verbose and corpus.n_chats_cut:
        console.print(
            f"{corpus.n_chats_cut:,} chats are longer than --context {context}, so their later windows do not see "
            "their start. Raise it to read them whole."
        )
    facts = [CACHE_VERSION, view.fingerprint(), str(view.dtype), corpus.n_train]
    source = digest(facts, {"ids": corpus.ids, "starts": corpus.starts, "openings": corpus.openings})
    harvests = {}
    for number in dict.fromkeys(layers):
        inputs, targets = dictionary_sites(number, site)
        harvests[number] = Activations(view, inputs, corpus, source, cache)
        if targets != inputs:
            harvests[number].targets = Activations(view, targets, corpus, source, cache)
    return [harvests[number] for number in layers]


def harvest(
    model: object,
    texts: Texts,
    *,
    layer: Layers = None,
    site: DictionarySite = "residual",
    tokens: int | None = None,
    context: int = 128,
    cache: Location | None = None,
    device: str = "cpu",
    encoding: str = "utf-8",
    column: Hashable | None = None,
    dtype: NumberType | None = None,
    revision: str | None = None,
    tokenizer: object = None,
    verbose: bool = True,
) -> Activations | list[Activations]:
    """The activations of `model` on `texts`, as an array on disk. The options are those of `features`.

    A list of layers, or "all", gives a list in that order, from one pass of the model.
    """
    harvests = plan_harvest(
        model,
        texts,
        layer=layer,
        site=site,
        tokens=tokens,
        context=context,
        cache=cache,
        device=device,
        encoding=encoding,
        column=column,
        dtype=dtype,
        revision=revision,
        tokenizer=tokenizer,
        verbose=verbose,
    )
    fill(harvests, verbose)
    return harvests if isinstance(layer, Iterable) else harvests[0]
