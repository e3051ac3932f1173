"""Writes a model's weights as mlx-lm's shards, a slab at a time.

mlx-lm decides the tensors' names and what is quantised, and MLX quantises. So the tensors are those
of `mlx_lm.convert`, which holds a whole shard and uses one core.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mlx_lm.utils import make_shards, quantize_model

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.progress import Progress
from weightship.storage.parallel import map_ahead
from weightship.targets.mlx.adapting import config_for_mlx
from weightship.targets.mlx.loading import Computed, load, parameters_of
from weightship.targets.mlx.quantisation import Packing, packings_of, part_names, quantise
from weightship.targets.mlx.slabs import row_reader, slab_threads, slabs_of
from weightship.tensors.lazy import Tensor

_GROUP_SIZE = 64
_SHARD_GIB = 1  # Several shards can be hashed at once.


@dataclass(frozen=True)
class Conversion:
    """What becomes of one parameter of the saved model.

    Attributes:
        packing: How it is quantised, or None if it is copied.
        outputs: The tensors that are written, by name: its codes, scales and biases, or itself.
    """

    source: Tensor
    packing: Packing | None
    outputs: Mapping[str, Tensor]

    @property
    def nbytes(self) -> int:
        """The size of the outputs, by which mlx-lm fills its shards."""
        return sum(tensor.nbytes for tensor in self.outputs.values())


def plan_export(source: Path, bits: int | None) -> tuple[dict[str, Any], dict[str, Conversion]]:
    """Returns the export's config, and what becomes of each parameter of the model in `source`.

    The weights are quantised to `bits`, unless that is None. None is read yet.
    """
    config = config_for_mlx(json.loads((source / "config.json").read_bytes()))
    saved = load(source, is_saved=True)
    conversions = {name: Conversion(t, None, {name: t}) for name, t in saved.tensors.items()}
    if bits:
        model, quantised = quantize_model(saved.model, config, _GROUP_SIZE, bits)
        config |= {key: quantised[key] for key in ("quantization", "quantization_config")}
        arrays = parameters_of(model)
        for name, packing in packings_of(model).items():
            outputs = {
                part: Computed.like(arrays[part], functools.partial(arrays.__getitem__, part))
                for part in part_names(name)
            }
            conversions[name] = Conversion(saved.tensors[name], packing, outputs)
    return config, conversions


def write_export(
    folder: Path, config: Mapping[str, Any], conversions: dict[str, Conversion], threads: int
) -> None:
    """Writes the shards, their index and config.json into the new `folder`."""
    folder.mkdir()
    shards = [list(shard.values()) for shard in make_shards(conversions, _SHARD_GIB)]
    total = sum(each.source.nbytes for each in conversions.values())
    progress, count = Progress("Converting for MLX", total), len(shards)
    weight_map: dict[str, str] = {}
    with slab_threads(threads) as pool:
        for number, shard in enumerate(shards, 1):
            suffix = f"-{number:05d}-of-{count:05d}" if count > 1 else ""
            path = folder / f"model{suffix}.safetensors"
            _write_shard(path, shard, pool, progress)
            weight_map |= {name: path.name for each in shard for name in each.outputs}
    for name, content in (
        ("config", config),
        ("model.safetensors.index", {"weight_map": weight_map}),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


def _write_shard(
    path: Path,
    conversions: Sequence[Conversion],
    pool: ThreadPoolExecutor,
    progress: Callable[[int], None],
) -> None:
    """Writes the outputs of `conversions` as one safetensors file."""
    outputs = {name: tensor for each in conversions for name, tensor in each.outputs.items()}
    with path.open("wb") as file:
        file.write(encode_header(outputs, "mlx"))
        for conversion in conversions:
            file.writelines(piece.data for piece in _pieces(conversion, pool, progress))


def _pieces(
    conversion: Conversion, pool: ThreadPoolExecutor, progress: Callable[[int], None]
) -> Iterator[np.ndarray]:
    """Yields the elements of a conversion's outputs, in the order in which they lie in the file."""
    source, packing = conversion.source, conversion.packing
    read = row_reader(source)

    def convert(slab: range) -> list[np.ndarray]:
        """Returns one slab of each output."""
        rows = read(slab)
        progress(rows.nbytes)
        return quantise(rows, source.dtype, packing) if packing else [rows]

    # Scales and biases follow all the codes, and are small enough to wait.
    waiting = []
    for first, *others in map_ahead(pool, convert, slabs_of(source.shape)):
        yield first
        waiting.append(others)
    for pieces in zip(*waiting, strict=True):
        yield from pieces
