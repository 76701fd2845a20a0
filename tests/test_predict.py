"""`timm-cat predict`, on photos as people have them."""

import json
import os
import struct

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps

from timm_cat import load_model, save_model
from timm_cat.tasks.images import Preprocessor

from .support import GOLDEN, close, mini, photo, train_args


def timms_pixels(model, image):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image.convert("RGB"))


def saved_forms():
    """Each is (file name, image to save, options for saving, the image that a viewer shows)."""
    clean = photo().resize((90, 60))
    grey, exif = clean.convert("L"), Image.Exif()
    exif[0x0112] = 6
    hidden, shown = clean.convert("RGBA"), clean.copy()
    hidden.paste((255, 0, 0, 0), (0, 0, 45, 60))
    shown.paste("white", (0, 0, 45, 60))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    return [
        ("rotated.png", clean.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, clean),
        ("rotated.tif", clean.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, clean),
        ("grey.PNG", grey, {}, grey),
        ("palette.gif", clean.quantize(), {}, clean.quantize()),
        ("cmyk.tiff", clean.convert("CMYK"), {}, clean),
        ("transparent.png", hidden, {}, shown),
        ("lossless.webp", clean, {"lossless": True}, clean),
        ("deep.png", deep, {}, grey),
        ("deep.tif", deep, {}, grey),
        ("deep.pgm", deep, {}, grey),
    ]


@pytest.mark.parametrize("form", saved_forms(), ids=lambda form: form[0])
def test_a_saved_form_reads_as_it_is_shown(form, tmp_path):
    name, image, options, shown = form
    image.save(tmp_path / name, **options)
    model = mini()
    close(Preprocessor(model)(tmp_path / name), timms_pixels(model, shown), 0)


@pytest.mark.parametrize(("size", "mode"), [((2400, 1600), "RGB"), ((300, 200), "CMYK"), ((2, 600), "RGB")])
def test_large_and_thin_jpegs_read_as_timm_reads_them(size, mode, tmp_path):
    photo().resize(size).convert(mode).save(tmp_path / "a.jpg")
    model = mini()
    assert (
        Preprocessor(model)(tmp_path / "a.jpg") - timms_pixels(model, Image.open(tmp_path / "a.jpg"))
    ).abs().mean() < 0.02


@pytest.mark.parametrize("form", saved_forms(), ids=lambda form: form[0])
def test_a_train_py_model_reads_as_its_validation_did(form, cli, tmp_path):
    name, image, options, _ = form
    image.save(tmp_path / name, **options)
    torch.save({"state_dict": mini().state_dict(), "args": train_args()}, tmp_path / "last.pth.tar")
    assert cli("convert", tmp_path / "last.pth.tar", tmp_path / "m")[0] == 0
    model = load_model(tmp_path / "m")
    close(Preprocessor(model)(tmp_path / name), timms_pixels(model, Image.open(tmp_path / name)), 0)


@pytest.mark.parametrize("orientation", range(10))
def test_an_odd_exif_tag_changes_nothing(orientation, tmp_path):
    turned = struct.pack("<HHIHH", 274, 3, 1, orientation, 0)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    for name, tags in (("clean.jpg", [turned]), ("odd.jpg", [turned, resolution_as_text])):
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        photo().resize((90, 60)).save(tmp_path / name, exif=exif)
    model, shown = mini(), ImageOps.exif_transpose(Image.open(tmp_path / "clean.jpg"))
    close(Preprocessor(model)(tmp_path / "odd.jpg"), timms_pixels(model, shown), 0)


def test_a_folder_with_bad_and_other_files(cli, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    images = {"in/A.JPG": photo(), "in/sub/c.png": photo("coffee"), "in/z.png": photo("rocket")}
    for name, image in images.items():
        image.save(tmp_path / name)
    (tmp_path / "in/cut.jpg").write_bytes((tmp_path / "in/A.JPG").read_bytes()[:3000])
    for name in ("empty.png", "notes.txt", "._A.JPG"):
        (tmp_path / "in" / name).touch()
    (tmp_path / "in/sub/loop").symlink_to(tmp_path / "in")

    status, out, err = cli(
        "predict", tmp_path / "in", tmp_path / "gone.png", "--checkpoint", GOLDEN, "--json", "--batch-size", 2
    )
    results = {os.path.relpath(result["file"], tmp_path): result for result in json.loads(out)}
    unreadable = ["in/cut.jpg", "in/empty.png", "gone.png"]
    assert status == 1 and results.keys() == {*images, *unreadable} and len(err.splitlines()) == 3
    assert all(name in err and results[name]["error"] for name in unreadable)
    model = load_model(GOLDEN)
    for name in images:
        best = model(timms_pixels(model, Image.open(tmp_path / name))[None])[0].softmax(0).topk(5)
        assert [entry["index"] for entry in results[name]["predictions"]] == best.indices.tolist()
        close(torch.tensor([entry["probability"] for entry in results[name]["predictions"]]), best.values, 1e-5)


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_a_folders_labels_are_printed_as_text(cli, kind, tmp_path):
    model = mini(kind, num_classes=2, in_chans=1)
    model.pretrained_cfg["label_names"] = ["chat \x1b[2J", "狗"]
    save_model(model, tmp_path / "m")
    photo().save(tmp_path / "a.png")
    status, out, _ = cli("predict", tmp_path / "a.png", "--model", f"local-dir:{tmp_path / 'm'}", "--top-k", 9)
    assert status == 0 and sorted(line.split("%  ")[1] for line in out.splitlines()[1:]) == ["chat \\x1b[2J", "狗"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--model", "cat_huge"], "cat_small"),
        (["--checkpoint", GOLDEN, "--device", "gpu"], "--device gpu"),
        (["--checkpoint", GOLDEN, "--model-kwargs", "num_classes=0"], "no classifier"),
        (["--checkpoint", GOLDEN, "--model-kwargs", "colour=1"], "colour"),
        (["--checkpoint", GOLDEN, "--std", 0], "std"),
        (["--checkpoint", GOLDEN, "--attention", "a.txt"], "PNG"),
    ],
)
def test_bad_arguments(cli, args, cause, tmp_path):
    photo().save(tmp_path / "a.png")
    status, out, err = cli("predict", tmp_path / "a.png", *args)
    assert (status, out) == (1, "") and cause in err and len(err.splitlines()) == 1


def test_a_folder_without_images(cli, tmp_path):
    status, _, err = cli("predict", tmp_path)
    assert status == 1 and "no images" in err
