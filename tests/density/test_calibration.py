import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fewbits as fb
from fewbits.density.calibration import halved_sizes, hash_rows, held_out_sizes, split_by_hash
from fewbits.density.heads import log_logistic_bin
from fewbits.density.sequences.held_out import split_long_texts


@given(st.integers(0, 2**31 - 1), st.integers(1, 300), st.integers(1, 9))
def test_a_split_has_every_row_once_whatever_their_order_and_type(seed, n_rows, width):
    rng = np.random.default_rng(seed)
    rows = rng.integers(2, size=(n_rows, width), dtype=np.uint8)
    shuffled = rng.permutation(rows).astype(float)
    sizes = held_out_sizes(n_rows)
    split, other = (split_by_hash(hash_rows(X), seed, *sizes) for X in (rows, shuffled))
    assert sorted([*split.train, *split.valid, *split.calibration]) == list(range(n_rows))
    assert (len(split.valid), len(split.calibration)) == sizes and len(split.train) >= n_rows / 2
    assert sorted(rows[split.calibration].tolist()) == sorted(shuffled[other.calibration].tolist())


def test_each_row_is_held_out_equally_often_even_among_copies():
    hashes = hash_rows(np.repeat([[0, 0], [0, 1], [1, 0]], [30, 9, 1], axis=0))
    chosen = np.concatenate([split_by_hash(hashes, seed, 4, 10).calibration for seed in range(1000)])
    assert stats.chisquare(np.bincount(chosen, minlength=40)).pvalue > 1e-3


def test_added_rows_move_few_others():
    hashes = hash_rows(np.random.default_rng(0).integers(2, size=(1010, 40)))
    before, after = (split_by_hash(hashes[:n], 0, *held_out_sizes(n)) for n in (1000, 1010))
    assert len(np.intersect1d(before.train, np.r_[after.valid, after.calibration])) <= 2


def test_calibration_gets_enough_rows_when_they_can_be_spared():
    assert [held_out_sizes(n) for n in (30, 50, 1000, 10**6)] == [(3, 3), (5, 20), (100, 100), (5000, 5000)]
    assert [halved_sizes(n) for n in (1, 25, 101)] == [(1, 0), (5, 20), (51, 50)]


@given(st.floats(-25, 0), st.floats(-18, 3), st.sampled_from([1, -1]))
def test_a_logistic_bin_matches_scipy(centre, log_width, side):
    lower, upper = stats.logistic.cdf(centre + np.array([-0.5, 0.5]) * np.exp(log_width))
    bin_ = torch.tensor(side * centre), torch.tensor(log_width)
    assert float(log_logistic_bin(*bin_)) == pytest.approx(np.log(upper - lower), abs=1e-4)
    tail = log_logistic_bin(*bin_, has_lower=side < 0, has_upper=side > 0)
    assert float(tail) == pytest.approx(np.log(upper), abs=1e-4)


def walks(n, length, seed):
    """Sequences that mostly count round 0, 1, 2."""
    return list(np.random.default_rng(seed).choice(3, (n, length), p=[0.1, 0.8, 0.1]).cumsum(axis=1) % 3)


def small_rnn(**options):
    return fb.RNN("gru", 8, context=8, batch_size=256, max_epochs=1, random_state=0).set_params(**options)


@pytest.mark.parametrize(
    ("n", "length", "epochs"), [(200, 2100, 1), (300, 12, 30), (19, 3000, 2), (20, 3000, 2), (25, 900, 4), (1, 900, 60)]
)
def test_the_calibration_that_fit_ships_can_flag_and_holds_its_level(n, length, epochs, caplog):
    model = small_rnn(max_epochs=epochs).fit(walks(n, length, 0))
    assert model.p_values([np.zeros(length, int)]) <= 0.05 and not caplog.text
    assert np.mean(model.p_values(walks(60, length, 1)) <= 0.05) <= 0.2


def test_the_level_holds_on_average_over_fits():
    rng, rates = np.random.default_rng(0), []
    for seed in range(150):
        X = rng.random((250, 12)) < np.linspace(0.1, 0.6, 12)
        rates.append(np.mean(fb.BayesNet(smoothing=1, random_state=seed).fit(X[:50]).p_values(X[50:]) <= 0.05))
    assert 0.03 < np.mean(rates) < 0.05 + 3 * stats.sem(rates)


@pytest.mark.parametrize(("length", "are_items"), [(30, True), (2500, False)])
def test_the_twentieth_sequence_changes_nothing_and_an_option_does(length, are_items):
    assert [small_rnn().fit(walks(n, length, 0)).items_ for n in (19, 20)] == [are_items] * 2
    assert small_rnn(items=not are_items).fit(walks(20, length, 0)).items_ != are_items


@given(st.lists(st.text("abc", max_size=400), min_size=1, max_size=5), st.integers(0, 99))
def test_stretches_lose_and_repeat_nothing(texts, seed):
    parts = split_long_texts(texts, seed)
    assert sorted("".join(text for part in parts for text in part)) == sorted("".join(texts))
    assert all(any(stretch in text for text in texts) for part in parts for stretch in part)


def test_too_few_items_are_said_to_be_too_few(caplog):
    images = np.random.default_rng(0).random((100, 4, 4)) < 0.3
    assert fb.BayesNet(random_state=0).fit(images).p_values(np.ones((1, 4, 4))) <= 0.05 and not caplog.text
    for model, X in (fb.BayesNet(), images[:60]), (small_rnn(), walks(10, 5, 0)):
        for call in model.fit, model.p_values:
            caplog.clear()
            call(X)
            assert "nothing can be flagged at 0.05" in caplog.text
