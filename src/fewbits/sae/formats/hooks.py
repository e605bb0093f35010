"""Other tools' names for the places in a model. A place that is none of our sites is kept as `hook`."""

import re

from fewbits.sae.formats.names import has_norm_after_branches, has_rms_norm

Origin = dict[str, str | int | bool]  # what a file says of its dictionary: layer, site or hook, model, context, from

# TransformerLens's hooks in a block. The first of each site is the one that we write.
HOOKS = {
    "residual": ("hook_resid_post", "hook_out"),
    "mlp": ("mlp.hook_post",),
    "attention": ("hook_attn_out",),
    "mlp_out": ("hook_mlp_out",),
}
MODULE_HOOKS = {"attention": "attn.hook_out", "mlp_out": "mlp.hook_out"}  # before a norm that follows the module
MLP_INPUT, BEFORE_GAIN = "mlp.hook_in", "ln2.hook_normalized"
MODULE_SITES = {"": "residual", "mlp": "mlp_out"} | dict.fromkeys(("attn", "self_attn", "attention"), "attention")


def at_module_output(layer: int, site: str, model: str | None) -> Origin:
    """A module's own output, which is our site unless the model norms it afterwards."""
    if site in MODULE_HOOKS and has_norm_after_branches(model):
        return {"layer": layer, "hook": f"blocks.{layer}.{MODULE_HOOKS[site]}"}
    return {"layer": layer, "site": site}


def at_hook(hook: str | None, model: str | None) -> Origin:
    """The place of a hook of TransformerLens, or of the output of a Hugging Face module."""
    if not hook:
        return {}
    if module := re.fullmatch(r"(?:\w+\.)*(?:layers|h)\.(\d+)\.?(.*)", hook):
        layer, site = int(module[1]), MODULE_SITES.get(module[2])
        return at_module_output(layer, site, model) if site else {"layer": layer, "hook": hook}
    if not (block := re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)):
        return {"hook": hook}
    layer, name = int(block[1]), block[2]
    if name in ("hook_resid_pre", "hook_in"):
        return {"layer": layer - 1, "site": "residual"} if layer else {"hook": hook}
    for site, names in HOOKS.items():
        if name in names:
            return {"layer": layer, "site": site}
        if name == MODULE_HOOKS.get(site):
            return at_module_output(layer, site, model)
    return {"layer": layer, "hook": hook}


def between_hooks(reads: str | None, writes: str | None, model: str | None) -> Origin:
    """The place of a transcoder. One that reads an RMS norm's output without its gain has `before_gain`."""
    if not reads or not writes:
        return {}
    target = at_hook(writes, model)
    if target.get("site") == "mlp_out":
        if reads == f"blocks.{target['layer']}.{MLP_INPUT}":
            return target | {"site": "transcoder"}
        if reads == f"blocks.{target['layer']}.{BEFORE_GAIN}" and has_rms_norm(model):
            return target | {"site": "transcoder", "before_gain": True}
    target.pop("site", None)
    return target | {"hook": f"{reads} to {writes}"}


def hooks_of(origin: Origin) -> tuple[str | None, str | None]:
    """The inverse of `at_hook` and `between_hooks`: the hook that is read, and the one that a transcoder writes."""
    if "hook" in origin:
        reads, _, writes = str(origin["hook"]).partition(" to ")
        return reads, writes or None
    if "site" not in origin or "layer" not in origin:
        return None, None
    block = f"blocks.{origin['layer']}."
    if origin["site"] == "transcoder":
        return block + (BEFORE_GAIN if origin.get("before_gain") else MLP_INPUT), block + HOOKS["mlp_out"][0]
    return block + HOOKS[str(origin["site"])][0], None
