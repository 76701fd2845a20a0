"""timm's scripts, unmodified, and the recipes. Set TIMM_REPO to a checkout of timm: its scripts are not on PyPI."""

import argparse
import csv
import json
import runpy
import shutil
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import yaml
from PIL import Image
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import CheckpointSaver, ModelEmaV3

from timm_cat import finetune, load_model, save_model
from timm_cat.loading.labels import class_names
from timm_cat.tasks.devices import mixed_precision
from timm_cat.tasks.finetuning import few_photos
from timm_cat.tasks.images import Preprocessor

from .support import MINIS, ROOT, close, colour_folder, mini, python

SMALL = ["--model-kwargs", "embed_dim=8", "depths=(1,1)", "num_heads=(1,2)"]
RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))


def test_train_resume_validate_convert_predict(script, cli, tmp_path):
    data, run = colour_folder(tmp_path / "data"), tmp_path / "run"
    shared = [
        "--data-dir",
        data,
        "--model",
        "cat_tiny",
        "--num-classes",
        3,
        "--device",
        "cpu",
        "-j",
        1,
        "-b",
        8,
        *SMALL,
    ]
    shared += ["--img-size", 40, "--crop-pct", 0.7, "--mean", 0.3, 0.4, 0.5, "--gp", "max"]
    train = [script("train.py"), *shared, "--output", tmp_path, "--experiment", "run", "--opt", "adamw", "--lr", 0.01]
    train += [
        "--warmup-epochs",
        0,
        "--layer-decay",
        0.9,
        "--grad-accum-steps",
        2,
        "--model-ema",
        "--model-ema-decay",
        0.5,
    ]
    python(*train, "--epochs", 2)
    python(*train, "--epochs", 8, "--resume", run / "last.pth.tar", "--grad-checkpointing")
    assert [line[0] for line in (run / "summary.csv").read_text().splitlines() if line[0].isdigit()] == list("01234567")

    validated = python(script("validate.py"), *shared, "--checkpoint", run / "last.pth.tar", "--use-ema").stdout
    result = json.loads(validated.partition("--result")[2])
    assert cli("convert", run / "last.pth.tar", tmp_path / "hub", "--labels", data)[0] == 0
    predictions = json.loads(cli("predict", data / "validation", "--model", tmp_path / "hub", "--json")[1])
    right = [item["predictions"][0]["label"] == Path(item["file"]).parent.name for item in predictions]
    assert 100 * sum(right) / len(right) == pytest.approx(result["top1"], abs=0.01) and result["top1"] > 60


