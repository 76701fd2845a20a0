"""A bad file gets one line that names it and the cause, and never a wrong model."""

import json
import os
import random
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from timm_cat import CheckpointError, load_model, save_model

from .support import GOLDEN, close, golden_state, mini


@pytest.fixture
def refused(cli, tmp_path):
    def check(source, cause):
        status, _, err = cli("convert", source, tmp_path / "out")
        assert status == 1 and len(err.splitlines()) == 1 and source.name in err and cause in err, err
        assert not (tmp_path / "out").exists()

    return check


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "LFS pointer"),
        (b"hello", "neither"),
        (GOLDEN.read_bytes()[:5000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_not_weights(refused, tmp_path, content, cause):
    (tmp_path / "bad.pth").write_bytes(content)
    refused(tmp_path / "bad.pth", cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layers.1.cpsa_blocks.0.norm1.bias": None}, "missing"),
        ({"extra.weight": torch.ones(1)}, "surplus"),
        ({"norm.bias": torch.ones(5)}, "wrong shape"),
        ({"norm.bias": torch.full([64], torch.nan)}, "not finite"),
        ({"norm.bias": torch.ones(64, dtype=torch.int8)}, "not floating-point"),
        ({"patch_embed.proj.weight": torch.ones(1).expand(10**6, 3, 4, 4)}, "far more than the file holds"),
        ({"layers.2.cpsa_blocks.999999999.norm1.bias": torch.ones(32)}, "depths"),
    ],
)
def test_wrong_tensors(refused, tmp_path, change, cause):
    torch.save({name: t for name, t in (golden_state() | change).items() if t is not None}, tmp_path / "bad.pth")
    refused(tmp_path / "bad.pth", cause)


def test_another_architecture(refused, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "bad.pth")
    refused(tmp_path / "bad.pth", "another architecture")


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickle_is_not_run(refused, tmp_path, archive):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save(
        {"model": golden_state(), "x": MakesAFolder()}, tmp_path / "bad.pth", _use_new_zipfile_serialization=archive
    )
    refused(tmp_path / "bad.pth", "could run code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["cat", "sincos"])
@pytest.mark.parametrize("claim", [{"embed_dim": 2**20}, {"img_size": 10**6}, {"patch_size": 1024, "in_chans": 4000}])
def test_a_config_that_claims_a_huge_model(refused, tmp_path, kind, claim):
    save_model(mini(kind), folder := tmp_path / "huge")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= claim
    (folder / "config.json").write_text(json.dumps(config))
    refused(folder, "")
    with pytest.raises(ValueError):
        timm.create_model(f"local-dir:{folder}", pretrained=True)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"architecture": "resnet18", "pretrained_cfg": {}}'])
def test_a_bad_config(refused, tmp_path, content):
    save_model(mini(), tmp_path / "folder")
    (tmp_path / "folder/config.json").write_text(content)
    refused(tmp_path / "folder", "config.json")


@pytest.mark.parametrize("format", ["authors", "state dict", "safetensors", "folder"])
def test_damaged_copies_are_refused_or_right(format, tmp_path):
    model, images, path = (
        load_model(GOLDEN) if format == "authors" else mini(),
        torch.randn(1, 3, 30, 30),
        tmp_path / "w",
    )
    if format == "folder":
        save_model(model, path)
    elif format == "authors":
        shutil.copyfile(GOLDEN, path)
    else:
        (save_file if format == "safetensors" else torch.save)(model.state_dict(), path)
    file = path / "model.safetensors" if path.is_dir() else path
    whole, rng, refusals = file.read_bytes(), random.Random(0), 0
    for attempt in range(40):
        damaged = bytearray(whole)
        # Someone else's safetensors file has no checksum, so only damage to its header can show.
        place = rng.randrange(2000 if attempt % 2 or format == "safetensors" else len(whole))
        damaged[place] ^= 1 << rng.randrange(8)
        file.write_bytes(damaged if attempt % 4 else whole[: rng.randrange(len(whole))])
        try:
            close(load_model(path)(images), model(images), 0)
        except CheckpointError as error:
            assert str(path) in str(error)
            refusals += 1
    assert refusals >= 20
