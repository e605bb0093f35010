"""Any Hugging Face causal model, seen through hooks. A model that the user passes in is left as it was."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from fewbits.lm.models.base import View
from fewbits.lm.models.protocol import Edit, Site
from fewbits.runtime.errors import InputError, first_line
from fewbits.training.devices import torch_device
from fewbits.training.products import HAS_ONEDNN, linear

MLP_OUTPUTS = {"down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"}


class _OneDnnProducts(TorchFunctionMode):
    """Sends a model's linear layers through `products.linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.linear, torch.addmm) and len(args) == 3 and not kwargs:
            x, weight, bias = (args[1], args[2].T, args[0]) if func is torch.addmm else args
            if type(weight) in (nn.Parameter, torch.Tensor) and weight.ndim == 2 and (bias is None or bias.ndim == 1):
                return linear(x, weight, bias)
        return func(*args, **(kwargs or {}))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, the parsers and the weight readers share no base class
        raise InputError(
            f"cannot load the model {name!r} ({first_line(error)}). "
            "Give the name of a causal language model on Hugging Face, or a folder that holds one."
        ) from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def _download(name: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same formula in one pass instead of eight
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=torch.float32 if device.type == "cpu" else "auto",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise InputError(f"{name} lacks weights that a causal model needs, such as {min(report['missing_keys'])}.")
    return network.to(device)


class HuggingFaceModel(View):
    def __init__(self, model: Any, tokenizer: Any = None, device: str = "cpu") -> None:
        named = isinstance(model, str | os.PathLike)
        if not named and not isinstance(model, transformers.PreTrainedModel):
            raise InputError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
        name = os.fspath(model) if named else model.name_or_path
        self.name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
        if not self.name and tokenizer is None:
            raise InputError("this model has no name to find its tokenizer by. Pass tokenizer= too.")
        with _loading(name):
            self.network = _download(self.name, torch_device(device)) if named else model
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{name} has no usable tokenizer. Save one beside it, as tokenizer.json.")
        self.tokenizer, self.device = tokenizer, self.network.device
        config = self.network.config.get_text_config()
        self.n_layers: int = config.num_hidden_layers
        self.max_context: int | None = getattr(config, "max_position_embeddings", None)
        starts = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0
        self.start_token: int = next(token for token in starts if token is not None)
        stacks = [m for m in self.network.get_decoder().modules() if isinstance(m, nn.ModuleList)]
        self._blocks = next((stack for stack in stacks if len(stack) == self.n_layers), nn.ModuleList())
        if not self._blocks or not self._is_causal():
            raise InputError(f"{name} is not a causal language model made of one stack of blocks.")

    def _is_causal(self) -> bool:
        first, second = self.activations(torch.tensor([[1, 2, 3], [1, 2, 4]]), Site(0, "residual"))[:, :2]
        return not (first - second).norm() > 1e-2 * first.norm()

    def fingerprint(self) -> str:
        total = hashlib.sha256(self.network.config.to_json_string().encode())
        for name, tensor in self.network.state_dict().items():
            total.update(f"{name} {tensor.dtype}".encode())
            total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return total.hexdigest()

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        # split_special_tokens: "<|endoftext|>" in a user's text is text.
        found = self.tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        return [
            (np.array(ids, np.int32), np.array(spans, np.int64).reshape(-1, 2))
            for ids, spans in zip(found["input_ids"], found["offset_mapping"])
        ]

    def spell(self, ids: Sequence[int]) -> list[str]:
        # After an anchor, because SentencePiece drops the space at the start of a text.
        anchor = self.tokenise(["a"])[0][0].tolist()
        backend = self.tokenizer.backend_tokenizer
        lead = len(backend.decode(anchor))
        return [text[lead:] for text in backend.decode_batch([[*anchor, token] for token in ids], False)]

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(ids), False)

    def unwritten(self) -> list[int]:
        size = self.network.get_output_embeddings().weight.shape[0]
        return [*self.tokenizer.all_special_ids, *range(len(self.tokenizer), size)]

    def _mlp_output(self, layer: int) -> nn.Module:
        found = [
            module
            for name, module in self._blocks[layer].named_modules()
            if name.split(".")[-1] in MLP_OUTPUTS and "att" not in name
        ]
        if len(found) != 1 or any("expert" in name for name, _ in self._blocks[layer].named_modules()):
            raise InputError(f"block {layer} of {self.name} has no single MLP hidden layer. Use the residual site.")
        return found[0]

    @contextmanager
    def _editing(self, site: Site, edit: Edit) -> Iterator[None]:
        def change(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return type(value)([change(value[0]), *value[1:]])
            return edit(value.float()).to(value)

        with ExitStack() as stack:
            if site.name == "mlp":
                hook = self._mlp_output(site.layer).register_forward_pre_hook(lambda _, inputs: change(inputs))
            else:
                hook = self._blocks[site.layer].register_forward_hook(lambda _, inputs, output: change(output))
            stack.enter_context(hook)
            for module in self.network.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            stack.enter_context(torch.no_grad())
            if HAS_ONEDNN:
                stack.enter_context(_OneDnnProducts())
            yield

    def _forward(self, ids: torch.Tensor, site: Site, edit: Edit, cache: list | None = None) -> Any:
        def per_token(values: torch.Tensor) -> torch.Tensor:  # some MLPs see a flattened batch
            return edit(values.reshape(*ids.shape, -1)).reshape(values.shape)

        if int(ids.max()) >= self.network.get_input_embeddings().weight.shape[0]:
            raise InputError(f"the tokenizer gives token {int(ids.max())}, which {self.name} does not have.")
        ids = ids.to(self.network.device)
        with self._editing(site, per_token):
            if cache is None:
                return self.network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            past, seen = cache or (None, 0)
            mask = ids.new_ones(len(ids), seen + ids.shape[1])
            found = self.network(input_ids=ids, attention_mask=mask, cache=past, use_cache=True)
        if getattr(found, "cache", None) is None:
            raise InputError(f"{self.name} keeps no keys and values, so fewbits cannot generate with it.")
        cache[:] = found.cache, mask.shape[1]
        return found

    def logits(self, ids: torch.Tensor, site: Site, edit: Edit, cache: list | None = None) -> torch.Tensor:
        if self.network.get_output_embeddings() is None:
            raise InputError("this model has no output head. Load it with AutoModelForCausalLM.")
        return self._forward(ids, site, edit, cache).logits.float()

    @torch.no_grad()
    def _written(self, neurons: torch.Tensor, layer: int) -> torch.Tensor:
        written = self._mlp_output(layer)(neurons.to(self.network.device, self.network.dtype))
        return written - written[0]
