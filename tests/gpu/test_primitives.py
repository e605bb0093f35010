"""Each Triton primitive beside the PyTorch one: on a GPU if there is one, and else under Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

from fewbits.sae.backends import triton_select
from fewbits.sae.backends.protocol import Codes
from fewbits.sae.backends.torch import TorchPrimitives
from fewbits.sae.backends.triton import TritonPrimitives

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(150, 11, 37), (7, 5, 300)]  # rows, features, width
if DEVICE == "cuda":
    SHAPES += [(1001, 3001, 768), (513, 1000, 2304), (300, 100, 5003)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(DEVICE)


def awkward_codes(n_rows, n_features):
    """Feature 2 fires on every row but the first, the fourth and the last, which are empty. Feature 1 never fires."""
    dense = normal(n_rows, n_features)
    dense *= dense.abs() > 1.5
    dense[:, 2], dense[:, 1] = normal(n_rows), 0
    dense[[0, 3, -1]] = 0
    rows, indices = dense.nonzero().T
    starts = torch.searchsorted(rows.contiguous(), torch.arange(n_rows + 1, device=DEVICE))
    return Codes(starts, indices.contiguous(), dense[rows, indices])


def with_padding(codes, n_features, length=70):
    indices = torch.cat([codes.indices, codes.indices.new_full((length,), n_features - 1)])
    return Codes(codes.starts, indices, torch.cat([codes.values, codes.values.new_zeros(length)]))


def dense_codes(codes, n_features):
    rows = torch.arange(len(codes.starts) - 1, device=DEVICE).repeat_interleave(codes.starts.diff())
    dense = torch.zeros(len(codes.starts) - 1, n_features, device=DEVICE)
    return dense.index_put_((rows, codes.indices[: len(rows)]), codes.values[: len(rows)], accumulate=True)


@pytest.fixture
def fused():
    return TritonPrimitives(DEVICE, exact=False)


@pytest.fixture
def plain():
    return TorchPrimitives(DEVICE)


@pytest.mark.parametrize(("n_rows", "n_features", "width"), SHAPES)
def test_products_and_sums(fused, plain, n_rows, n_features, width):
    codes = awkward_codes(n_rows, n_features)
    padded, n_entries = with_padding(codes, n_features), len(codes.values)
    decoder, error = normal(n_features, width), normal(n_rows, width, seed=1)

    actual, expected = error.clone(), error.clone()
    fused.decode(padded, decoder, actual)
    plain.decode(codes, decoder, expected)
    assert_close(actual, expected, atol=1e-3, rtol=1e-5)

    gradient = fused.value_gradient(padded, decoder, error)
    assert_close(gradient[:n_entries], plain.value_gradient(codes, decoder, error), atol=1e-3, rtol=1e-5)
    assert not gradient[n_entries:].any()

    assert torch.equal(fused.per_entry(padded, error[:, 0])[:n_entries], plain.per_entry(codes, error[:, 0]))
    sums = fused.per_feature(padded, padded.values + 1, n_features)
    assert_close(sums, plain.per_feature(codes, codes.values + 1, n_features), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize(("n_rows", "n_features", "width"), SHAPES)
def test_adam(fused, plain, n_rows, n_features, width, unit):
    codes = awkward_codes(n_rows, n_features)
    padded, source = with_padding(codes, n_features), normal(n_rows, width, seed=1)
    weight = torch.nn.functional.normalize(normal(n_features, width))
    moments = normal(n_features, 2, width).abs() + 0.01
    rates = 0.01 * (1 + normal(n_features).abs()) * (codes.indices.bincount(minlength=n_features) > 0)
    actual, expected = [(weight.clone(), moments.clone()) for _ in range(2)]

    fused.update_rows(padded, padded.values, source, *actual, rates, unit)
    plain.update_rows(codes, codes.values, source, *expected, rates, unit)

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(actual[0][1], weight[1])
    assert not torch.allclose(actual[0][2], weight[2], atol=1e-4)


def tied_scores(seed, n_rows, n_features, levels):
    """With few levels, most are tied. The first row has none above 0, and the last has none below."""
    scores = ((normal(n_rows, n_features, seed=seed) - 1) * levels).round() / levels
    scores[0], scores[-1] = -scores[0].abs() - 1, scores[-1].abs() + 1
    return scores.bfloat16() + 0  # without negative zeros


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 3000), st.integers(1, 70), st.sampled_from([1, 1000]))
def test_the_largest_in_each_row_are_those_of_a_stable_sort(seed, n_features, k, levels):
    scores, k = tied_scores(seed, 3, n_features, levels), min(k, n_features)
    chosen = torch.full((3, k), -1, device=DEVICE)
    triton_select.largest_in_rows(scores, chosen)
    assert torch.equal(chosen, scores.argsort(descending=True, stable=True)[:, :k].sort().values)


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(1, 1500), st.integers(1, 2500), st.sampled_from([1, 1000]))
def test_the_largest_positive_of_a_batch_are_those_of_a_stable_sort(seed, n_features, room, levels):
    scores = tied_scores(seed, 4, n_features, levels)
    starts, chosen = torch.zeros(5, dtype=torch.int64, device=DEVICE), torch.full((room + 1,), -1, device=DEVICE)
    triton_select.largest_positive(scores, room, starts, chosen)
    count = min(room, int((scores > 0).sum()))
    places = scores.flatten().argsort(descending=True, stable=True)[:count].sort().values
    assert torch.equal(starts.diff(), (places // n_features).bincount(minlength=4))
    assert torch.equal(chosen[:count], places % n_features)
    assert (chosen[count:] == -1).all()


@pytest.mark.parametrize("in_slabs", [False, True])
@pytest.mark.parametrize("options", [{"limit": 5}, {"room": 600}, {}])
def test_candidates(fused, plain, options, in_slabs, monkeypatch):
    if in_slabs:
        monkeypatch.setattr("fewbits.sae.backends.triton.SLAB_SCORES", 0)
        monkeypatch.setattr("fewbits.sae.backends.triton.LEAST_SLAB_ROWS", 3)
    x, encoder, bias = normal(7, 37), normal(203, 37), normal(203) - 11
    x[1], bias[2] = 0, 40  # row 1 has only the feature that fires on every row
    plain.score_type, fused.padded = torch.bfloat16, True
    actual, expected = (ops.candidates(x, encoder, bias, **options) for ops in (fused, plain))
    assert_close(dense_codes(actual, 203), dense_codes(expected, 203))
    assert not actual.values[actual.starts[-1] :].any()


@torch.inference_mode()
def test_scores_follow_the_encoder_however_it_changes(fused):
    x, encoder, bias = normal(4, 16), fused.put(normal(24, 16).cpu().numpy()), torch.zeros(24, device=DEVICE)
    codes = fused.candidates(x, encoder, bias, 1)
    moments, rates = torch.zeros(24, 2, 16, device=DEVICE), torch.ones(24, device=DEVICE)
    for change in (
        lambda: fused.update_rows(codes, codes.values, x, encoder, moments, rates, False),
        encoder.neg_,
        lambda: fused.update_rows(codes, codes.values, x, encoder[:], moments, 30 * rates, False),
    ):
        before = fused.candidates(x, encoder, bias, 1).indices
        change()
        after = fused.candidates(x, encoder, bias, 1).indices
        assert torch.equal(after, (x @ encoder.T).argmax(1))
        assert not torch.equal(after, before)
