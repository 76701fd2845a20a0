"""A shortcut gives what the plain modules give, whatever was done to the model."""

import copy
import random
import re
from collections import Counter

import pytest
import timm
import torch
from timm.layers import Attention, DropPath, LayerScale, Mlp
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.counting import count_work
from timm_cat import CPSA, IPSA, ClassicViT
from timm_cat.layers.tracing import Rearrange
from timm_cat.models.vit import ClassicBlock
from timm_cat.shortcuts import class_token, private
from timm_cat.shortcuts.algebra import Algebra
from timm_cat.shortcuts.cpu import matmul

from .support import ROOT, dense, mini, plain, python, random_architecture, relative_error


@pytest.fixture
def taken(monkeypatch):
    """Counts the blocks that take a shortcut."""
    counts = Counter()

    def counted(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or real(*args))

    counted(Algebra, "block"), counted(class_token, "_attend_from_class_token")
    return counts


def results(model, images):
    """The output with and without autograd, and every gradient, under one seed."""
    torch.manual_seed(0)
    with torch.no_grad():
        inferred = model(images)
    torch.manual_seed(0)
    output = model(images.requires_grad_())
    inputs = [images, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    slopes = torch.autograd.grad(output.float().square().sum(), inputs, materialize_grads=True)
    return inferred, output, slopes[0], torch.cat([slope.flatten() for slope in slopes[1:]])


def assert_as_plain(model, images, tolerance=2e-5):
    actual = results(model, images)
    with plain():
        for got, wanted in zip(actual, results(model, images), strict=True):
            assert got.dtype == wanted.dtype and relative_error(got, wanted) < tolerance


@pytest.mark.parametrize("seed", range(8))
def test_every_route_with_drop_path(seed, route, taken):
    name, args = random_architecture(seed)
    model = dense(timm.create_model(name, drop_path_rate=0.4, **args)).train()
    assert_as_plain(model, torch.randn(5, args["in_chans"], 5 + 7 * seed, 60 - 4 * seed))
    lacks_projection = args["num_heads"] == 1 and args.get("dim_head") == args["embed_dim"]
    assert bool(taken) == (route != "plain" and not lacks_projection)


def test_many_windows(route):
    assert_as_plain(mini(window_size=(2, 1), depths=(1, 1)), torch.randn(1, 3, 100, 104))


@pytest.mark.parametrize("kind", ["cat", "vit"])
@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_every_route_in_16_bits(kind, how, route):
    model, images = mini(kind, drop_path_rate=0.3).train(), torch.randn(3, 3, 56, 44)
    if how == "bfloat16":
        model, images = model.bfloat16(), images.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast", cache_enabled=False):
        assert_as_plain(model, images, 0.05)


def test_stock_models_take_the_shortcuts(taken):
    """Fails when a new timm, torch or einops gives a layer something that the guard does not know."""
    for kind in ("cat", "vit"):
        model = copy.deepcopy(mini(kind, drop_path_rate=0.1)).train()
        for module in model.modules():
            module._is_hf_initialized = True
        model(torch.randn(2, 3, 32, 32))
    assert taken == {"block": 6 + 1, "_attend_from_class_token": 1}


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is nn.functional.linear else result


def subclassed(module):
    def forward(self, *args, **kwargs):
        return 2 * base.forward(self, *args, **kwargs)

    base = type(module)
    module.__class__ = type(base.__name__, (base,), {"forward": forward})


def shadowed(module, name="forward"):
    real = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: 2 * real(*args, **kwargs))


def setting(**values):
    return lambda module: [setattr(module, name, value) for name, value in values.items()]


def as_attribute(layer):
    weight = 2 * layer.weight.detach()
    del layer.weight
    layer.weight = weight


def dropping(attn):
    attn.attn_drop.p, attn.training = 0.3, True


