"""Whole fits with the Triton back end. Under the interpreter they are tiny; the rest need a GPU."""

from copy import deepcopy
from unittest.mock import Mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import fewbits as fb
from fewbits.sae.backends import triton_select, triton_sparse
from fewbits.sae.backends.protocol import Codes
from fewbits.sae.backends.torch import TorchPrimitives
from fewbits.sae.backends.triton_check import CheckedPrimitives
from fewbits.sae.kinds import KINDS
from fewbits.sae.step import Trainer
from fewbits.training.replay import Replayed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.usefixtures("cuda_graphs")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def planted(n_rows, width, n_atoms):
    """Sparse mixtures, and targets of another width that depend on the same atoms."""
    generator = np.random.default_rng(0)
    codes = generator.exponential(size=(n_rows, n_atoms)) * (generator.random((n_rows, n_atoms)) < 5 / n_atoms)
    return [np.float32(codes @ generator.standard_normal((n_atoms, size))) for size in (width, width // 2 + 3)]


def fitted(kind, transcoder, X, Y, n_features, k, **options):
    options = {"device": DEVICE, "random_state": 0} | options
    if transcoder:
        return fb.Transcoder(n_features, k, kind, **options).fit(X, Y)
    return fb.SparseAutoencoder(n_features, k, kind, **options).fit(X)


class StablePrimitives(TorchPrimitives):
    """PyTorch's topk breaks ties as it likes, and in 16 bits they are common."""

    def candidates(self, x, encoder, bias, limit=None, room=None):
        if not limit:
            return super().candidates(x, encoder, bias, limit, room)
        scores = torch.addmm(bias.bfloat16(), x.bfloat16(), encoder.bfloat16().T)
        indices = scores.argsort(descending=True, stable=True)[:, :limit]
        values = torch.addmm(bias, x, encoder.T).gather(1, indices).relu()
        return Codes(self._count(len(x) + 1) * indices.shape[1], indices.flatten(), values.flatten())


def adam_rounding_to_nearest(
    layout, rows, weights, source, matrix, moments, rates, unit, rounded, adam=triton_sparse.adam
):
    """As a GPU does. The interpreter cuts the last bits off."""
    adam(layout, rows, weights, source, matrix, moments, rates, unit, rounded)
    if rounded is not None:
        rounded.copy_(torch.where(rates[:, None] > 0, matrix.bfloat16(), rounded))


def use(monkeypatch, backend):
    def primitives_for(*_, **__):
        ops = backend(DEVICE, exact=False)
        ops.score_type = torch.bfloat16
        return ops

    monkeypatch.setattr("fewbits.sae.step.primitives_for", primitives_for)


@pytest.mark.parametrize(("kind", "transcoder"), [*((kind, False) for kind in KINDS), ("topk", True)])
def test_steps_equal_those_of_the_pytorch_back_end(kind, transcoder, monkeypatch):
    X, Y = planted(44, 5, 8)
    first, *later = [(X[rows], Y[rows])[: 1 + transcoder] for rows in np.split(np.arange(44), [28, 32, 36, 40])]
    start = (fb.Transcoder if transcoder else fb.SparseAutoencoder)(7, 2, kind, random_state=0).partial_fit(*first)
    for name in "REVIVAL_STEPS", "SKIP_STEPS":  # so that each part is run, recorded, and replayed twice
        monkeypatch.setattr(f"fewbits.sae.step.{name}", 1)
    if DEVICE == "cpu":
        monkeypatch.setattr(triton_sparse, "adam", adam_rounding_to_nearest)
    weights = []
    for backend in CheckedPrimitives, StablePrimitives:
        use(monkeypatch, backend)
        model = deepcopy(start)  # its trainer is built anew, with this back end
        assert type(model._trainer.ops) is backend
        for batch in later:
            model._trainer.state.encoder_bias[0], model._trainer.state.silence[0] = -100, 1e6  # it dies in every step
            model.partial_fit(*batch)
            if backend is CheckedPrimitives:
                assert torch.equal(model._trainer.ops._rounded.copy, model._trainer.state.encoder.bfloat16())
        assert model.encoder_bias_[0] > -50
        weights.append(np.c_[model.encoder_, model.components_, model.encoder_bias_])
    np.testing.assert_allclose(*weights, atol=1e-4)


def first_features(scores, out):
    out.copy_(torch.arange(out.shape[1]))


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (triton_select, "largest_in_rows", first_features),
        (triton_sparse, "decode", lambda *_: None),
        (triton_sparse, "sampled_product", lambda layout, rows, *_: rows * np.nan),
        (triton_sparse, "feature_sums", lambda layout, _: layout.starts[1:].float()),
        (triton_sparse, "adam", lambda *_: None),
    ],
)
def test_a_wrong_kernel_is_caught_on_the_first_batch(module, name, wrong, monkeypatch):
    use(monkeypatch, CheckedPrimitives)
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(fb.InputError, match="FEWBITS_TRITON=0"):
        fitted("topk", False, *planted(4, 10, 8), 5, 2, max_epochs=1)


