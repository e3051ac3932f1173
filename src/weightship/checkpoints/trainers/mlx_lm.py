"""mlx-lm: `adapters.safetensors`, with its own names, transposed factors, and a scale for alpha."""

import re
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.files.ignored import OTHER_CHECKPOINT
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.keys import PEFT_PREFIX
from weightship.checkpoints.trainers.trainer import Trainer
from weightship.errors import InputError, listed
from weightship.storage.folders import Location
from weightship.storage.text import json_file, read_json_object
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

_FINAL = "adapters.safetensors"
_SAVE = re.compile(r"(\d+_)?adapters\.safetensors")
_PEFT_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EMBEDDINGS = ("embed_tokens", "wte", "tok_embeddings", "embed_in", "embeddings")


def _read_weights(location: Location, hints: Hints) -> Weights | None:
    """Opens mlx-lm's adapters.safetensors, and converts its tensors and config to PEFT's form.

    Returns None for any other checkpoint. A full fine-tune keeps its tensors' names, and is marked
    `is_partial`, since it holds only the trained tensors.
    """
    folder, name = location.folder, location.file or _FINAL
    if not _SAVE.fullmatch(name) or not {name, ADAPTER_CONFIG} <= {*folder.files}:
        return None
    arguments = folder.open(ADAPTER_CONFIG)
    settings = read_json_object(arguments)
    if "lora_parameters" not in settings:
        return None
    saved = read_file(folder.open(name))
    config, tensors = {"base_model_name_or_path": settings.get("model")}, saved.tensors
    is_full = settings.get("fine_tune_type") == "full"
    if not is_full:
        tensors = _convert_to_peft(tensors, location.label)
        config |= _lora_settings(settings, tensors, arguments.label)
    return Weights(
        "mlx-lm",
        tensors,
        saved.files,
        auxiliary_files={ADAPTER_CONFIG: json_file(arguments.label, config)},
        ignored=dict.fromkeys(filter(_SAVE.fullmatch, folder.files), OTHER_CHECKPOINT),
        is_partial=is_full,
    )


def _convert_to_peft(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """Renames mlx-lm's LoRA and DoRA tensors to PEFT's names, and transposes the factors.

    Raises InputError for any tensor that is not part of a linear layer's adapter.
    """
    renamed, others = {}, []
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        axes = 1 if leaf == "m" else 2
        if leaf in _PEFT_NAMES and len(tensor.shape) == axes and not module.endswith(_EMBEDDINGS):
            key = f"{PEFT_PREFIX}{module}.{_PEFT_NAMES[leaf]}"
            renamed[key] = tensor if leaf == "m" else transposed(tensor)
        else:
            others.append(name)
    if others:
        raise InputError(
            f"Of an mlx-lm adapter, only linear layers are read. {label} also has:{listed(others)}"
            "\nRun mlx_lm.fuse --dequantize, and name its result as checkpoint."
        )
    return renamed


def _lora_settings(settings: Mapping[str, Any], tensors: Mapping[str, Tensor], label: str) -> dict:
    """Translates mlx-lm's `lora_parameters` into the keys of PEFT's adapter_config.json.

    mlx-lm stores a `rank` and a `scale`, so `lora_alpha` is their product. Raises InputError if
    either is missing. `tensors` already have PEFT's names, and give the target modules.
    """
    match settings["lora_parameters"]:
        case {"rank": int(rank), "scale": int(scale) | float(scale)}:
            modules = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors}
            return {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "r": rank,
                "lora_alpha": scale * rank,
                "use_dora": any(key.endswith(_PEFT_NAMES["m"]) for key in tensors),
                "target_modules": sorted(modules),
            }
    raise InputError(f"{label}: lora_parameters should hold the rank and the scale of training.")


TRAINER = Trainer(name="mlx-lm", step_file=r"(\d+)_adapters.*", read_weights=_read_weights)
