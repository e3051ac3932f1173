"""Reads a Hugging Face or PEFT folder: safetensors or .bin, in one file or in shards.

A sharded model has an index, such as `model.safetensors.index.json`, whose `weight_map` gives the
name of the shard for each tensor.
"""

from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.keys import has_lora
from weightship.errors import InputError
from weightship.storage.folders import Folder, Location
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Tensor

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
INDEX_SUFFIX = ".index.json"
VALUE_HEAD = "v_head."  # The prefix of the tensors of a value head, which RL trainers add.


def read(location: Location, hints: Hints) -> Weights | None:
    """Reads the Hugging Face model or PEFT adapter in a folder, as lazy tensors.

    Returns None if `location` is a file, or a folder with neither. Where there are both, the model
    is taken if it has a config, holds no LoRA factors, and is more than a value head. Otherwise the
    adapter is.
    """
    if location.file is not None:
        return None
    model = _read_first(location.folder, MODEL_FILES)
    adapter = _read_first(location.folder, ADAPTER_FILES)
    if model and adapter:
        # The one that is not chosen counts as extra weights, which planning identifies later.
        is_full_model = CONFIG in location.folder.files and not has_lora(model.tensors)
        is_value_head = all(name.startswith(VALUE_HEAD) for name in model.tensors)
        return model if is_full_model and not is_value_head else adapter
    return model or adapter


def _read_first(folder: Folder, names: tuple[str, ...]) -> Weights | None:
    """Reads the weights in the first of the files `names` that the folder has, whole or sharded.

    A sharded file is found by its `NAME.index.json`. Returns None if the folder has none of
    `names`. Raises InputError if it has both a file and its index.
    """
    for name in names:
        index = name + INDEX_SUFFIX
        if name in folder.files and index in folder.files:
            raise InputError(
                f"{folder.label} holds both {name} and {index}; one is left from an earlier "
                "save.\nRemove the stale one."
            )
        if name in folder.files:
            return read_file(folder.open(name))
        if index in folder.files:
            return _read_shards(folder, index)
    return None


def _read_shards(folder: Folder, index_name: str) -> Weights:
    """Reads the shards that an index such as `model.safetensors.index.json` names, as one model.

    A missing shard, or a tensor that is not where the index says, is recorded in the result's
    `faults`, so that `weightship inspect` can still list the rest. A malformed index raises
    InputError.
    """
    index = folder.open(index_name)
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index.label} has no weight_map.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or "/" in shard or "\\" in shard or shard in ("", ".", ".."):
            raise InputError(f"{index.label} points outside its folder, at {shard!r}.")

    names = sorted(set(weight_map.values()))
    shards = {name: read_file(folder.open(name)) for name in names if name in folder.files}
    faults = [
        f"{name} is named by {index_name}, but missing" for name in names if name not in shards
    ]
    faults += [
        f"{name} is in {index_name}, but not in {shard}"
        for name, shard in weight_map.items()
        if shard not in shards or name not in shards[shard].tensors
    ]
    tensors: dict[str, Tensor] = {}
    for shard, weights in shards.items():
        tensors |= weights.tensors
        faults += [
            f"{name} is in {shard}, but {index_name} does not say so"
            for name in weights.tensors
            if weight_map.get(name) != shard
        ]
    files = (index, *(weights.files[0] for weights in shards.values()))
    kind = "safetensors" if "safetensors" in index_name else "torch"
    return Weights(kind, tensors, files, tuple(faults))
