"""Whether to take a run's moving average of the weights. Early on, it still holds mostly the run's start."""

from numbers import Real
from typing import Any

from torch import Tensor

MAX_SHARE_OF_START = 0.01


def _updates(contents: dict[Any, Any]) -> int | None:
    """Adam and its kin count them. Others, such as SGD, do not."""
    optimizer = contents.get("optimizer")
    if not isinstance(optimizer, dict):
        return None
    entries = [*optimizer.get("state", {}).values(), *optimizer.get("param_groups", ())]
    steps = [entry.get("step") for entry in entries if isinstance(entry, dict)]
    return max((int(step) for step in steps if isinstance(step, Real | Tensor)), default=None)  # type: ignore[arg-type]


def choose(contents: dict[Any, Any], trainer_args: dict[str, Any]) -> tuple[bool, str]:
    """Whether to take the EMA, and a sentence that says which was taken and why."""
    taken = "Took the EMA weights, {}. --no-ema (use_ema=False) takes the plain ones."
    left = "Took the plain weights, as the EMA {}. --ema (use_ema=True) takes it."
    decay = trainer_args.get("model_ema_decay", trainer_args.get("ema_decay"))
    if not isinstance(decay, float | int) or not 0 <= decay <= 1:
        return True, taken.format("whose decay the file does not state")
    updates = _updates(contents)
    epochs = contents["epoch"] + 1 if isinstance(contents.get("epoch"), int) else 0
    # With its warm-up, timm's average forgets the start at once. Without a count, an epoch is at least one update.
    share = 0 if trainer_args.get("model_ema_warmup") else decay ** (updates or epochs)
    if share <= MAX_SHARE_OF_START:
        return True, taken.format("which have caught up with the run")
    if updates is None:
        return False, left.format(f"may lag: its decay is {decay}, and the optimizer counts no steps")
    return False, left.format(f"is still {share:.0%} the run's start after {updates:,} steps")
