import pickle
from copy import copy

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import planted

import fewbits as fb
from fewbits.sae.kinds import KINDS
from fewbits.sae.step import Trainer
from fewbits.training import loop

ROWS, ATOMS = planted(6000)
TRAIN, TEST = ROWS[:5000], ROWS[5000:]


def small(**options):
    return fb.SparseAutoencoder(**{"n_components": 64, "k": 3, "random_state": 0} | options)


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    return small(kind=request.param).fit(TRAIN)


@parametrize_with_checks([small(n_components=6, k=1, max_epochs=3)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_planted_atoms_are_found_at_the_wanted_sparsity(fitted):
    # Equally common atoms are the worst case for Matryoshka: its first features are made to blend them.
    assert np.mean((ATOMS @ fitted.components_.T).max(axis=1) > 0.9) > (0.7 if fitted.kind == "matryoshka" else 0.9)
    assert fitted.metrics(TEST)["l0"] == pytest.approx(3, rel=0.1)
    np.testing.assert_allclose(np.linalg.norm(fitted.components_, axis=1), 1, atol=1e-5)


def test_the_module_and_the_formula_agree_with_transform(fitted):
    codes, module = fitted.transform(TEST), fitted.to_torch()
    assert isinstance(codes, sparse.csr_array)
    x = torch.tensor(TEST, requires_grad=True)
    np.testing.assert_allclose(module.encode(x).detach(), codes.toarray(), atol=1e-4)
    np.testing.assert_allclose(module(x[None])[0].detach(), fitted.inverse_transform(codes), atol=1e-4)
    module(x).sum().backward()
    assert x.grad.abs().sum() > 0
    error = np.sum((fitted.inverse_transform(codes) - TEST) ** 2) / np.sum((TEST - TEST.mean(0)) ** 2)
    assert fitted.score(TEST) == pytest.approx(1 - error, abs=1e-5)


def test_a_code_does_not_depend_on_other_rows(fitted):
    np.testing.assert_allclose(fitted.transform(TEST[:1]).toarray(), fitted.transform(TEST)[:1].toarray(), atol=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e3, 0), (1, 1e3), (1e-20, 0), (1e20, 0)])
def test_scale_and_mean_do_not_matter(fitted, scale, shift):
    moved = small(kind=fitted.kind).fit(TRAIN * scale + shift)
    assert moved.score(TEST * scale + shift) == pytest.approx(fitted.score(TEST), abs=0.03)


def test_huge_rows_neither_set_the_scale_nor_swamp_training(fitted):
    spiked = ROWS.copy()
    spiked[::100, 0] += 200
    sae = small(kind=fitted.kind).fit(spiked[:5000])
    metrics = sae.metrics(spiked[5000:])
    assert sae.scale_ == pytest.approx(fitted.scale_, rel=0.02)
    assert metrics["outlier_fraction"] == pytest.approx(0.01)
    assert metrics["fvu_without_outliers"] < fitted.metrics(TEST)["fvu"] + 0.07


