"""Hub folders: written, pushed and loaded back."""

import json
import os
import re
import signal
import sys
from unittest import mock

import pytest
import timm
import torch
from huggingface_hub import ModelCard

from timm_cat import load_model, save_model
from timm_cat.files import place, staged
from timm_cat.hub import folder as hub_folder
from timm_cat.hub.registry import write_hub_configs
from timm_cat.loading.labels import class_names

from .support import GOLDEN, ROOT, close, dense, golden, mini, python, random_architecture


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(12))
def test_round_trip(seed, tmp_path):
    name, args = random_architecture(seed)
    model = dense(timm.create_model(name, **args))
    if seed % 3 == 0:
        model.reset_classifier(5, "max")
        model.set_input_size((20, 28))
    size = tuple(model.patch_embed.img_size)
    save_model(model, tmp_path / "m")
    images = torch.randn(2, args["in_chans"], 33, 27)
    for loaded in (
        load_model(tmp_path / "m"),
        timm.create_model(f"local-dir:{tmp_path / 'm'}", pretrained=True).eval(),
    ):
        close(loaded(images), model(images), 0)
        assert tuple(loaded.pretrained_cfg["input_size"][1:]) == size


@pytest.mark.parametrize("kind", ["cat", "vit", "sincos"])
def test_timms_own_export_loads_back(kind, tmp_path):
    model, images = mini(kind), torch.randn(1, 3, 40, 40)
    timm.models.save_for_hf(model, tmp_path)
    close(load_model(tmp_path)(images), model(images), 0)


def test_convert_keeps_the_golden_outputs_and_overwrites_only_with_force(cli, tmp_path):
    out = tmp_path / "out"
    assert cli("convert", GOLDEN, out, "--license", "mit")[0] == 0
    close(load_model(out)(golden()["classify/input"]), golden()["classify/logits"])
    assert ModelCard.load(out / "README.md").data.license == "mit"
    assert not any(str(ROOT).encode() in content for content in contents(out).values())
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    status, _, err = cli("convert", GOLDEN, out, "--crop-pct", 0.5)
    assert status == 1 and "--force" in err and contents(out) == before
    assert cli("convert", out, out, "--crop-pct", 0.5, "--force")[0] == 0
    assert load_model(out).pretrained_cfg["crop_pct"] == 0.5 and contents(out).keys() == before.keys()


