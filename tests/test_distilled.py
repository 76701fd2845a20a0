"""The default CAT weights, from the shipped corrections."""

import pytest
import timm
import torch
from safetensors.torch import load_file

from timm_cat import CheckpointError
from timm_cat.weights import distilled

from .support import GOLDEN, close, photo_batch

downloads = pytest.mark.downloads


def source_of(name):
    return timm.create_model(distilled.SOURCES[name].removeprefix("timm/"), pretrained=True).eval()


def test_the_corrections_are_small():
    files = list(distilled.CORRECTIONS.iterdir())
    assert {file.stem for file in files} == set(distilled.SOURCES)
    assert sum(file.stat().st_size for file in files) < 25e6


@downloads
@pytest.mark.parametrize("name", list(distilled.SOURCES))
@torch.no_grad()
def test_the_default_is_what_was_trained_and_answers_as_its_teacher(name, caplog):
    model = timm.create_model(name, pretrained=True).eval()
    assert model.pretrained_cfg["tag"] == "distilled_in1k" and "not the paper's" in caplog.text
    noise = torch.randn(1, 3, 64, 256, generator=torch.Generator().manual_seed(0))
    close(model(noise), load_file(GOLDEN.with_name("distilled_expected.safetensors"))[name], 1e-3)
    teacher, images = source_of(name), photo_batch(model)[:2]
    assert (model(images).argmax(1, keepdim=True) == teacher(images).topk(2).indices).any(1).all()

    # Only CPSA reaches from one 224 px tile to the next.
    pairs = (torch.cat([images[:1], neighbour], dim=3) for neighbour in images.split(1))
    beside_itself, beside_another = (model.forward_features(pair)[..., :7] for pair in pairs)
    assert (beside_itself - beside_another).abs().max() > 1e-2


@downloads
@torch.no_grad()
def test_the_options_keep_the_weights():
    usual, images = timm.create_model("cat_tiny", pretrained=True).eval(), torch.randn(1, 1, 70, 90)
    options = {"in_chans": 1, "pos_embed": "none", "depths": (1, 2, 3, 1), "img_size": 96, "window_size": 9}
    backbone = timm.create_model("cat_tiny", True, features_only=True, **options).eval()
    usual.set_input_size(96, window_size=9)
    close(backbone(images), usual.forward_intermediates(images.expand(-1, 3, -1, -1), intermediates_only=True), 2e-3)


@downloads
@torch.no_grad()
def test_the_position_table_follows_the_size_and_is_left_out_only_aloud(caplog):
    usual, images = timm.create_model("cat_small", pretrained=True).eval(), torch.randn(1, 3, 96, 128)
    assert usual.pos_embed.table.any()
    close(timm.create_model("cat_small", True, img_size=(96, 128)).eval()(images), usual(images), 1e-4)
    assert "leaves out" not in caplog.text
    without = timm.create_model("cat_small", True, pos_embed="none").eval()
    assert "leaves out the position table" in caplog.text
    usual.pos_embed.table.zero_()
    close(without(images), usual(images))


@downloads
def test_another_swin_is_refused():
    state = source_of("cat_small").state_dict()
    state["norm.bias"][0] += 1e-6
    with pytest.raises(CheckpointError, match="checksum is not that of timm/swin_tiny"):
        timm.create_model("cat_small.distilled_in1k", True, pretrained_cfg_overlay={"state_dict": state})
    inherited = timm.create_model("cat_small", True, pretrained_cfg_overlay={"state_dict": state})
    close(inherited.head.fc.weight, state["head.fc.weight"], 0)
