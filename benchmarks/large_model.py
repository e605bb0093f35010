"""The peak memory of `fewbits features --dtype bfloat16` on a Llama of a billion random weights."""

import argparse
import tempfile
from pathlib import Path

from harness import alone, header, peak_gib, row, timed


def write_model(folder, tokenizer):
    import torch
    import transformers as hf

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = hf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03) if weight.ndim == 2 else weight.fill_(1)
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return model.num_parameters()


def run_features(*arguments):
    from fewbits.cli import main

    return timed(lambda: main(["features", *map(str, arguments)]))[0], peak_gib()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to fewbits features.")
    parser.add_argument("text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        model, out, cache = (Path(temporary, name) for name in ("model", "run", "cache"))
        n_weights = alone(write_model, model, options.tokenizer)
        size = sum(file.stat().st_size for file in model.glob("*.safetensors")) / 2**30
        seconds, peak = alone(
            run_features, model, options.text, "--dtype", "bfloat16", "--out", out, "--cache", cache, *others
        )
    header("Weights", "File, GiB", "Peak, GiB", "Seconds")
    row(f"{n_weights:,}", f"{size:.2f}", f"{peak:.2f}", f"{seconds:.0f}")
