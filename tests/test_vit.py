"""The classic ViT against vit-pytorch and the sin-cos formula."""

import math
import random
import re

import pytest
import timm
import torch
from vit_pytorch import ViT

from timm_cat import CheckpointError, load_model
from timm_cat.loading import ARCHITECTURES

from .support import MINI_VIT, close, dense, mini, python


def peer_and_hints(seed, **fixed):
    pick = random.Random(seed).choice
    patch, dim = (pick([2, 3, 4]), pick([2, 4])), pick([8, 15, 24])
    heads, dim_head = [(1, dim), (1, 5), (3, 7), (2, 16)][seed % 4]
    size = (patch[0] * pick([1, 3]), patch[1] * pick([2, 5]))
    options = {"depth": pick([1, 3]), "mlp_dim": pick([5, 40]), "pool": pick(["cls", "mean"]), "channels": pick([1, 3])}
    options |= fixed
    peer = ViT(image_size=size, patch_size=patch, num_classes=6, dim=dim, heads=heads, dim_head=dim_head, **options)
    return (
        dense(peer),
        {"img_size": size, "patch_size": patch, "num_heads": heads},
        torch.randn(2, options["channels"], *size),
    )


@pytest.mark.parametrize("seed", range(16))
def test_matches_vit_pytorch(seed, tmp_path):
    peer, hints, images = peer_and_hints(seed)
    torch.save(peer.state_dict(), tmp_path / "vit.pth")
    model = load_model(tmp_path / "vit.pth", **hints)
    close(model(images), peer(images))
    close(model.forward_head(model.forward_features(images)), peer(images))


@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize("norms_round_patches", [True, False])
@pytest.mark.parametrize("norm_in_head", [True, False])
def test_older_layouts(pool, norms_round_patches, norm_in_head, tmp_path):
    """Today's modules, rearranged as the older versions had them. Those keep the class token under mean pooling."""
    peer, hints, images = peer_and_hints(2, pool="cls")
    peer.pool = "cls" if pool == "token" else "mean"
    if not norms_round_patches:
        peer.to_patch_embedding = torch.nn.Sequential(*peer.to_patch_embedding[::2])
    if norm_in_head:
        peer.mlp_head = torch.nn.Sequential(peer.transformer.norm, peer.mlp_head)
        peer.transformer.norm = torch.nn.Identity()
    state = peer.state_dict() | {name: getattr(peer, name)[None] for name in ("cls_token", "pos_embedding")}
    if norm_in_head:
        for old, new in (("to_", "fn.to_"), ("net.0", "norm"), ("net.1", "fn.net.0"), ("net.4", "fn.net.3")):
            state = {re.sub(rf"(?<=\d\.){old}", new, name): tensor for name, tensor in state.items()}
    torch.save(state, tmp_path / "vit.pth")
    with pytest.raises(CheckpointError, match="do not tell its global_pool"):
        load_model(tmp_path / "vit.pth", **hints)
    close(load_model(tmp_path / "vit.pth", global_pool=pool, **hints)(images), peer(images))


def test_the_head_count_is_asked_for(tmp_path):
    peer, hints, _ = peer_and_hints(3)
    torch.save(peer.state_dict(), tmp_path / "vit.pth")
    with pytest.raises(CheckpointError, match="do not tell its num_heads"):
        load_model(tmp_path / "vit.pth", **hints | {"num_heads": None})


@pytest.mark.parametrize("dim", [1, 15, 24])
def test_sincos_table(dim):
    with torch.device("meta"):
        model = timm.create_model("vit_sincos_tiny_patch4_32", **MINI_VIT | {"embed_dim": dim})
    model.to_empty(device="cpu").init_non_persistent_buffers()
    waves = (math.sin, math.cos)
    expected = [[waves[j % 2](p / 10000 ** (2 * (j // 2) / dim)) for j in range(dim)] for p in range(65)]
    close(model.pos_embed[0].double(), torch.tensor(expected, dtype=torch.float64), 1e-7)
    assert "pos_embed" not in model.state_dict()


def test_a_hook_on_the_last_block_sees_every_token():
    model, shapes = mini("vit"), []
    model.blocks[-1].norm1.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    model.blocks[-1].register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    model(torch.randn(1, 3, 30, 32))
    assert shapes == [(1, 65, 24)] * 2


def test_no_name_of_timms_is_taken():
    timms = python("-c", "import timm; print(*timm.list_models())", env={"TIMM_CAT_AUTOLOAD": "0"}).stdout.split()
    assert set(timm.list_models()) - set(timms) == set(ARCHITECTURES) and len(ARCHITECTURES) == 11


def test_a_sincos_model_that_reads_positions_stays_right_at_other_widths():
    def lit_cells(count, width):
        cells, images = torch.randint(4, (count,)), 0.3 * torch.randn(count, 3, 32, width)
        lit = torch.nn.functional.one_hot(cells, 4).view(count, 1, 2, 2).float()
        return images + torch.nn.functional.interpolate(lit, (32, width)), cells

    model = timm.create_model("vit_sincos_tiny_patch4_32", embed_dim=48, depth=2, dim_head=16, num_classes=4)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=400)
    for _ in range(400):
        images, cells = lit_cells(32, 32)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), cells).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    for width in (24, 32, 40, 48):
        images, cells = lit_cells(200, width)
        assert (model.eval()(images).argmax(1) == cells).float().mean() > 0.95