@pytest.mark.parametrize(
    "flags",
    [
        "--class-map map.txt --input-size 3 24 40 --interpolation nearest --std 0.5 --model-ema",
        "--dataset torch/image_folder --img-size 32 --crop-pct 0.6 --gp max --torchscript",
        "--in-chans 1 --img-size 32 --mean 0.2 --std 0.7 --no-prefetcher",
        "--input-img-mode RGBA --input-size 4 32 32 --mean 0.5 --std 0.5",
        "--model local-dir:start --pretrained",
        "--pretrained --pretrained-path start.pth --train-img-sizes 16 24",
    ],
)
def test_predict_agrees_with_the_runs_own_validation(flags, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in colour_folder(tmp_path / "data", 4).rglob("*.png"):
        image = Image.open(path).convert("RGBA")
        image.putalpha(Image.linear_gradient("L").resize(image.size))
        image.save(path)
    Path("map.txt").write_text("blue\n2-red\n10-green")
    start = mini(num_classes=3, global_pool="max", act_layer="relu", img_size=40, window_size=5)
    start.pretrained_cfg.update(mean=(0.1, 0.5, 0.9), crop_pct=0.5, crop_mode="squash")
    save_model(start, "start"), torch.save(start.state_dict(), "start.pth")
    fixed = "--data-dir data --model cat_tiny --num-classes 3 --device cpu -j 1 -b 12 --epochs 1 --warmup-epochs 0"
    fixed += " --opt adamw --lr 0.02 --output . --experiment run"
    python(script("train.py"), *fixed.split(), *SMALL, *flags.split(), cwd=tmp_path)
    shutil.rmtree("start")

    model = load_model("run/last.pth.tar", labels="data", use_ema="--model-ema" in flags)
    paths = sorted(Path("data/validation").rglob("*.png"))
    labels = torch.tensor([class_names(model).index(path.parent.name) for path in paths])
    loss = torch.nn.functional.cross_entropy(model(torch.stack(list(map(Preprocessor(model), paths)))), labels)
    (row,) = csv.DictReader(Path("run/summary.csv").read_text().splitlines())
    assert loss.item() == pytest.approx(float(row["eval_loss"]), abs=1e-5)


def test_finetune_trains_as_train_py_does(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(few_photos, "LIMIT", 0)
    colour_folder(tmp_path / "data", 44), save_model(mini(), "start")
    flags = "--model local-dir:start --data-dir data --num-classes 3 --epochs 1 --device cpu -j 1"
    flags += " --model-kwargs img_size=24 window_size=6,3 --output . --experiment run"
    flags += " --amp --amp-dtype bfloat16" if mixed_precision(torch.device("cpu")) else ""
    python(script("train.py"), "-c", ROOT / "recipes/finetune.yaml", *flags.split(), cwd=tmp_path)
    finetune("data", "out", "start", epochs=1, img_size=24)
    ours, timms = load_model("out"), load_model("run/last.pth.tar")
    close(ours.state_dict(), timms.state_dict(), 1e-6)
    assert ours.head.fc.weight.abs().max() > 1e-4


@pytest.mark.parametrize("name", ["cat_tiny", "vit_sincos_tiny_patch4_32"])
def test_timms_onnx_export(script, name, tmp_path):
    model, images = timm.create_model(name).eval(), torch.randn(2, 3, 64, 64)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    python(
        script("onnx_export.py"),
        tmp_path / "m.onnx",
        "--model",
        name,
        "--checkpoint",
        tmp_path / "w.pth",
        "--img-size",
        64,
    )
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input0": images.numpy()})
    close(torch.from_numpy(logits), model(images))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipes_values_have_the_types_that_train_py_declares(script, recipe):
    actions = {action.dest: action for action in runpy.run_path(script("train.py"))["parser"]._actions}
    for key, value in yaml.safe_load(recipe.read_text()).items():
        action = actions[key]
        declared = action.type or (bool if action.nargs == 0 else type(action.default))
        assert all(type(each) is declared for each in (value if isinstance(value, list) else [value])), key


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_names_a_model_that_takes_its_arguments(recipe):
    settings = yaml.safe_load(recipe.read_text())
    args = {"drop_path_rate": settings["drop_path"], "global_pool": settings.get("gp")} | settings.get(
        "model_kwargs", {}
    )
    assert timm.create_model(settings["model"], device="meta", **args).num_classes == 1000


@pytest.mark.parametrize("kind", ["cat", "sincos"])
def test_the_calls_that_train_py_makes(kind, tmp_path):
    def start():
        model = mini(kind, num_classes=3, drop_path_rate=0.1).train()
        return model, create_optimizer_v2(model, "adamw", 5e-3, weight_decay=0.05, layer_decay=0.9)

    model, optimizer = start()
    ema, (scheduler, epochs) = ModelEmaV3(model, decay=0.5), create_scheduler_v2(optimizer, num_epochs=6)
    dataset = timm.data.create_dataset("", str(colour_folder(tmp_path / "data")), split="train")
    options = {"is_training": True, "use_prefetcher": False, "num_workers": 0, "persistent_workers": False}
    loader = timm.data.create_loader(dataset, (3, 32, 32), 8, **options)
    args = argparse.Namespace(model=MINIS[kind][0], model_kwargs=MINIS[kind][1], img_size=32, model_ema_decay=0.5)
    saver = CheckpointSaver(model, optimizer, args, ema, checkpoint_dir=tmp_path, recovery_dir=tmp_path)
    for epoch in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            ema.update(model)
        scheduler.step(epoch + 1)
        saver.save_checkpoint(epoch, epoch)

    resumed, its_optimizer = start()
    assert timm.models.resume_checkpoint(resumed, tmp_path / "last.pth.tar", its_optimizer) == epochs
    close(resumed.eval()(images), model.eval()(images), 0)
    loaded = load_model(tmp_path / "last.pth.tar", labels=tmp_path / "data")
    close(loaded(images), ema.module(images), 0)
    assert torch.equal(loaded(images).argmax(1), labels) and class_names(loaded) == ["2-red", "10-green", "blue"]
