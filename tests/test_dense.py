"""CAT under detectors and segmenters."""

import pytest
import segmentation_models_pytorch as smp
import torch
from torchvision.models.detection import MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import box_iou

from timm_cat import fpn_backbone

from .support import GOLDEN


def squares():
    images, targets = 0.2 * torch.rand(3, 3, 67, 93), []
    for image, (x, y) in zip(images, [(5, 8), (50, 30), (30, 14)], strict=True):
        mask = torch.zeros(1, 67, 93, dtype=torch.uint8)
        image[0, y : y + 30, x : x + 34] = mask[0, y : y + 30, x : x + 34] = 1
        targets.append({"boxes": torch.tensor([[x, y, x + 34.0, y + 30]]), "labels": torch.tensor([1]), "masks": mask})
    return images, targets


def fit(model, loss, steps):
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.eval()


def overlap(a, b):
    return (a & b).sum() / (a | b).sum()


def test_mask_rcnn_overfits():
    backbone = fpn_backbone(GOLDEN, out_channels=16, drop_path_rate=0.0)
    heads = {
        "box_head": TwoMLPHead(16 * 49, 64),
        "box_predictor": FastRCNNPredictor(64, 2),
        "mask_head": MaskRCNNHeads(16, [16], 1),
        "mask_predictor": MaskRCNNPredictor(16, 16, 2),
    }
    # Few proposals, for speed, and at test time only the best: training never sees the others.
    proposals = {"box_batch_size_per_image": 32, "rpn_post_nms_top_n_train": 60, "rpn_post_nms_top_n_test": 10}
    anchors = AnchorGenerator(5 * [[32]], 5 * [[1.0]])
    model = MaskRCNN(backbone, min_size=67, max_size=93, rpn_anchor_generator=anchors, **proposals, **heads)
    images, targets = squares()
    fit(model, lambda: sum(model(list(images), targets).values()), 150)
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert backbone.body.model.stages[0].blocks[0].cpsa.attn.qkv.weight.grad.any()
    for found, target in zip(model(list(images)), targets, strict=True):
        assert box_iou(found["boxes"][:1], target["boxes"]) > 0.75
        assert overlap(found["masks"][0] > 0.5, target["masks"].bool()) > 0.75


def test_unet_overfits():
    shape = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": 1, "drop_path_rate": 0.0}
    model = smp.Unet("tu-cat_small", encoder_weights=None, decoder_channels=(16, 16, 8, 8, 8), **shape)
    images, targets = squares()
    masks = torch.stack([target["masks"] for target in targets])
    fit(model, lambda: torch.nn.functional.binary_cross_entropy_with_logits(model(images), masks.float()), 80)
    assert all(parameter.grad is not None for parameter in model.encoder.parameters())
    assert model.encoder.model.model.patch_embed.proj.weight.grad.any()
    assert overlap(model(images) > 0, masks.bool()) > 0.9


def test_retinanet_trains_every_weight():
    model = RetinaNet(fpn_backbone(GOLDEN, detector="retinanet", out_channels=16), 2, min_size=67, max_size=93).train()
    images, targets = squares()
    assert [len(level[0, 0]) for level in model.backbone(torch.randn(1, 3, 256, 32)).values()] == [32, 16, 8, 4, 2]
    sum(model(list(images), targets).values()).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("count", range(-1, 4))
def test_frozen_stages(count):
    backbone = fpn_backbone(GOLDEN, frozen_stages=count).train()
    order = [["patch_embed"], ["pos_embed"], *([f"stages.{i}.blocks", f"stages.{i + 1}.downsample"] for i in range(2))]
    frozen = tuple(prefix for step in order[: count + 1] for prefix in step)
    cat = backbone.body.model
    assert all(parameter.requires_grad != name.startswith(frozen) for name, parameter in cat.named_parameters())
    assert all(cat.get_submodule(name).training != (name in frozen) for step in order for name in step)


def test_a_vit_has_no_pyramid():
    with pytest.raises(ValueError, match="needs a CAT"):
        fpn_backbone("vit_classic_tiny_patch4_32", pretrained=False)
