"""timm's model interface, beyond what timm's own suite checks."""

import copy
import io
import re

import pytest
import timm
import torch
import torchvision.models.feature_extraction
from timm.models._features_fx import create_feature_extractor
from timm.optim import create_optimizer_v2
from timm.utils import AttentionExtract

from timm_cat.weights.preprocessing import data_config

from .support import MINIS, close, gradients, mini, set_fused

kinds = pytest.mark.parametrize("kind", MINIS)


@kinds
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 5, 61), (1, 3, 97, 30), (0, 3, 32, 32)])
def test_any_size_gives_every_weight_a_gradient(kind, shape):
    model = mini(kind, drop_path_rate=0.5).train()
    logits = model(torch.randn(shape))
    assert logits.shape == (shape[0], 10)
    logits.sum().backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        assert model.eval()(torch.randn(shape)).shape == (shape[0], 10)


@kinds
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.1), (torch.float64, 1e-5)])
def test_dtypes_and_channels_last(kind, dtype, tolerance):
    model, images = mini(kind), torch.randn(2, 3, 45, 38)
    expected = model(images)
    model.to(dtype, memory_format=torch.channels_last)
    logits = model(images.to(dtype, memory_format=torch.channels_last))
    assert logits.dtype == dtype
    close(logits.float(), expected, tolerance)


@kinds
def test_training_under_bfloat16_autocast_learns(kind):
    model, images = mini(kind, drop_path_rate=0.1).train(), torch.randn(4, 3, 45, 38)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(12):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(torch.nn.functional.cross_entropy(model(images), torch.arange(4)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and all(parameter.isfinite().all() for parameter in model.parameters())


@kinds
@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 32, 32), "(batch, 3, height, width)"),
        (torch.zeros(1, 4, 32, 32), "3 channels"),
        (torch.zeros(1, 3, 0, 32), "at least one pixel"),
        (torch.zeros(1, 3, 32, 32, dtype=torch.uint8), "floating-point"),
    ],
)
def test_bad_images(kind, images, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mini(kind)(images)


@kinds
@pytest.mark.parametrize(
    "option", [{"global_pool": "mean"}, {"drop_rate": 2}, {"num_heads": 0}, {"img_size": 10**6}, {"pos_embed": "rope"}]
)
def test_bad_options(kind, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        mini(kind, **option)


@kinds
@pytest.mark.parametrize("rate", ["drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"])
def test_each_dropout_acts_in_training_only(kind, rate):
    model, images = mini(kind, **{rate: 0.5}), torch.randn(8, 3, 40, 40)
    expected = model(images)
    assert torch.equal(model(images), expected)
    assert (model.train()(images) - expected).abs().max() > 1e-3


def test_cpsa_has_its_own_attention_dropout():
    block = mini(attn_drop_rate=0.1, cpsa_attn_drop_rate=0.3).stages[0].blocks[0]
    assert [part.attn.attn_drop.p for part in block] == [0.1, 0.3, 0.1]


@kinds
def test_script_fx_and_export_hold_at_other_sizes(kind):
    model, buffer = mini(kind), io.BytesIO()
    torch.jit.save(torch.jit.script(model), buffer)
    scripted = torch.jit.load(io.BytesIO(buffer.getvalue()))
    head = "head.fc" if kind == "cat" else "head"
    traced = create_feature_extractor(model, [head])
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, (torch.randn(2, 3, 130, 150),), dynamic_shapes=(free,)).module()
    images = torch.randn(3, 3, 141, 185)
    for logits in (scripted(images), traced(images)[head], exported(images)):
        close(logits, model(images))


@kinds
def test_compile_has_no_graph_break_and_no_recompile_per_step(kind):
    model, images, graphs = mini(kind).train(), torch.randn(2, 3, 45, 38), []
    expected = {name: gradient.clone() for name, gradient in gradients(model, images).items()}
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(3):
        close(gradients(model, images), expected)
    assert len(graphs) == 1


@kinds
def test_meta_device_then_real_weights(kind):
    name, args = MINIS[kind]
    model, images = mini(kind), torch.randn(1, 3, 40, 40)
    with torch.device("meta"):
        empty = timm.create_model(name, **args).eval()
    assert empty(images.to("meta")).shape == (1, 10)
    empty.to_empty(device="cpu").init_weights()
    empty.load_state_dict(model.state_dict())
    close(empty(images), model(images), 0)


@kinds
def test_set_input_size_keeps_the_function_at_that_size(kind):
    model, images = mini(kind), torch.randn(1, 3, 48, 80)
    expected = model(images)
    model.set_input_size((48, 80))
    close(model(images), expected)
    assert data_config(model)["input_size"] == (3, 48, 80)


@kinds
@torch.no_grad()
def test_weights_changed_in_place_take_effect(kind):
    model, other, images = mini(kind), mini(kind), torch.randn(1, 3, 60, 60)
    model(images)
    for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)
    close(model(images), other(images), 0)


@kinds
def test_a_hook_on_any_layer_is_called(kind):
    model, images = mini(kind), torch.randn(1, 3, 60, 60)
    expected = model(images)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm | torch.nn.GELU):
            calls = []
            with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
                close(model(images), expected)
            assert calls == [1], name


@kinds
def test_second_derivatives_and_torch_func(kind):
    model, images = mini(kind), torch.randn(2, 3, 20, 20, requires_grad=True)
    results = []
    for each in (model, set_fused(copy.deepcopy(model), False)):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(each(images).sum(), images, create_graph=True)
            results.append(torch.autograd.grad(slope.square().sum(), images)[0])
    close(*results)
    close(torch.func.grad(lambda x: model(x).sum())(images), slope)


@kinds
def test_timms_keywords_for_any_size_and_torchvisions_extractor(kind):
    model = mini(kind, dynamic_img_size=True, strict_img_size=False, dynamic_img_pad=True)
    images = torch.randn(1, 3, 40, 56)
    traced = torchvision.models.feature_extraction.create_feature_extractor(
        model, ["head.fc" if kind == "cat" else "head"]
    )
    close(*traced(images).values(), model(images))


def test_output_stride():
    assert timm.create_model("cat_tiny", output_stride=32, features_only=True, device="meta").feature_info.reduction()
    with pytest.raises(ValueError, match="output_stride=16 needs dilated convolutions.*last stride is 32"):
        timm.create_model("cat_tiny", output_stride=16, features_only=True, device="meta")


def test_weight_decay_and_layer_decay_groups():
    model = mini()
    groups = create_optimizer_v2(model, "adamw", 1.0, weight_decay=0.05, layer_decay=0.5).param_groups
    group_of = {name: g for name, p in model.named_parameters() for g in groups if any(p is q for q in g["params"])}
    assert all(group["weight_decay"] == 0 for name, group in group_of.items() if name.endswith("table"))
    scales = [group["lr_scale"] for group in group_of.values()]
    assert scales == sorted(scales) and scales[0] < scales[-1] == 1


def test_timms_attention_extract():
    maps = AttentionExtract(set_fused(mini(), False), names=["*attn.attn_drop"], method="hook")(
        torch.randn(1, 3, 56, 56)
    )
    assert [tuple(weights.shape) for weights in maps.values()][:2] == [(4, 1, 49, 49), (1, 8, 4, 4)]
