from collections import Counter

import pytest
import torch


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of each Triton kernel."""
    pytest.importorskip("triton")
    from timm_cat.shortcuts.triton import cpsa, ipsa

    counts = Counter()
    for kind, module in (("ipsa", ipsa), ("cpsa", cpsa)):
        for name, kernel in ((name, kernel) for name, kernel in vars(module).items() if name.endswith("_kernel")):

            def counted(*args, run=kernel.run, label=f"{kind}.{name}", **kwargs):
                counts[label] += 1
                return run(*args, **kwargs)

            monkeypatch.setattr(kernel, "run", counted)
    return counts
