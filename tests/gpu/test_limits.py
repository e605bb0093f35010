"""What can be shown of a GPU's limits without one."""

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.sae.step import Trainer
from fewbits.training import devices, loop

ROWS = np.random.default_rng(0).standard_normal((600, 8), np.float32)


def test_running_out_of_memory_in_training_is_one_line(command, monkeypatch, tmp_path):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")

    monkeypatch.setattr(Trainer, "step", step)
    np.save(tmp_path / "x.npy", ROWS)
    options = "--components", 40, "--out", tmp_path / "model.safetensors", "--quiet"
    status, _, errors = command("fit", "sae", tmp_path / "x.npy", *options)
    assert (status, errors.count("\n")) == (1, 1)
    assert "ran out of memory while training. Lower batch_size" in errors
    assert not (tmp_path / "model.safetensors").exists()


def test_a_rank_takes_its_own_gpu(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch, "zeros", lambda *_, device: torch.ones(1))
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert devices.torch_device("cuda") == torch.device("cuda", 2)
    assert current == [2]
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(fb.InputError, match="nproc-per-node"):
        devices.torch_device("cuda")


def test_a_resumed_run_keeps_its_batches_where_another_size_is_the_default(monkeypatch, tmp_path):
    def fit(**options):
        return fb.SparseAutoencoder(40, 2, max_epochs=3, random_state=0).fit(ROWS, **options)

    unbroken, step = fit(), Trainer.step

    def interrupted(trainer, *arguments):
        if trainer.n_steps == 4:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "step", interrupted)
        fit(checkpoint=tmp_path / "checkpoint")
    monkeypatch.setattr(fb.SparseAutoencoder, "_default_batch_size", lambda *_: 600)
    np.testing.assert_array_equal(fit(checkpoint=tmp_path / "checkpoint").components_, unbroken.components_)
