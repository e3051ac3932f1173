"""Lists the tensors of a checkpoint or a GGUF file, as the dictionary of `inspect --json`."""

import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats.gguf_file import Array, Header, is_gguf, read_header
from weightship.checkpoints.keys import natural_order
from weightship.errors import InputError
from weightship.progress import Progress
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.locate import locate
from weightship.tensors.lazy import (
    ArrayReader,
    ArrayTensor,
    Observer,
    Stored,
    Tensor,
    arrays_by_rows,
    stored_parts,
)

# The columns that `--out` writes, with their Arrow types. `--values` adds the second set.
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

_PLAIN_TYPES = {"F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def list_checkpoint(checkpoint: Checkpoint, *, values: bool) -> dict[str, Any]:
    """Describes a checkpoint and each of its tensors, as `inspect --json` prints it.

    A tensor that is stored once under several names counts once in the totals of parameters and
    bytes. With `values`, every tensor is read, and its row gets the statistics of its elements.
    """
    weights = checkpoint.weights
    tensors = {name: weights.tensors[name] for name in sorted(weights.tensors, key=natural_order)}
    rows = [_tensor_row(name, tensor) for name, tensor in tensors.items()]
    if values:
        from weightship.inspection.value_statistics import summarise_values

        progress = Progress("Reading", sum(row["bytes"] for row in rows))
        for row in rows:
            row |= summarise_values(tensors[row["name"]])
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
        "quantisation": _config_section(config, "quantization_config").get("quant_method"),
        "adapter": _adapter_settings(checkpoint),
        "tied_embeddings": _has_tied_embeddings(config, list(tensors), shared),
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


def open_if_gguf(reference: str) -> File | None:
    """Opens the path or URL `reference` if it is a GGUF file, and otherwise returns None.

    Only a file whose name ends in .gguf is looked into.
    """
    if not reference.lower().endswith(".gguf") or (location := locate(reference)).file is None:
        return None
    file = location.open()
    refuse_lfs_pointer(file)
    return file if is_gguf(file) else None


def list_gguf(file: File, *, values: bool) -> dict[str, Any]:
    """Describes a GGUF file, its `metadata` and each of its tensors, as `inspect --json` does.

    With `values`, each tensor is dequantised, and its row gets the statistics of its elements.
    """
    header = read_header(file)
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "shape": list(tensor.shape),
            "dtype": tensor.type,
            "file": file.name,
            "elements": math.prod(tensor.shape),
            "bytes": tensor.nbytes,
        }
        for name, tensor in sorted(header.tensors.items(), key=lambda item: natural_order(item[0]))
    ]
    size = sum(row["bytes"] for row in rows)
    if values:
        from weightship.inspection.value_statistics import summarise_values

        progress = Progress("Reading", size)
        for row in rows:
            row |= summarise_values(_gguf_tensor(header, row["name"]))
            progress(row["bytes"])
        file.check_unchanged()
    by_type: Counter[str] = Counter()
    for row in rows:
        by_type[row["dtype"]] += row["elements"]
    metadata = {
        key: {"items": value.length} if isinstance(value, Array) else value
        for key, value in header.metadata.items()
    }
    is_whole_model = "token_embd.weight" in header.tensors and "split.count" not in metadata
    return {
        "model": file.label,
        "format": "GGUF",
        **dict.fromkeys(("state_key", "model_type", "adapter")),
        "architecture": metadata.get("general.architecture"),
        "quantisation": _gguf_quantisation_name(metadata.get("general.file_type")),
        "tied_embeddings": "output.weight" not in header.tensors if is_whole_model else None,
        "shared": [],
        "totals": {
            "tensors": len(rows),
            "parameters": by_type.total(),
            "bytes": size,
            "parameters_by_dtype": dict(by_type.most_common()),
        },
        "files": [{"name": file.name, "bytes": file.size, "tensors": len(rows)}],
        "faults": [],
        "unnamed": 0,
        "metadata": metadata,
        "tensors": rows,
    }


