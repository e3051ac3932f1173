"""publish: records a checked release and renames it into place, unless it is there already."""

import contextlib
import datetime
import functools
import os
from importlib import metadata
from pathlib import Path

from weightship import __version__
from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, InputError
from weightship.recipe.model import Recipe
from weightship.release import id_cache
from weightship.release.destination import Destination, latest_link
from weightship.release.manifest import CHECKSUMS, MANIFEST, Manifest, Release, format_checksums
from weightship.release.staged import Staged, digest_of, write_file
from weightship.storage.files import MemoryFile
from weightship.storage.locate import locate
from weightship.storage.text import json_file

_LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "coremltools")
_SETTINGS_THAT_CHANGE_BYTES = {
    "state_key",
    "fill_missing_from_base",
    "trust_remote_code",
    "lora",
    "vocab",
    "serving",
    "coreml",
}


def find_up_to_date(recipe: Recipe, inputs: Inputs, destination: Destination) -> Release | None:
    """The release that these very files gave before, if it is in place. Reads no weights."""
    known_id = id_cache.recall(_inputs_key(recipe, inputs))
    if known_id is None:
        destination.occupant("{id}")  # Refuses a foreign folder before the work, not after.
        return None
    return _already_there(recipe, destination, known_id)


def publish(recipe: Recipe, inputs: Inputs, staged: Staged, destination: Destination) -> Release:
    inputs.check_unchanged()
    id_cache.remember(_inputs_key(recipe, inputs), staged.id)
    if release := _already_there(recipe, destination, staged.id):
        return release

    path, link = destination.path(staged.id), latest_link(recipe)
    manifest = staged.recording(
        id=staged.id,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        latest=link and os.path.relpath(link, path),
        libraries=_library_versions(),
        assurances=_assurances(recipe),
    ).manifest
    record = write_file(
        staged.folder / MANIFEST, json_file(MANIFEST, manifest.model_dump(mode="json"))
    )
    digests = {name: file.sha256 for name, file in {**manifest.files, MANIFEST: record}.items()}
    write_file(staged.folder / CHECKSUMS, MemoryFile(CHECKSUMS, format_checksums(digests)))
    destination.commit(staged.id, replacing=destination.occupant(staged.id) is not None)
    id_cache.remember(_folder_key(path), staged.id)
    return Release(status="published", path=path, manifest=manifest)


def _already_there(recipe: Recipe, destination: Destination, release_id: str) -> Release | None:
    """None where the way is free. Raises where another release is in it and may not go."""
    occupant, path = destination.occupant(release_id), destination.path(release_id)
    if occupant is None:
        return None
    if occupant.id != release_id:
        obstacle = f"another release ({occupant.id}, where this one is {release_id})"
    elif not set(_assurances(recipe)) <= set(occupant.assurances):
        obstacle = "this release, but without the checks or the signature now asked for"
    elif not _is_intact(path, occupant):
        obstacle = "this release, but damaged (`weightship verify` says how)"
    else:
        return Release(status="up to date", path=path, manifest=occupant)
    if recipe.overwrite:
        return None
    raise InputError(
        f"The output {path} holds {obstacle}.\n"
        "Set overwrite: true to replace it, or choose another output."
    )


def _is_intact(path: Path, manifest: Manifest) -> bool:
    from weightship.release.verification import verify_release

    key = _folder_key(path)
    if id_cache.recall(key) != manifest.id:
        try:
            verify_release(str(path))
        except CheckFailed:
            return False
        id_cache.remember(key, manifest.id)
    return True


def _assurances(recipe: Recipe) -> tuple[str, ...]:
    asked = list(recipe.coreml.assurances()) if recipe.coreml else []
    if recipe.checkpoint and recipe.verify.behaviour:
        asked.append("behaviour")
        asked += [f"prompt {digest_of(prompt)[:12]}" for prompt in recipe.verify.prompts]
    if recipe.dataset:
        asked.append(f"dataset {locate(recipe.dataset).open().sha256()[:12]}")
    return tuple(asked)


def _inputs_key(recipe: Recipe, inputs: Inputs) -> str:
    settings = recipe.model_dump_json(include=_SETTINGS_THAT_CHANGE_BYTES)
    files = [(file.label, file.fingerprint) for file in inputs.files()]
    return digest_of([settings, files, _library_versions()])


def _folder_key(path: Path) -> str:
    files = locate(str(path)).folder.walk()
    return digest_of([str(path), {name: file.open().fingerprint for name, file in files.items()}])


@functools.cache
def _library_versions() -> dict[str, str]:
    versions = {"weightship": __version__}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
