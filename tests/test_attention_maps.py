import pytest
import torch
from PIL import Image

from timm_cat import attention_maps
from timm_cat.attention_picture import heat_maps

from .support import GOLDEN, close, mini, photo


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


def test_attention_that_cannot_reach_the_output_gets_no_heat():
    model = mini()
    for stage in model.stages:
        torch.nn.init.zeros_(stage.blocks[0].cpsa.attn.proj.weight)
    heat = heat_maps(model, torch.randn(3, 50, 70))
    assert heat["IPSA"].shape == (50, 70) and heat["IPSA"].any() and not heat["CPSA"].any()


def test_the_picture(cli, tmp_path):
    photo().save(tmp_path / "a.png")
    command = ["predict", tmp_path / "a.png", "--checkpoint", GOLDEN, "--attention", tmp_path / "out.png"]
    assert cli(*command)[0] == 0
    width, height = Image.open(tmp_path / "out.png").size
    assert round(width / height) == 3
    assert "--force" in cli(*command)[2] and cli(*command, "--force")[0] == 0
