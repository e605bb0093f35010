import pytest
import torch

from fewbits.training import products
from fewbits.training.muon import orthogonalised
from fewbits.training.products import linear


@pytest.mark.parametrize(("inward", "outward"), [(200, 64), (64, 200), (3, 2)])
def test_values_and_gradients_match_pytorch(inward, outward, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", products.HAS_ONEDNN)
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((5, 70, inward), (outward, inward), (outward,))]
    ours, theirs = (function(*given).relu() for function in (linear, torch.nn.functional.linear))
    result, expected = ([out, *torch.autograd.grad(out.square().mean(), given)] for out in (ours, theirs))
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 400, 160)])
def test_singular_values_are_brought_near_one(shape):
    torch.manual_seed(0)
    assert (torch.linalg.svdvals(orthogonalised(torch.randn(shape))) - 1).abs().max() < 0.35
