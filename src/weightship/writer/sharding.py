"""Which tensors go into which file, and in what order."""

from collections.abc import Mapping

from weightship.checkpoints.formats.hugging_face import INDEX_SUFFIX, MODEL_FILES
from weightship.checkpoints.keys import natural_order
from weightship.storage.files import File
from weightship.storage.text import json_file
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Tensor

# File name to its tensors, in the order in which they lie in it.
Shards = Mapping[str, Mapping[str, Tensor]]


def sharded(tensors: Mapping[str, Tensor], limit: int) -> Shards:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name in sorted(tensors, key=natural_order):
        if groups[-1] and size + tensors[name].nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensors[name]
        size += tensors[name].nbytes
    if len(groups) == 1:
        return {MODEL_FILES[0]: aligned(groups[0])}
    return {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": aligned(group)
        for number, group in enumerate(groups, 1)
    }


def aligned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Widest elements first, so that each tensor is aligned for readers that map the file."""
    order = sorted(tensors, key=lambda n: (-DTYPES[tensors[n].dtype].size, natural_order(n)))
    return {name: tensors[name] for name in order}


def index_of(shards: Shards) -> dict[str, File]:
    """No file, where there is one shard."""
    if len(shards) == 1:
        return {}
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    name = MODEL_FILES[0] + INDEX_SUFFIX
    return {name: json_file(name, index)}
