"""timm's own tests/test_models.py, from the source archive of the installed version, on our models alone."""

import functools
import importlib.util
import os
import tarfile
from unittest import mock

import pytest
import timm
from filelock import FileLock

from timm_cat.loading import ARCHITECTURES

from .support import ROOT, python

DOWNLOADING_TESTS = ("test_model_load_pretrained", "test_model_features_pretrained")
# These addresses are unverified. test_pretrained.py covers the route, with a loopback server.
DESELECTED = {(test, f"cat_{size}.official_in1k") for test in DOWNLOADING_TESTS for size in ("tiny", "small", "base")}
# The larger sizes run the same code, for minutes. They get these tests, or with ALL_SIZES=1 all of them.
AT_EVERY_SIZE = ("forward", "forward_intermediates", "load_pretrained", "features_pretrained")


def _is_wanted(test, model):
    is_light = "tiny" in model or test.removeprefix("test_model_") in AT_EVERY_SIZE
    return (test, model) not in DESELECTED and (is_light or os.environ.get("ALL_SIZES") == "1")


def _timm_test_file():
    folder = ROOT / ".timm_tests_cache"
    folder.mkdir(exist_ok=True)
    path, archive = folder / f"timm_{timm.__version__}.py", folder / f"timm-{timm.__version__}.tar.gz"
    with FileLock(folder / "lock"):
        if not path.exists():
            python("-m", "pip", "download", "--no-deps", "--no-binary=timm", f"timm=={timm.__version__}", "-d", folder)
            with tarfile.open(archive) as tar:
                path.write_bytes(tar.extractfile(f"timm-{timm.__version__}/tests/test_models.py").read())
    return path


def _is_ours(name):
    return isinstance(name, str) and name.partition(".")[0] in ARCHITECTURES


def _load_suite():
    list_models = timm.list_models

    def ours_only(*args, module="", **kwargs):
        # The suite picks the models with forward_intermediates from a fixed list of timm's modules.
        module = ["cat", "vit"] if "vision_transformer" in module else module
        return list(filter(_is_ours, list_models(*args, module=module, **kwargs)))

    spec = importlib.util.spec_from_file_location("timm_test_models", _timm_test_file())
    suite = importlib.util.module_from_spec(spec)
    with mock.patch.object(timm, "list_models", ours_only), mock.patch.dict(os.environ, TIMEOUT="900"):
        os.environ.pop("GITHUB_ACTIONS", None)  # There the suite leaves tests out.
        spec.loader.exec_module(suite)
    return suite


def _models_of(test):
    marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    return next((mark.args[1] for mark in marks if mark.args[0] == "model_name"), [])


def _never_skipped(test):
    @functools.wraps(test)
    def run(**arguments):
        try:
            test(**arguments)
        except pytest.skip.Exception as reason:
            pytest.fail(f"timm's suite skipped this: {reason}")

    return run


suite = _load_suite()
cfg_device = getattr(suite, "cfg_device", None)
adopted = {name: test for name, test in vars(suite).items() if any(map(_is_ours, _models_of(test)))}
offered = {name: set(_models_of(test)) for name, test in adopted.items()}
for name, test in adopted.items():
    _models_of(test)[:] = [model for model in _models_of(test) if _is_wanted(name, model)]
    globals()[name] = pytest.mark.downloads(_never_skipped(test)) if name in DOWNLOADING_TESTS else _never_skipped(test)
del test


@pytest.mark.parametrize("what", ["forward", "backward", "forward_torchscript", "forward_intermediates", "forward_fx"])
def test_the_suite_takes_every_model(what):
    assert offered[f"test_model_{what}"] == set(ARCHITECTURES)
