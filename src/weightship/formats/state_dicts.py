"""Finds the model's weights among everything else that a trainer saved."""

from collections.abc import Iterator
from typing import Any

from weightship.errors import InputError, listed
from weightship.tensors.lazy import Tensor

MAX_DEPTH = 4
_TRAINING_STATE = ("optim", "sched", "rng", "random", "scaler", "callbacks", "loops", "hyper_param")


def is_training_state(key: str) -> bool:
    return key == "opt" or any(word in key.lower() for word in _TRAINING_STATE)


def choose_state_dict(
    saved: Any, state_key: str | None, label: str
) -> tuple[str | None, dict[str, Tensor]]:
    """Returns the set of weights that was asked for, or the only one, with its dotted key."""
    candidates = dict(_candidates(saved, (), set()))
    if state_key in candidates:
        return state_key, candidates[state_key]
    candidates = {
        key: tensors
        for key, tensors in candidates.items()
        if not any(map(is_training_state, key.split(".")))
    }
    # A loss or a step counter saved as a tensor does not make a second model.
    models = {
        key: tensors
        for key, tensors in candidates.items()
        if any(len(tensor.shape) > 1 for tensor in tensors.values())
    } or candidates
    if not models:
        raise InputError(
            f"{label} holds no tensors by name.\nSave `model.state_dict()`, not the model; "
            "under ZeRO-3 or FSDP, gather the weights first or name the folder of rank files."
        )
    choices = listed(f"{key or '(top level)'}: {len(models[key])} tensors" for key in models)
    if state_key is not None and list(models) != [""]:
        raise InputError(f"{label} has no weights under state_key {state_key!r}. It has:{choices}")
    if len(models) > 1:
        raise InputError(f"{label} holds several sets of weights. Set state_key to one:{choices}")
    ((key, tensors),) = models.items()
    return key or None, tensors


def _candidates(
    value: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if not isinstance(value, dict) or len(path) > MAX_DEPTH or id(value) in seen:
        return
    seen.add(id(value))
    named = {key: item for key, item in value.items() if isinstance(key, str) and key.isprintable()}
    if tensors := {key: item for key, item in named.items() if isinstance(item, Tensor)}:
        yield ".".join(path), tensors
    for key, item in named.items():
        yield from _candidates(item, (*path, key), seen)
