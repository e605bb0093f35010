import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from support import TEXTS

import fewbits as fb

IMAGES = np.random.default_rng(0).integers(90, 110, (100, 4, 4)).cumsum(axis=2) // 2
MIXED = [(fb.Transformer(16, 1), TEXTS[0]), (fb.PixelCNN(8, 1), IMAGES)]
OTHERS = [(fb.RNN(width=16), TEXTS[0]), (fb.MADE((16,)), IMAGES % 2), (fb.NADE(16), IMAGES % 2)]
OTHERS += [(fb.TableModel(width=16), pd.DataFrame(IMAGES[:, 0]))]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fitted(model, X, **options):
    return clone(model).set_params(max_epochs=5, random_state=0, **options).fit(X)


@pytest.mark.parametrize(("model", "X"), MIXED)
def test_training_in_16_bits_keeps_float32_weights(model, X, monkeypatch):
    plain = fitted(model, X).score(X)
    monkeypatch.setattr("fewbits.training.devices.fast_float", lambda _: torch.bfloat16)
    monkeypatch.setattr("fewbits.density.pixels.pixelcnn.CPU_HAS_BFLOAT16", True)
    monkeypatch.setattr("fewbits.density.pixels.pixelcnn.MIN_BFLOAT16_WIDTH", 0)
    mixed = fitted(model, X)
    assert plain != mixed.score(X) == pytest.approx(plain, rel=0.02)
    assert all(weight.dtype == torch.float32 for weight in mixed.network.parameters())


@pytest.mark.parametrize("device", ["auto", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("model", "X"), MIXED + OTHERS)
def test_a_device_trains_alike_and_its_file_opens_on_the_cpu(model, X, device, tmp_path):
    other = fitted(model, X, device=device)
    other.save(tmp_path / "model")
    assert other.score(X) == pytest.approx(fitted(model, X).score(X), rel=0.05)
    assert fb.load(tmp_path / "model").score(X) == pytest.approx(other.score(X), rel=1e-3)
    assert len(other.sample(2)) == 2


@needs_gpu
def test_features_on_a_gpu(run, tiny_model, tmp_path):
    found = fb.features(tiny_model, TEXTS, tmp_path, n_components=200, k=6, context=32, device="auto")
    assert found.metrics["loss_recovered"] == pytest.approx(run.metrics["loss_recovered"], abs=0.03)
    assert found.steer("The", 0, 0).likelier == {}
