"""Translates the tensor names (state dict keys) that trainers save into a model's plain names.

Two things add to a name: torch's wrappers, such as DDP's `module.`, and PEFT, which adds
`base_model.model.`, `base_layer` and the adapter's name. Nothing here reads a tensor's values. A
`label` argument names the checkpoint in error messages.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping

from weightship.errors import InputError, listed
from weightship.tensors.lazy import Tensor

PEFT_PREFIX = "base_model.model."
_MAX_PREFIX_DEPTH = 4
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
# Matches PEFT's own tensors. `adapter` is the adapter's name, which only a live model's keys have.
_PEFT_PART = re.compile(
    r"\.(?P<part>lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|trainable_tokens_delta"
    r"|modules_to_save)(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?(?=\.|$)"
)


def strip_wrappers(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """Removes what torch.compile, DDP, FSDP and activation checkpointing add to tensor names.

    It also drops `n_averaged`, the counter of torch's `AveragedModel`. Raises InputError, naming
    the checkpoint by `label`, if two tensors would then have one name.
    """
    # torch's AveragedModel keeps a counter beside its `module.`.
    tensors = {name: tensor for name, tensor in tensors.items() if name != "n_averaged"}
    stripped = {name: re.sub(r"^(module\.)+", "", _WRAPPERS.sub("", name)) for name in tensors}
    counts = Counter(stripped.values())
    if collisions := [name for name in tensors if counts[stripped[name]] > 1]:
        raise InputError(
            f"{label} has tensors whose names differ only by a wrapper's prefix, "
            f"so it is not clear which to take:{listed(collisions)}"
        )
    return {stripped[name]: tensor for name, tensor in tensors.items()}


def has_lora(tensors: Mapping[str, Tensor]) -> bool:
    """Tells whether any tensor's name marks it as a LoRA adapter's, as `lora_A` does.

    PEFT's `modules_to_save` and `trainable_tokens_delta` count too.
    """
    return any(_PEFT_PART.search(name) for name in tensors)


def is_whole_peft_model(tensors: Mapping[str, Tensor]) -> bool:
    """Tells whether the tensors hold an adapter and the base weights of all layers it adapts."""
    adapted = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    wrapped = {name.partition(".base_layer.")[0] for name in tensors if ".lora_" not in name}
    return {plain_name(f"{module}.")[:-1] for module in adapted} <= wrapped and has_lora(tensors)


def plain_name(name: str) -> str:
    """Returns the name that a tensor had before PEFT wrapped its layer.

    For example, `q_proj.base_layer.weight` gives `q_proj.weight`.
    """
    return re.sub(r"(?<=\.)(base_layer|original_module|token_adapter)\.", "", name)


def as_saved_by_peft(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """Renames a live adapter's tensors as PEFT does on saving, and drops `base_model.model.`.

    For example, `base_model.model.q.lora_A.default.weight` gives `q.lora_A.weight`. The frozen
    originals of `modules_to_save` are dropped. Raises InputError, naming the checkpoint by `label`,
    if the tensors belong to several named adapters.
    """
    adapters = {match["adapter"] for name in tensors if (match := _PEFT_PART.search(name))} - {None}
    if len(adapters) > 1:
        raise InputError(
            f"{label} holds several adapters, and nothing says which were active:"
            f"{listed(sorted(adapters))}\nSave each with PEFT, and list them under lora.adapters."
        )
    saved = {}
    for name, tensor in tensors.items():
        if ".original_module." not in name:
            name = _PEFT_PART.sub(r".\g<part>", name).replace(".modules_to_save.", ".")
            name = name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
            saved[name.removeprefix(PEFT_PREFIX)] = tensor
    return saved


def copied_modules(tensors: Mapping[str, Tensor]) -> list[str] | None:
    """Lists the modules of which PEFT trained a full copy, its `modules_to_save`.

    Only a live model's state dict shows these. Returns None if no tensor name includes an adapter's
    name such as `default`, as is the case in a file that PEFT saved.
    """
    if not any(match["adapter"] for name in tensors if (match := _PEFT_PART.search(name))):
        return None
    copies = (name.partition(".modules_to_save.") for name in tensors)
    return sorted({module.rpartition(PEFT_PREFIX)[2] for module, found, _ in copies if found})


def split_peft_model(
    tensors: Mapping[str, Tensor], label: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Splits a whole PeftModel's state dict into the base's tensors and the adapter's.

    The base's lose wrapper parts such as `base_layer.` from their names. The adapter's are renamed
    as PEFT does on saving, and lose `base_model.model.`. Raises InputError, naming the checkpoint
    by `label`, if there are several adapters.
    """
    adapter = {
        name: t for name, t in tensors.items() if _PEFT_PART.search(name) or ".lora_" in name
    }
    base = {plain_name(name): t for name, t in tensors.items() if name not in adapter}
    return base, as_saved_by_peft(adapter, label)


def find_prefix(names: list[str], recognise: Callable[[str], float], label: str) -> str:
    """Finds the prefix, such as `net.`, that a training module adds to the model's tensor names.

    A prefix that ends in PEFT's `base_model.model.` wins outright. Otherwise the winner is the
    prefix, of up to four dotted parts, whose removal gives `names` the highest total score. Returns
    "" if the names fit best as they are, or no total reaches 0.5.

    Args:
        recognise: Scores from 0 to 1 how well a name, without the prefix, fits the model.

    Raises:
        InputError: If several prefixes fit equally well, as a model's and its EMA's do.
    """
    inside_peft = {name.partition(PEFT_PREFIX)[0] for name in names if PEFT_PREFIX in name}
    best = [prefix + PEFT_PREFIX for prefix in sorted(inside_peft)]
    if not best:
        sizes = Counter(
            "".join(f"{part}." for part in name.split(".")[:depth])
            for name in names
            for depth in range(min(name.count("."), _MAX_PREFIX_DEPTH) + 1)
        )
        top = 0.5
        for prefix in sorted(sizes, key=lambda prefix: (-sizes[prefix], len(prefix))):
            if sizes[prefix] < top:
                break
            score = sum(recognise(n.removeprefix(prefix)) for n in names if n.startswith(prefix))
            if score > top:
                top, best = score, [prefix]
            elif score == top and not any(map(prefix.startswith, best)):
                best.append(prefix)
    if len(best) > 1:
        choices = listed(prefix.removesuffix(PEFT_PREFIX).rstrip(".") for prefix in best)
        raise InputError(f"{label} holds several sets of weights. Set state_key to one:{choices}")
    return best[0] if best else ""


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors whose names start with the prefix, with the prefix removed."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def natural_order(name: str) -> tuple[str, str]:
    """Returns a sort key for a name that puts layer 2 before layer 10.

    The order of tensors in a release's shards depends on this key.
    """
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name), name
