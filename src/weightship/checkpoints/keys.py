"""Tensor names as trainers save them: inside wrappers, and inside a PeftModel."""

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
    """Removes what torch.compile, DDP, FSDP and activation checkpointing add to names."""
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
    return any(_PEFT_PART.search(name) for name in tensors)


def is_whole_peft_model(tensors: Mapping[str, Tensor]) -> bool:
    """Whether the adapted layers' own weights are there too."""
    adapted = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    wrapped = {name.partition(".base_layer.")[0] for name in tensors if ".lora_" not in name}
    return {plain_name(f"{module}.")[:-1] for module in adapted} <= wrapped and has_lora(tensors)


def plain_name(name: str) -> str:
    """A tensor's name in the model before PEFT wrapped its layers."""
    return re.sub(r"(?<=\.)(base_layer|original_module|token_adapter)\.", "", name)


def as_saved_by_peft(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """An adapter's tensors under the names of adapter_model.safetensors, less its prefix."""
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
    """The modules that PEFT trained copies of. None if the names are not those of a live model."""
    if not any(match["adapter"] for name in tensors if (match := _PEFT_PART.search(name))):
        return None
    copies = (name.partition(".modules_to_save.") for name in tensors)
    return sorted({module.rpartition(PEFT_PREFIX)[2] for module, found, _ in copies if found})


def split_peft_model(
    tensors: Mapping[str, Tensor], label: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Parts a whole PeftModel's state dict into the base's tensors and the adapter's."""
    adapter = {
        name: t for name, t in tensors.items() if _PEFT_PART.search(name) or ".lora_" in name
    }
    base = {plain_name(name): t for name, t in tensors.items() if name not in adapter}
    return base, as_saved_by_peft(adapter, label)


def find_prefix(names: list[str], recognise: Callable[[str], float], label: str) -> str:
    """The prefix under which a training module holds the model, such as `net.`.

    `recognise` scores a name from 0 to 1.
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
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts layer 2 before layer 10. The order of tensors in shards rests on it."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name), name


under = under_prefix  # FORWARD