ANY_MODULE = {
    "subclass": subclassed,
    "forward": shadowed,
    "hook": lambda m: m.register_forward_hook(lambda _, __, out: 2 * out),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: (args[0].flip(-1), *args[1:])),
    "backward hook": lambda m: m.register_full_backward_hook(lambda _, grads, __: tuple(2 * g for g in grads)),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
}
EDITS = {
    nn.Linear: {
        "no bias": setting(bias=None),
        "frozen": lambda m: m.requires_grad_(False),
        "transposed": lambda m: setting(weight=nn.Parameter(m.weight.detach().T.contiguous().T))(m),
        "parametrized": lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
        "tensor subclass": lambda m: setting(weight=nn.Parameter(m.weight.detach().as_subclass(DoublingTensor)))(m),
        "attribute": as_attribute,
    },
    nn.LayerNorm: {"eps": setting(eps=0.5), "no weights": setting(weight=None, bias=None)},
    nn.GELU: {"tanh": setting(approximate="tanh")},
    nn.Dropout: {"p": setting(p=0.3, training=True)},
    DropPath: {"on": setting(drop_prob=0.5, training=True), "unscaled": setting(scale_by_keep=False, training=True)},
    Mlp: {"act": setting(act=nn.SiLU()), "norm": lambda m: setting(norm=nn.LayerNorm(m.fc2.in_features))(m)},
    IPSA: {
        "scale": setting(scale=1.5),
        "heads": lambda m: setting(num_heads=2 * m.num_heads)(m),
        "window": setting(window_size=(14, 14)),
        "unfused": setting(fused_attn=False),
        "attend": lambda m: shadowed(m, "attend"),
        "bias": lambda m: shadowed(m.rel_pos, "get_bias"),
        "dilated": setting(ungroup=Rearrange("b h w head (p q) d -> b (p h) (q w) (head d)", p=7, q=7)),
    },
    CPSA: {
        "scale": setting(scale=1.5),
        "attend": lambda m: shadowed(m, "attend"),
        "dilated": setting(group=Rearrange("b (p h) (q w) c -> b h w c (p q)", p=7, q=7)),
        "dropout": lambda m: setting(p=0.3, training=True)(m.attn_drop),
    },
    Attention: {
        "scale": setting(scale=1.5),
        "unfused scale": setting(scale=1.5, fused_attn=False),
        "q_norm": lambda m: setting(q_norm=nn.LayerNorm(m.head_dim))(m),
        "norm": lambda m: setting(norm=nn.LayerNorm(m.attn_dim))(m),
        "gate": lambda m: setting(gate=nn.Linear(m.qkv.in_features, m.attn_dim))(m),
        "qkv bias": lambda m: setting(bias=nn.Parameter(torch.randn(m.qkv.out_features)))(m.qkv),
        "dropout": dropping,
    },
    ClassicBlock: {"ls1": setting(ls1=LayerScale(24, 3.0)), "ls2": setting(ls2=LayerScale(24, 3.0))},
    ClassicViT: {
        "norm_pre": setting(norm_pre=nn.LayerNorm(24)),
        "mixing norm": setting(norm=nn.Softmax(dim=1)),
        "last block": lambda m: m.blocks.append(nn.Identity()),
        "hooked blocks": lambda m: ANY_MODULE["hook"](m.blocks),
        "forward_features": lambda m: shadowed(m, "forward_features"),
        "pool": setting(pool=lambda x: x.mean(1)),
        "global_pool": setting(global_pool="avg"),
        "attn_pool": setting(attn_pool=timm.layers.AttentionPoolLatent(24, num_heads=2)),
    },
}


def editable(kind):
    model = mini(kind, drop_path_rate=0.3)
    inside = [module for name, module in model.named_modules() if "blocks." in name and "rel_pos" not in name]
    return model, [*inside, *([model] if kind == "vit" else [])]


@pytest.mark.parametrize(
    ("cls", "edit"), [(cls, edit) for cls in EDITS for edit in EDITS[cls]], ids=lambda v: getattr(v, "__name__", v)
)
def test_each_edit_of_a_layer(cls, edit):
    for kind in ("cat", "vit"):
        model, modules = editable(kind)
        for module in (targets := [module for module in modules if type(module) is cls]):
            EDITS[cls][edit](module)
        if targets:
            assert_as_plain(model, torch.randn(3, 3, 60, 32), 1e-4)


@pytest.mark.parametrize("seed", range(90))
def test_one_random_edit(seed):
    pick = random.Random(seed).choice
    model, modules = editable(pick(["cat", "vit"]))
    module = pick(modules)
    pick([*ANY_MODULE.values(), *EDITS.get(type(module), {}).values()])(module)
    assert_as_plain(model, torch.randn(3, 3, pick([28, 45]), pick([32, 56])), 1e-4)


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        *((cls, "forward") for cls in (IPSA, CPSA, Attention, Mlp, nn.Linear, nn.LayerNorm, nn.GELU, nn.Identity)),
        *((IPSA, "attend"), (Rearrange, "forward"), (ClassicBlock, "forward"), (ClassicViT, "forward_features")),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_method_patched_on_the_class(cls, method, monkeypatch):
    real = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda *args, **kwargs: 1.1 * real(*args, **kwargs))
    for kind in ("cat", "vit"):
        assert_as_plain(mini(kind), torch.randn(2, 3, 32, 32), 1e-4)


