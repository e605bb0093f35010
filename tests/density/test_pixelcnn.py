import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import log_softmax

import fewbits as fb
from fewbits.density.pixels import pixelcnn
from fewbits.density.pixels.pixelcnn import PixelNetwork
from fewbits.density.walk import walk


def smooth_images(n, shape, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.integers(40, 200, (n,) + (1,) * len(shape)) + rng.normal(0, 2, (n, *shape))).astype(np.uint8)


def shaken(shape, head, n_values, depth=3):
    """A model whose every weight matters."""
    X = np.random.default_rng(0).integers(n_values, size=(6, *shape))
    model = fb.PixelCNN(8, depth, head=head, n_values=n_values, max_epochs=1, random_state=0).fit(X)
    for weights in model.weights_.values():
        weights += np.random.default_rng(1).normal(0, 0.1, weights.shape)
    return model, X


@pytest.fixture(scope="module")
def fitted():
    return fb.PixelCNN(12, 1, batch_size=32, max_epochs=8, random_state=0).fit(smooth_images(1000, (6, 6)))


@pytest.mark.parametrize(
    ("shape", "head", "n_values"),
    [((9, 11), None, 2), ((6, 7, 3), "categorical", 5), ((7, 6, 3), "logistic", 256), ((5, 1), None, 256)],
)
def test_the_stepper_agrees_with_the_full_pass(shape, head, n_values):
    model, X = shaken(shape, head, n_values)
    rows, expected = X.reshape(6, -1).astype(np.int32), model.surprise(X).reshape(6, -1)

    def choose(place, logits):
        likely = expected[:, place] < 20
        found = -log_softmax(logits, axis=1)[np.arange(6), rows[:, place]]
        np.testing.assert_allclose(found[likely], expected[likely, place], rtol=1e-3, atol=1e-3)
        return rows[:, place].copy()

    walk(model.stepper(6), choose, model.order_)


def test_every_earlier_pixel_in_reach_is_seen_and_no_other():
    torch.manual_seed(0)
    image = torch.rand(1, 14, 21, 1, dtype=torch.float64, requires_grad=True)
    PixelNetwork((14, 21, 1), 8, 3, "categorical", 2).double().stacks(image)[0][0, 10, 10].sum().backward()
    assert np.array_equal(image.grad.flatten() != 0, np.arange(14 * 21) < 10 * 21 + 10)


def test_the_lstm_shows_a_pixel_all_the_rows_above_and_nothing_later():
    torch.manual_seed(0)
    stacks = PixelNetwork((14, 21, 1), 8, 1, "categorical", 2, lstm_width=8).double().stacks
    torch.nn.init.normal_(stacks.lstm.out.weight)
    image = torch.rand(1, 14, 21, 1, dtype=torch.float64, requires_grad=True)
    stacks(image)[0][0, 10, 10].sum().backward()
    is_seen = image.grad.flatten() != 0
    assert is_seen[: 10 * 21].all() and not is_seen[10 * 21 + 10 :].any()


def test_the_lstm_learns_what_is_beyond_the_convolutions_reach():
    images = np.zeros((600, 2, 16), np.uint8)
    images[:, 0, :3] = images[:, 1, -3:] = np.random.default_rng(0).integers(2, size=(600, 3))
    options = {"batch_size": 16, "learning_rate": 0.05, "max_epochs": 8, "random_state": 0}
    models = [fb.PixelCNN(8, 1, lstm_width=units, **options).fit(images) for units in (32, 0)]
    with_lstm, without = (-model.score(images) / np.log(2) for model in models)
    assert 2.9 < with_lstm < 5.5 and without > 5.9  # three random bits, which are then repeated


@pytest.mark.parametrize("head", ["categorical", "logistic"])
def test_green_sees_red_and_blue_sees_both(head):
    model, X = shaken((1, 1, 3), head, 4)
    changed = [
        np.abs(model.surprise((X + np.eye(3, dtype=int)[c]) % 4) - model.surprise(X)).max(axis=0) for c in range(3)
    ]
    assert np.array_equal(np.reshape(changed, (3, 3)) > 1e-6, np.triu(np.ones((3, 3))))


def test_the_edge_bins_take_the_tails():
    model, _ = shaken((1, 1), "logistic", 256)
    probabilities = np.exp(model.score_samples(np.arange(256).reshape(-1, 1, 1)))
    assert probabilities.sum() == pytest.approx(1, abs=1e-5) and probabilities[0] > 5 * probabilities[1]


def test_a_short_run_is_narrower_and_its_file_says_so(tmp_path):
    X = smooth_images(20, (3, 3))
    models = [fb.PixelCNN(depth=1, max_seconds=seconds, max_epochs=1).fit(X) for seconds in (5, 30, 3600)]
    assert [model.width_ for model in models] == [16, 24, 48]
    binary = fb.PixelCNN(depth=1, max_seconds=900, max_epochs=1).fit(X > 100)
    assert (binary.width_, binary.lstm_width_, models[0].lstm_width_) == (32, 128, 0)
    models[1].save(tmp_path / "m.safetensors")
    np.testing.assert_array_equal(fb.load(tmp_path / "m.safetensors").score_samples(X), models[1].score_samples(X))


def test_bfloat16_is_close_to_float32_and_only_for_training(monkeypatch):
    torch.manual_seed(0)
    network = PixelNetwork((4, 4, 3), 24, 2, "logistic", 256, n_classes=2, lstm_width=8)
    torch.nn.init.normal_(network.head.out.weight, std=0.02)
    batch = torch.tensor(smooth_images(2, (4, 4, 3))).flatten(1).long(), torch.arange(2)
    exact = network.eval()(*batch)
    monkeypatch.setattr(pixelcnn, "CPU_HAS_BFLOAT16", True)
    assert torch.equal(network(*batch), exact)
    rounded = network.train()(*batch)
    assert not torch.equal(rounded, exact) and torch.allclose(rounded.mean(), exact.mean(), rtol=0.01)


