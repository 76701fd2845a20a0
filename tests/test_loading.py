"""`load_model` on each format."""

import argparse
import importlib.util

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from timm_cat import CheckpointError, load_model
from timm_cat.loading.labels import class_names

from .support import GOLDEN, ROOT, close, dense, golden, golden_state, random_architecture


def test_the_authors_checkpoint_needs_no_yacs_and_leaves_torch_as_it_was():
    assert importlib.util.find_spec("yacs") is None
    allowed = set(torch.serialization.get_safe_globals())
    model = load_model(GOLDEN)
    assert not model.training and set(torch.serialization.get_safe_globals()) == allowed
    close(model(golden()["classify/input"]), golden()["classify/logits"])


def test_a_detection_checkpoint_keeps_its_stage_norms(cli, tmp_path):
    state = {name: t for name, t in golden_state().items() if not name.startswith(("norm.", "head."))}
    state["ape"] = state["ape"].transpose(1, 2).unflatten(2, (56, 56))
    state |= {f"norm{i}.{part}": torch.randn(8 << i) for i in range(4) for part in ("weight", "bias")}
    detector = {f"backbone.{name}": t for name, t in state.items()} | {"neck.conv.weight": torch.ones(3)}
    torch.save({"state_dict": detector, "meta": {"epoch": 12}}, tmp_path / "det.pth")
    expected = [
        F.layer_norm(
            golden()[f"dense_97x130/stage{i}"].movedim(1, 3), [8 << i], state[f"norm{i}.weight"], state[f"norm{i}.bias"]
        )
        for i in range(4)
    ]
    assert cli("convert", tmp_path / "det.pth", tmp_path / "det")[0] == 0
    for model in (
        load_model(tmp_path / "det.pth", features_only=True),
        timm.create_model(f"local-dir:{tmp_path / 'det'}", pretrained=True, features_only=True).eval(),
    ):
        close([features.movedim(1, 3) for features in model(golden()["dense_97x130/input"])], expected)


@pytest.mark.parametrize("seed", range(20))
def test_the_architecture_is_read_from_the_weights(seed, tmp_path):
    name, args = random_architecture(seed)
    model = dense(timm.create_model(name, **args))
    prefix, dtype = (
        ("", "module.", "_orig_mod.", "module._orig_mod.", "")[seed % 5],
        (torch.float32, torch.half)[seed % 3 == 0],
    )
    state = {prefix + key: tensor.to(dtype) for key, tensor in model.state_dict().items()}
    model.load_state_dict({key.removeprefix(prefix): tensor for key, tensor in state.items()})
    (save_file if seed % 4 < 2 else torch.save)(state, tmp_path / "weights")
    hints = {key: args[key] for key in ("num_heads", "img_size", "global_pool")} if seed % 2 else {}
    images = torch.randn(2, args["in_chans"], 30, 41)
    close(load_model(tmp_path / "weights", **hints)(images), model(images), 0)


def test_a_training_checkpoint_gives_its_ema_and_its_arguments(tmp_path):
    shape = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2), "act_layer": "silu"}
    plain, ema = (dense(timm.create_model("cat_tiny", global_pool="max", **shape)) for _ in range(2))
    args = argparse.Namespace(
        model="cat_tiny", model_kwargs=shape, gp="max", img_size=48, crop_pct=0.7, mean=[0.1], std=[0.2]
    )
    torch.save(
        {"args": args, "state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}, tmp_path / "last.pth.tar"
    )
    model, images = load_model(tmp_path / "last.pth.tar"), torch.randn(1, 3, 48, 48)
    close(model(images), ema(images), 0)
    close(load_model(tmp_path / "last.pth.tar", use_ema=False)(images), plain(images), 0)
    config = timm.data.resolve_model_data_config(model)
    assert [config[key] for key in ("input_size", "crop_pct", "mean")] == [(3, 48, 48), 0.7, (0.1, 0.1, 0.1)]
    assert class_names(model)[281] == "class 281"  # It has 1,000 classes, but nothing says they are ImageNet's.


def test_a_new_head_keeps_the_rest():
    model, images = load_model(GOLDEN, num_classes=3), torch.randn(1, 3, 40, 40)
    assert model(images).shape == (1, 3)
    close(model.forward_features(images), load_model(GOLDEN).forward_features(images), 0)


def test_a_named_architecture_must_fit_the_file():
    with pytest.raises(CheckpointError, match=GOLDEN.name):
        load_model(GOLDEN, model="cat_small")


@pytest.mark.parametrize("kind", ["cat", "vit", "sincos"])
def test_folders_saved_by_the_first_release_still_load(kind):
    folder = ROOT / "tests/saved" / kind
    expected = load_file(folder.parent / "expected.safetensors")
    for model in (load_model(folder), timm.create_model(f"local-dir:{folder}", pretrained=True).eval()):
        close(model(expected["input"]), expected[kind], 1e-5)
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