@pytest.mark.parametrize("edit", [lambda m: setattr(m, "new_option", True), lambda m: m.add_module("new", Doubled())])
def test_an_unknown_attribute_or_child_takes_the_plain_path(edit, taken):
    model = mini()
    edit(model.stages[0].blocks[0].cpsa.attn)
    model(torch.randn(1, 3, 32, 32))
    assert taken["block"] == 5


def test_the_plain_vit_block_is_timms():
    block, x = mini("vit").blocks[0], torch.randn(2, 5, 24)
    block.ls1, block.ls2 = LayerScale(24, 3.0), LayerScale(24, 0.5)
    for options in ({}, {"is_causal": True}, {"attn_mask": torch.randn(5, 5)}):
        assert torch.equal(block(x, **options), timm.models.vision_transformer.Block.forward(block, x, **options))


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_backward_computes_what_forward_did(kind, route):
    start, images = mini(kind, attn_drop_rate=0.2, drop_path_rate=0.3), torch.randn(3, 3, 60, 45)

    def slopes(meddle):
        model = copy.deepcopy(start)
        loss = model(images).square().sum()
        for module in model.modules() if meddle else ():
            changes = {"training": True, "scale": 9.0, "eps": 0.5, "num_heads": 4, "window_size": (1, 1)}
            vars(module).update({name: value for name, value in changes.items() if name in vars(module)})
        return torch.cat([slope.flatten() for slope in torch.autograd.grad(loss, list(model.parameters()))])

    assert torch.equal(slopes(True), slopes(False))


def test_gradients_have_their_weights_layout(route):
    model = mini()
    weights = [module.weight for module in model.modules() if type(module) is nn.Linear]
    slopes = torch.autograd.grad(model(torch.randn(4, 3, 60, 60)).square().sum(), weights)
    assert [slope.stride() for slope in slopes] == [weight.stride() for weight in weights]


def test_vectorised_and_forward_mode_derivatives(route):
    model, images = mini(), torch.randn(1, 3, 12, 32)
    with plain():
        expected = torch.autograd.functional.jacobian(model, images)
    assert relative_error(torch.autograd.functional.jacobian(model, images, vectorize=True), expected) < 2e-5
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(images, torch.ones_like(images)))
        assert relative_error(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected.flatten(2).sum(2)) < 1e-4


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_16_bit_inference_does_no_more_work_than_the_plain_modules(how, monkeypatch):
    model, images = mini(embed_dim=32), torch.randn(2, 3, 112, 112)
    if how == "bfloat16":
        model, images = model.bfloat16(), images.bfloat16()
    monkeypatch.setattr(private, "is_concrete", lambda x: True)  # Counting would otherwise change the route.
    monkeypatch.setattr(matmul, "_has_own_routes", lambda *args: False)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast", cache_enabled=False):
        ours = count_work(lambda: model(images))
        with plain():
            theirs = count_work(lambda: model(images))
    assert ours.flops < theirs.flops and ours.bytes < theirs.bytes


def test_the_models_outlive_the_private_apis():
    script = """
import sys, timm, torch
from timm.layers import Mlp
real = Mlp.forward
Mlp.forward = lambda self, x: 0 * real(self, x)
from timm_cat.shortcuts import guard
assert guard.shipped(Mlp, "forward") is None
for name in [name for name in sys.modules if name.startswith("timm_cat")]:
    del sys.modules[name]
del torch._C._len_torch_dispatch_stack, timm.models._hub.download_from_hf, timm.models._features.FeatureGetterNet
import timm_cat
assert not any(part in name for name in sys.modules if "timm_cat" in name for part in ("tasks", "engines", "triton"))
for name in ("cat_tiny", "vit_sincos_tiny_patch4_32"):
    timm.create_model(name, embed_dim=16)(torch.randn(1, 3, 8, 8)).sum().backward()
"""
    assert "run without shortcuts" in python("-c", script, env={"TIMM_CAT_AUTOLOAD": "0"}).stderr


def test_imports_point_one_way():
    order = ["files", "layers", "shortcuts", "weights", "loading", "models", "engines", "hub", "tasks", "cli"]
    for path in (ROOT / "timm_cat").glob("*/**/*.py"):
        package, *inside = path.relative_to(ROOT / "timm_cat").parts
        for imported in re.findall(rf"from \.{{{len(inside) + 1}}}(?: import )?(\w+)", path.read_text()):
            assert order.index(imported) < order.index(package), path
