"""A saved model comes back as the model that was trained, however it was saved."""

import argparse
import copy
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

from timm_cat import CAT, CheckpointError, ClassicViT, load_model, save_model
from timm_cat.loading.labels import class_names
from timm_cat.tasks.images import Preprocessor
from timm_cat.weights import formats
from timm_cat.weights.preprocessing import data_config

from .support import GOLDEN, MINI_VIT, MINIS, ROOT, close, dense, mini, photo, random_architecture, train_args


def random_model(seed):
    pick = random.Random(seed).choice
    name, args = random_architecture(seed)
    args |= {"in_chans": pick([1, 3]), "num_classes": pick([1, 4]), "global_pool": pick(["avg", "max"])}
    args |= {"act_layer": pick(["gelu", "relu", nn.SiLU]), "norm_layer": pick([nn.LayerNorm, "rmsnorm"])}
    args |= {"scores": pick([None, "sigmoid"]), "input_img_mode": pick([None, "RGB" if args["in_chans"] == 3 else "L"])}
    cfg = {
        "crop_pct": pick([0.6, 1.0]),
        "crop_mode": pick(["center", "squash", "border"]),
        "interpolation": pick(["nearest", "bilinear"]),
        "mean": pick([(0.1, 0.2, 0.7), (0.5, 0.5, 0.5)]),
        "std": pick([(0.9, 0.2, 0.4), (1.0, 1.0, 1.0)]),
        "label_names": list("wxyz")[: args["num_classes"]],
    }
    model = dense(timm.create_model(name, pretrained_cfg_overlay=cfg, **args))
    if pick([True, False]):
        model.set_input_size((30, 22), **({} if seed % 2 else {"window_size": 4}))
    return model


def saved(contents, folder):
    torch.save(contents, folder / "w.pth")
    return folder / "w.pth"


def as_folder(model, folder):
    save_model(model, folder / "m")
    return folder / "m"


def by_create_model(model, folder):
    overlay = {"file": saved(model.state_dict(), folder)}
    return timm.create_model(model.pretrained_cfg["architecture"], True, pretrained_cfg_overlay=overlay).eval()


def by_transformers(model, folder):
    import transformers

    transformers.AutoModelForImageClassification.from_pretrained(as_folder(model, folder)).save_pretrained(folder / "t")
    return load_model(folder / "t")