def test_other_devices_train_alike(fitted):
    other = small(kind=fitted.kind, device="cpu:0").fit(TRAIN)
    assert other.score(TEST) == pytest.approx(fitted.score(TEST), abs=0.03)
    on_device = other.transform(TEST).toarray()
    np.testing.assert_allclose(other.set_params(device="cpu").transform(TEST).toarray(), on_device, atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_alike(fitted):
    assert small(kind=fitted.kind, device="cuda").fit(TRAIN).score(TEST) == pytest.approx(fitted.score(TEST), abs=0.03)


def test_alpha_fixes_the_penalty():
    weak, strong = (small(kind="relu", alpha=alpha).fit(TRAIN) for alpha in (0.01, 0.3))
    assert strong.alpha_ == pytest.approx(0.3)
    assert weak.metrics(TEST)["l0"] > 1.5 * strong.metrics(TEST)["l0"]


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_dead_features_and_zero_atoms_recover(device):
    sae = small(n_components=32, device=device).fit(TRAIN)
    sae.encoder_bias_[:10] = -1e3
    sae.components_[10:13] = 0
    assert sae.metrics(TEST)["dead_fraction"] > 0.3
    for batch in np.split(np.tile(TRAIN, (4, 1)), 100):
        sae.partial_fit(batch)
    assert sae.metrics(TEST)["dead_fraction"] < 0.05
    np.testing.assert_allclose(np.linalg.norm(sae.components_, axis=1), 1, atol=1e-5)


def test_a_short_run_still_learns():
    assert small(max_epochs=2).fit(TRAIN).score(TEST) > small().untrained(TRAIN).score(TEST) + 0.15


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [TRAIN[:1], TRAIN[:5], np.ones((20, 4)), np.zeros((20, 4)), TRAIN[:50, :1]])
def test_degenerate_data_gives_unit_atoms(rows, kind):
    sae = small(kind=kind, max_epochs=30).fit(rows)
    np.testing.assert_allclose(np.linalg.norm(sae.components_, axis=1), 1, atol=1e-5)
    assert np.isfinite(sae.inverse_transform(sae.transform(rows))).all()


@pytest.mark.parametrize(
    "change", [np.asfortranarray, lambda x: x.astype(np.float16), lambda x: torch.tensor(x).bfloat16()]
)
def test_other_layouts_and_types_train_in_float32(change):
    rows = (TRAIN * 8).round()
    expected = small(max_epochs=2).fit(rows).components_
    np.testing.assert_allclose(small(max_epochs=2).fit(change(rows)).components_, expected, atol=1e-4)


def test_threads_do_not_change_the_result(monkeypatch):
    rows = planted(3000, 64, 128)[0]
    atoms = []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        atoms.append(small(n_components=600, max_epochs=2).fit(rows).components_)
    np.testing.assert_array_equal(*atoms)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("last_step", [7, 20, 45])
def test_resuming_gives_the_same_weights(kind, last_step, tmp_path, monkeypatch):
    whole = small(kind=kind, max_epochs=3, n_components=300).fit(TRAIN)
    step, calls = Trainer.step, []

    def dying(self, *arguments):
        calls.append(step(self, *arguments))
        if len(calls) == last_step:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(Trainer, "step", dying)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", np.inf)
    sae = small(kind=kind, max_epochs=3, n_components=300)
    with pytest.raises(KeyboardInterrupt):
        sae.fit(TRAIN, checkpoint=tmp_path / "state")
    with pytest.raises(fb.InputError, match="other data or options"):
        sae.fit(TRAIN + 1, checkpoint=tmp_path / "state")
    sae.fit(TRAIN, checkpoint=tmp_path / "state")
    assert len(calls) == 61
    np.testing.assert_array_equal(sae.components_, whole.components_)
    np.testing.assert_array_equal(sae.encoder_bias_, whole.encoder_bias_)
    assert [h["fvu"] for h in sae.history_] == pytest.approx([h["fvu"] for h in whole.history_])


def test_partial_fit_continues_after_load_and_pickle(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = fb.load(tmp_path / "model")
    assert (loaded.transform(TEST) != fitted.transform(TEST)).nnz == 0
    copy = pickle.loads(pickle.dumps(loaded.partial_fit(TRAIN[:256])))
    for model in loaded, copy:
        model.partial_fit(TRAIN[256:512])
    np.testing.assert_array_equal(loaded.components_, copy.components_)
    assert not np.array_equal(loaded.components_, fitted.components_)
    assert loaded.score(TEST) == pytest.approx(fitted.score(TEST), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 65}, "only 64 features"),
        ({"k": 0}, "k must be"),
        ({"kind": "gated"}, "topk, relu"),
        ({"alpha": 1}, "no meaning"),
        ({"max_seconds": np.nan}, "max_seconds"),
        ({"device": "abacus"}, "abacus"),
        ({"n_components": 10**12}, "GiB of memory"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fb.InputError, match=message):
        small(**options).fit(TRAIN)


