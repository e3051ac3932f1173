"""Finds the model's weights among everything else that a trainer saved.

A checkpoint is often a nest of dicts, such as `{"model": ..., "ema": ..., "optimizer": ...}`. Each
dict in it that holds tensors by name is a *set* of weights, known by its dotted key. The recipe's
`state_key` chooses one where several could be the model.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from weightship.checkpoints.formats.pickles import as_dict
from weightship.checkpoints.formats.torch_file import Unreadable, as_tensor
from weightship.errors import InputError, listed
from weightship.tensors.lazy import Shape, Tensor

MAX_DEPTH = 8

# The keys of sets that are not the model. "callbacks" is not among them, because some callbacks
# keep an average of the weights, which the user may want instead.
_TRAINING_STATE = re.compile(
    r"(?<![a-z])(opt|optims?|optimi[sz]ers?|sched|schedulers?|rng|random|scaler|loops"
    r"|hyper_parameters|hparams|dataloader)(?![a-z])",
    re.IGNORECASE,
)


def choose_state_dict(
    saved: Any, state_key: str | None, label: str
) -> tuple[str | None, dict[str, Tensor]]:
    """Finds the model's state dict among the nested dicts of a `torch.save` file.

    Raises InputError if none can be the model, or if several can and `state_key` names none.

    Args:
        saved: The unpickled content of the file.
        state_key: The dotted key of the state dict that the user wants, such as "ema", if any.
        label: Names the file in errors.

    Returns:
        The state dict's dotted key, which is None for the top level, and its tensors.
    """
    found = dict(_tensor_dicts(saved))
    shapes = {
        # An unreadable tensor counts as a matrix, so that its set is never passed over.
        key: {name: getattr(tensor, "shape", (0, 0)) for name, tensor in tensors.items()}
        for key, tensors in found.items()
    }
    key = choose_key(shapes, state_key, label)
    return key or None, readable_tensors(found[key], label)


def readable_tensors(state_dict: Mapping[Any, Any], label: str) -> dict[str, Tensor]:
    """Returns the lazy tensors that a dict from a torch file holds by name, and nothing else.

    Raises InputError if one is of a kind that cannot be read, such as sparse, since leaving it out
    would silently lose a weight. `label` names the file in that error.
    """
    found = _named_tensors(state_dict)
    if faults := [f"{k} is {v.reason}" for k, v in found.items() if isinstance(v, Unreadable)]:
        raise InputError(
            f"{label} holds weights that cannot be read. Save whole, dense tensors; under FSDP, "
            f"gather a full state dict or use torch.distributed.checkpoint.{listed(faults)}"
        )
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}


def choose_key(sets: Mapping[str, Mapping[str, Shape]], state_key: str | None, label: str) -> str:
    """Chooses which of a checkpoint's state dicts is the model, and returns its key in `sets`.

    That is `state_key` if `sets` has it. Otherwise it is the only dict that looks like a model, and
    not like an optimizer's state or a batch. The caller then has to apply any `state_key` as a
    prefix of the tensor names.

    Args:
        sets: The shape of each tensor, by the dotted key of its state dict and then by its name.
            The key of the top level is the empty string.
        state_key: The user's choice, such as "ema", if any.

    Raises:
        InputError: No dict looks like a model, several do, or the only one is nested and has no
            name with the prefix `state_key`.
    """
    if state_key is not None and state_key in sets:
        return state_key
    models = _likely_models(
        {key: sets[key] for key in sets if not _is_training_state(key, sets[key])}
    )
    if not models:
        raise InputError(
            f"{label} holds no weights by name.\nSave `model.state_dict()`, not the model; "
            "under ZeRO-3 or FSDP, gather the weights first or name the folder of rank files."
        )
    key, *others = models
    choices = listed(f"{key or '(top level)'}: {len(models[key])} tensors" for key in models)
    if state_key is not None:
        is_prefix = any(name.startswith(f"{state_key}.") for name in models[key])
        if others or (key and not is_prefix):
            raise InputError(
                f"{label} has no weights under state_key {state_key!r}. It has:{choices}"
            )
    if others:
        raise InputError(f"{label} holds several sets of weights. Set state_key to one:{choices}")
    return key


def _is_training_state(key: str, shapes: Mapping[str, Shape]) -> bool:
    """Tells whether a saved dict of tensors is the state of an optimizer, a scheduler or the like.

    That shows in its dotted `key`, or in Adam's `exp_avg` among the tensor names in `shapes`.
    """
    return _TRAINING_STATE.search(key) is not None or "exp_avg" in shapes


def _likely_models(sets: dict[str, Mapping[str, Shape]]) -> dict[str, Mapping[str, Shape]]:
    """Keeps the saved dicts of tensors that look most like a model, and not a loss or a batch.

    `sets` has each dict's tensor shapes by name. Dicts with a matrix (two or more axes) named
    `weight` or with a dot in its name are preferred, then dicts with any matrix. If none has a
    matrix, all are returned.
    """
    matrices = {key: [name for name in sets[key] if len(sets[key][name]) > 1] for key in sets}
    return (
        {key: sets[key] for key in sets if any("." in n or n == "weight" for n in matrices[key])}
        or {key: sets[key] for key in sets if matrices[key]}
        or sets
    )


def _tensor_dicts(saved: Any) -> Iterator[tuple[str, dict[str, Tensor | Unreadable]]]:
    """Yields the dotted key and the tensors of each dict in `saved` that holds tensors by name.

    `saved` is the content of a torch file, and itself has the key "". It is searched breadth first,
    down to `MAX_DEPTH` levels. A dict that was saved under two keys comes only under the first.
    """
    level: list[tuple[str, Any]] = [("", saved)]
    # One dict may be saved under two keys, or inside itself.
    seen = {id(saved)}
    for _ in range(MAX_DEPTH + 1):
        below = []
        for key, value in level:
            if tensors := _named_tensors(as_dict(value)):
                yield key, tensors
            for name, inner in _children(value):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    below.append((f"{key}.{name}" if key else name, inner))
        level = below


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the dicts, lists and tuples directly inside a value, each with its key or index.

    Empty dicts are skipped, and so is anything whose key is not printable text.
    """
    if isinstance(value, list | tuple):
        value = {str(index): inner for index, inner in enumerate(value)}
    for name, inner in as_dict(value).items():
        if _is_name(name) and (as_dict(inner) or isinstance(inner, list | tuple)):
            yield name, inner


def _named_tensors(state_dict: Mapping[Any, Any]) -> dict[str, Tensor | Unreadable]:
    """Returns the items of a dict that are tensors under a printable string key.

    A tensor of a kind that cannot be read, such as a sparse one, is included as an `Unreadable`.
    """
    tensors = ((name, as_tensor(value)) for name, value in state_dict.items())
    return {name: tensor for name, tensor in tensors if tensor is not None and _is_name(name)}


def _is_name(key: Any) -> bool:
    """Tells whether a dict's key is printable text, as a tensor's name has to be."""
    return isinstance(key, str) and key.isprintable()
