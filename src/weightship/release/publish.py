"""Publishes a verified release: writes its records and commits it to the output.

Before a run builds anything, `find_up_to_date_release` tells whether the output holds its release
already. After the checks, `publish_staged` commits it. Where the output holds another release, both
apply the `overwrite` policy, which is `_check_replaceable`.
"""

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
from weightship.errors import CheckFailed, Held, InputError, listed
from weightship.recipe.publishing import KEYS_THAT_CHANGE_NO_BYTES, Publishing
from weightship.recipe.settings import Recipe
from weightship.release import id_cache, keys
from weightship.release.manifest import SIGNED_WITH, Manifest, Release, format_checksums
from weightship.release.model_card import render_model_card
from weightship.release.output import ID_PLACEHOLDER, latest_link
from weightship.release.privacy import without_private_paths
from weightship.release.promotion.ordering import compare_checkpoints
from weightship.release.promotion.rules import (
    is_evaluated_against,
    reason_not_to_overwrite,
    state_of,
)
from weightship.release.proof import (
    has_same_files,
    record_later_checks,
    unproven_checks,
    why_unproven,
    with_later_checks,
)
from weightship.release.staged import Staged
from weightship.release.writing import write_file
from weightship.storage.files import MemoryFile
from weightship.storage.locate import locate
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE, is_added_by_a_tool
from weightship.storage.text import digest_of, json_file

_LIBRARIES = ("torch", "transformers", "peft", "tokenizers")


def find_up_to_date_release(staged: Staged, required_checks: Iterable[str]) -> Release | None:
    """Returns the published release that this run's inputs gave before, or None to build one.

    The release must be intact, and must have had the `required_checks`. This may raise, before any
    work is done, if the output holds something that may not be replaced.
    """
    known_id = id_cache.recall(staged.cache_key) if staged.cache_key else None
    existing = staged.destination.existing(known_id or ID_PLACEHOLDER)
    if known_id is None or existing is None:
        return None
    path = staged.destination.path(known_id)
    draft = _as_candidate(staged.with_added(required_checks=required_checks), known_id).manifest
    if obstacle := _why_not_up_to_date(staged.recipe, path, existing, draft):
        _check_replaceable(staged, existing, draft, obstacle)
        return None
    return _up_to_date_release(path, existing)


def publish_staged(staged: Staged) -> Release:
    """Publishes a verified release, or returns the equal one that the output holds already.

    Raises:
        InputError: If the output holds something that may not be replaced.
        Held: If `overwrite` would replace a release by one that scored worse, or has an unchecked
            export.
    """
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
        stack.enter_context(staged.destination.lock_existing(staged.id))
        while release is None:
            release = _try_to_publish(staged, inputs, candidate)
    state = state_of(release.manifest, candidate.evaluation, None)
    return release.model_copy(update={"evaluation": candidate.evaluation, "state": state})


def check_signing_key(recipe: Publishing, inputs: Inputs) -> None:
    """Raises InputError if the recipe's signing key is unusable, or lies among the input files."""
    if recipe.sign:
        keys.load_private_key(recipe.sign)
        keys.refuse_key_among(recipe.sign, inputs.files())


def cache_key(recipe: Recipe, inputs: Inputs, libraries: Iterable[str]) -> str:
    """Returns the key under which a run caches its release's id, without reading any weights.

    The key changes with anything that may change the release's bytes: the settings, the input
    files' fingerprints, and the versions of weightship, torch, transformers, peft, tokenizers and
    the further `libraries`.
    """
    settings = recipe.model_dump_json(exclude=set(KEYS_THAT_CHANGE_NO_BYTES))
    files = [(file.label, file.fingerprint) for file in inputs.files()]
    return digest_of([settings, files, library_versions(*libraries)])