def test_nan_is_named_by_place():
    rows = TRAIN.copy()
    rows[17, 3:5] = np.nan
    with pytest.raises(fb.InputError, match=r"NaN in row 17, column 3 \(and 1 more\)"):
        small().fit(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_a_device_never_reads_a_value(kind, monkeypatch):
    """Tensors on the meta device have no values, so anything that would make the host wait for a GPU raises."""
    state = small(n_components=600, kind=kind).partial_fit(np.tile(TRAIN[:256], 3))._trainer.snapshot()
    monkeypatch.setattr("fewbits.sae.backends.torch.torch_device", torch.device)
    monkeypatch.setattr("fewbits.sae.backends.torch.fast_float", lambda _: torch.bfloat16)
    trainer = Trainer(KINDS[kind](3), state, "meta")
    for _ in range(5):  # one of them revives
        assert trainer.step((torch.empty(256, 3 * TRAIN.shape[1], dtype=torch.float16, device="meta"), None), 0.3)[
            "fvu"
        ].is_meta
    assert trainer.state.encoder.dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_slabs_of_a_wide_encoder_give_the_same_codes(fitted, device, monkeypatch):
    whole = fitted.transform(TEST).toarray()
    monkeypatch.setattr("fewbits.sae.backends.numba.SLAB_FEATURES", 14)
    monkeypatch.setattr("fewbits.sae.backends.torch.SLAB_SCORES", 14 * len(TEST))
    np.testing.assert_allclose(copy(fitted).set_params(device=device).transform(TEST).toarray(), whole, atol=1e-4)


def test_pursuit_on_the_same_atoms_is_closer(fitted):
    pursued = copy(fitted).set_params(coder="omp").metrics(TEST)
    assert pursued["l0"] <= 3 and pursued["fvu"] < fitted.metrics(TEST)["fvu"]


@pytest.mark.parametrize("change", [{"k": 8}, {"kind": "relu"}, {"kind": "jumprelu", "k": 6}])
def test_options_may_change_between_partial_fits(change):
    sae = small().partial_fit(TRAIN).set_params(**change)
    for batch in np.split(np.tile(TRAIN, (4, 1)), 80):
        sae.partial_fit(batch)
    assert sae.history_[-1]["l0"] == pytest.approx(sae.k, rel=0.3)
    atoms = sae.components_.copy()
    np.testing.assert_allclose(sae.set_params(learning_rate=1e-12).partial_fit(TEST).components_, atoms, atol=1e-6)
    with pytest.raises(fb.InputError, match="cannot change"):
        sae.set_params(n_components=80).partial_fit(TEST)


@pytest.mark.parametrize("kind", ["topk", "jumprelu"])
def test_the_prepared_coder_gives_next_to_the_exact_codes(kind):
    rows = np.float32(planted(3000, 64, 128)[0])
    sae = small(n_components=600, kind=kind, max_epochs=2).fit(rows)
    exact, coder = sae.transform(rows), sae.prepared()
    for block in rows, torch.tensor(rows):
        codes, rebuilt = coder.reconstruct(block)
        assert (abs(codes - exact) > 1e-4).nnz < 1e-3 * exact.nnz
        np.testing.assert_allclose(rebuilt, sae.inverse_transform(codes), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_changes_the_state_only_in_place(kind, device):
    trainer = fb.Transcoder(64, 3, kind, device=device).partial_fit(TRAIN, TRAIN[:, :5] ** 2)._trainer
    before = trainer.state.arrays()
    trainer.state.silence[:5] = 1e9
    for _ in range(8):
        trainer.step((TEST, TEST[:, :5] ** 2), 0.3)
    assert all(array is before[name] for name, array in trainer.state.arrays().items())
