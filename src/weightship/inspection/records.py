"""What a release's records say of its files. They can be stale, so they never prove equality."""

import contextlib

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.errors import InputError
from weightship.release.manifest import Manifest, read_manifest
from weightship.storage.files import File
from weightship.storage.release_files import MANIFEST, TENSOR_TABLE
from weightship.tensors.lazy import stored_parts


def recorded_digests(model: Checkpoint) -> dict[str, str] | None:
    """The digests of tensors whose shard is no newer than release.json; None for no release."""
    from weightship.release.tensor_table import read_digests

    folder, manifest = model.location.folder, manifest_of(model)
    if not (manifest and TENSOR_TABLE in manifest.files and TENSOR_TABLE in folder.files):
        return None
    table, released_at = folder.open(TENSOR_TABLE), folder.open(MANIFEST).written_at
    if table.sha256() != manifest.files[TENSOR_TABLE].sha256:
        return None
    digests = read_digests(table)
    return {
        name: digests[name]
        for name, tensor in model.weights.tensors.items()
        if name in digests and all(p.file.written_at <= released_at for p in stored_parts(tensor))
    }


def recorded_files(model: Checkpoint) -> dict[str, File] | None:
    """All that was released beside the weights and is still there; None for no release."""
    if not (manifest := manifest_of(model)):
        return None
    return {
        name: location.open()
        for name, location in model.location.folder.walk().items()
        if name in manifest.files and name != TENSOR_TABLE and not _is_weights(name, model)
    }


def _is_weights(name: str, model: Checkpoint) -> bool:
    # A file from the Hub's cache keeps its name, but not its folder.
    return any(name == file.name for file in model.weights.files)


def manifest_of(model: Checkpoint) -> Manifest | None:
    if model.location.file is None and MANIFEST in model.location.folder.files:
        with contextlib.suppress(InputError):  # Another program's file of that name.
            return read_manifest(model.location.folder.open(MANIFEST))
    return None
