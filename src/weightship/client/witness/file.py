"""witness.safetensors: a compressed JSON record, and one vector with all of its measured values.

In the record, each run of values is a pair [start, stop] that points into that vector.
Readers ignore the fields that they do not know, so adding one needs no new format.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

WITNESS = "witness.safetensors"
FORMAT = 1
RECORDED_AT = "recorded_at"  # In the header. Unlike a file's time, it survives any copy.
MAX_BYTES = 16 << 20
MAX_RECORD_BYTES = 32 << 20
MAX_PROMPTS = 256
MAX_TEXT_CHARACTERS = 1 << 20
MAX_PROBE_TOKENS = 256
MAX_SMALL_MODULES = 64
SUMS_PER_GROUP = 4

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_WINDOWS = 64
_WINDOW_BYTES = 1024


def write(record: Mapping[str, Any], folder: Path) -> Path:
    """Writes a witness's `record` into `folder` as witness.safetensors, and returns the path.

    The record is stored as compressed JSON, and its tensors in one float32 vector. The file is
    renamed into place, so it is whole or absent. Raises ValueError if it would be too large.
    """
    import torch
    from safetensors.torch import save

    runs, length = [torch.empty(0, dtype=torch.float32, device="cpu")], 0

    def as_pair(values: torch.Tensor) -> tuple[int, int]:
        """Appends `values` to the file's one vector, and returns their start and stop index."""
        nonlocal length
        runs.append(values.to("cpu", torch.float32).flatten())
        length += values.numel()
        return length - values.numel(), length

    text = json.dumps(record, default=as_pair, separators=(",", ":")).encode()
    packed, values = zlib.compress(text), torch.cat(runs)
    content = save(
        {"record": torch.frombuffer(bytearray(packed), dtype=torch.uint8), "values": values},
        {
            "witness": str(FORMAT),
            "sha256": digest(packed, values.numpy().tobytes()),
            RECORDED_AT: repr(time.time()),
        },
    )
    if len(content) > MAX_BYTES or len(text) > MAX_RECORD_BYTES:
        raise ValueError(f"it would be larger than the {MAX_BYTES >> 20} MiB that a witness may be")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{WITNESS}.{os.getpid()}"
    try:
        draft.write_bytes(content)
        return draft.replace(folder / WITNESS)
    finally:
        draft.unlink(missing_ok=True)


def digest(record: bytes, values: bytes) -> str:
    """Returns the checksum in a witness file's header: the SHA-256 of its record and its values.

    `record` is the compressed JSON, and `values` are the bytes of the float32 vector.
    """
    return hashlib.sha256(record + values).hexdigest()


def fingerprint(size: int, read: Callable[[int, int], bytes]) -> str:
    """Returns a digest of a file's size and of 64 KiB spread over it, to tell two saves apart.

    `read` takes an offset and a size, and returns those bytes of the file.
    """
    found = hashlib.sha256(str(size).encode())
    for offset in sorted({size * n // _WINDOWS for n in range(_WINDOWS)}):
        found.update(read(offset, min(_WINDOW_BYTES, size - offset)))
    return found.hexdigest()[:16]


def fingerprints_in(folder: Path) -> dict[str, str]:
    """Returns a short digest of each weight file in `folder`, by file name and oldest first.

    Each covers the file's size and 64 KiB of its content. Subfolders are not searched. A witness
    stores these, to show which saved files it was recorded beside.
    """
    paths = [p for p in folder.glob("*") if p.suffix in _WEIGHT_SUFFIXES and p.name != WITNESS]
    paths = sorted(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime_ns)
    return {path.name: _fingerprint_of(path) for path in paths}


def _fingerprint_of(path: Path) -> str:
    """Returns a short digest of a local file's size and of 64 KiB spread over it."""
    with path.open("rb") as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        return fingerprint(path.stat().st_size, read)
