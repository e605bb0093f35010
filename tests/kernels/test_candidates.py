import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fewbits.kernels import quantised
from fewbits.sae.backends.numba import CpuPrimitives


def dense(codes, width):
    return sparse.csr_array(codes[::-1], (len(codes.starts) - 1, width)).toarray()


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 700), st.none() | st.integers(1, 90), st.booleans())
def test_candidates_are_the_largest_positive_scores(n, dim, n_features, limit, tied):
    rng = np.random.default_rng(n)
    x, encoder, bias = (rng.standard_normal(s, np.float32) for s in ((n, dim), (n_features, dim), n_features))
    if tied:
        x, encoder, bias = x.round(), encoder.round(), bias.round()
    scores = np.maximum(x @ encoder.T + bias, 0)
    codes = dense(CpuPrimitives().candidates(x, encoder, bias, limit), n_features)
    expected = -np.sort(-scores)
    expected[:, limit or n_features :] = 0
    np.testing.assert_allclose(-np.sort(-codes), expected, atol=1e-4)
    np.testing.assert_allclose(codes[codes > 0], scores[codes > 0], atol=1e-4)


@pytest.mark.parametrize("limit", [16, None])
def test_the_shortlist_misses_next_to_nothing(limit):
    rng = np.random.default_rng(0)
    spread = rng.lognormal(0, 1, 131).astype(np.float32)
    x, encoder = rng.standard_normal((301, 131), np.float32) * spread, rng.standard_normal((1000, 131), np.float32)
    bias = np.full(1000, -40, np.float32)
    exact, quick = (dense(CpuPrimitives(s).candidates(x, encoder, bias, limit), 1000) for s in (None, spread))
    assert np.count_nonzero(exact) > 3000
    assert np.count_nonzero(~np.isclose(exact, quick, atol=1e-3)) <= 4


@pytest.mark.skipif(not quantised.SUPPORTED, reason="needs AVX2")
def test_rounding_error_is_as_predicted():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((50, 301), np.float32), rng.standard_normal((128, 301), np.float32)
    weights[0], weights[1, 128:] = 1, 0
    x[:4] = weights[0], -weights[0], weights[1], -weights[2]  # the largest sums that there can be
    packed, ones = quantised.empty_packed(128, 301), np.ones(301, np.float32)
    quantised.pack(weights, ones, packed, 0, 128)
    scores, noise = quantised.approximate_scores(x, ones, packed, np.zeros(128, np.float32))
    assert np.std((scores - x @ weights.T)[4:] / noise[4:, None]) == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(scores[:4], x[:4] @ weights.T, rtol=0.07, atol=3)


@pytest.mark.skipif(quantised.LANES != 16, reason="this processor already runs the narrowest form")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+fma"), ("skylake-avx512", "+avx2,+avx512bw")])
def test_older_instruction_sets(cpu, features):
    test = f"{__file__}::test_rounding_error_is_as_predicted"
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-m", "pytest", test], env=environment, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
