import random

import pytest
import torch
import torch.nn.functional as F

from timm_cat.shortcuts.cpu import matmul

from .support import close


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_every_route_is_a_linear_layer(seed, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "_PREFERS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    pick = random.Random(seed).choice
    rows, inputs, outputs = pick([(0,), (1,), (7, 7), (2, 3, 50)]), pick([400, 701]), pick([768, 1000, 1536])
    x, bias, gelu = torch.randn(*rows, inputs), pick([None, torch.randn(outputs, 2)[:, 0]]), pick([False, True])
    weight = pick([torch.randn(outputs, inputs), torch.randn(inputs, outputs).T]) * inputs**-0.5
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    actual = matmul.linear(x, weight, bias, gelu)
    close(actual, (F.gelu(exact) if gelu else exact).float())
    grad_rows, flat = actual.flatten(0, -2) / 100, x.flatten(0, -2)
    gradient = matmul.weight_gradient(weight, grad_rows, flat)
    close(gradient, (grad_rows.double().T @ flat.double()).float())
    assert not len(flat) or gradient.stride() == weight.stride()
