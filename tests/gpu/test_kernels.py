"""The Triton kernels against the plain path."""

import copy
import random

import pytest
import torch
from timm_cat.kernels import coverage, ops
from timm_cat.kernels.self_check import compare_with_plain_path

from timm_cat import CPSA, IPSA, load_model

from ..support import GOLDEN, close, dense, golden, gradients, mini
from . import DEVICE, DTYPES, HAS_GPU

pytest.importorskip("triton")
from timm_cat.kernels import cpsa_triton, ipsa_triton

# A lone whole window, a lone padded one, then ragged edges with fewer and more windows than CPSA's tile of 16.
WINDOW_GRIDS = [(1, 1), (0.4, 0.7), (2.3, 1.5), (4, 4), (5.5, 6.2)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(5 if HAS_GPU else 10))
@pytest.mark.parametrize("kind", ["ipsa", "cpsa"])
def test_outputs_and_gradients(kind, seed, dtype, launches, monkeypatch):
    # Few enough that each program has to sum over several windows.
    monkeypatch.setattr(ipsa_triton, "_BACKWARD_PROGRAMS", 5)
    monkeypatch.setattr(cpsa_triton, "_BACKWARD_PROGRAMS", 2)
    pick = random.Random(seed).choice
    window = (7, 7) if seed < 5 else pick([(2, 3), (4, 4), (8, 8), (1, 5)])
    size = [max(1, round(side * count)) for side, count in zip(window, WINDOW_GRIDS[seed % 5], strict=True)]
    heads, head_dim, biased = pick([1, 2]), pick([5, 32]), seed % 3 > 0
    layer = IPSA(heads * head_dim, heads, window, biased) if kind == "ipsa" else CPSA(window, biased)
    shape = (pick([1, 2]), *size, heads * head_dim if kind == "ipsa" else pick([3, 9]))
    compare_with_plain_path(layer, shape, DEVICE, dtype, seed)
    assert len(launches) == (2 if kind == "ipsa" else 3) and set(launches.values()) == {1}


@pytest.mark.parametrize("kind", ["ipsa", "cpsa"])
def test_opcheck(kind):
    shapes = [(1, 3, 5, 24), (24,), (2, 6, 6)] if kind == "ipsa" else [(1, 3, 5, 3), (6, 6), (6,), (6, 6), (6,)]
    tensors = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    forward = getattr(torch.ops.timm_cat, kind).default
    torch.library.opcheck(forward, (tensors, 2, 3))
    grad = torch.randn_like(forward(tensors, 2, 3))
    torch.library.opcheck(
        getattr(torch.ops.timm_cat, f"{kind}_backward").default, (grad, [t.detach() for t in tensors], 2, 3)
    )


def test_offsets_past_32_bits():
    """One program, on a map so wide that its window's last row lies past 2³¹ values. The rest is never touched."""
    width = 2**31 // (6 * 48) + 7
    qkv, out = (torch.empty(1, 7, width, channels, dtype=torch.half, device=DEVICE) for channels in (48, 16))
    qkv[:, :, :7] = torch.randn(1, 7, 7, 48)
    biases = qkv.new_zeros(48), qkv.new_zeros(1, 49, 49)
    ipsa_triton.forward_kernel[(1,)](qkv, *biases, out, **ipsa_triton.settings(qkv, 1, 7, 7))
    close(out[:, :, :7], ops.ipsa(qkv[:, :, :7], *biases, (7, 7)), 1e-3)


@torch.no_grad()
def test_golden_features(launches):
    model = load_model(GOLDEN, features_only=True, use_kernels=True).to(DEVICE)
    features = model(golden()["dense_40x24/input"].to(DEVICE))
    close([level.cpu() for level in features], [golden()[f"dense_40x24/stage{i}"] for i in range(4)])
    assert launches["ipsa.forward_kernel"] >= 10 and launches["cpsa.forward_kernel"] >= 5


@pytest.mark.parametrize("how", ["checkpointed", "compiled", "autocast"])
def test_training_a_model(how, launches):
    plain, images = mini().to(DEVICE).train(), torch.randn(1, 3, 30, 36, device=DEVICE)
    model = mini(use_kernels=True).to(DEVICE).train()
    model.load_state_dict(plain.state_dict())
    coverage._passes_check.cache_clear()  # The check must work from inside each of these.
    model.set_grad_checkpointing(how == "checkpointed")
    if how == "compiled":
        model.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    for _ in range(2):
        launches.clear()
        with torch.autocast(DEVICE.type, torch.float16, enabled=how == "autocast"):
            actual = gradients(model, images)
    close(actual, gradients(plain, images), 0.02 if how == "autocast" else 1e-4)
    assert (launches["ipsa.backward_kernel"], launches["cpsa.key_backward_kernel"]) == (4, 2)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: IPSA(8, 2), (1, 7, 7, 8)),
        (lambda: CPSA(), (1, 7, 7, 8)),
        (lambda: IPSA(8, 2, 9, use_kernels=True), (1, 7, 7, 8)),
        (lambda: IPSA(80, 1, use_kernels=True), (1, 7, 7, 80)),
        (lambda: CPSA(attn_drop=0.1, use_kernels=True), (1, 7, 7, 8)),
        (lambda: CPSA(use_kernels=True), (0, 7, 7, 8)),
    ],
)
def test_the_default_and_uncovered_cases_take_the_plain_path(make, shape, launches):
    assert make().to(DEVICE)(torch.randn(shape, device=DEVICE)).shape == shape and not launches


def test_a_kernel_checks_itself_once_and_a_wrong_one_is_not_used(launches, monkeypatch, caplog):
    plain, x = dense(CPSA(3)).to(DEVICE), torch.randn(1, 5, 5, 2, device=DEVICE)
    layer = copy.deepcopy(plain)
    layer.use_kernels = True
    monkeypatch.setattr(
        cpsa_triton, "forward", lambda *args, real=cpsa_triton.forward, **kwargs: 1.01 * real(*args, **kwargs)
    )
    coverage._passes_check.cache_clear()
    random_state = torch.get_rng_state()
    for _ in range(2):
        close(layer(x), plain(x), 0)
    coverage._passes_check.cache_clear()
    assert launches["cpsa.forward_kernel"] == 1 and "failed its check" in caplog.text
    assert torch.equal(torch.get_rng_state(), random_state)
