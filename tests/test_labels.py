"""Class names follow the run."""

import json
import pickle

import pytest
import timm
import torch
import torchvision
import transformers

from timm_cat import load_model, save_model
from timm_cat.loading.labels import class_names, imagenet_names

from .support import colour_folder, mini, train_args

NATURAL, AS_TEXT, MAPPED = ["2-red", "10-green", "blue"], ["10-green", "2-red", "blue"], ["blue", "2-red", "10-green"]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The names that a checkpoint of this run gets from these labels."""
    monkeypatch.chdir(tmp_path)
    colour_folder(tmp_path / "data", 1)

    def load(labels, run=None, known=None):
        model = mini(num_classes=3)
        model.pretrained_cfg["label_names"] = known
        torch.save({"state_dict": model.state_dict(), "args": run}, "w.pth")
        return class_names(load_model("w.pth", labels=labels))

    return load


def test_the_order_of_the_runs_reader(names):
    assert names("data", train_args()) == NATURAL == list(timm.data.ImageDataset("data/train").reader.class_to_idx)
    assert names("data/train", train_args(dataset="torch/image_folder")) == AS_TEXT
    assert torchvision.datasets.ImageFolder("data/train").classes == AS_TEXT


@pytest.mark.parametrize("file", ["map.txt", "data/train/map.txt", "map.pkl"])
def test_the_runs_class_map(names, file, tmp_path):
    run = train_args(class_map=file.rpartition("/")[2])
    with pytest.raises(ValueError, match="class map map.* is not here.*--labels"):
        names("data", run)
    mapping = pickle.dumps({name: index for index, name in enumerate(MAPPED)})
    (tmp_path / file).write_bytes(mapping if file.endswith("pkl") else "\n".join(MAPPED).encode())
    assert names("data", run) == MAPPED


def test_a_checkpoint_cannot_name_an_unrelated_file_as_its_class_map(names, tmp_path):
    (tmp_path / "notes.txt").write_text("my\nprivate\nnotes")
    with pytest.raises(ValueError, match="names none of these classes") as error:
        names("data", train_args(class_map="notes.txt"))
    assert "private" not in str(error.value)


@pytest.mark.parametrize("run", [None, train_args(dataset="hfds/imagefolder")])
def test_an_order_that_cannot_be_known(names, run, tmp_path):
    with pytest.raises(ValueError, match="order.*'2-red' to timm and '10-green' to torchvision.*--labels"):
        names("data", run)
    (tmp_path / "data/train/10-green").rename(tmp_path / "data/train/green")
    assert names("data", run) == ["2-red", "blue", "green"]


def test_names_that_the_model_came_with(names):
    assert names("data", known=MAPPED) == MAPPED
    assert names(None, train_args(data_dir="data"), known=MAPPED) == NATURAL
    assert names(None, train_args(data_dir="data"), known=["x", "y", "z"])[0] == "class 0"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt", "crane\r\nheron, grey\r\ncrane \r\n\r\n".encode("utf-8-sig")),
        ("a.json", b'["crane", "heron, grey", "crane"]'),
        ("a.JSON", '{"2": "crane", "0": "crane", "1": "heron, grey"}'.encode("utf-16")),
        ("a.json", b'{"id2label": {"0": "crane", "1": "heron, grey", "2": "crane"}}'),
    ],
)
def test_label_files(names, file, content, tmp_path):
    (tmp_path / file).write_bytes(content)
    assert names(file) == ["crane", "heron, grey", "crane"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.txt", b"a\nb", "2 class names"),
        ("a.txt", b"a\n\nb", "line 2"),
        ("a.txt", "a\nb\nc".encode("utf-16"), "UTF-8"),
        ("a.json", b'{"1": "a", "2": "b", "3": "c"}', "index 0"),
        ("a.json", b'[["n01", "a"], ["n02", "b"], ["n03", "c"]]', "list of names"),
        ("a.json", b'["a", ', "Expecting"),
    ],
)
def test_bad_label_files(names, file, content, message, tmp_path):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        names(file)


@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 2), (1000, 1000)])
def test_names_reach_transformers_and_survive_its_save(before, after, tmp_path):
    old, new = [f"old {i}" for i in range(before)], [f"new {i}" for i in range(after)]
    old = list(imagenet_names()) if before == 1000 else old
    save_model(mini(num_classes=before), tmp_path / "base", labels=old)
    load = transformers.AutoModelForImageClassification.from_pretrained
    assert list(load(tmp_path / "base").config.id2label.values()) == old == class_names(load_model(tmp_path / "base"))
    options = {"num_labels": after, "id2label": dict(enumerate(new)), "problem_type": "multi_label_classification"}
    load(tmp_path / "base", ignore_mismatched_sizes=True, **options).save_pretrained(tmp_path / "tuned")
    assert list(transformers.AutoConfig.from_pretrained(tmp_path / "tuned").id2label.values()) == new
    tuned = load_model(tmp_path / "tuned")
    assert (class_names(tuned), tuned.scores) == (new, "sigmoid")
    assert json.loads((tmp_path / "tuned/config.json").read_text())["num_classes"] == after


def test_a_thousand_classes_are_not_taken_for_imagenets(tmp_path):
    names = [f"kind {index}" for index in range(1000)]
    save_model(mini(num_classes=1000), tmp_path, labels={name: index for index, name in enumerate(names)})
    assert list(transformers.AutoConfig.from_pretrained(tmp_path).id2label.values()) == names
