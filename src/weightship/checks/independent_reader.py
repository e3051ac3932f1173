"""Reads a folder's tensors under the names that transformers and PEFT would find in its files.

weightship's own reading of a checkpoint is under test, so the checks do not rely on it:
huggingface_hub parses the safetensors headers again. The module imports no torch.
"""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from huggingface_hub import parse_local_safetensors_file_metadata

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG, open_auxiliary_files
from weightship.checkpoints.formats.hugging_face import INDEX_SUFFIX
from weightship.checkpoints.formats.single_file import read_file
from weightship.model.lora.adapter import Adapter, by_key
from weightship.model.plan import Adapted, Plan
from weightship.storage.files import File
from weightship.storage.folders import LocalFolder
from weightship.tensors.dtypes import BY_CODE
from weightship.tensors.lazy import Stored, Tensor


def read_stored_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns a checkpoint's lazy tensors, under exactly the names that its weight files use.

    It reads the files' headers afresh, and safetensors headers with huggingface_hub's parser,
    because weightship's own loader is what the checks are testing.
    """
    tensors: dict[str, Tensor] = {}
    for file in checkpoint.weights.files:
        if file.name.endswith(INDEX_SUFFIX):
            continue
        is_safetensors = checkpoint.weights.format == "safetensors"
        # torch.load cannot say where in a `.bin` a tensor lies, so that stays our reader's job.
        tensors |= _parse_safetensors(file) if is_safetensors else read_file(file).tensors
    return tensors


def read_release(plan: Plan, folder: Path | str) -> Adapted:
    """Returns the release that was written to `folder`, as lazy tensors over its files.

    A released adapter is put on the plan's base model, since its folder holds no base.
    """
    written, planned = open_checkpoint(str(folder)), plan.release.model
    tensors = read_stored_tensors(written)
    if not plan.release.adapters:
        return _as_release(plan, tensors, written.files)
    tensors = by_key(tensors)
    config = written.json(ADAPTER_CONFIG) or {}
    adapter = Adapter("the released adapter", config, tensors, is_released=True)
    files = {**written.files, CONFIG: planned.files[CONFIG]}
    del files[ADAPTER_CONFIG]  # sentence-transformers would go looking for the base that it names.
    return Adapted(replace(planned, files=files), (adapter,))


def read_growing_release(plan: Plan, folder: Path, shards: Iterable[File]) -> Adapted:
    """Returns a release as lazy tensors over shards that have not been written yet.

    `shards` stand in for the future safetensors files, and can already give their headers. The
    config and the other files must be in `folder`. The release must be a whole model, not an
    adapter.
    """
    tensors = {name: each for shard in shards for name, each in _parse_safetensors(shard).items()}
    return _as_release(plan, tensors, open_auxiliary_files(LocalFolder(folder)))


def _as_release(plan: Plan, tensors: Mapping[str, Tensor], files: Mapping[str, File]) -> Adapted:
    """Returns the model that `plan` releases, with `tensors` and `files` in place of its own."""
    return Adapted(replace(plan.release.model, label="the release", tensors=tensors, files=files))


def _parse_safetensors(file: File) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file, as huggingface_hub's parser finds them.

    The parser wants a path, but the file may lie in a store or have been deleted by now. So the
    header is copied to a temporary file.
    """
    data_start = 8 + int.from_bytes(file.read(0, 8), "little")
    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        header = Path(folder, "header")
        header.write_bytes(file.read(0, data_start))
        entries = parse_local_safetensors_file_metadata(header).tensors
    return {
        name: Stored(tuple(e.shape), BY_CODE[e.dtype], file, data_start + e.data_offsets[0])
        for name, e in entries.items()
    }