@functools.cache
def library_versions(*further: str) -> dict[str, str]:
    """Returns the versions of weightship, torch, transformers, peft, tokenizers and `further`.

    They are keyed by package name. A package that is not installed is left out.
    """
    versions = {"weightship": __version__}
    for name in (*_LIBRARIES, *further):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _as_candidate(staged: Staged, release_id: str) -> Staged:
    """Returns a copy of `staged` with the manifest fields that overwriting and promotion go by.

    They are `id`, `project` (a digest of the recipe's folder), `trial` (whether the run overrides
    the recipe), and the entry of `assurances` that names any signing key.
    """
    recipe = staged.recipe
    return staged.with_added(required_checks=_signature_assurances(recipe)).with_manifest_fields(
        id=release_id, project=folder_digest(os.path.realpath(recipe.folder)), trial=recipe.is_trial
    )


def _try_to_publish(staged: Staged, inputs: Inputs, candidate: Manifest) -> Release | None:
    """Makes one attempt to publish the staged release, and returns the release at the output.

    `candidate` is the staged manifest without private paths. An equal release at the output is
    returned as up to date, and export checks that it skipped are taken from this run if the files
    are the same. Any other release is replaced if the `overwrite` policy allows, or else an error
    is raised. Returns None if another run published first, as it may in a store that has no locks.
    """
    recipe, destination = staged.recipe, staged.destination
    path = destination.path(candidate.id)
    if existing := destination.existing(candidate.id):
        obstacle = _why_not_up_to_date(recipe, path, existing, candidate)
        if obstacle is None:
            if _is_unproven(path, existing) and has_same_files(existing, candidate):
                record_later_checks(path, candidate)
            return _up_to_date_release(path, existing)
        _check_replaceable(staged, existing, candidate, obstacle)
    manifest = destination.commit(_write_records(recipe, inputs, staged, str(path)))
    if manifest is None:
        return None
    id_cache.remember(_verification_cache_key(recipe, str(path)), staged.id)
    return Release(status="published", path=path, manifest=manifest)


def _write_records(recipe: Publishing, inputs: Inputs, staged: Staged, path: str) -> Manifest:
    """Writes release.json, SHA256SUMS, and any model card and signature into the staging folder.

    Returns the manifest as it was written. `path` is where the release is going to lie.
    """
    link = latest_link(recipe)
    manifest = staged.with_manifest_fields(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        latest=link and os.path.relpath(link, path),
        libraries=library_versions() | staged.manifest.libraries,
        steps=staged.stopwatch.steps(),
    ).manifest
    # The card lists the checks, so it is written after them. One from files.include is kept.
    if manifest.model and CARD not in manifest.files:
        edits = tuple(change.done for change in staged.changes if change.kind != "input files")
        shown = manifest.model_copy(update={"changes": edits})
        content = render_model_card(shown, recipe, inputs, staged.folder, staged.usage)
        card = write_file(staged.folder / CARD, content)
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

        key = keys.load_private_key(recipe.sign)
        signature = sign(key, recipe.name, digests | {CHECKSUMS: sums.sha256})
        write_file(staged.folder / SIGNATURE, MemoryFile(SIGNATURE, signature))
    return manifest


def _why_not_up_to_date(
    recipe: Publishing, path: Path | str, existing: Manifest, candidate: Manifest
) -> str | None:
    """Says why the release at `path` cannot stand in for the new `candidate`, or returns None.

    That release, `existing`, may have another id, lack checks or a signature, be damaged, or have
    other bytes in an export whose check it skipped. The text completes the sentence "The output
    holds ...".
    """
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


def _up_to_date_release(path: Path | str, published: Manifest) -> Release:
    """Returns a `Release` with the status "up to date", for one that is already at `path`.

    Its manifest includes the results of any checks that later runs made.
    """
    manifest = with_later_checks(path, published)
    state = state_of(manifest, None, None)
    return Release(status="up to date", path=path, manifest=manifest, state=state)


def _is_unproven(path: Path | str, published: Manifest) -> bool:
    """Tells whether a published release has an export whose check no run has been able to make."""
    return bool(unproven_checks(with_later_checks(path, published)))


