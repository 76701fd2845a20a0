"""That the benchmarks still run. Nothing here judges a time."""

import pytest
import torch

from benchmarks.harness import Contender, race

from .support import python


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the benchmark itself")
def test_the_gpu_benchmark_runs_to_its_end_on_the_cpu():
    table = python("-m", "benchmarks.gpu", "--seconds", 0, env={"TRITON_INTERPRET": "0"}).stdout
    assert all(word in table for word in ("Inference", "Training step", "with kernels, compiled", "Swin-T"))


def test_contenders_that_disagree_are_not_timed():
    with pytest.raises(RuntimeError, match="disagrees"):
        race("work", {"a": Contender(lambda: torch.ones(2)), "b": Contender(lambda: torch.zeros(2))}, 1, 0)