ROUTES = {
    "state dict": lambda m, f: load_model(saved(m.state_dict(), f)),
    "wrapped": lambda m, f: load_model(saved({"x": nn.ModuleDict({"net": torch.compile(m)}).state_dict()}, f)),
    "timm's ema": lambda m, f: load_model(saved(timm.utils.get_state_dict(timm.utils.ModelEmaV3(m)), f)),
    "pickled model": lambda m, f: load_model(saved(pickle.loads(pickle.dumps(m)).state_dict(), f)),
    "create_model": by_create_model,
    "folder": lambda m, f: load_model(as_folder(m, f)),
    "local-dir": lambda m, f: timm.create_model(f"local-dir:{as_folder(m, f)}", pretrained=True).eval(),
    "lone safetensors": lambda m, f: load_model(shutil.move(as_folder(m, f) / "model.safetensors", f / "w")),
    "transformers": by_transformers,
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("way", ROUTES)
def test_the_same_logits_from_the_same_image_file(way, seed, tmp_path, caplog):
    model, image = random_model(seed), photo().resize((70, 50)).convert("RGBA")
    image.paste((200, 0, 0, 0), (0, 0, 30, 30))
    image.save(tmp_path / "a.png")
    loaded = ROUTES[way](model, tmp_path)
    close(*(each(Preprocessor(each)(tmp_path / "a.png")[None]) for each in (loaded, model)), 0)
    assert (class_names(loaded), loaded.scores) == (class_names(model), model.scores)
    assert "assumed" not in caplog.text


@pytest.mark.parametrize("kind", MINIS)
def test_the_description_adds_no_key_and_timm_reads_the_file(kind, tmp_path):
    model, other = mini(kind), mini(kind)
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()]
    timm.models.load_checkpoint(other, str(saved({"state_dict": model.state_dict()}, tmp_path)), weights_only=True)
    close(other.state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("make", [lambda: CAT(32, embed_dim=12, act_layer="relu"), lambda: ClassicViT(32, **MINI_VIT)])
def test_a_model_made_without_timm(make, tmp_path):
    model, images = dense(make()), torch.randn(1, 3, 32, 32)
    loaded = load_model(saved(model.state_dict(), tmp_path))
    close(loaded(images), model(images), 0)
    assert data_config(loaded)["input_size"] == (3, 32, 32)


def test_a_state_dict_is_made_whatever_the_model_was_given(tmp_path):
    model = mini(features_only=False, out_indices=(0,), embed_dim=np.int64(8), dynamic_img_size=True)
    model.pretrained_cfg.update(label_names=np.arange(10), mean=torch.ones(3))
    assert class_names(load_model(saved(model.state_dict(), tmp_path)))[9] == "9"
    model.head = None
    assert load_model(saved(model.state_dict(), tmp_path)).num_classes == 0


def test_a_layer_that_has_no_name_is_asked_for(tmp_path):
    model, images = mini(act_layer=nn.Softsign), torch.randn(1, 3, 20, 20)
    with pytest.raises(CheckpointError, match="custom act_layer"):
        load_model(saved(model.state_dict(), tmp_path))
    close(load_model(tmp_path / "w.pth", act_layer=nn.Softsign)(images), model(images), 0)


def test_a_head_taken_out_of_a_state_dict(tmp_path):
    state = mini().state_dict()
    del state["head.fc.weight"], state["head.fc.bias"]
    assert load_model(saved(state, tmp_path)).num_classes == 0
    del state["pos_embed.table"]
    with pytest.raises(CheckpointError, match="missing tensors: pos_embed"):
        load_model(saved(state, tmp_path))


def test_a_stripped_file_gives_its_size_and_one_line_of_assumptions(tmp_path, caplog):
    path = saved(dict(mini(img_size=48).state_dict()), tmp_path)
    config = data_config(load_model(path, mean=0.3))
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert (config["input_size"], config["crop_pct"]) == ((3, 48, 48), 0.875)
    assert "global_pool='avg'" in line and "crop_pct=0.875" in line and "mean" not in line and "\n" not in line


@pytest.mark.parametrize("name", ["vit_sincos_tiny_patch4_32", "vit_classic_tiny_patch4_32"])
@pytest.mark.parametrize("size", [16, (8, 32), 24])
def test_img_size_means_the_same_with_and_without_a_name(name, size, tmp_path):
    shape = {"embed_dim": 24, "depth": 1, "num_heads": 2, "global_pool": "token"}
    trained_at = 16 if size == 24 and "classic" in name else size  # A learned table shows that it needs resizing.
    model, images = dense(timm.create_model(name, img_size=trained_at, **shape)), torch.randn(1, 3, 20, 28)
    path = saved(dict(model.state_dict()), tmp_path)
    model.set_input_size(size)
    for loaded in (load_model(path, img_size=size, **shape), load_model(path, model=name, img_size=size, **shape)):
        close(loaded(images), model(images), 1e-6)
        assert data_config(loaded)["input_size"] == data_config(model)["input_size"]


def test_a_file_is_converted_once(monkeypatch):
    calls, real = [], formats.AUTHORS.convert
    counted = formats.AUTHORS._replace(convert=lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(formats, "FORMATS", (counted, *formats.FORMATS[1:]))
    load_model(GOLDEN, img_size=64, num_classes=2)
    assert calls == [1]


@pytest.mark.parametrize("name", ["train_py_cat", "train_py_sincos"])
def test_checkpoints_saved_by_the_first_release(name):
    """Its `load_model` gave the expected values."""
    model = load_model(ROOT / f"tests/saved/{name}.pth.tar")
    expected = json.loads((ROOT / "tests/saved/train_py_expected.json").read_text())[name]
    images = load_file(ROOT / "tests/saved/expected.safetensors")["input"]
    close(model(images), torch.tensor(expected["logits"]), 1e-5)
    assert json.loads(json.dumps(data_config(model))) == expected["preprocessing"]


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


WRAPPINGS = {
    "lightning": lambda m: {"state_dict": prefixed(m, "model.") | {"loss.weight": torch.ones(10)}, "epoch": 3},
    "tutorial": lambda m: {"model_state_dict": m.state_dict(), "optimizer_state_dict": {"state": {}}},
    "nested": lambda m: {"app": {"net": prefixed(m, "module._orig_mod.backbone.")}},
    "averaged": lambda m: torch.optim.swa_utils.AveragedModel(m).state_dict(),
    "mixed with metadata": lambda m: {**m.state_dict(), "epoch": 3},
    "scripted": lambda m: torch.jit.script(m).state_dict(),
    "old scripted": lambda m: (
        m.state_dict() | {"stages.0.blocks.0.ipsa1.attn.rel_pos.relative_position_index": torch.ones(9)}
    ),
    "other args": lambda m: {"model": m.state_dict(), "args": argparse.Namespace(model=3, mean="auto", out=Path("x"))},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_model_under_any_key_and_prefix(wrapping, tmp_path):
    model, images = mini(), torch.randn(1, 3, 30, 30)
    close(load_model(saved(WRAPPINGS[wrapping](model), tmp_path))(images), model(images), 0)


def test_another_trainers_input_size(tmp_path):
    path = saved({"model": mini().state_dict(), "args": argparse.Namespace(input_size=40, crop_pct=0.5)}, tmp_path)
    assert [data_config(load_model(path))[key] for key in ("input_size", "crop_pct")] == [(3, 40, 40), 0.5]


@pytest.mark.parametrize("kind", MINIS)
def test_a_torchscript_archive(kind, tmp_path):
    model, images = mini(kind), torch.randn(1, 3, 32, 32)
    torch.jit.script(model).save(tmp_path / "m.pt")
    hints = {} if kind == "cat" else {"num_heads": 2, "global_pool": "token"}
    close(load_model(tmp_path / "m.pt", **hints)(images), model(images), 0)


def test_no_code_in_a_torchscript_archive_is_run(tmp_path):
    import zipfile

    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps(MakesAFolder())), archive.writestr("m/constants.pkl", b"")
    with pytest.raises(CheckpointError, match="no state dict"):
        load_model(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


def test_shards(tmp_path):
    model, images = mini(global_pool="max"), torch.randn(1, 3, 30, 30)
    folder = as_folder(model, tmp_path)
    (folder / "model.safetensors").unlink()
    huggingface_hub.save_torch_state_dict(model.state_dict(), folder, max_shard_size="60KB")
    close(timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images), model(images), 0)
    (folder / "config.json").unlink()
    for source in (folder, folder / "model.safetensors.index.json"):
        close(load_model(source, global_pool="max")(images), model(images), 0)
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name}: this shard is missing"):
        load_model(folder)


@pytest.mark.parametrize("pack", [lambda pair: {k: m.state_dict() for k, m in pair.items()}, nn.ModuleDict.state_dict])
def test_two_candidates(pack, tmp_path):
    pair, images = nn.ModuleDict({"student": mini(), "teacher": mini(global_pool="max")}), torch.randn(1, 3, 30, 30)
    with pytest.raises(CheckpointError, match="2 candidates.*'student', 'teacher'.*--key"):
        load_model(saved(pack(pair), tmp_path))
    close(load_model(tmp_path / "w.pth", key="teacher")(images), pair["teacher"](images), 0)


def test_layers_beside_the_model_are_not_dropped_silently(tmp_path, caplog):
    path = saved(nn.ModuleDict({"body": mini(num_classes=0), "fc": nn.Linear(16, 3)}).state_dict(), tmp_path)
    with pytest.raises(CheckpointError, match="larger network.*fc.weight.*--key body"):
        load_model(path)
    assert load_model(path, key="body").num_classes == 0 and "Left out" in caplog.text


def test_unmerged_adapters(tmp_path):
    adapted = peft.get_peft_model(mini(), peft.LoraConfig(r=2, target_modules=["qkv"]))
    for state in (adapted.state_dict(), peft.get_peft_model_state_dict(adapted)):
        with pytest.raises(CheckpointError, match="unmerged adapters.*merge_and_unload"):
            load_model(saved(state, tmp_path))


@pytest.mark.parametrize(
    ("run", "steps", "epoch", "choice", "takes_ema"),
    [
        ({"model_ema_decay": 0.9998}, 2000, 9, None, False),
        ({"model_ema_decay": 0.9998}, 2000, 9, True, True),
        ({"model_ema_decay": 0.9998}, 30000, 9, None, True),
        ({"model_ema_decay": 0.9998}, 30000, 9, False, False),
        ({"model_ema_decay": 0.9998, "model_ema_warmup": True}, 20, 0, None, True),
        ({"model_ema_decay": 0.9998}, None, 299, None, False),
        ({"model_ema_decay": 0.9}, None, 299, None, True),
        ({}, 1, 0, None, True),
    ],
)
def test_the_ema_is_taken_once_it_has_caught_up(run, steps, epoch, choice, takes_ema, tmp_path, caplog):
    plain, ema = mini(), mini()
    optimizer = {"state": {0: {"step": torch.tensor(float(steps))} if steps else {}}, "param_groups": [{}]}
    contents = {"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict(), "optimizer": optimizer}
    loaded = load_model(saved(contents | {"epoch": epoch, "args": train_args(**run)}, tmp_path), use_ema=choice)
    close(loaded.state_dict(), (ema if takes_ema else plain).state_dict(), 0)
    assert choice is not None or f"Took the {'EMA' if takes_ema else 'plain'} weights" in caplog.text


def test_what_a_run_states_wins_and_its_start_may_be_gone(tmp_path):
    start = mini(global_pool="max", scores="sigmoid")
    start.pretrained_cfg.update(std=(0.3, 0.3, 0.3), crop_pct=0.6, crop_mode="squash", label_names=list("abcdefghij"))
    args = train_args(model="local-dir:gone", crop_pct=0.8, input_size=[3, 20, 40], input_img_mode="YCbCr")
    path = saved({"state_dict": start.state_dict(), "args": args}, tmp_path)
    for model in (load_model(path), timm.create_model("cat_tiny", True, pretrained_cfg_overlay={"file": path})):
        config = data_config(model)
        assert [config[key] for key in ("std", "crop_pct", "crop_mode")] == [(0.3, 0.3, 0.3), 0.8, "center"]
        assert (config["input_size"], model.global_pool, model.input_img_mode) == ((3, 20, 40), "max", "YCbCr")
        assert model.scores is None and class_names(model)[0] == "class 0"  # Those were the start's task.


@pytest.mark.parametrize(
    ("classes", "run", "flags", "function"),
    [
        (1, {}, [], torch.sigmoid),
        (3, {"task": "multilabel", "target_key": "a,b,c"}, [], torch.sigmoid),
        (3, {"bce_loss": True}, [], lambda logits: logits.softmax(0)),
        (3, {}, ["--scores", "sigmoid"], torch.sigmoid),
    ],
)
def test_scores_follow_the_head(classes, run, flags, function, cli, tmp_path):
    model = mini(num_classes=classes)
    photo().save(tmp_path / "a.png")
    path = saved({"state_dict": model.state_dict(), "args": train_args(**run)}, tmp_path)
    assert cli("convert", path, tmp_path / "m", *flags)[0] == 0
    expected = function(model(Preprocessor(load_model(path))(tmp_path / "a.png")[None])[0]).max().item()
    for source in ([path, *flags], [tmp_path / "m"]):
        best = json.loads(cli("predict", tmp_path / "a.png", "--json", "--checkpoint", *source)[1])[0]["predictions"][0]
        assert best["probability"] == pytest.approx(expected, abs=1e-6)
        assert best["label"] in "abc" if "target_key" in run else best["label"].startswith("class")


def test_pretrained_path_by_the_newer_scripts_route(tmp_path):
    """They merge the overlay into the cfg before they call `create_model`."""
    start = mini(global_pool="max")
    start.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
    overlay = {"file": str(saved(start.state_dict(), tmp_path)), "num_classes": -1}
    args = timm.models.resolve_model_input_args("cat_tiny", {}, pretrained_cfg_overlay=overlay, num_classes=10)
    model = timm.create_model(pretrained=True, **args)
    assert (model.global_pool, model.pretrained_cfg["mean"]) == ("max", (0.1, 0.2, 0.3))
    assert torch.equal(model.norm.bias, start.norm.bias) and not model.head.fc.bias.any()


def test_a_new_head_forgets_the_old_task(tmp_path):
    save_model(mini(scores="sigmoid"), tmp_path / "m", labels=list("abcdefghij"))
    name = f"local-dir:{tmp_path / 'm'}"
    for model in (load_model(name, num_classes=3), timm.create_model(name, pretrained=True, num_classes=3)):
        assert model.scores is None and class_names(model) == ["class 0", "class 1", "class 2"]


@pytest.mark.parametrize("kind", MINIS)
@pytest.mark.parametrize("how", ["assigned", "emptied", "set one by one"])
def test_no_table_is_stale_after_the_meta_device(kind, how):
    (name, args), model, images = MINIS[kind], mini(kind), torch.randn(1, 3, 40, 40)
    with torch.device("meta"):
        empty = timm.create_model(name, **args).eval()
    if how == "set one by one":  # As transformers does.
        for key, parameter in model.named_parameters():
            owner, _, leaf = key.rpartition(".")
            setattr(empty.get_submodule(owner), leaf, parameter)
    else:
        (empty.to_empty(device="cpu") if how == "emptied" else empty).load_state_dict(
            model.state_dict(), assign=how == "assigned"
        )
    assert not list(empty.buffers())
    close(empty(images), model(images), 0)


def test_an_overwritten_sincos_table_is_saved(tmp_path):
    model, stock, images = mini("sincos"), mini("sincos"), torch.randn(1, 3, 32, 32)
    assert "pos_embed" not in copy.deepcopy(model).bfloat16().float().state_dict()
    model.pos_embed.data.normal_()
    fresh = mini("sincos")
    fresh.load_state_dict(model.state_dict())
    for loaded in (fresh, load_model(saved(model.state_dict(), tmp_path)), load_model(as_folder(model, tmp_path))):
        close(loaded(images), model(images), 0)
    fresh.load_state_dict(dict(model.named_parameters()))  # As once saved.
    close(fresh(images), model(images), 0)
    fresh.load_state_dict(stock.state_dict())
    close(fresh(images), stock(images), 0)


@pytest.mark.parametrize(
    ("kind", "place", "head", "classes"),
    [
        ("cat", "head.fc", lambda: nn.Linear(16, 5), 5),
        ("cat", "head.fc", nn.Identity, 0),
        ("cat", "head", lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)), 5),
        ("vit", "head", lambda: nn.Sequential(nn.Dropout(), nn.Linear(24, 5, bias=False)), 5),
    ],
)
def test_a_classifier_replaced_by_hand(kind, place, head, classes, tmp_path):
    model, images = mini(kind), torch.randn(1, 3, 30, 30)
    model.set_submodule(place, head().eval())
    loaded = load_model(as_folder(model, tmp_path))
    close(loaded(images), model(images), 1e-6)
    assert loaded.num_classes == classes


def test_a_head_that_no_config_describes(tmp_path):
    model = mini()
    model.head.fc = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(ValueError, match="one linear layer"):
        save_model(model, tmp_path / "m")


@pytest.mark.parametrize("window", [12, (3, 5)])
def test_another_window_on_loading_and_afterwards(window, tmp_path):
    model, images = mini(img_size=56), torch.randn(1, 3, 96, 96)
    loaded = load_model(saved(model.state_dict(), tmp_path), img_size=96, window_size=window)
    model.set_input_size(96, window_size=window)
    close(loaded(images), model(images), 1e-6)
    close(load_model(as_folder(model, tmp_path))(images), model(images), 0)
