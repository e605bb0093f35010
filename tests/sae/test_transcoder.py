import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import planted

import fewbits as fb
from fewbits.sae.fitting import fit_together
from fewbits.sae.kinds import KINDS
from fewbits.sae.step import Trainer
from fewbits.sae.transcoder import fit_skip
from fewbits.training import loop
from fewbits.training.streams import StoredRows


def network(rows):
    """An MLP with few active neurons, beside a linear path."""
    rng = np.random.default_rng(1)
    hidden = np.maximum(rows @ ATOMS.T - 0.6, 0)
    linear = rng.standard_normal((rows.shape[1], 11))
    return np.float32(3 * hidden @ rng.standard_normal((len(ATOMS), 11)) + rows @ linear + 7)


ROWS, ATOMS = planted(6000)
X, X_TEST = np.split(np.float32(ROWS * 5 + 2), [5000])
Y, Y_TEST = np.split(network(ROWS), [5000])
LINEAR = LinearRegression().fit(X, Y)


def explained(predicted):
    return r2_score(Y_TEST, predicted, multioutput="variance_weighted")


def small(**options):
    return fb.Transcoder(**{"n_components": 96, "k": 4, "random_state": 0} | options)


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    return small(kind=request.param).fit(X, Y)


@parametrize_with_checks([small(n_components=6, k=1, max_epochs=3)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_features_explain_most_of_what_a_linear_map_cannot(fitted):
    score = explained(fitted.predict(X_TEST))
    assert 1 - score < 0.35 * (1 - explained(LINEAR.predict(X_TEST)))
    assert fitted.score(X_TEST, Y_TEST) == pytest.approx(score, abs=1e-4)
    assert fitted.metrics(X_TEST, Y_TEST)["l0"] == pytest.approx(4, rel=0.15)


def test_the_formula_the_module_the_file_and_the_device_agree(fitted, tmp_path):
    predicted = fitted.predict(X_TEST)
    formula = fitted.transform(X_TEST) @ fitted.components_ + fitted.decoder_bias_ + X_TEST @ fitted.skip_.T
    fitted.save(tmp_path / "model")
    loaded = fb.load(tmp_path / "model")
    weights = fitted.encoder_ / 2, fitted.encoder_bias_ / 2, fitted.components_ * 2, fitted.decoder_bias_, fitted.mean_
    threshold = None if fitted.threshold_ is None else fitted.threshold_ / 2
    adopted = fb.Transcoder.from_weights(*weights, threshold, fitted.skip_, kind=fitted.kind, k=4)
    for other in (
        formula,
        loaded.predict(X_TEST),
        adopted.predict(X_TEST),
        adopted.prepared().reconstruct(X_TEST)[1],
        fitted.to_torch()(torch.tensor(X_TEST)).detach(),
        loaded.set_params(device="cpu:0").prepared().predict(torch.tensor(X_TEST)).numpy(),
    ):
        np.testing.assert_allclose(other, predicted, atol=1e-3)
    assert explained(adopted.partial_fit(X, Y).predict(X_TEST)) == pytest.approx(explained(predicted), abs=0.01)


def test_the_skip_alone_is_least_squares_and_features_alone_need_none():
    linear = explained(LINEAR.predict(X_TEST))
    assert 1 - fit_skip(X, Y).metrics(X_TEST, Y_TEST)["fvu"] == pytest.approx(linear, abs=1e-3)
    assert small().untrained(X, Y).score(X_TEST, Y_TEST) == pytest.approx(linear, abs=0.01)
    plain = small(skip=False).fit(X, Y)
    assert plain.skip_ is None and explained(plain.predict(X_TEST)) > linear


def test_scales_do_not_matter_nor_do_huge_targets():
    plain, spiked = small().fit(X, Y), Y.copy()
    spiked[::200, 0] += 2000
    moved = small().fit(X * 1e-4, Y * 1e5)
    assert moved.score(X_TEST * 1e-4, Y_TEST * 1e5) == pytest.approx(plain.score(X_TEST, Y_TEST), abs=0.01)
    assert small().fit(X, spiked).score(X_TEST, Y_TEST) > plain.score(X_TEST, Y_TEST) - 0.02


def test_mismatched_targets_are_refused_and_change_nothing():
    model = small(max_epochs=1).fit(X, Y)
    before = model.predict(X_TEST)
    with pytest.raises(fb.InputError, match="X has 5,000 rows and Y has 10"):
        model.fit(X[:, :3], Y[:10])
    with pytest.raises(fb.InputError, match="Y has NaN in row 0"):
        model.fit(X, Y * np.nan)
    with pytest.raises(fb.InputError, match="predicts 11"):
        model.metrics(X, Y[:, :3])
    np.testing.assert_array_equal(model.predict(X_TEST), before)


class HalfTensors(StoredRows):
    def shuffled(self, seed, epoch):
        read = super().shuffled(seed, epoch)
        return lambda start, stop: tuple(torch.tensor(rows).half() for rows in read(start, stop))


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_a_stream_of_tensors_trains_like_arrays(device):
    x, y = np.float16(X), np.float16(Y)
    model = small(max_epochs=2, device=device)
    np.testing.assert_array_equal(clone(model).fit(HalfTensors(x, y)).skip_, model.fit(x, y).skip_)


def test_a_joint_fit_equals_lone_fits_and_resumes_on_another_device(tmp_path, monkeypatch):
    models = [small(max_epochs=2), fb.SparseAutoencoder(32, 3, max_epochs=2, random_state=0)]
    lone = [clone(models[0]).fit(X, Y), clone(models[1]).fit(X)]
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", np.inf)
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, batch, done: step(self, batch, done) if done < 0.9 else 1 / 0)
        fit_together(models, [(X, Y), X], tmp_path / "state")
    monkeypatch.setattr(Trainer, "step", lambda self, batch, done: step(self, batch, done) if done > 0.8 else 1 / 0)
    fit_together([model.set_params(device="cpu:0") for model in models], [(X, Y), X], tmp_path / "state")
    for model, alone in zip(models, lone):
        np.testing.assert_allclose(model.components_, alone.components_, atol=1e-4)
        assert model.history_[-1]["fvu"] == pytest.approx(alone.history_[-1]["fvu"], rel=1e-3)


def test_the_command_gives_the_model_of_the_class(tmp_path, command):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    options = "--components", 96, "-k", 4, "--seed", 0, "--max-epochs", 1, "--no-skip", "--out", tmp_path / "model"
    assert command("fit", "transcoder", tmp_path / "x.npy", tmp_path / "y.npy", *options)[0] == 0
    expected = small(max_epochs=1, skip=False).fit(X, Y)
    np.testing.assert_array_equal(fb.load(tmp_path / "model").predict(X_TEST), expected.predict(X_TEST))
