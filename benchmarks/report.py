"""Results as Markdown tables and a chart."""

import re
import timeit
from pathlib import Path

import torch

from timm_cat.engines.extras import require

from .harness import Result

DOCS = Path(__file__).parents[1] / "docs"
_INSTRUCTION_SETS = {
    **{"avx2": "AVX2", "avx_vnni": "AVX-VNNI", "avx512_f": "AVX-512", "avx512_vnni": "VNNI"},
    **{"avx512_bf16": "bfloat16", "amx_bf16": "AMX", "neon": "NEON"},
}


def _agreement(result: Result) -> str:
    return "" if result.agreement is None else f", agrees {result.agreement:.1%}"


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    value = f"{result.value:,.0f}" if result.value >= 100 else f"{result.value:.3g}"
    spread = f" ±{result.spread:.0%}" if result.spread else ""
    return value + spread + ("" if result.ratio == 1 else f" (**{result.ratio:.2f}×**)") + _agreement(result)


def table(results: list[Result]) -> str:
    """One row for each piece of work and one column for each contender, or the reverse where that is narrower."""
    cells = {(f"{result.work} ({result.unit})", result.contender): result for result in results}
    works, contenders = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    grid = [["", *contenders], *([work, *(_cell(cells.get((work, name))) for name in contenders)] for work in works)]
    if len(contenders) > len(works):
        grid = [list(column) for column in zip(*grid, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (grid[0], ["---"] * len(grid[0]), *grid[1:])) + "\n"


def machine() -> str:
    features = torch.cpu.get_capabilities()
    sets = [label for name, label in _INSTRUCTION_SETS.items() if features.get(name)]
    name, cores = features.get("cpu_name", "a processor"), torch.get_num_threads()
    speed, release = f"{_gigaflops():.0f} GFLOP/s in float32", torch.__version__.partition("+")[0]
    return f"{cores} cores of {name} ({', '.join(sets)}; {speed}), with torch {release}"


def _gigaflops(side: int = 2048) -> float:
    """Virtual machines give very different processors one name."""
    matrix = torch.ones(side, side)
    return 2 * side**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5)) / 1e9


def write_table(suite: str, results: list[Result]) -> None:
    page, caption = DOCS / "speed.md", f"On {machine()}:\n\n"
    pattern = re.compile(rf"(?<=<!-- {suite} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    text = pattern.sub(lambda _: caption + table(results), page.read_text(encoding="utf-8"), count=1)
    page.write_text(text, encoding="utf-8")


def write_chart(results: list[Result]) -> None:
    works = list(dict.fromkeys(result.work for result in results))
    figure = require("matplotlib.figure", "bench").Figure(figsize=(10, 3.6), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), sharey=True, squeeze=False)[0], works, strict=True):
        shown = [result for result in reversed(results) if result.work == work]
        colours = ["#d9622b" if result.contender.startswith("timm-cat") else "#9aa5b1" for result in shown]
        bars = axes.barh([result.contender for result in shown], [result.value for result in shown], color=colours)
        axes.bar_label(bars, [f"{result.value:.1f}{_agreement(result)}" for result in shown], padding=3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
        axes.set(title=work, xlabel="milliseconds per image (lower is better)")
    figure.savefig(DOCS / "speed.png", dpi=100)
