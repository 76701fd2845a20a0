"""Finds the model in whatever a training script saved, under any key and any prefix."""

import argparse
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from . import description, ema, official
from .checkpoint import STEM, Checkpoint, Facts, Tensors, blaming, listed
from .formats import another_architecture, recognise

_MAX_NESTING = 4
# Every format has one of these at its top level.
_ANCHOR = re.compile(rf"(.*\.)?(?:{re.escape(STEM)}|pos_embedding)")
_INNER_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_EMA_WORD = re.compile(r"(?<![a-z])(?:ema|swa)(?![a-z])", re.IGNORECASE)
_ADAPTER = re.compile(r"\.(?:lora_\w+|base_layer|modules_to_save|parametrizations)\.")
_NOT_WEIGHTS = (".relative_position_index", ".attn_mask")  # Buffers that some files hold.


class _Candidate(NamedTuple):
    name: str  # The keys and the prefix, joined by dots.
    prefix: str
    state: dict[Any, Any]
    tensors: Tensors  # All of the state's, whatever their prefix.

    def own_tensors(self) -> Tensors:
        inside = {name: t for name, t in self.tensors.items() if name.startswith(self.prefix)}
        return {name.removeprefix(self.prefix): t for name, t in inside.items() if not name.endswith(_NOT_WEIGHTS)}


def _dicts(contents: dict[Any, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
    pending, seen = [("", contents, 0)], {id(contents)}
    for path, state, depth in pending:
        yield path, state
        for key, value in state.items():
            if isinstance(value, dict) and depth < _MAX_NESTING and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{path}{key}.", value, depth + 1))


def _tensors_in(state: dict[Any, Any]) -> Tensors:
    named = {name: value for name, value in state.items() if isinstance(name, str) and isinstance(value, Tensor)}
    tensors = {_INNER_WRAPPERS.sub("", name): tensor.detach() for name, tensor in named.items()}
    if len(tensors) != len(named):
        raise ValueError("it holds the same tensor with and without a wrapper's prefix, such as `_orig_mod.`")
    if adapters := [name for name in tensors if _ADAPTER.search(name)]:
        raise ValueError(
            f"it holds unmerged adapters ({listed(adapters, 2)}). "
            "Merge them into the model, as peft's merge_and_unload() does, and save that"
        )
    return tensors


def _candidates(contents: dict[Any, Any]) -> list[_Candidate]:
    found: list[_Candidate] = []
    largest: Tensors = {}
    for path, state in _dicts(contents):
        tensors = _tensors_in(state)
        largest = max(largest, tensors, key=len)
        prefixes = [anchor[1] or "" for anchor in map(_ANCHOR.fullmatch, tensors) if anchor]
        here = [_Candidate((path + prefix).removesuffix("."), prefix, state, tensors) for prefix in prefixes[:64]]
        found += [candidate for candidate in here if recognise(candidate.own_tensors())]
    if not found and largest:
        raise another_architecture(largest)
    if not found:
        raise ValueError(f"it holds no state dict (keys: {listed(map(str, contents))})")
    return found


def _named(candidates: list[_Candidate], key: str) -> list[_Candidate]:
    exact = [each for each in candidates if each.name == key]
    if named := exact or [each for each in candidates if f".{key}." in f".{each.name}."]:
        return named
    raise ValueError(f"it has no model under {key!r}, only under {listed(repr(each.name) for each in candidates)}")


def _only(candidates: list[_Candidate]) -> _Candidate:
    if len(candidates) > 1:
        raise ValueError(
            f"it holds {len(candidates)} candidates for the model: {listed(repr(each.name) for each in candidates)}. "
            f"Choose one, as in --key {candidates[-1].name} (key={candidates[-1].name!r})"
        )
    return candidates[0]


def _left_out(chosen: _Candidate, candidates: list[_Candidate], on_request: bool) -> list[str]:
    """Notes on the tensors beside the model. A layer's matrix among them means that the model is only a part."""
    prefixes = tuple(each.prefix for each in candidates if each.state is chosen.state)
    beside = {name: t for name, t in chosen.tensors.items() if t.is_floating_point() and not name.startswith(prefixes)}
    layers = [name for name, tensor in beside.items() if name.endswith("weight") and tensor.dim() > 1]
    if layers and not on_request and not official.matches(chosen.tensors):  # Their detectors give their backbones.
        raise ValueError(
            f"its model is part of a larger network, which also has {listed(layers)}. "
            f"To load that part alone, pass --key {chosen.name} (key={chosen.name!r})"
        )
    return [f"Left out what is beside {chosen.name}: {listed(beside)}."] if beside else []


def _description(chosen: _Candidate) -> Facts:
    for module, text in description.descriptions_in(chosen.state).items():
        if _INNER_WRAPPERS.sub("", module and module + ".") == chosen.prefix:
            return description.parse(text)
    return Facts()


def unwrap(contents: Any, source: str, use_ema: bool | None = None, key: str | None = None) -> Checkpoint:
    with blaming(source):
        if not isinstance(contents, dict):
            raise ValueError(f"it holds a {type(contents).__name__}, not a state dict")
        args, config = contents.get("args"), contents.get("config")
        args = vars(args) if isinstance(args, argparse.Namespace) else args if isinstance(args, dict) else {}
        candidates = _candidates(contents)
        eligible, notes = candidates if key is None else _named(candidates, key), []
        averaged = [each for each in eligible if _EMA_WORD.search(each.name)]
        if plain := averaged and [each for each in eligible if not _EMA_WORD.search(each.name)]:
            if use_ema is None:
                use_ema, note = ema.choose(contents, args)
                notes.append(note)
            eligible = averaged if use_ema else plain
        chosen = _only(eligible)
        notes += _left_out(chosen, candidates, on_request=key is not None)
        authors_config = config if isinstance(config, dict) else {}
        return Checkpoint(chosen.own_tensors(), source, _description(chosen), args, authors_config, notes)