def faults_of(checkpoint: Checkpoint) -> list[str]:
    """Lists where a checkpoint's index and its weight files disagree, such as a missing shard.

    A file in the HCT format whose tensor's name is unknown is not listed: that stops a release, but
    is no damage.
    """
    weights = checkpoint.weights
    return [fault for fault in weights.faults if fault not in weights.naming_faults]


def _gguf_tensor(header: Header, name: str) -> Tensor:
    """Returns a tensor of a GGUF file as a lazy one."""
    info = header.tensors[name]
    if info.type == "F8_E4M3":  # The `gguf` package may not know this type.
        return Stored(info.shape, "float8_e4m3fn", header.file, info.offset)
    return _DequantisedGgufTensor(info.shape, "float64", header, name)


def _tensor_row(name: str, tensor: Tensor) -> dict[str, Any]:
    """Returns `inspect`'s row for one tensor: its name, shape, dtype, file and size.

    For a tensor that is split over several files, the first is named.
    """
    return {
        "name": name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "file": next((part.file.name for part in stored_parts(tensor)), ""),
        "elements": tensor.numel,
        "bytes": tensor.nbytes,
    }


def _config_section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """Returns the object under a config's key, or an empty one if the key holds anything else."""
    return config[key] if isinstance(config.get(key), dict) else {}


def _architecture(config: dict[str, Any]) -> str | None:
    """Returns the first class name in a config's `architectures`, or None if it names none."""
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return None


def _adapter_settings(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Returns the main settings of the checkpoint's adapter, or None if it has no adapter.

    If there is no adapter_config.json, a LoRA's ranks and modules are worked out from its tensors.
    """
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


def _has_tied_embeddings(
    config: dict[str, Any], names: list[str], shared: list[list[str]]
) -> bool | None:
    """Tells whether the output head shares the input embedding's weights.

    A head stored under several names means yes. Otherwise `tie_word_embeddings` decides. Without
    that key, a causal language model is tied if it has an embedding but no head. Returns None if
    none of these applies.

    Args:
        names: The names of all the tensors.
        shared: The groups of names that refer to one stored tensor.
    """
    if any(name.endswith(_HEADS) for group in shared for name in group):
        return True
    for section in (config, _config_section(config, "text_config")):
        if isinstance(tied := section.get("tie_word_embeddings"), bool):
            return tied
    # transformers leaves the key out where it has its default.
    generates = (_architecture(config) or "").endswith(("CausalLM", "LMHeadModel"))
    if generates and any(name.endswith(_EMBEDDINGS) for name in names):
        return not any(name.endswith(_HEADS) for name in names)
    return None


def _gguf_quantisation_name(number: Any) -> str | None:
    """Names the quantisation, such as Q4_K_M, that a GGUF's `general.file_type` number means.

    Returns None for an unknown number.
    """
    import gguf

    with contextlib.suppress(ValueError):
        return gguf.LlamaFileType(number).name.partition("_")[2]
    return None


@dataclass(frozen=True)
class _DequantisedGgufTensor(ArrayTensor):
    """A tensor of a GGUF file, whose rows are dequantised to float64 as they are read."""

    tag: ClassVar[str] = "gguf"
    header: Header
    name: str

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that reads a range of the elements as float64.

        That function raises InputError if the gguf library cannot dequantise the tensor's type.
        """
        import gguf
        import numpy as np

        kind = self.header.tensors[self.name].type

        def read_rows(first: int, last: int) -> np.ndarray:
            """Reads the rows from `first` up to but not including `last`, as float64."""
            content = np.frombuffer(self.header.read_rows(self.name, first, last - first), np.uint8)
            if kind in _PLAIN_TYPES:
                return content.view(_PLAIN_TYPES[kind]).astype(np.float64)
            try:
                rows = content.reshape(last - first, -1)
                with np.errstate(all="ignore"):
                    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]).astype(np.float64)
            except NotImplementedError:
                raise InputError(
                    f"The values of {kind} cannot be read; leave out --values."
                ) from None

        return arrays_by_rows(self.shape[-1], read_rows)
