"""The program that makes the corrections, on small stand-ins for the Swins."""

import copy
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import load_file

from distill import objective, plan, position, start, teacher, train
from distill.__main__ import main
from distill.pack import pack
from distill.photos import Crops, split
from timm_cat.loading import ARCHITECTURES
from timm_cat.weights import distilled
from timm_cat.weights.correction import corrected
from timm_cat.weights.placement import place

from .support import close, dense, photo


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index in range(8):
        photo().rotate(45 * index).save(folder / f"{index}.jpg")
    return folder


def swin_for(monkeypatch, variant, width, depths, swin_width, swin_depths):
    def heads(width):
        return tuple(width // 32 * 2**stage for stage in range(len(depths)))

    monkeypatch.setitem(ARCHITECTURES, variant, {"embed_dim": width, "depths": depths, "num_heads": heads(width)})
    swin = timm.models.SwinTransformer(embed_dim=swin_width, depths=swin_depths, num_heads=heads(swin_width))
    return swin.eval().requires_grad_(False)


@torch.no_grad()
def test_at_full_width_the_placed_weights_are_the_swin_without_shifts_and_middle_attention(monkeypatch):
    swin = dense(swin_for(monkeypatch, "cat_base", 32, (1, 2), 32, (2, 6)))
    student = start.new_student("cat_base", place(swin.state_dict(), (1, 2), {}))
    for block in swin.layers[1].blocks[1::3]:
        block.attn.proj.weight.zero_(), block.attn.proj.bias.zero_()
    images = torch.randn(1, 3, 224, 224)
    close(student(images), start._without_shifts(swin)(images))


@torch.no_grad()
def test_a_narrow_start_follows_the_swin_and_survives_packing(monkeypatch, photos):
    monkeypatch.setattr(plan, "_BASIS_STEPS", 3)
    swin = start._without_shifts(swin_for(monkeypatch, "cat_tiny", 64, (1, 1), 96, (2, 2)))
    paths, unseen = split(photos, 2)
    student, chosen, _ = start.make_start("cat_tiny", swin, paths, 0, survey_batches=1)
    placed = place(swin.state_dict(), (1, 1), chosen)
    unpacked = corrected(swin.state_dict(), (1, 1), pack(student.state_dict(), placed, chosen, False))
    images = Crops(unseen, 2, 0)[0].pixels
    wanted = swin(images)
    for model in (student, start.new_student("cat_tiny", unpacked)):
        assert (model(images) - wanted).norm() < 0.15 * wanted.norm()
    assert set(student.state_dict()) - set(unpacked) == {"pos_embed.table"}


@torch.no_grad()
def test_the_position_code_reaches_the_third_stage_unread(monkeypatch, photos):
    monkeypatch.setattr(plan, "_BASIS_STEPS", 3)
    swin = swin_for(monkeypatch, "cat_small", 96, (1, 1, 1), 96, (2, 2, 2))
    paths, unseen = split(photos, 2)
    student, _, readers = start.make_start("cat_small", swin, paths, 0, survey_batches=1)
    [(name, reader)], arrived = readers.items(), []
    student.get_submodule(name).register_forward_pre_hook(lambda _, inputs: arrived.append(inputs[0] @ reader.T))
    images = Crops(unseen, 2, 0)[0].pixels
    with_code = student(images)
    code = position.position_code().expand_as(arrived[0])
    assert torch.cosine_similarity(arrived[0], code, dim=-1).mean() > 0.95
    student.pos_embed.table.zero_()
    assert (student(images) - with_code).norm() < 0.01 * with_code.norm()


@torch.no_grad()
def test_training_sees_the_logits_that_users_get():
    student = dense(timm.create_model("cat_tiny", img_size=64, depths=(1, 1, 1, 1))).eval()
    images = torch.randn(2, 3, 64, 64)
    close(objective.respond(student, images).logits, student(images))


def test_crops_use_every_photo_once_and_include_large_ones(photos, monkeypatch):
    crops, read = Crops(sorted(map(str, photos.iterdir())), 4, 0), []
    monkeypatch.setattr("distill.photos._read", lambda path: read.append(path) or photo())
    batches = [crops[number] for number in range(10)]
    assert [tuple(batch.pixels.shape[::3]) for batch in batches[6:9]] == [(4, 224), (1, 448), (4, 224)]
    assert all(len(set(read[first : first + 8])) == 8 for first in range(0, 32, 8))
    assert crops[3].key == batches[3].key != Crops(crops.paths, 4, 1)[3].key


def test_a_stopped_run_resumes_to_the_same_correction_which_gives_its_hub_folder(monkeypatch, photos, tmp_path):
    swin = swin_for(monkeypatch, "cat_base", 32, (1, 1, 1, 1), 32, (2, 2, 3, 2))
    monkeypatch.setattr(teacher, "timm", SimpleNamespace(create_model=lambda *args, **kwargs: copy.deepcopy(swin)))
    monkeypatch.setattr(train, "_SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr("distill.run.small_crops", lambda photos, _, *args: start.small_crops(photos, 1, *args))

    def run(out, *extra):
        options = ["--steps=3", "--batch-size=1", "--held-out=1", "--rank=4", "--survey-batches=1", "--device=cpu"]
        main(["cat_base", str(photos), str(tmp_path / out), f"--cache={tmp_path / 'cache'}", *options, *extra])
        return tmp_path / out / "cat_base.safetensors"

    whole, losses, loss = run("whole"), [], train.loss

    def stopping(*args):
        losses.append(None)
        if len(losses) == 3:
            raise KeyboardInterrupt
        return loss(*args)

    monkeypatch.setattr(train, "loss", stopping)
    with pytest.raises(KeyboardInterrupt):
        run("stopped")
    with pytest.raises(SystemExit, match="differs in its seed"):
        run("stopped", "--seed=1")
    close(load_file(run("stopped")), load_file(whole), 0)
    assert len(losses) == 4
    with pytest.raises(SystemExit, match="holds a finished"):
        run("whole")

    weights, saved = (
        distilled.apply_correction(whole, swin.state_dict()),
        load_file(tmp_path / "whole/cat_base/model.safetensors"),
    )
    close(weights, {name: saved[name] for name in weights}, 0)
    assert weights["pos_embed.table"].any()
    assert weights["stages.2.blocks.0.cpsa.attn.proj.weight"].any()
    assert not torch.equal(weights["head.fc.weight"], swin.head.fc.weight)


def test_bad_folders_are_named(photos, tmp_path):
    with pytest.raises(SystemExit, match="not a folder"):
        main(["cat_small", str(tmp_path / "none"), str(tmp_path / "out")])
    with pytest.raises(SystemExit, match="has 8 photos"):
        main(["cat_small", str(photos), str(tmp_path / "out")])
    (photos / "0.jpg").write_text("<html>")
    with pytest.raises(ValueError, match="0.jpg: not an image"):
        Crops([str(photos / "0.jpg")], 1, 0)[0]