def test_a_step_that_cannot_be_recorded_names_the_way_out():
    replayed = Replayed(Mock(side_effect=[1, RuntimeError("not permitted when capturing")]), torch.device(DEVICE, 0))
    assert replayed(torch.zeros(2, device=DEVICE)) == 1
    with pytest.raises(fb.InputError, match=r"not permitted.*FEWBITS_TRITON=0"):
        replayed(torch.zeros(2, device=DEVICE))


@pytest.fixture(scope="module")
def rows():
    return planted(40_001, 96, 400)  # so that batches have two sizes


@needs_gpu
@pytest.mark.parametrize("transcoder", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_fit_repeats_exactly_and_is_as_good_as_the_cpus(kind, transcoder, rows, monkeypatch):
    def fit(**options):
        return fitted(kind, transcoder, *rows, 1000, 8, max_epochs=6, batch_size=1024, **options)

    replayed, again, on_cpu = fit(), fit(), fit(device="cpu")
    monkeypatch.setattr(Replayed, "__call__", lambda self, *arguments: self.function(*arguments))
    for other in again, fit():
        np.testing.assert_array_equal(other.encoder_, replayed.encoder_)
        np.testing.assert_array_equal(other.components_, replayed.components_)
    actual, expected = (model.metrics(*rows[: 1 + transcoder]) for model in (replayed, on_cpu))
    assert actual["fvu"] == pytest.approx(expected["fvu"], rel=0.1, abs=0.005)
    assert actual["l0"] == pytest.approx(expected["l0"], rel=0.1)


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "n_features", "alpha"),
    [("relu", 1000, 1.0), ("jumprelu", 1000, 1.0), ("topk", 50, None), ("batchtopk", 50, None)],
)
def test_a_fixed_penalty_or_a_small_dictionary_is_as_good_as_the_cpus(kind, n_features, alpha, rows):
    options = {"alpha": alpha, "max_epochs": 4, "batch_size": 1024}
    models = [fitted(kind, False, *rows, n_features, 8, device=device, **options) for device in ("cuda", "cpu")]
    actual, expected = (model.metrics(rows[0])["fvu"] for model in models)
    assert actual == pytest.approx(expected, rel=0.1, abs=0.005)


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_neither_waits_for_the_gpu_nor_launches_kernels_one_by_one(kind, rows, monkeypatch):
    step, decode = Trainer.step, Mock(wraps=triton_sparse.decode)
    launches = []

    def watched(trainer, *arguments):
        if trainer.n_steps < 40:
            return step(trainer, *arguments)
        launches.append(decode.call_count)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(trainer, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(triton_sparse, "decode", decode)
    monkeypatch.setattr(Trainer, "step", watched)
    fitted(kind, True, rows[0][:40_000], rows[1][:40_000], 1000, 8, max_epochs=2, batch_size=1000)
    assert len(launches) == 40
    assert launches[0] == launches[-1]


@needs_gpu
def test_a_full_gpu_gives_one_line_that_names_what_to_lower(rows, command, tmp_path):
    np.save(tmp_path / "x.npy", rows[0])
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        with pytest.raises(fb.InputError, match=r"ran out of memory.*n_components"):
            fitted("topk", False, *rows, 100_000, 8)
        options = "--components", 100_000, "--device", "cuda", "--out", tmp_path / "model.safetensors", "--quiet"
        status, _, errors = command("fit", "sae", tmp_path / "x.npy", *options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (status, errors.count("\n")) == (1, 1)
    assert "ran out of memory" in errors