def test_a_model_that_its_config_does_not_describe_is_not_saved(tmp_path):
    model = mini()
    model.stages[0].blocks[0].ipsa1.mlp.act = torch.nn.Tanh()
    with pytest.raises(RuntimeError, match="disagrees"):
        save_model(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_labels_stay_text_in_the_card(tmp_path):
    labels = ["```", "<img src=x>", "````\n# Heading", *"defghij"]
    save_model(load_model(GOLDEN, labels=labels), tmp_path / "m")
    assert class_names(load_model(tmp_path / "m")) == labels
    outside_code = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", (tmp_path / "m/README.md").read_text())
    assert "<img" not in outside_code and "Heading" not in outside_code


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_a_kill_leaves_no_half_written_folder(how, cli, tmp_path):
    script = (
        "import os, signal, timm_cat.cli, timm_cat.hub.folder as folder;"
        f"folder.load_model = lambda *a, **k: os.kill(os.getpid(), signal.{how}); timm_cat.cli.main()"
    )
    status = python("-c", script, "convert", GOLDEN, tmp_path / "out", check=False).returncode
    assert status == (-signal.SIGKILL if how == "SIGKILL" else 128 + signal.SIGTERM)
    assert not (tmp_path / "out").exists() and (how == "SIGKILL" or not list(tmp_path.iterdir()))
    assert cli("convert", GOLDEN, tmp_path / "out")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_hub_configs_are_current(tmp_path):
    write_hub_configs(tmp_path)
    assert len(contents(tmp_path)) == 24
    assert contents(tmp_path) == contents(ROOT / "hub_configs"), "Run: python -m timm_cat.hub.registry hub_configs"


@pytest.mark.downloads
def test_converting_a_tag_gives_its_published_config(cli, tmp_path):
    name = "vit_classic_tiny_patch16_224.augreg_in21k_ft_in1k"
    assert cli("convert", name, tmp_path / "m")[0] == 0
    assert contents(tmp_path / "m")["config.json"] == contents(ROOT / "hub_configs" / name)["config.json"]


def command(hub, *args, **env):
    return python("-c", "import timm_cat.cli as c; c.main()", *args, env=hub.env | env, check=False)


def test_push_then_load_in_a_new_process_online_and_offline(hub, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/secret.txt").write_text("not for the Hub")
    (tmp_path / "labels.txt").write_text("\n".join("abcdefghij"))
    pushed = command(
        hub, "convert", GOLDEN, tmp_path / "out", "--force", "--push", "me/cat", "--labels", tmp_path / "labels.txt"
    )
    assert pushed.returncode == 0, pushed.stderr
    assert hub.repos["me/cat"]["private"] and set(hub.repos["me/cat"]["files"]) == set(hub_folder.FILES)
    script = (
        "import json, timm, torch; model = timm.create_model('hf-hub:me/cat', pretrained=True).eval();"
        "print(json.dumps([model(torch.ones(1, 3, 40, 40)).tolist(), model.pretrained_cfg['label_names']]));"
    )
    expected = [load_model(GOLDEN)(torch.ones(1, 3, 40, 40)).tolist(), list("abcdefghij")]
    script += f"import timm_cat; timm_cat.load_model('hf-hub:me/cat', cache_dir={str(tmp_path / 'mine')!r})"
    assert json.loads(python("-c", script, env=hub.env).stdout) == expected
    assert {path.name for path in (tmp_path / "mine").rglob("snapshots/*/*")} == {"config.json", "model.safetensors"}
    hub.drop = "/"
    assert json.loads(python("-c", script, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout) == expected


def test_push_replaces_no_model_without_force(hub, tmp_path):
    assert command(hub, "convert", GOLDEN, tmp_path / "a", "--push", "cat", "--public").returncode == 0
    before = dict(hub.repos["me/cat"]["files"])
    result = command(hub, "convert", GOLDEN, tmp_path / "b", "--push", "me/cat", "--public", "--crop-pct", 0.5)
    assert result.returncode == 1 and "--force" in result.stderr
    assert hub.repos["me/cat"] == {"private": False, "files": before}


def test_a_public_repository_needs_public_and_a_bad_licence_makes_none(hub, cli, tmp_path):
    hub.repos["me/open"] = {"private": False, "files": {}}
    assert "licence identifier" in cli("convert", GOLDEN, tmp_path / "a", "--license", "MIT License")[2]
    assert (
        cli("convert", GOLDEN, tmp_path / "a")[0] == cli("convert", GOLDEN, tmp_path / "b", "--license", "made-up")[0]
    )
    script = """
import pytest, timm_cat
with pytest.raises(PermissionError, match="--public"):
    timm_cat.push_folder("a", "me/open", force=True)
with pytest.raises(ValueError, match="license"):
    timm_cat.push_folder("b", "me/new")
"""
    python("-c", script, env=hub.env, cwd=tmp_path)
    assert hub.repos == {"me/open": {"private": False, "files": {}}}


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_to_one_folder_the_second_fails(exists, tmp_path, monkeypatch):
    first, out, real = mini(), tmp_path / "out", hub_folder.check_agreement

    def overtaken(*args):
        monkeypatch.setattr(hub_folder, "check_agreement", real)
        save_model(first, out)

    if exists:
        out.mkdir()
    monkeypatch.setattr(hub_folder, "check_agreement", overtaken)
    with pytest.raises(FileExistsError, match="--force"):
        save_model(mini(), out)
    close(load_model(out).state_dict(), first.state_dict(), 0)


@pytest.mark.parametrize("has_links", [True, False])
def test_of_two_writers_to_one_file_the_second_fails(has_links, tmp_path, monkeypatch):
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    with staged(tmp_path / "out") as first, staged(tmp_path / "out") as second:
        first.write_text("first"), second.write_text("second")
        place(first, tmp_path / "out", force=False)
        with pytest.raises(FileExistsError, match="--force"):
            place(second, tmp_path / "out", force=False)
    assert contents(tmp_path) == {"out": b"first"}


@pytest.mark.parametrize(
    ("token", "drop", "cause"), [("hf_wrong", None, "hf auth login"), (None, "/commit/", "disconnected")]
)
def test_a_failed_push_keeps_the_folder(hub, tmp_path, token, drop, cause):
    hub.drop = drop
    result = command(
        hub, "convert", GOLDEN, tmp_path / "out", "--push", "me/cat", HF_TOKEN=token or hub.env["HF_TOKEN"]
    )
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert load_model(tmp_path / "out").num_classes == 10 and not any(repo["files"] for repo in hub.repos.values())


def test_a_missing_repository(hub, tmp_path):
    result = command(hub, "convert", "hf-hub:me/absent", tmp_path / "out")
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "404" in result.stderr and "me/absent" in result.stderr
