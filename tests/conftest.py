import os

import pytest
import torch

from timm_cat.cli import run

from .loopback_hub import LoopbackHub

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


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub(tmp_path / "hf-home") as server:
        yield server
