"""Records a checked release and puts it in place, unless it is there already."""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from weightship import __version__
from weightship.checkpoints.files.known_names import CARD
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.order import folder_digest
from weightship.errors import CheckFailed
from weightship.recipe.model import Recipe
from weightship.recipe.publishing import KEYS_THAT_CHANGE_NO_BYTES, Publishing
from weightship.release import id_cache, keys
from weightship.release.manifest import SIGNED_WITH, Manifest, Release, format_checksums
from weightship.release.model_card import model_card
from weightship.release.output import ID_PLACEHOLDER, latest_link
from weightship.release.overwrite import check_replaceable
from weightship.release.privacy import without_private_paths
from weightship.release.promotion.states import state_of
from weightship.release.staged import Staged
from weightship.release.unproven import (
    has_same_files,
    record_later_checks,
    unproven_checks,
    with_later_checks,
)
from weightship.release.writing import write_file
from weightship.storage.files import MemoryFile
from weightship.storage.locate import locate
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE, is_added_by_a_tool
from weightship.storage.text import digest_of, json_file

_LIBRARIES = ("torch", "transformers", "peft", "tokenizers")


def check_key(recipe: Publishing, inputs: Inputs) -> None:
    if recipe.sign:
        keys.private_key(recipe.sign)
        keys.refuse_key_among(recipe.sign, inputs.files())


def cache_key(recipe: Recipe, inputs: Inputs, libraries: Iterable[str]) -> str:
    """Changes with anything that may change the release's bytes. Reads no weights."""
    settings = recipe.model_dump_json(exclude=set(KEYS_THAT_CHANGE_NO_BYTES))
    files = [(file.label, file.fingerprint) for file in inputs.files()]
    return digest_of([settings, files, library_versions(*libraries)])


def release_in_place(staged: Staged, required_checks: Iterable[str]) -> Release | None:
    """Finds the release that these very files gave before, if it is whole and had these checks.

    If the output holds something that may not be replaced, this raises before the work is done.
    """
    known_id = id_cache.recall(staged.cache_key) if staged.cache_key else None
    existing = staged.destination.existing(known_id or ID_PLACEHOLDER)
    if known_id is None or existing is None:
        return None
    path = staged.destination.path(known_id)
    draft = _as_candidate(staged.adding(required_checks=required_checks), known_id).manifest
    if obstacle := _obstacle(staged.recipe, path, existing, draft):
        check_replaceable(staged, existing, draft, obstacle)
        return None
    return _up_to_date(path, existing)


def put_in_place(staged: Staged) -> Release:
    """Publishes a verified release, or returns the equal one that the output holds already."""
    inputs = staged.inputs
    assert inputs is not None
    inputs.check_unchanged()
    if staged.cache_key:
        id_cache.remember(staged.cache_key, staged.id)
    staged = _as_candidate(staged, staged.id)
    candidate = without_private_paths(staged.manifest, staged.recipe, inputs)
    release = None
    with contextlib.ExitStack() as stack:
        # After a failure the folder is as it was verified, so that the task can be tried again.
        for name in {CARD, MANIFEST, CHECKSUMS, SIGNATURE} - {*staged.manifest.files}:
            stack.callback((staged.folder / name).unlink, missing_ok=True)
        stack.enter_context(staged.destination.holding(staged.id))
        while release is None:
            release = _try_to_publish(staged, inputs, candidate)
    state = state_of(release.manifest, candidate.evaluation, None)
    return release.model_copy(update={"evaluation": candidate.evaluation, "state": state})


@functools.cache
def library_versions(*further: str) -> dict[str, str]:
    versions = {"weightship": __version__}
    for name in (*_LIBRARIES, *further):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _as_candidate(staged: Staged, release_id: str) -> Staged:
    """With all that the rules of replacing and promoting go by."""
    recipe = staged.recipe
    return staged.adding(required_checks=_signers(recipe)).recording(
        id=release_id, project=folder_digest(os.path.realpath(recipe.folder)), trial=recipe.is_trial
    )