def _is_intact(recipe: Publishing, path: str, manifest: Manifest) -> bool:
    """Tells whether a published release passes `verify`, with the recipe's key if it has one.

    The files are not read again if the cache shows that these very files passed before. A new pass
    is cached.
    """
    from weightship.release.verify import verify_release

    key = _verification_cache_key(recipe, path)
    if id_cache.recall(key) != manifest.id:
        try:
            verify_release(
                path, keys.load_private_key(recipe.sign).public_key() if recipe.sign else None
            )
        except CheckFailed:
            return False
        id_cache.remember(key, manifest.id)
    return True


def _verification_cache_key(recipe: Publishing, path: str) -> str:
    """Returns the cache key under which a published release is remembered as intact.

    The key changes with the path, with any file's fingerprint, and with the signing key.
    """
    found = locate(path).folder.walk(skip=is_added_by_a_tool)
    files = {name: file.open().fingerprint for name, file in found.items()}
    return digest_of([path, files, _signature_assurances(recipe)])


def _signature_assurances(recipe: Publishing) -> list[str]:
    """Returns ["signed with KEY_DIGEST"] for the manifest, or [] if the recipe does not sign."""
    if not recipe.sign:
        return []
    from weightship.release.signature import key_hint

    return [SIGNED_WITH + key_hint(keys.load_private_key(recipe.sign).public_key())]


def _check_replaceable(
    staged: Staged, existing: Manifest, candidate: Manifest, obstacle: str
) -> None:
    """Raises unless the new release `candidate` may replace `existing` at its output.

    This is the `overwrite` policy. It writes nothing. A run asks twice: before it builds, when the
    candidate has no files yet, and as it publishes.

    Args:
        obstacle: What the output holds in place of the candidate, in words for the message.

    Raises:
        Held: If it is refused because the gate found it worse than the existing release, or because
            it has an export that could not be checked in its runtime.
        InputError: For any other refusal.
    """
    recipe, path = staged.recipe, staged.destination.path(candidate.id)
    dependents = staged.destination.dependents(candidate.id, existing, recipe)
    if dependents is None:
        raise InputError(
            f"The output {path} holds {obstacle}, and nothing in a store is overwritten.\n"
            "Choose another output, or remove it yourself."
        )
    if added := dependents.added_files:
        raise InputError(
            f"The output {path} holds {obstacle}. These were added to it, and are never "
            f"deleted:{listed(added)}\nMove them out of it, or choose another output."
        )
    if recipe.overwrite and (unproven := unproven_checks(candidate)):
        raise Held(
            f"The release at {path} stays, and this one is not kept: {why_unproven(unproven)}.\n"
            "Run it on a machine that can, or put {id} in the output to keep both."
        )
    comparison = compare_checkpoints(candidate, existing, staged.inputs)
    if reason := reason_not_to_overwrite(recipe, comparison, is_linked=bool(dependents.links)):
        raise InputError(
            f"The output {path} holds {obstacle}, which is not replaced: {reason}.\n"
            "Put {id} in the output, to give each release its own folder, or move this one away."
        )
    # A trial with fewer checks has the id of the real release, and must not stand in its way.
    if not recipe.overwrite and not (existing.trial and existing.id == candidate.id):
        raise InputError(
            f"The output {path} holds {obstacle}.\n"
            "Set overwrite: true to replace it, or choose another output."
        )
    # A candidate with no files is not built yet, so the gate cannot have judged it.
    if recipe.evaluate and candidate.id != existing.id and candidate.files:
        _check_no_worse(path, existing, candidate)


def _check_no_worse(path: Path | str, existing: Manifest, candidate: Manifest) -> None:
    """Raises unless the gate compared `candidate` with `existing`, and found it no worse.

    Raises:
        InputError: If it was not compared with `existing`, as when the output at `path` was
            replaced during the run.
        Held: If it is worse.
    """
    evaluation = candidate.evaluation
    if evaluation is None or not is_evaluated_against(evaluation, existing):
        raise InputError(f"The output {path} was replaced during this run.\nRun again.")
    if evaluation.is_worse:
        raise Held(
            f"{' '.join(evaluation.sentences())}\nThat release stays at {path}, and this one is "
            "not kept. Put {id} in the output to keep both, or replace it all the same with "
            "--set evaluate= --promote."
        )
