import pytest
import torch
from PIL import Image

from benchmarks.evidence import make_mosaic, peak_quarter
from timm_cat import attention_maps, load_model
from timm_cat.tasks.evidence import class_evidence, over_pixels

from .support import GOLDEN, close, mini, photo, photo_batch


def test_cat_maps_are_the_weights_that_the_layers_use():
    model, images, seen = mini(), torch.randn(2, 3, 50, 60), {}
    block = model.stages[0].blocks[0]
    for name in ("ipsa1", "cpsa"):
        getattr(block, name).attn.qkv.register_forward_hook(lambda _, __, qkv, name=name: seen.update({name: qkv}))
    maps = attention_maps(model, images)
    assert len(maps) == 6

    ipsa = maps["stages.0.blocks.0.ipsa1.attn"]
    assert ipsa.shape == (2, 2, 3, 1, 49, 49)
    q, k, _ = seen["ipsa1"][1, :7, 7:14].flatten(0, 1).chunk(3, -1)
    close(ipsa[1, 0, 1, 0], (q @ k.T / 8**0.5 + block.ipsa1.attn.rel_pos.get_bias()[0, 0]).softmax(-1), 1e-6)

    cpsa = maps["stages.0.blocks.0.cpsa.attn"]
    assert cpsa.shape == (2, 8, 6, 6)
    q, k, _ = seen["cpsa"][1, :, :, 5].flatten(0, 1).chunk(3, -1)
    close(cpsa[1, 5], (q @ k.T / 7).softmax(-1), 1e-6)


def test_vit_maps_and_choosing_layers():
    maps = attention_maps(mini("vit"), torch.randn(3, 3, 16, 20), "blocks.1.*")
    assert {name: weights.shape for name, weights in maps.items()} == {"blocks.1.attn": (3, 2, 21, 21)}
    with pytest.raises(ValueError, match="matches 'nothing'"):
        attention_maps(mini("vit"), torch.randn(3, 3, 16, 20), "nothing")


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_the_model_is_left_as_it_was_even_after_an_error(kind):
    model = mini(kind, attn_drop_rate=0.5).train()
    model.patch_embed.eval()

    def state():
        return [
            (m.training, getattr(m, "fused_attn", None), len(m._forward_hooks | m._forward_pre_hooks))
            for m in model.modules()
        ]

    before = state()
    for weights in attention_maps(model, torch.randn(1, 3, 30, 30)).values():
        close(weights.sum(-1), torch.ones(weights.shape[:-1]), 1e-5)
    with pytest.raises(ValueError):
        attention_maps(model, torch.randn(1, 5, 30, 30))
    assert state() == before


@pytest.mark.parametrize(("kind", "args"), [("cat", {}), ("vit", {"global_pool": "avg", "class_token": False})])
def test_with_mean_pooling_the_evidence_is_the_head_on_each_token(kind, args):
    model, pixels = mini(kind, **args).requires_grad_(False), torch.randn(3, 50, 70)
    evidence, head = class_evidence(model, pixels, 4), model.get_classifier()
    tokens = model.forward_features(pixels[None])[0]
    tokens = tokens.flatten(1).T if kind == "cat" else tokens
    close(evidence.flatten() * len(tokens) + head.bias[4], head(tokens)[:, 4], 1e-5)
    assert over_pixels(model, evidence, pixels.shape[1:]).shape == (50, 70)


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["cat_small", "vit_classic_tiny_patch16_224"])
def test_a_classs_evidence_peaks_in_its_own_photo(name):
    model = load_model(name)
    mosaic = make_mosaic(photo_batch(model))
    tabby, espresso = 281, 967
    assert [peak_quarter(class_evidence(model, mosaic, index)) for index in (tabby, espresso)] == [0, 1]


def test_the_picture(cli, tmp_path):
    photo().save(tmp_path / "a.png")
    command = ["predict", tmp_path / "a.png", "--checkpoint", GOLDEN, "--attention", tmp_path / "out.png"]
    assert cli(*command)[0] == 0
    width, height = Image.open(tmp_path / "out.png").size
    assert round(width / height) == 3
    assert "--force" in cli(*command)[2] and cli(*command, "--force")[0] == 0
