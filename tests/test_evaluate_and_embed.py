import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import timm_cat
from timm_cat.loading.labels import imagenet_names
from timm_cat.tasks.evaluate import Evaluation, Mistake, match_classes
from timm_cat.tasks.report_picture import draw_report

from .support import close, colour_folder, mini

NAMES = ["blue", "2-red", "10-green", "unused"]  # Not the folders' order.


def timms_batch(model, paths):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([transform(Image.open(path)) for path in paths])


@pytest.fixture
def job(tmp_path):
    """A model whose answers vary from photo to photo, its folder, and labelled photos."""
    model, data = mini(num_classes=4), colour_folder(tmp_path / "data")
    model.head.fc.bias.data -= model(timms_batch(model, data.rglob("*.png"))).mean(0)
    timm_cat.save_model(model, tmp_path / "m", labels=NAMES)
    return model, tmp_path / "m", data


def test_evaluate_matches_folders_by_name(job, cli, tmp_path):
    model, folder, data = job
    paths = sorted((data / "validation").rglob("*.png"))
    actual = np.array([path.parent.name for path in paths])
    predicted = np.array(NAMES)[model(timms_batch(model, paths)).argmax(1)]
    (data / "validation/blue/empty.jpg").touch()
    status, out, err = cli("evaluate", folder, data, "--json", "--batch-size", 5, "--report", tmp_path / "r.png")
    result = json.loads(out)
    assert status == 1 and "empty.jpg" in err and len(result["unreadable"]) == 1
    assert 0 < result["top1"] == pytest.approx((actual == predicted).mean()) and result["top1"] < 1
    wrong = {(str(path), a, p) for path, a, p in zip(paths, actual, predicted, strict=True) if a != p}
    assert {(m["file"], m["label"], m["predicted"]) for m in result["mistakes"]} == wrong
    for row in result["classes"]:
        chosen = predicted == row["label"]
        assert row["recall"] == pytest.approx(chosen[actual == row["label"]].mean())
        assert row["precision"] == (pytest.approx((actual[chosen] == row["label"]).mean()) if chosen.any() else None)
    assert Image.open(tmp_path / "r.png").width > 600
    assert f"{result['top1']:.2%}" in cli("evaluate", folder, data / "validation")[1]
    assert "--force" in cli("evaluate", folder, data, "--report", tmp_path / "r.png")[2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda split: (split / "unused").mkdir(), "no photos of the class 'unused'"),
        (lambda split: (split / "blue").rename(split / "bleu"), "'bleu' matches none"),
        (lambda split: (split / "stray.jpg").touch(), "in no class folder: stray.jpg"),
    ],
)
def test_evaluate_names_a_bad_folder(job, spoil, message, cli):
    spoil(job[2] / "validation")
    status, out, err = cli("evaluate", job[1], job[2])
    assert (status, out) == (1, "") and message in err


def test_loose_and_imagenet_spellings():
    model = mini(num_classes=1000)
    model.pretrained_cfg["label_names"] = imagenet_names()
    assert match_classes(model, ["n01443537", "Golden_Retriever", "tabby"]) == {
        "n01443537": 1,
        "Golden_Retriever": 207,
        "tabby": 281,
    }
    with pytest.raises(ValueError, match="'crane' matches more than one"):
        match_classes(model, ["crane"])


@pytest.mark.parametrize("classes", [2, 200, 5000])
def test_the_report_stays_one_page(classes, tmp_path):
    Image.new("RGB", (9, 90), "red").save(tmp_path / "a.png")
    pick = random.Random(0).randrange
    pairs = [(pick(classes), pick(classes)) for _ in range(3000)]
    mistakes = [Mistake(str(tmp_path / "a.png"), a, b, 0.9) for a, b in pairs if a != b]
    picture = draw_report(
        mini(), Evaluation([f"a long\nname {i} " * 9 for i in range(classes)], Counter(pairs), mistakes)
    )
    assert max(picture.size) < 1500 and (255, 0, 0) in dict(map(reversed, picture.getcolors(1 << 20)))


@pytest.mark.parametrize(
    ("kind", "args"), [("cat", {}), ("cat", {"global_pool": ""}), ("vit", {}), ("sincos", {"num_classes": 0})]
)
def test_embed(kind, args, cli, tmp_path):
    model, data = mini(kind, **args), colour_folder(tmp_path / "dätä", 3)
    timm_cat.save_model(model, tmp_path / "m")
    paths = sorted(data.rglob("*.png"))
    (data / "broken.png").touch()
    command = ["embed", data, tmp_path / "v.npz", "--model", tmp_path / "m", "--batch-size", 4]
    status, out, err = cli(*command)
    assert status == 1 and "broken.png" in err and "18 photos" in out
    vectors = np.load(tmp_path / "v.npz")
    model.reset_classifier(0, model.global_pool or "avg")
    assert [Path(name) for name in vectors["files"]] == paths
    close(torch.from_numpy(vectors["features"]), model(timms_batch(model, paths)), 1e-5)
    assert "--force" in cli(*command)[2]


def test_embed_writes_nothing_without_a_readable_photo(tmp_path):
    with pytest.raises(ValueError, match="None of the photos.*gone.png"):
        timm_cat.embed(mini(), [tmp_path / "gone.png"], tmp_path / "v.npz")
    assert not list(tmp_path.iterdir())
