"""Any Hugging Face causal model, seen through hooks. A model that the user passes in is left as it was."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits.io.model_files import digest
from fewbits.lm.models.hooks import HookPoint, attach, hook_point, replaced, skipped
from fewbits.lm.models.products import MOST_PACKED_WEIGHTS, CpuProducts
from fewbits.lm.models.protocol import Edit, LanguageModel
from fewbits.lm.models.sites import Site, SiteName
from fewbits.lm.models.tokenizers import HuggingFaceTokenizer
from fewbits.lm.models.weights import load_network, loading, type_name
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import keep_freed_memory, release_freed_memory
from fewbits.training.devices import torch_device
from fewbits.training.products import HAS_ONEDNN

TABLE_USES, TABLE_BATCH = 2, 2048  # a table of all tokens pays once the text has this many times as many
ADDED_SITES: tuple[SiteName, ...] = "attention", "mlp_out"
NOT_OF_THE_MODEL = "transformers_version", "_name_or_path", "_commit_hash"


class HuggingFaceModel(LanguageModel):
    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        device: str = "cpu",
        dtype: str | None = None,
        revision: str | None = None,
    ) -> None:
        named = isinstance(model, str | os.PathLike)
        if not named and not isinstance(model, transformers.PreTrainedModel):
            raise InputError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
        if not named and dtype not in (None, type_name(model.dtype)):
            raise InputError(f"this model is already loaded, as {type_name(model.dtype)}. Convert it, or drop dtype.")
        name = os.fspath(model) if named else model.name_or_path
        self.name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
        if not self.name and tokenizer is None:
            raise InputError("this model has no name to find its tokenizer by. Pass tokenizer= too.")
        with loading(name):
            self.network = load_network(self.name, torch_device(device), dtype, revision) if named else model
            # As its makers wrote it, where that is known: each version of transformers adds defaults of its own.
            self._config = (
                transformers.PreTrainedConfig.get_config_dict(self.name, revision=revision)[0]
                if named
                else model.config.to_diff_dict()
            )
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.name, revision=revision, trust_remote_code=False
                )
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{name} has no usable tokenizer. Save one beside it, as tokenizer.json.")
        self._n_tokens = self.network.get_input_embeddings().weight.shape[0]
        stops = self.network.generation_config.eos_token_id if self.network.can_generate() else None
        self.tokenizer = HuggingFaceTokenizer(tokenizer, self._n_tokens, stops if isinstance(stops, list) else [stops])
        self.device, self.dtype = self.network.device, self.network.dtype
        config = self.network.config.get_text_config()
        self.n_layers = config.num_hidden_layers
        self.max_context = getattr(config, "max_position_embeddings", None)
        stacks = [m for m in self.network.get_decoder().modules() if isinstance(m, nn.ModuleList)]
        self._blocks = next((stack for stack in stacks if len(stack) == self.n_layers), nn.ModuleList())
        self._points: dict[Site, HookPoint] = {}
        self._packed: dict[Tensor, Tensor] | None = None
        self._table: Tensor | None = None
        if not self._blocks or not self._is_causal():
            raise InputError(f"{name} is not a causal language model made of one stack of blocks.")

    def _is_causal(self) -> bool:
        site = Site(0, "residual")
        first, second = self.run(torch.tensor([[1, 2, 3], [1, 2, 4]]), [site]).activations[site][:, :2]
        return not (first - second).norm() > 1e-2 * first.norm()

    def _head(self) -> nn.Linear:
        if (head := self.network.get_output_embeddings()) is None:
            raise InputError("this model has no output head. Load it with AutoModelForCausalLM.")
        return head

    @property
    def unembedding(self) -> Tensor:
        return self._head().weight.detach()

    @contextmanager
    def many_batches(self, n_tokens: int = 0) -> Iterator[None]:
        """oneDNN's layout of the weights is then made once, and not for each batch. So is the first MLP's table."""
        keep_freed_memory()
        self._packed = {}
        try:
            if self.device.type == "cpu" and n_tokens > TABLE_USES * self._n_tokens:
                self._table = self._first_mlp_table
            yield
        finally:
            self._packed = self._table = None

    @cached_property
    def _first_mlp_table(self) -> Tensor | None:
        """Block 0's MLP output for every token, if it sees neither position nor context, as in Pythia and GPT-J."""
        reads = Site(0, "mlp_in")
        mlp, output = hook_point(self._blocks[0], "mlp_in"), hook_point(self._blocks[0], "mlp_out")
        if not mlp or not output or mlp.module is not output.module:
            return None
        forward, backward = self.run(torch.cat([self.probe(), self.probe().flip(1)]), [reads]).activations[reads]
        if not torch.equal(forward, backward.flip(0)) or self._n_tokens * forward.shape[1] > MOST_PACKED_WEIGHTS:
            return None
        outputs = []
        for ids in torch.arange(self._n_tokens).split(TABLE_BATCH):
            inputs = self.run(ids[:, None], [reads]).activations[reads]
            with torch.no_grad(), self._evaluating(inputs.shape[:2]):
                outputs.append(mlp.module(inputs.to(self.dtype)))
        return torch.cat(outputs)[:, 0] if all(isinstance(rows, Tensor) for rows in outputs) else None

    @contextmanager
    def _evaluating(self, shape: torch.Size) -> Iterator[None]:
        """Without dropout, and with the faster products. `shape` is (windows, positions)."""
        with ExitStack() as stack:
            for module in self.network.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            has_onednn = HAS_ONEDNN and torch.backends.mkldnn.enabled and self.device.type == "cpu"
            if has_onednn and not torch.is_grad_enabled():
                stack.enter_context(CpuProducts(self._packed, shape))
            yield

    def fingerprint(self) -> str:
        def of(tensor: Tensor) -> str:
            return hashlib.sha256(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data).hexdigest()

        config = {key: value for key, value in self._config.items() if key not in NOT_OF_THE_MODEL}
        # Without the weights' names, which transformers changes from version to version.
        return digest([config, type_name(self.dtype), [of(weight) for weight in self.network.parameters()]])

    def _point(self, site: Site) -> HookPoint:
        if site in self._points:
            return self._points[site]
        if site.name == "final":
            return HookPoint(self._head(), True)
        block = self._blocks[site.layer]
        names = ADDED_SITES if site.name in ADDED_SITES else (site.name,)
        points = {Site(site.layer, name): point for name in names if (point := hook_point(block, name))}
        self._points |= points
        if len(points) < len(names) or (site.name in ADDED_SITES and not self._adds_up(site.layer)):
            for unusable in points:
                del self._points[unusable]
            part = "single MLP hidden layer" if site.name == "mlp" else "attention and MLP that just add to the stream"
            raise InputError(f"block {site.layer} of {self.name or 'this model'} has no {part}. Use the residual site.")
        return self._points[site]

    def _adds_up(self, layer: int) -> bool:
        """Modules are found by their names, so this checks that they are what the names suggest."""
        sites = [self.stream_before(layer), Site(layer, "attention"), Site(layer, "mlp_out"), Site(layer, "residual")]
        stream = self.run(self.probe(), sites[:1]).activations[sites[0]]
        # In 16 bits, a factor on a small addition would pass for the stream's rounding. So each is also made large.
        large = float(stream.abs().max().clamp(1, 1000))
        for edits in {}, *({site: lambda values: values + large} for site in sites[1:3]):
            activations = self.run(self.probe(), sites, edits).activations
            before, attention, mlp, after = (activations[site] for site in sites)
            if before.shape != mlp.shape:
                return False
            if (before + attention + mlp - after).norm() > 4 * torch.finfo(self.dtype).eps * after.norm():
                return False
        return True

    @cached_property
    def _n_block_outputs(self) -> int | None:
        outputs: list[object] = []
        with self._blocks[0].register_forward_hook(lambda _, inputs, output: outputs.append(output), prepend=True):
            self.run(self.probe(), [Site(0, "residual")])
        return len(outputs[0]) if isinstance(outputs[0], tuple | list) else None

    def _forward(self, ids: Tensor, visits: Mapping[Site, Edit], cache: list | None, first_layer: int) -> Tensor:
        if int(ids.max()) >= self._n_tokens:
            raise InputError(f"the tokenizer gives token {int(ids.max())}, which {self.name} does not have.")
        points = {site: self._point(site) for site in visits}  # may run the model, so it comes before any hook
        n_outputs = self._n_block_outputs if first_layer else None
        ids = ids.to(self.device)
        if self.device.type == "cpu" and self.dtype.itemsize == 2:  # such a model is large, and memory is short
            release_freed_memory()
        with ExitStack() as stack:
            for site, point in points.items():
                stack.enter_context(attach(point, visits[site], ids.shape))
            for block in list(self._blocks)[:first_layer]:
                stack.enter_context(skipped(block, n_outputs))
            if (table := self._table) is not None and Site(0, "mlp") not in visits:
                stack.enter_context(replaced(self._point(Site(0, "mlp_in")).module, lambda *_: table[ids]))
            stack.enter_context(self._evaluating(ids.shape))
            if cache:
                output = self.network(input_ids=ids, cache=cache[0], use_cache=True)
            else:
                output = self.network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=cache is not None)
        if cache is not None:
            if output.get("cache") is None:
                raise InputError(f"{self.name} keeps no keys and values, so fewbits cannot generate with it.")
            cache[:] = [output.cache]
        self._head()
        return output.logits.float()