def _write_records(recipe: Publishing, inputs: Inputs, staged: Staged, path: str) -> Manifest:
    link = latest_link(recipe)
    manifest = staged.recording(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        latest=link and os.path.relpath(link, path),
        libraries=library_versions() | staged.manifest.libraries,
    ).manifest
    # The card tells of the checks, so it comes after them. One under files.include stands.
    if manifest.model and CARD not in manifest.files:
        edits = tuple(change.done for change in staged.changes if change.kind != "input files")
        shown = manifest.model_copy(update={"changes": edits})
        card = write_file(staged.folder / CARD, model_card(shown, recipe, inputs, staged.folder))
        files = dict(sorted({**manifest.files, CARD: card}.items()))
        manifest = manifest.model_copy(update={"files": files})
    manifest = without_private_paths(manifest, recipe, inputs)
    record = write_file(
        staged.folder / MANIFEST, json_file(MANIFEST, manifest.model_dump(mode="json"))
    )
    digests = {name: file.sha256 for name, file in {**manifest.files, MANIFEST: record}.items()}
    sums = write_file(staged.folder / CHECKSUMS, MemoryFile(CHECKSUMS, format_checksums(digests)))
    if recipe.sign:
        from weightship.release.signature import sign

        key = keys.private_key(recipe.sign)
        signature = sign(key, recipe.name, digests | {CHECKSUMS: sums.sha256})
        write_file(staged.folder / SIGNATURE, MemoryFile(SIGNATURE, signature))
    return manifest


def _try_to_publish(staged: Staged, inputs: Inputs, candidate: Manifest) -> Release | None:
    """Commits the staged release, unless the output holds it already.

    Returns None if another run got there first, as it may in a store that has no locks.
    """
    recipe, destination = staged.recipe, staged.destination
    path = destination.path(candidate.id)
    if existing := destination.existing(candidate.id):
        obstacle = _obstacle(recipe, path, existing, candidate)
        if obstacle is None:
            if _is_unproven(path, existing) and has_same_files(existing, candidate):
                record_later_checks(path, candidate)
            return _up_to_date(path, existing)
        check_replaceable(staged, existing, candidate, obstacle)
    manifest = destination.commit(_write_records(recipe, inputs, staged, str(path)))
    if manifest is None:
        return None
    id_cache.remember(_folder_key(recipe, str(path)), staged.id)
    return Release(status="published", path=path, manifest=manifest)


def _obstacle(
    recipe: Publishing, path: Path | str, existing: Manifest, candidate: Manifest
) -> str | None:
    """Says how the release at the output falls short of the candidate, or None if it will do."""
    if existing.id != candidate.id:
        return f"another release ({existing.id}, where this one is {candidate.id})"
    if not set(candidate.assurances) <= set(existing.assurances):
        return "this release, but without the checks or the signature now asked for"
    if not _is_intact(recipe, str(path), existing):
        return "this release, but damaged (`weightship verify` says how)"
    is_proven = bool(candidate.files) and not unproven_checks(candidate)
    if is_proven and _is_unproven(path, existing) and not has_same_files(existing, candidate):
        return "this release, but with other bytes in an export that was never run"
    return None


def _is_unproven(path: Path | str, published: Manifest) -> bool:
    """Tells whether a release has an export that neither its own run nor a later one has run."""
    return bool(unproven_checks(with_later_checks(path, published)))


def _up_to_date(path: Path | str, published: Manifest) -> Release:
    manifest = with_later_checks(path, published)
    state = state_of(manifest, None, None)
    return Release(status="up to date", path=path, manifest=manifest, state=state)


def _is_intact(recipe: Publishing, path: str, manifest: Manifest) -> bool:
    """Verifies a published release, unless the cache shows that these very files passed before."""
    from weightship.release.verify import verify_release

    key = _folder_key(recipe, path)
    if id_cache.recall(key) != manifest.id:
        try:
            verify_release(
                path, keys.private_key(recipe.sign).public_key() if recipe.sign else None
            )
        except CheckFailed:
            return False
        id_cache.remember(key, manifest.id)
    return True


def _signers(recipe: Publishing) -> list[str]:
    if not recipe.sign:
        return []
    from weightship.release.signature import key_hint

    return [SIGNED_WITH + key_hint(keys.private_key(recipe.sign).public_key())]


def _folder_key(recipe: Publishing, path: str) -> str:
    found = locate(path).folder.walk(skip=is_added_by_a_tool)
    files = {name: file.open().fingerprint for name, file in found.items()}
    return digest_of([path, files, _signers(recipe)])
