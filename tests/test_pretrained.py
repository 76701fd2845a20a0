"""The pretrained tags against the models that they come from."""

import pytest
import timm
import torch

from timm_cat import CheckpointError

from .support import GOLDEN, MINI_CAT, close, dense, golden, golden_state, photo, photo_batch

downloads = pytest.mark.downloads


def without_shifts(swin):
    for block in swin.modules():
        if hasattr(block, "shift_size"):
            block.shift_size, block.attn_mask = (0, 0), None
    return swin.eval()


@downloads
@pytest.mark.parametrize("name", ["cat_small", "cat_base"])
@torch.no_grad()
def test_swin_in1k_is_swin_without_shifts(name, caplog):
    swin = without_shifts(timm.create_model("swin_tiny_patch4_window7_224.ms_in1k", pretrained=True))
    model = timm.create_model(f"{name}.swin_in1k", pretrained=True).eval()
    assert timm.data.resolve_model_data_config(model) == timm.data.resolve_model_data_config(swin)
    images = photo_batch(model)[:2]
    close(model(images), swin(images))
    assert ["not the paper's" in r.getMessage() for r in caplog.records if r.name == "timm_cat"] == [True]


def small_swin(width, **args):
    options = {"img_size": 56, "depths": (2, 2), "num_heads": (width // 32, width // 16)}
    return without_shifts(timm.models.SwinTransformer(embed_dim=width, **options, **args))


def selected_from(swin, tag="swin_init", **args):
    options = {"pretrained_cfg_overlay": {"state_dict": swin.state_dict()}, "img_size": 56, "depths": (1, 1)}
    return timm.create_model(f"cat_tiny.{tag}", True, **options, num_heads=(2, 4), **args).eval()


@torch.no_grad()
def test_selection_recovers_a_swin_whose_channels_and_heads_were_doubled():
    narrow, wide = dense(small_swin(64, num_classes=0)), small_swin(128)
    state = {name: tensor.clone() for name, tensor in narrow.state_dict().items()}
    for name, like in wide.state_dict().items():
        if name.startswith("head."):
            state[name] = like
        for dim in [dim for dim in range(like.dim()) if state[name].shape[dim] != like.shape[dim]]:
            heads = ("qkv" in name and dim == 0) or (name.endswith("attn.proj.weight") and dim == 1)
            runs = state[name].unflatten(dim, (-1, 32 if heads else 1))
            state[name] = runs.repeat_interleave(2, dim).flatten(dim, dim + 1)
    wide.load_state_dict(state)
    images = torch.randn(2, 3, 56, 56)
    close(selected_from(wide)(images), narrow(images))


@torch.no_grad()
def test_selection_keeps_the_same_heads_and_channels_in_every_tensor():
    swin = dense(small_swin(96))
    source, block = swin.layers[0].blocks[1], selected_from(swin).stages[0].blocks[0].ipsa2
    channels = [source.norm1.bias.tolist().index(value) for value in block.norm1.bias.tolist()]
    assert (channels[0], channels[-1]) == (0, 95) and set(torch.tensor(channels).diff().tolist()) == {1, 2}
    heads = [*range(32), *range(64, 96)]
    close(block.attn.qkv.weight.view(3, 64, 64), source.attn.qkv.weight.view(3, 96, 96)[:, heads][..., channels], 0)
    close(block.attn.proj.weight, source.attn.proj.weight[channels][:, heads], 0)
    close(block.attn.rel_pos.relative_position_bias_table, source.attn.relative_position_bias_table[:, [0, 2]], 0)
    merged = selected_from(swin).stages[1].downsample.norm.bias
    close(merged.view(4, 64), swin.layers[1].downsample.norm.bias.view(4, 96)[:, channels], 0)


def test_only_swin_init_leaves_channels_out():
    with pytest.raises(CheckpointError, match="wrong shapes"):
        selected_from(small_swin(96), "official_in1k")
    with pytest.raises(CheckpointError, match="multiple of 32, up to 96"):
        selected_from(small_swin(96), embed_dim=48)


@downloads
@torch.no_grad()
def test_swin_init_has_no_classifier_and_is_not_selected_again_once_saved(cli, tmp_path):
    model, images = timm.create_model("cat_tiny.swin_init", pretrained=True).eval(), torch.randn(1, 3, 64, 64)
    assert model(images).shape == (1, 512)
    with_head = timm.create_model("cat_tiny.swin_init", pretrained=True, num_classes=1000).eval()
    close(with_head.forward_features(images), model.forward_features(images), 0)
    assert cli("convert", "cat_tiny.swin_init", tmp_path / "m")[0] == 0
    close(timm.create_model(f"local-dir:{tmp_path / 'm'}", pretrained=True).eval()(images), model(images), 0)


@downloads
def test_inherited_cpsa_learns():
    model = timm.create_model("cat_small.swin_in1k", pretrained=True, drop_path_rate=0.0)
    blocks = [module for name, module in model.named_modules() if name.endswith(".cpsa")]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    assert not any(block.attn.proj.weight.any() for block in blocks)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(1, 3, 64, 64))[0, 0].backward()
        optimizer.step()
    assert all(block.attn.proj.weight.any() and block.mlp.fc2.weight.any() for block in blocks)
    assert all(block.attn.qkv.weight.grad.any() for block in blocks)


@downloads
@pytest.mark.parametrize("name", timm.list_pretrained("vit_classic_*"))
@torch.no_grad()
def test_folded_vit_matches_its_source(name):
    model, source = (timm.create_model(each, pretrained=True).eval() for each in (name, name.replace("classic_", "")))
    assert not any("qkv.bias" in key for key in model.state_dict())
    assert timm.data.resolve_model_data_config(model) == timm.data.resolve_model_data_config(source)
    images = photo_batch(model)
    close(model(images), source(images), 5e-3)


@downloads
@torch.no_grad()
def test_folded_vit_adapts_as_its_source_does():
    names = ("vit_classic_tiny_patch16_224", "vit_tiny_patch16_224")
    model, source = (timm.create_model(n, True, img_size=(96, 160), in_chans=1, num_classes=0).eval() for n in names)
    images = torch.rand(2, 1, 96, 160)
    close(model(images), source(images), 5e-3)


@downloads
def test_the_command_calls_the_cat_a_cat(cli, tmp_path):
    photo().save(tmp_path / "chelsea.png")
    status, out, _ = cli("predict", tmp_path / "chelsea.png", "--top-k", 1)
    assert status == 0 and " cat" in out.splitlines()[1]


def from_url(hub, tmp_path):
    overlay = {"url": f"{hub.url}/cat.pth"}
    return timm.create_model("cat_tiny", True, pretrained_cfg_overlay=overlay, cache_dir=tmp_path, **MINI_CAT).eval()


def test_official_url(hub, tmp_path):
    hub.pages["/cat.pth"] = GOLDEN.read_bytes()
    close(from_url(hub, tmp_path)(golden()["classify/input"]), golden()["classify/logits"])


@pytest.mark.parametrize("fault", ["404", "page", "dropped"])
def test_a_failed_download_says_what_to_do_and_is_not_cached(hub, tmp_path, fault):
    hub.pages = {"/cat.pth": b"<html>Sign in</html>"} if fault == "page" else {}
    hub.drop = "cat.pth" if fault == "dropped" else None
    with pytest.raises(CheckpointError, match=r"CAT/releases.*load_model.*cat_small\.swin_in1k"):
        from_url(hub, tmp_path)
    hub.pages, hub.drop = {"/cat.pth": GOLDEN.read_bytes()}, None
    assert from_url(hub, tmp_path).num_classes == 10


def test_timms_routes_take_the_authors_files_and_their_preprocessing(tmp_path):
    torch.save(golden_state(), tmp_path / "bare.pth")
    for route in (
        {"pretrained": True, "pretrained_cfg_overlay": {"file": GOLDEN}},
        {"checkpoint_path": tmp_path / "bare.pth"},
    ):
        model = timm.create_model("cat_small", **MINI_CAT, **route).eval()
        close(model(golden()["classify/input"]), golden()["classify/logits"])
        assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.875


@pytest.mark.parametrize("route", [{}, {"num_classes": 3}, {"features_only": True}, {"in_chans": 1}])
@pytest.mark.parametrize(("depths", "fault"), [((1, 1, 3, 1), "missing"), ((1, 1, 1, 1), "surplus")])
def test_no_route_loads_part_of_a_model(route, depths, fault):
    with pytest.raises(CheckpointError, match=f"{GOLDEN.name}.*{fault} tensors"):
        timm.create_model(
            "cat_tiny", True, pretrained_cfg_overlay={"file": GOLDEN}, **MINI_CAT | route | {"depths": depths}
        )


def test_a_grey_model_sees_what_the_colour_one_sees():
    colour, grey = (
        timm.create_model("cat_tiny", True, pretrained_cfg_overlay={"file": GOLDEN}, in_chans=chans, **MINI_CAT).eval()
        for chans in (3, 1)
    )
    images = torch.randn(1, 1, 50, 50)
    close(grey(images), colour(images.expand(-1, 3, -1, -1)))
