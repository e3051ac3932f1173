"""Reads and compares what releases have recorded, for a `diff` whose sides are releases.

The records give the tensors' digests, the released files, and the recipe, inputs and scores. They
can be stale, so they never prove that two releases are equal.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.errors import InputError
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.promotion.catalogue import Entry
from weightship.reports.facts import latest_scores
from weightship.storage.files import File
from weightship.storage.paths import resolve_links
from weightship.storage.release_files import MANIFEST, TENSOR_TABLE
from weightship.tensors.lazy import stored_parts


def diff_releases(a: Checkpoint, b: Checkpoint) -> dict[str, Any] | None:
    """Compares two releases' recipes, inputs and scores. Returns None unless both are releases.

    Only the recipe keys and inputs that differ are listed, but all the scores are. `same_data`
    tells whether those scores are comparable.
    """
    first, second = manifest_of(a), manifest_of(b)
    if not (first and second):
        return None
    scores = [
        latest_scores(Entry(resolve_links(side.label), manifest, None, None))
        for side, manifest in ((a, first), (b, second))
    ]
    inputs = (
        {each.role: f"{each.location} ({each.digest[:12]})" for each in manifest.inputs}
        for manifest in (first, second)
    )
    values = [each.values if each else {} for each in scores]
    return {
        "ids": [first.id, second.id],
        "recipe": _differing_rows(
            dict(_flatten_recipe(first.recipe)), dict(_flatten_recipe(second.recipe))
        ),
        "inputs": _differing_rows(*inputs),
        "scores": _side_by_side(*values),
        "same_data": bool(
            scores[0] and scores[1] and scores[0].eval_set_digest == scores[1].eval_set_digest
        ),
    }


def recorded_digests(model: Checkpoint) -> dict[str, str] | None:
    """Returns the digests that a release's tensors.parquet records, by tensor name.

    A tensor is left out if its shard is newer than release.json, and so may have been edited. The
    result is None if the checkpoint is no release, or if its table is missing or has changed.
    """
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
    """Returns the files that a release's manifest lists and that are still there, by name.

    The weights and tensors.parquet are left out. The result is None if the checkpoint is no
    release.
    """
    if not (manifest := manifest_of(model)):
        return None
    return {
        name: location.open()
        for name, location in model.location.folder.walk().items()
        if name in manifest.files and name != TENSOR_TABLE and not _is_weights(name, model)
    }


def manifest_of(model: Checkpoint) -> Manifest | None:
    """Returns the manifest in a checkpoint's folder, or None if the checkpoint is no release."""
    if model.location.file is None and MANIFEST in model.location.folder.files:
        with contextlib.suppress(InputError):  # Another program's file of that name.
            return read_manifest(model.location.folder.open(MANIFEST))
    return None


def _flatten_recipe(settings: dict[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting of a recorded recipe under its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_recipe(value, f"{section}{key}.")
        else:
            yield f"{section}{key}", value


def _side_by_side(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns `{"key": ..., "a": ..., "b": ...}` for each key of `a` or `b`.

    A value that one of them lacks is None.
    """
    return [{"key": key, "a": a.get(key), "b": b.get(key)} for key in a | b]


def _differing_rows(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns `{"key": ..., "a": ..., "b": ...}` for each key on which `a` and `b` differ."""
    return [row for row in _side_by_side(a, b) if row["a"] != row["b"]]


def _is_weights(name: str, model: Checkpoint) -> bool:
    """Tells whether `name`, a path in a release, is the name of one of `model`'s weight files."""
    # A file from the Hub's cache keeps its name, but not its folder.
    return any(name == file.name for file in model.weights.files)
