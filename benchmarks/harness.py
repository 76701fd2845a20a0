"""How everything is measured: check that the contenders agree, then time them in turn within one run."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from timm_cat.engines.agreement import as_list, check_agreement

MIB = 1 << 20


@dataclass
class Contender:
    run: Callable[[], Any]
    precision: str | None = "float32"  # The tolerance of its check against the first contender; None for no check.


@dataclass
class Result:
    work: str
    contender: str
    value: float
    unit: str
    spread: float = 0.0  # The interquartile range over the median.
    ratio: float = 1.0  # How many times better than the first contender.
    agreement: float | None = None  # The share of photos on which it gives float32's answer.


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(work: str, contenders: dict[str, Contender], images: int, seconds: float) -> list[Result]:
    """Milliseconds per image. A ratio is the median over the rounds, which cancels the machine's slow drift."""
    outputs = {name: contender.run() for name, contender in contenders.items()}
    expected = next(iter(outputs.values()))
    for name, contender in contenders.items():
        if contender.precision:
            check_agreement([torch.as_tensor(o) for o in as_list(outputs[name])], expected, contender.precision, name)
    del outputs, expected

    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, contender in contenders.items():
            # A short run is repeated, so that the last contender's spinning threads and cache contents are gone.
            taken = _seconds(contender.run)
            times[name].append(taken if taken > 0.5 else _seconds(contender.run))

    results = []
    for name, taken_each in times.items():
        low, median, high = statistics.quantiles(taken_each, method="inclusive")
        ratio = statistics.median(a / b for a, b in zip(next(iter(times.values())), taken_each, strict=True))
        results.append(Result(work, name, 1000 * median / images, "ms/image", (high - low) / median, ratio))
    return announced(results)


def sizes(work: str, mebibytes: dict[str, float], unit: str = "MiB") -> list[Result]:
    first = next(iter(mebibytes.values()))
    return announced(
        [Result(work, name, size, unit, ratio=first / max(size, 1e-3)) for name, size in mebibytes.items()]
    )


def announced(results: list[Result]) -> list[Result]:
    for r in results:
        print(f"{r.work:58}{r.contender:34}{r.value:9.2f} {r.unit} ±{r.spread:4.0%} {r.ratio:6.2f}×", file=sys.stderr)
    return results


def _status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _peak(prepare: Callable[..., Callable[[], Any]], *args: Any) -> float:
    run = prepare(*args)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_mib("VmRSS")
    run()
    return _status_mib("VmHWM") - before


def peak_memory(prepare: Callable[..., Callable[[], Any]], *args: Any) -> float:
    """MiB that running `prepare(*args)`'s result takes, in a fresh process. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, prepare, *args).result()


def _autocast(images: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(images.device.type, dtype, enabled=dtype is not None)


def kept_for_backward(model: nn.Module, images: Tensor, autocast: torch.dtype | None = None) -> float:
    """MiB per image that autograd saves, weights apart."""
    storages = {}
    torch.manual_seed(0)  # Drop path decides which samples are kept.

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), _autocast(images, autocast):
        model(images)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()) / MIB / len(images)


def inference(model: Callable[[Tensor], Any], images: Tensor, autocast: torch.dtype | None = None) -> Callable[[], Any]:
    return torch.no_grad()(_autocast(images, autocast)(lambda: model(images)))


def training_step(model: nn.Module, images: Tensor, autocast: torch.dtype | None = None) -> Callable[[], None]:
    """Forward, backward and a fused AdamW update, at a rate that keeps the weights where they are."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-8, fused=True)
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)

    def step() -> None:
        model.train()
        with _autocast(images, autocast):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
