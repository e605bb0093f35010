import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fewbits.density.calibration import halved_sizes, hash_rows, held_out_sizes, split_by_hash
from fewbits.density.heads import log_logistic_bin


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
