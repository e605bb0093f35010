"""The main job on a GPU, from the cache and streamed: the seconds of the whole, and of its training.

Without --model it takes a GPT-2 of random weights, and without --data the source of Python's standard library.
"""

import argparse
import sysconfig
import tempfile
from pathlib import Path

from harness import alone, header, row, timed


def library_source(folder):
    folder.mkdir()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        (folder / f"{path.stem}.txt").write_bytes(path.read_bytes())
    return folder


def random_model(folder, data):
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    learned = ByteLevelBPETokenizer()
    learned.train([str(path) for path in Path(data).rglob("*.txt")], 16_384, 2, False, ["<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learned._tokenizer, bos_token="<|end|>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16_384, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def job(model, data, options):
    import torch

    import fewbits as fb

    features = fb.features  # imports its libraries, before the clock starts
    with tempfile.TemporaryDirectory() as folder:
        options |= {"cache": Path(folder, "cache"), "random_state": 0, "verbose": False}
        seconds, run = timed(lambda: features(model, data, Path(folder, "run"), **options))
        history, metrics = run.dictionary.history_, run.metrics
    trained = f"{run.dictionary.trained_on_['rows']:,} × {len(history)}"
    times = f"{seconds:.1f}", f"{history[-1]['seconds']:.1f}"
    return trained, *times, f"{metrics['fvu']:.3f}", f"{torch.cuda.max_memory_allocated() / 2**30:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--data", help="a folder of .txt files")
    parser.add_argument("--layer", type=int)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    shared = {"layer": arguments.layer, "device": arguments.device}
    with tempfile.TemporaryDirectory() as folder:
        data = arguments.data or library_source(Path(folder, "text"))
        model = arguments.model or alone(random_model, Path(folder, "model"), data)
        header("features", "tokens × epochs", "whole, s", "training, s", "FVU", "peak, GiB")
        row("with defaults", *alone(job, model, data, shared))
        row("--stream --max-epochs 1", *alone(job, model, data, shared | {"stream": True, "max_epochs": 1}))
