"""inspect: what a checkpoint is, and its tensors."""

from collections import Counter, defaultdict
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.keys import natural_order
from weightship.inspection.opening import faults_of
from weightship.progress import Progress
from weightship.tensors.lazy import Tensor, stored_parts

COLUMNS = {
    "name": "string",
    "shape": "list<int64>",
    "dtype": "string",
    "file": "string",
    "elements": "int64",
    "bytes": "int64",
}
VALUE_COLUMNS = {
    **dict.fromkeys(("min", "max", "mean", "std"), "float64"),
    **dict.fromkeys(("nan", "inf"), "int64"),
}
_ADAPTER_SETTINGS = (
    *("peft_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "modules_to_save", "trainable_token_indices"),
    *("rank_pattern", "alpha_pattern"),
)
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")
_HEADS = ("lm_head.weight", "embed_out.weight", "output.weight")


def list_checkpoint(checkpoint: Checkpoint, *, values: bool) -> dict[str, Any]:
    weights = checkpoint.weights
    tensors = {name: weights.tensors[name] for name in sorted(weights.tensors, key=natural_order)}
    rows = [_row(name, tensor) for name, tensor in tensors.items()]
    if values:
        from weightship.inspection.values import summarise

        progress = Progress("Reading", sum(row["bytes"] for row in rows))
        for row in rows:
            row |= summarise(tensors[row["name"]])
            progress(row["bytes"])
        for file in weights.files:
            file.check_unchanged()

    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names_of[tensor].append(name)
    shared = [names for tensor, names in names_of.items() if names[1:] and tensor.numel]
    by_dtype: Counter[str] = Counter()
    for tensor in names_of:
        by_dtype[tensor.dtype] += tensor.numel
    per_file = Counter(row["file"] for row in rows)
    config = checkpoint.json(CONFIG) or {}
    faults = faults_of(checkpoint)
    return {
        "model": checkpoint.label,
        "format": weights.format,
        "state_key": weights.state_key,
        "architecture": _architecture(config),
        "model_type": config.get("model_type"),
        "quantisation": _section(config, "quantization_config").get("quant_method"),
        "adapter": _adapter(checkpoint),
        "tied_embeddings": _is_tied(config, list(tensors), shared),
        "shared": shared,
        "totals": {
            "tensors": len(rows),
            "parameters": by_dtype.total(),
            "bytes": sum(tensor.nbytes for tensor in names_of),
            "parameters_by_dtype": dict(by_dtype.most_common()),
        },
        "files": [
            {"name": file.name, "bytes": file.size, "tensors": per_file[file.name]}
            for file in weights.files
        ],
        "faults": faults,
        "unnamed": len(weights.faults) - len(faults),
        "tensors": rows,
    }


def _row(name: str, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "file": next((part.file.name for part in stored_parts(tensor)), ""),
        "elements": tensor.numel,
        "bytes": tensor.nbytes,
    }


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config[key] if isinstance(config.get(key), dict) else {}


def _architecture(config: dict[str, Any]) -> str | None:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return None


def _adapter(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if (config := checkpoint.json(ADAPTER_CONFIG)) is not None:
        return {key: config[key] for key in _ADAPTER_SETTINGS if config.get(key)}
    tensors = checkpoint.weights.tensors
    downs = {name: t for name, t in tensors.items() if ".lora_A." in name and t.shape}
    if not downs:
        return None
    ranks = sorted({tensor.shape[0] for tensor in downs.values()})
    modules = {name.partition(".lora_A.")[0].rpartition(".")[2] for name in downs}
    return {
        "peft_type": "LORA",
        "r": ranks if ranks[1:] else ranks[0],
        "target_modules": sorted(modules),
    }


def _is_tied(config: dict[str, Any], names: list[str], shared: list[list[str]]) -> bool | None:
    """None where neither the tensors nor the config say."""
    if any(name.endswith(_HEADS) for group in shared for name in group):
        return True
    for section in (config, _section(config, "text_config")):
        if isinstance(tied := section.get("tie_word_embeddings"), bool):
            return tied
    # transformers leaves the key out where it has its default.
    generates = (_architecture(config) or "").endswith(("CausalLM", "LMHeadModel"))
    if generates and any(name.endswith(_EMBEDDINGS) for name in names):
        return not any(name.endswith(_HEADS) for name in names)
    return None
