"""The Triton kernels against the plain path."""

import random

import pytest
import torch

from timm_cat import CPSA, IPSA, load_model
from timm_cat.shortcuts.triton import coverage, ops
from timm_cat.shortcuts.triton.self_check import check_kernel, kernel_errors

from ..support import GOLDEN, close, golden, gradients, mini, plain, tf32
from . import DEVICE, DTYPES, HAS_GPU

pytest.importorskip("triton")
from timm_cat.shortcuts.triton import cpsa as cpsa_triton
from timm_cat.shortcuts.triton import ipsa as ipsa_triton

ALLOWED = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# A lone whole window, a lone padded one, then ragged edges with fewer and more windows than CPSA's tile of 16.
WINDOW_GRIDS = [(1, 1), (0.4, 0.7), (2.3, 1.5), (4, 4), (5.5, 6.2)]


@pytest.fixture(autouse=True)
def wide_tiles_for_the_interpreter(request, monkeypatch):
    """It takes as long over a narrow tile as over a wide one. One test keeps the real width."""
    if not HAS_GPU and request.function is not test_outputs_and_gradients:
        monkeypatch.setattr(cpsa_triton, "_CHANNELS", {2: 16, 4: 16})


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
    assert all(error <= ALLOWED[dtype] for error in kernel_errors(layer, shape, DEVICE, dtype, seed).values())
    assert len(launches) == (2 if kind == "ipsa" else 4)


@pytest.mark.parametrize("head_dim", [8, None])
def test_the_check_passes_under_tf32_and_leaves_it_on(head_dim):
    with tf32():
        check_kernel(DEVICE, torch.float32, (2, 3), head_dim)
        assert torch.backends.cuda.matmul.allow_tf32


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
    close(out[:, :, :7], ops.ipsa([qkv[:, :, :7], *biases], 7, 7), 1e-3)


@torch.no_grad()
def test_golden_features(launches):
    model = load_model(GOLDEN, features_only=True, use_kernels=True).to(DEVICE)
    features = model(golden()["dense_40x24/input"].to(DEVICE))
    close([level.cpu() for level in features], [golden()[f"dense_40x24/stage{i}"] for i in range(4)])
    assert launches["ipsa.forward_kernel"] >= 10 and launches["cpsa.forward_kernel"] >= 5


@pytest.mark.parametrize("how", ["checkpointed", "compiled", "autocast"])
def test_training_a_model(how, launches):
    reference, images = mini().to(DEVICE).train(), torch.randn(1, 3, 30, 36, device=DEVICE)
    model = mini(use_kernels=True).to(DEVICE).train()
    model.load_state_dict(reference.state_dict())
    coverage._passes_check.cache_clear()  # The check must work from inside each of these.
    model.set_grad_checkpointing(how == "checkpointed")
    if how == "compiled":
        model.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    for _ in range(2):
        launches.clear()
        with torch.autocast(DEVICE.type, torch.float16, enabled=how == "autocast"):
            actual = gradients(model, images)
    close(actual, gradients(reference, images), 0.02 if how == "autocast" else 1e-4)
    assert (launches["ipsa.backward_kernel"], launches["cpsa.key_backward_kernel"]) == (
        4 if how == "autocast" else 12,
        2,
    )


@pytest.mark.parametrize(
    ("args", "batch", "kinds"),
    [
        ({"use_kernels": False}, 1, set()),
        ({"window_size": 9}, 1, set()),
        ({"attn_drop_rate": 0.1}, 1, set()),
        ({}, 0, set()),
        ({"embed_dim": 80, "window_size": 2}, 1, {"cpsa"}),
    ],
)
def test_the_default_and_uncovered_cases_launch_nothing(args, batch, kinds, launches):
    model = mini(**{"use_kernels": True, "depths": (1,), "num_heads": 1} | args).to(DEVICE).train()
    model(torch.randn(batch, 3, 8, 8, device=DEVICE))
    assert {name.partition(".")[0] for name in launches} == kinds


def test_a_changed_scale_is_followed():
    model, images = mini(use_kernels=True, depths=(1,), num_heads=1).to(DEVICE), torch.randn(1, 3, 32, 8, device=DEVICE)
    for block in model.stages[0].blocks[0]:
        block.attn.scale = 2.0
    actual = model(images)
    with plain():
        close(actual, model(images))


def test_a_kernel_checks_itself_once_and_a_wrong_one_is_not_used(launches, monkeypatch, caplog):
    block, x = mini(window_size=3).stages[0].blocks[0].cpsa.to(DEVICE), torch.randn(1, 5, 5, 8, device=DEVICE)
    expected = block(x)
    block.use_kernels = True
    monkeypatch.setattr(
        cpsa_triton, "forward", lambda *args, real=cpsa_triton.forward, **kwargs: 1.01 * real(*args, **kwargs)
    )
    coverage._passes_check.cache_clear()
    random_state = torch.get_rng_state()
    for _ in range(2):
        close(block(x), expected, 0)
    coverage._passes_check.cache_clear()
    assert launches["cpsa.forward_kernel"] == 1 and "failed its check" in caplog.text
    assert torch.equal(torch.get_rng_state(), random_state)
