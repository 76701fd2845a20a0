import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from timm_cat.cli import run
from timm_cat.shortcuts import blocks
from timm_cat.shortcuts.algebra import Algebra
from timm_cat.shortcuts.cpu import matmul
from timm_cat.shortcuts.cpu import route as cpu_route
from timm_cat.shortcuts.cuda import Cuda

from .loopback_hub import LoopbackHub
from .support import plain

if "PYTEST_XDIST_WORKER" in os.environ:
    # One thread for each worker and its children, or they fight over the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_and_with_a_private_cache(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("TIMM_CAT_CACHE", str(tmp_path / "graph-cache"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""

    def call(*args):
        capsys.readouterr()
        status = run([str(arg) for arg in args])
        return status, *capsys.readouterr()

    return call


@pytest.fixture(params=["default", "tiled-mkl", "tiled-onednn", "compilers", "cuda", "plain"])
def route(request, monkeypatch):
    """Takes small models on this CPU down each way that large ones take on any processor or device."""
    if request.param.startswith("tiled"):
        monkeypatch.setattr(cpu_route, "TILE_VALUES", 2000)
        monkeypatch.setattr(cpu_route, "MIN_TILE_TOKENS", 1)
        monkeypatch.setattr(matmul, "_MIN_ONEDNN_WORK", 1)
        monkeypatch.setattr(matmul, "_LARGE_WEIGHT", 1)
        monkeypatch.setattr(matmul, "_BLOCK_WIDTHS", [4, 2])
        monkeypatch.setattr(
            matmul, "_PREFERS_ONEDNN", "onednn" in request.param and torch.backends.mkldnn.is_available()
        )
    if request.param in ("compilers", "cuda"):
        monkeypatch.setattr(blocks, "Cpu", Cuda if request.param == "cuda" else Algebra)
    with plain() if request.param == "plain" else nullcontext():
        yield request.param


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub(tmp_path / "hf-home") as server:
        yield server


@pytest.fixture
def script(tmp_path):
    if not os.environ.get("TIMM_REPO"):
        pytest.skip("TIMM_REPO does not name a checkout of timm, and its scripts are not on PyPI")
    # In their checkout they would import its timm, not the installed one.
    return lambda name: shutil.copy(Path(os.environ["TIMM_REPO"], name), tmp_path)