def test_it_learns_and_completes(fitted):
    X = smooth_images(100, (6, 6), seed=1)
    assert fitted.bits_per_dimension(X) < 4 and fitted.surprise(X).shape == X.shape
    hidden = np.where(np.arange(6)[:, None] < 3, X, np.nan)
    completed = fitted.complete(hidden, 0)
    assert np.array_equal(completed[:, :3], X[:, :3]) and np.median(np.abs(completed[:, 3:] - X[:, 3:])) < 6


def test_noise_is_flagged_and_purified(fitted):
    clean = smooth_images(400, (6, 6), seed=2)
    attacked = (clean + np.random.default_rng(0).choice([-10, 10], clean.shape)).astype(np.uint8)
    defence = fb.PixelDefend(fitted).fit(smooth_images(1000, (6, 6), seed=3))
    assert defence.flag(attacked).mean() > 0.95 and defence.flag(clean).mean() < 0.1 and len(fitted.calibration_) == 100
    purified = defence.purify(attacked, epsilon=12)
    assert purified.dtype == np.uint8 and np.abs(purified.astype(int) - attacked).max() <= 12
    assert np.array_equal(defence.purify(attacked, 0), attacked) and fitted.score(purified) > fitted.score(attacked)
    for place in 0, 7, 35:  # the likeliest within reach, given the pixels that were already purified
        options = np.tile(purified[0].ravel(), (25, 1))
        options[:, place] = attacked[0].flat[place] + np.arange(-12, 13)
        costs = fitted.surprise(options)[:, place]
        assert fitted.surprise(purified[:1]).flat[place] == pytest.approx(costs.min(), abs=1e-4)


def test_excess_is_the_surprise_beyond_the_entropy():
    images = np.random.default_rng(0).integers(3, size=(100, 1, 2))
    model = fb.PixelCNN(8, 1, max_epochs=3, random_state=0).fit(images)
    first = model.surprise(np.array([[[value, 0]] for value in range(3)]))[:, 0, 0]
    second = model.surprise(np.array([[[1, value]] for value in range(3)]))[:, 0, 1]
    expected = first[1] + second[2] - sum(np.exp(-costs) @ costs for costs in (first, second))
    assert fb.PixelDefend(model).excess([[[1, 2]]]) == pytest.approx([expected], abs=1e-4)


def test_the_commands_on_a_folder(command, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(images := smooth_images(30, (4, 5, 3))):
        Image.fromarray(image).save(tmp_path / "photos" / f"{number:02}.png")
    model, photos = tmp_path / "m.safetensors", tmp_path / "photos"
    assert command("fit", "pixelcnn", photos, "--width", 8, "--depth", 1, "--max-epochs", 2, "--out", model)[0] == 0
    assert command("defend", model, photos, "--epsilon", 3, "--out", tmp_path / "d.npz")[0] == 0
    assert np.array_equal(np.load(tmp_path / "d.npz")["purified"], fb.PixelDefend(fb.load(model)).purify(images, 3))
    assert command("report", model, photos, "--out", tmp_path / "r")[0] == 0
    Image.fromarray(images[0, :3]).save(photos / "odd.png")
    assert "odd.png differs" in command("score", model, photos, "--out", tmp_path / "s.csv")[2]


def test_the_default_epsilon_suits_the_levels_and_a_level_out_of_reach_is_named(caplog):
    images = np.random.default_rng(0).integers(17, size=(1000, 2, 2))
    defence = fb.PixelDefend(fb.PixelCNN(8, 1, max_epochs=1).fit(images))
    moves, flagged = np.abs(defence.purify(images) - images), defence.flag(images)
    assert moves[~flagged].max() == 2 and moves[flagged].max() == 4
    assert not defence.flag(images, level=0.01).any() and "nothing can be flagged at 0.01" in caplog.text
    with pytest.raises(fb.InputError, match="Give an epsilon"):
        fb.PixelDefend(fb.FVSBN(max_epochs=1).fit(images % 2)).purify(images % 2)


def test_black_and_white_files_are_learned_as_bits_are(tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(20, 2, 2, 3))
    of_bits, of_bytes = (
        fb.PixelCNN(8, 1, max_epochs=2, random_state=0).fit(X, X_valid=X[:1]) for X in (bits, 255 * bits)
    )
    of_bytes.save(tmp_path / "m.safetensors")
    model = fb.load(tmp_path / "m.safetensors")
    np.testing.assert_allclose(model.surprise(255 * bits), of_bits.surprise(bits), atol=1e-3)
    assert np.array_equal(model.sample(5, random_state=0), 255 * of_bits.sample(5, random_state=0))
    images = np.zeros((256, 2, 2, 3), int)
    images[:, 0, 0, 1] = np.arange(256)
    probabilities = np.exp(-model.surprise(images)[:, 0, 0, 1])
    assert probabilities.min() > 0 and probabilities.sum() == pytest.approx(1, abs=1e-5)


def test_purifying_takes_p_values_that_are_at_hand(fitted):
    images, defence = smooth_images(2, (6, 6)), fb.PixelDefend(fitted)
    images[:, 3, 3] = 255
    expected = [defence.purify(images, epsilon)[number] for number, epsilon in enumerate((32, 64))]
    assert np.array_equal(defence.purify(images, p_values=[0.5, 0.01]), expected)
