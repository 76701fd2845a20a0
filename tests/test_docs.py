"""Runs the examples of the README and of docs/recipes.md, with a small model in place of each name."""

import json
import re
import shlex
import sys
from importlib import metadata

import pytest
import timm

import timm_cat
from timm_cat.loading import load

from .support import ROOT, colour_folder, mini, photo, python


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data")
    (tmp_path / "data/train").rename("photos"), (tmp_path / "data/validation").rename("more-photos")
    photo().save("cat.jpg")
    timm_cat.save_model(mini(num_classes=1000), "small")
    locate, create = load._locate, timm.create_model
    monkeypatch.setattr(load, "_locate", lambda source: locate("small" if source == "cat_small" else source))
    monkeypatch.setattr(
        timm, "create_model", lambda name, **args: create("local-dir:small" if name == "cat_small" else name, **args)
    )


def test_the_examples_run_in_order(workplace, cli):
    commands = [
        shlex.split(line, comments=True)[1:]
        for page in ("README.md", "docs/finetune.md")
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("timm-cat") and "--push" not in line and "export" not in line
    ]
    assert {command[0] for command in commands} >= {"finetune", "evaluate", "embed", "predict"}
    for command in commands:
        status, _, err = cli(*command, "--force")
        assert status == 0, (command, err)
    examples = [
        block for page in ("README.md", "docs/finetune.md", "docs/recipes.md") for block in blocks(page, "python")
    ]
    assert len(examples) >= 5
    for example in examples:
        exec(example, {})


def test_validate_py_agrees_with_evaluate(workplace, script, tmp_path):
    script("validate.py")
    timm_cat.finetune("photos", "my-model", epochs=1, img_size=8)
    (tmp_path / "more-photos/blue/validation-blue-0.png").rename("more-photos/2-red/misfiled.png")
    (example,) = blocks("docs/recipes.md", "sh")
    result = json.loads(python(*shlex.split(example)[1:], cwd=tmp_path).stdout.partition("--result")[2])
    top1 = timm_cat.evaluate(timm_cat.load_model("my-model"), "more-photos").top1
    assert result["top1"] == pytest.approx(100 * top1, abs=0.01) and 0.5 < top1 < 1


def test_every_import_is_declared_with_a_floor():

    requirements = metadata.requires("timm-cat")
    assert all(">=" in line for line in requirements)
    declared = {re.match(r"[\w-]+", line)[0].lower().replace("-", "_") for line in requirements}
    sources = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "timm_cat").rglob("*.py"))
    imported = set(re.findall(r"(?m)^\s*(?:import (\w+)[\w. ]*$|from (\w+)[\w.]* import)", sources))
    names = {"".join(groups) for groups in imported} - sys.stdlib_module_names
    assert {{"PIL": "pillow", "yaml": "pyyaml"}.get(name, name) for name in names} <= declared
