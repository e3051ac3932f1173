"""inspect, for a GGUF file: its tensors and its metadata."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

from weightship.checkpoints.formats.gguf_file import Array, Header, is_gguf, read_header
from weightship.checkpoints.keys import natural_order
from weightship.errors import InputError
from weightship.progress import Progress
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.locate import locate
from weightship.tensors.lazy import ArrayReader, ArrayTensor, Observer, arrays_by_rows

_PLAIN_TYPES = {"F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True)
class _Dequantised(ArrayTensor):
    tag: ClassVar[str] = "gguf"
    header: Header
    name: str

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        import gguf
        import numpy as np

        kind = self.header.tensors[self.name].type

        def read_rows(first: int, last: int) -> np.ndarray:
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


def gguf_at(reference: str) -> File | None:
    """Only a file that is named so is looked into."""
    if not reference.lower().endswith(".gguf") or (location := locate(reference)).file is None:
        return None
    file = location.open()
    refuse_lfs_pointer(file)
    return file if is_gguf(file) else None


def list_gguf(file: File, *, values: bool) -> dict[str, Any]:
    """With the keys that a checkpoint's listing has, and `metadata`."""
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
        from weightship.inspection.values import summarise

        progress = Progress("Reading", size)
        for row in rows:
            row |= summarise(_Dequantised(tuple(row["shape"]), "float64", header, row["name"]))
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
        "quantisation": _file_type(metadata.get("general.file_type")),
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


def _file_type(number: Any) -> str | None:
    import gguf

    with contextlib.suppress(ValueError):
        return gguf.LlamaFileType(number).name.partition("_")[2]
    return None
