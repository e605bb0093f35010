"""Which module of a Hugging Face block stands for each site, and how an edit is attached to it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fewbits.lm.models.protocol import Edit
from fewbits.lm.models.sites import SiteName

MLP_OUTPUTS = {"down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"}
MLPS = "mlp", "feed_forward", "ffn", "block_sparse_moe"
ATTENTIONS = "self_attn", "attention", "attn", "self_attention"
MLP_NORMS = "post_feedforward_layernorm", "post_mlp_layernorm"


class HookPoint(NamedTuple):
    module: nn.Module
    is_input: bool


def _child(block: nn.Module, *names: str) -> nn.Module | None:
    children = dict(block.named_children())
    return next((children[name] for name in names if name in children), None)


def _down_projection(block: nn.Module) -> nn.Module | None:
    modules = dict(block.named_modules())
    matches = [module for name, module in modules.items() if name.split(".")[-1] in MLP_OUTPUTS and "att" not in name]
    return matches[0] if len(matches) == 1 and not any("expert" in name for name in modules) else None


def hook_point(block: nn.Module, name: SiteName) -> HookPoint | None:
    # post_attention_layernorm comes before the MLP, except in a block that has a norm after its MLP too.
    sandwiched = ["post_attention_layernorm"] if _child(block, *MLP_NORMS) else []
    module = {
        "embedding": lambda: block,
        "attention": lambda: _child(block, "post_self_attn_layernorm", *sandwiched, *ATTENTIONS),
        "mlp_in": lambda: _child(block, *MLPS, "fc1"),
        "mlp": lambda: _down_projection(block),
        "mlp_out": lambda: _child(block, *MLP_NORMS, *MLPS, "fc2"),
        "residual": lambda: block,
    }[name]()
    return None if module is None else HookPoint(module, name in ("embedding", "mlp_in", "mlp"))


def attach(point: HookPoint, edit: Edit, shape: tuple[int, ...]) -> RemovableHandle:
    """`edit` sees float32 values of shape (*shape, width), however the module lays them out."""

    def change(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)([change(value[0]), *value[1:]])
        if value.ndim == 4 and value.shape[1:3] == shape:  # several streams, as in Gemma 3n
            return change(value.movedim(0, 2).flatten(2)).unflatten(2, (len(value), -1)).movedim(2, 0)
        per_token = value if value.shape[:-1] == shape else value.reshape(*shape, -1)  # some MLPs see a flat batch
        edited = edit(per_token.float()).to(value)
        return edited if edited.shape == value.shape else edited.reshape(value.shape)

    if point.is_input:
        return point.module.register_forward_pre_hook(lambda _, inputs: change(inputs))
    return point.module.register_forward_hook(lambda _, inputs, output: change(output))


@contextmanager
def replaced(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """Its hooks still run."""
    earlier = vars(module).get("forward")  # accelerate and the like put theirs there
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier:
            vars(module)["forward"] = earlier


def skipped(block: nn.Module, n_outputs: int | None) -> AbstractContextManager[None]:
    """The block passes its input on. `n_outputs` is the length of the tuple that it returns, if it returns one."""

    def passing(stream: Tensor, *_: object, **__: object) -> object:
        return stream if n_outputs is None else (stream, *[None] * (n_outputs - 1))

    return replaced(block, passing)
