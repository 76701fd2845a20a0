"""Our models in transformers and peft."""

import peft
import pytest
import timm
import torch
import transformers

from timm_cat import save_model

from .support import MINIS, close, dense, mini, photo


@pytest.mark.parametrize("kind", MINIS)
def test_timm_wrapper_loads_our_folder(kind, tmp_path):
    model = mini(kind, num_classes=3)
    model.pretrained_cfg["label_names"] = ["a", "b", "c"]
    save_model(model, tmp_path)
    wrapper = transformers.TimmWrapperForImageClassification.from_pretrained(tmp_path)
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(photo())["pixel_values"]
    close(pixels[0], timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo()), 0)
    close(wrapper(pixels).logits, model(pixels), 1e-5)
    assert wrapper.config.id2label == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize("name", ["cat_tiny", "vit_sincos_tiny_patch16_224"])
def test_detr_comes_back_the_same(name, tmp_path):
    backbone = transformers.TimmBackboneConfig(backbone=name, out_indices=[1, 2, 3])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    saved = transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes)).eval()
    saved.save_pretrained(tmp_path)
    loaded, images = transformers.DetrModel.from_pretrained(tmp_path), torch.randn(1, 3, 64, 64)
    close(*(model.backbone(images, torch.ones(1, 64, 64))[-1][0] for model in (loaded, saved)), 1e-6)


def test_timm_backbone():
    backbone = dense(
        transformers.TimmBackbone(transformers.TimmBackboneConfig(backbone="cat_tiny", out_indices=[1, 3]))
    )
    images = torch.randn(1, 3, 65, 40)
    outputs = backbone(images, output_hidden_states=True)
    stages = backbone._backbone.model.forward_intermediates(images, intermediates_only=True)
    assert backbone.channels == [128, 512]
    close(list(outputs.hidden_states), stages)
    close(list(outputs.feature_maps), stages[1::2])
    close(list(backbone(images).feature_maps), stages[1::2])


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_every_lora_adapter_learns_and_merges(kind, tmp_path):
    model, images = mini(kind), torch.randn(2, 3, 70, 60)
    before = model(images).detach()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["qkv", "proj"]))
    adapted(images).square().sum().backward()
    assert all(parameter.grad.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)
    torch.optim.AdamW(adapted.parameters(), 0.05).step()
    after = adapted(images).detach()
    assert (after - before).abs().max() > 0.01
    merged = adapted.merge_and_unload()
    close(merged(images), after)
    save_model(merged, tmp_path)
