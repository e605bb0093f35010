"""Small data and models, made on the spot."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np

AWKWARD = "</script><script>window.hacked=1</script> {{x}} <img src=x onerror=window.hacked=1> 한국어 문장\n<|end|>\n"
TEXTS = [topics[name][:1500] for name in sorted(topics)[:40]] + [f"{n} {AWKWARD * 3}" for n in range(20)]


def planted(n_rows=4000, dim=24, n_atoms=48, k=3, seed=0, noise=0.01):
    """Rows that are positive mixtures of k unit atoms, and those atoms."""
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((n_atoms, dim))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    chosen = np.argsort(rng.random((n_rows, n_atoms)))[:, :k]
    rows = np.einsum("nk,nkd->nd", rng.uniform(0.5, 1.5, (n_rows, k)), atoms[chosen])
    return (rows + noise * rng.standard_normal(rows.shape)).astype(np.float32), atoms


@cache
def tiny_tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    learned = ByteLevelBPETokenizer()
    learned.train_from_iterator(TEXTS[:40], vocab_size=480, special_tokens=["<|end|>"], show_progress=False)
    learned.add_tokens(["</script>", "{{x}}", "<img src=x onerror=window.hacked=1>"])
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|end|>")
    return PreTrainedTokenizerFast(tokenizer_object=learned._tokenizer, padding_side="left", **special)


def tiny_language_model(family, trained=False):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}
    grouped = sizes | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    config = {
        "gpt2": lambda: hf.GPT2Config(n_inner=48, **sizes),
        "neox": lambda: hf.GPTNeoXConfig(intermediate_size=48, **sizes),
        "llama": lambda: hf.LlamaConfig(intermediate_size=48, **sizes),
        "opt": lambda: hf.OPTConfig(ffn_dim=48, word_embed_proj_dim=32, **sizes),
        "qwen": lambda: hf.Qwen3Config(**grouped),
        "gemma": lambda: hf.Gemma2Config(final_logit_softcapping=0.2, **grouped),
        "olmo": lambda: hf.Olmo2Config(**grouped),
        "mamba": lambda: hf.MambaConfig(**sizes),
        "bloom": lambda: hf.BloomConfig(vocab_size=512, hidden_size=32, n_layer=3, n_head=2),
    }[family]()
    model = hf.AutoModelForCausalLM.from_config(config)
    if trained:
        ids = torch.tensor(tiny_tokenizer()("".join(TEXTS))["input_ids"]).unfold(0, 32, 32)
        optimiser = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(120):
            batch = ids[torch.randint(len(ids), (16,))]
            optimiser.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimiser.step()
    return model.eval()


def random_transcoders(kind="topk", skip=True, width=32, n_layers=3):
    """One for each layer of a tiny language model, with 40 features."""
    import fewbits as fb

    rng, layers = np.random.default_rng(0), []
    for _ in range(n_layers):
        weights = [rng.normal(0, 0.2, shape) for shape in ((40, width), 40, (40, width), width, width)]
        threshold = None if kind in ("topk", "relu") else rng.random(40)
        skip_weight = rng.normal(0, 0.1, (width, width)) if skip else None
        layers.append(fb.Transcoder.from_weights(*weights, threshold, skip_weight, kind=kind, k=4))
    return layers
