import json
import shutil

import pytest
import timm
import torch
from PIL import Image

import timm_cat
from timm_cat.loading.labels import class_names
from timm_cat.tasks import devices
from timm_cat.tasks.class_folders import hold_out
from timm_cat.tasks.finetuning import few_photos, loop, run
from timm_cat.tasks.finetuning.data import Photos
from timm_cat.tasks.finetuning.settings import sizing, suitable_size
from timm_cat.tasks.images import Preprocessor

from .support import colour_folder, mini


@pytest.fixture
def job(tmp_path):
    def make(kind="cat", per_class=8):
        timm_cat.save_model(mini(kind, input_img_mode="RGB", scores="sigmoid"), tmp_path / "start")
        return colour_folder(tmp_path / "data", per_class), tmp_path / "out", "--model", tmp_path / "start"

    return make


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_from_photos_to_a_checked_model(kind, job, cli, caplog, tmp_path):
    data, out, *start = job(kind)
    (data / "train/blue/broken.jpg").write_text("no")
    status, printed, _ = cli("finetune", data, out, *start, "--img-size", 24)
    assert status == 0 and "broken.jpg" in caplog.text
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    top1 = json.loads(cli("evaluate", out, data, "--json")[1])["top1"]
    card, model = (out / "README.md").read_text(), timm.create_model(f"local-dir:{out}", pretrained=True)
    assert top1 > 0.9 and f"{top1:.2%} of 24" in card and f"{top1:.2%}" in printed and str(tmp_path) not in card
    assert class_names(model) == ["2-red", "10-green", "blue"] and model.pretrained_cfg["input_size"] == (3, 24, 24)
    assert (model.scores, model.input_img_mode) == (None, None)
    assert "--force" in cli("finetune", data, out, *start)[2]


def test_without_a_validation_split_one_is_made_and_every_layer_trains(job):
    data, out, _, start = job()
    assert timm_cat.finetune(data / "train", out, start, epochs=1).images == 3
    before, after = (timm_cat.load_model(folder).state_dict() for folder in (start, out))
    assert not any(torch.equal(before[name], after[name]) for name in before if "fc1" in name)


@pytest.mark.parametrize(
    ("side", "device", "epochs"), [(32, "cpu", 10), (112, "cpu", 5), (224, "cpu", 1), (224, "cuda", 10)]
)
def test_few_photos_get_a_short_run_on_a_cpu(side, device, epochs):
    assert few_photos.adapted(run.recipe(), (3, side, side), torch.device(device))["epochs"] == epochs


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_many_photos_train_from_a_zero_head(dtype, job, monkeypatch):
    monkeypatch.setattr(few_photos, "LIMIT", 0)
    monkeypatch.setattr(run, "recipe", lambda real=run.recipe: real() | {"lr": 0.01, "batch_size": 8})
    monkeypatch.setattr(loop, "mixed_precision", lambda device: dtype)
    data, out, _, start = job()
    assert timm_cat.finetune(data, out, start, epochs=4, img_size=16).top1 > 0.9


def test_a_stopped_run_goes_on(job, cli, monkeypatch):
    data, out, *start = job(per_class=11)
    command, seen, real = ["finetune", data, out, *start, "--img-size", 16], [], loop.Trainer._update

    def update(trainer, *batch):
        steps = [int(state["step"]) for state in trainer.optimizer.state.values()]
        seen.append((max(steps, default=0), trainer.optimizer.param_groups[0]["lr"]))
        if len(seen) == 4:
            raise KeyboardInterrupt
        return real(trainer, *batch)

    monkeypatch.setattr(loop.Trainer, "_update", update)
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    assert cli(*command, "--epochs", 3)[0] == 130 and not (out / "config.json").exists()
    assert "differs in its epochs" in cli(*command, "--epochs", 2)[2]
    status, _, err = cli(*command, "--epochs", 3)
    assert status == 0 and "Resuming after 3 batches" in err
    assert [step for step, _ in seen] == [0, 1, 2, 3, 3, 4, 5] and seen[3] == seen[4] and seen[4][1] > seen[5][1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: (data / "train/grey").mkdir(), "no photos of the class 'grey'"),
        (lambda data: [shutil.rmtree(data / "train" / name) for name in ("2-red", "blue")], "one class, '10-green'"),
        (lambda data: (data / "validation/blue").rename(data / "validation/bleu"), "'bleu'"),
        (lambda data: [path.write_text("") for path in (data / "train/blue").iterdir()], "read in the class 'blue'"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_bad_folder_is_named_before_training(spoil, message, job, cli):
    data, out, *start = job(per_class=1)
    spoil(data)
    status, _, err = cli("finetune", data, out, *start)
    assert status == 1 and message in err and not out.exists()


def test_the_split_is_seeded_and_keeps_every_class():
    classes = {"a": [f"a{i}" for i in range(40)], "b": ["b0", "b1"], "c": ["c0"]}
    training, validation = hold_out(classes, 0)
    assert (training, validation) == hold_out(classes, 0) != hold_out(classes, 1)
    assert [len(paths) for paths in validation.values()] == [4, 1, 0]
    assert all(sorted(training[name] + validation[name]) == sorted(classes[name]) for name in classes)


def test_photos_are_read_as_predict_reads_them(tmp_path):
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.png")
    image, _ = Photos({"a": [str(tmp_path / "a.png")]}, Preprocessor(mini()))[0]
    assert image.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("size", "windows"), [(224, [7, 7, 7, 7]), (112, [7, 7, 7, 4]), (56, [7, 7, 4, 2]), (256, [8, 8, 8, 8])]
)
def test_windows_suit_the_size(size, windows):
    assert sizing(timm.create_model("cat_tiny", device="meta"), size)["window_size"] == windows


@pytest.mark.parametrize(("side", "size"), [(32, 112), (64, None), (500, None)])
def test_thumbnails_are_not_enlarged_all_the_way(side, size, tmp_path):
    Image.new("RGB", (side, side)).save(tmp_path / "a.png")
    assert suitable_size(timm.create_model("cat_tiny", device="meta"), [tmp_path / "a.png", "gone.png"]) == size


@pytest.mark.parametrize(("features", "dtype"), [({"avx512_f": True}, None), ({"avx512_bf16": True}, torch.bfloat16)])
def test_mixed_precision_needs_the_instructions(features, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert devices.mixed_precision(torch.device("cpu")) is dtype
