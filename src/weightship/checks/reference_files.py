"""A saved folder's tensors, under the names that transformers and PEFT find in its files."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from huggingface_hub import parse_local_safetensors_file_metadata

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG, open_auxiliary_files
from weightship.checkpoints.formats.hugging_face import INDEX_SUFFIX
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.keys import PEFT_PREFIX, under
from weightship.model.lora.adapter import Adapter
from weightship.model.plan import Adapted, Plan
from weightship.storage.files import File
from weightship.storage.folders import LocalFolder
from weightship.tensors.dtypes import BY_CODE
from weightship.tensors.lazy import Stored, Tensor


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Reads the headers anew. `checkpoint.weights.tensors` has been through our own reading."""
    tensors: dict[str, Tensor] = {}
    for file in checkpoint.weights.files:
        if file.name.endswith(INDEX_SUFFIX):
            continue
        is_safetensors = checkpoint.weights.format == "safetensors"
        # torch.load cannot say where in a `.bin` a tensor lies, so that stays our reader's job.
        tensors |= _by_the_hubs_parser(file) if is_safetensors else read_file(file).tensors
    return tensors


def read_back(plan: Plan, folder: Path) -> Adapted:
    """The release that lies in a folder."""
    written, planned = open_checkpoint(str(folder)), plan.release.model
    tensors = stored_tensors(written)
    if not plan.release.adapters:
        return _release(plan, tensors, written.files)
    tensors = under(PEFT_PREFIX, tensors)
    adapter = Adapter("the released adapter", written.json(ADAPTER_CONFIG) or {}, tensors)
    files = {**written.files, CONFIG: planned.files[CONFIG]}
    return Adapted(replace(planned, files=files), (adapter,))


def read_back_growing(plan: Plan, folder: Path, shards: Iterable[File]) -> Adapted:
    """A whole model, of which only the files beside the shards are written yet."""
    tensors = {name: each for shard in shards for name, each in _by_the_hubs_parser(shard).items()}
    return _release(plan, tensors, open_auxiliary_files(LocalFolder(folder)))


def _release(plan: Plan, tensors: Mapping[str, Tensor], files: Mapping[str, File]) -> Adapted:
    return Adapted(replace(plan.release.model, label="the release", tensors=tensors, files=files))


def _by_the_hubs_parser(file: File) -> dict[str, Tensor]:
    """It wants a path, but the file may lie in a store, or be deleted by now."""
    data_start = 8 + int.from_bytes(file.read(0, 8), "little")
    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        header = Path(folder, "header")
        header.write_bytes(file.read(0, data_start))
        entries = parse_local_safetensors_file_metadata(header).tensors
    return {
        name: Stored(tuple(e.shape), BY_CODE[e.dtype], file, data_start + e.data_offsets[0])
        for name, e in entries.items()
    }
