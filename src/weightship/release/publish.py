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
from weightship.errors import CheckFailed, Held, InputError, listed
from weightship.recipe.model import Recipe
from weightship.recipe.publishing import KEYS_THAT_CHANGE_NO_BYTES, Publishing
from weightship.release import id_cache, keys
from weightship.release.destinations.links import leading_to, links_around
from weightship.release.destinations.published import added_by_a_person, holding
from weightship.release.manifest import SIGNED_WITH, Manifest, Release, format_checksums
from weightship.release.model_card import model_card
from weightship.release.output import latest_link
from weightship.release.privacy import without_private_paths
from weightship.release.promotion.ordering import contest
from weightship.release.promotion.rules import is_judged_against, reason_to_keep
from weightship.release.promotion.states import state_of
from weightship.release.staged import Staged
from weightship.release.unproven import (
    record_later_checks,
    unproven_checks,
    why_unproven,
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
    """The release that these very files gave before, if it is still there and had these checks."""
    known_id = id_cache.recall(staged.cache_key) if staged.cache_key else None
    if known_id is None:
        staged.destination.occupant("{id}")  # Refuses a foreign folder before the work, not after.
        return None
    draft = _as_candidate(staged.adding(required_checks=required_checks), known_id)
    return _already_there(staged, draft.manifest)


def put_in_place(staged: Staged) -> Release:
    recipe, destination, inputs = staged.recipe, staged.destination, staged.inputs
    assert inputs is not None
    inputs.check_unchanged()
    if staged.cache_key:
        id_cache.remember(staged.cache_key, staged.id)
    path, staged = destination.path(staged.id), _as_candidate(staged, staged.id)
    candidate = without_private_paths(staged.manifest, recipe, inputs)
    evaluation = candidate.evaluation
    with contextlib.ExitStack() as stack:
        # After a failure the folder is as it was verified, so that the task can be tried again.
        for name in {CARD, MANIFEST, CHECKSUMS, SIGNATURE} - {*staged.manifest.files}:
            stack.callback((staged.folder / name).unlink, missing_ok=True)
        if isinstance(path, Path) and path.exists():
            stack.enter_context(holding(path))
        while not (release := _already_there(staged, candidate)):
            # In a store, which has no lock, another run may get there first.
            if manifest := destination.commit(_write_records(recipe, inputs, staged, str(path))):
                id_cache.remember(_folder_key(recipe, str(path)), staged.id)
                release = Release(status="published", path=path, manifest=manifest)
                break
    state = state_of(release.manifest, evaluation, None)
    return release.model_copy(update={"evaluation": evaluation, "state": state})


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


def _already_there(staged: Staged, candidate: Manifest) -> Release | None:
    """None where the way is free. Raises where another release is in it and may not go."""
    recipe, destination = staged.recipe, staged.destination
    occupant, path = destination.occupant(candidate.id), destination.path(candidate.id)
    if occupant is None:
        return None
    if occupant.id != candidate.id:
        obstacle = f"another release ({occupant.id}, where this one is {candidate.id})"
    elif not set(candidate.assurances) <= set(occupant.assurances):
        obstacle = "this release, but without the checks or the signature now asked for"
    elif not _is_intact(recipe, str(path), occupant):
        obstacle = "this release, but damaged (`weightship verify` says how)"
    elif not _has_taken_checks(path, occupant, candidate):
        obstacle = "this release, but with other bytes in an export that was never run"
    else:
        occupant = with_later_checks(path, occupant)
        state = state_of(occupant, None, None)
        return Release(status="up to date", path=path, manifest=occupant, state=state)
    if not destination.can_replace:
        raise InputError(
            f"The output {path} holds {obstacle}, and nothing in a store is overwritten.\n"
            "Choose another output, or remove it yourself."
        )
    _check_replaceable(staged, Path(path), occupant, candidate, obstacle)
    return None


def _has_taken_checks(path: Path | str, occupant: Manifest, candidate: Manifest) -> bool:
    """Passes a rebuilt release's checks on to the unproven one at its output, if it can."""
    if not candidate.files or not unproven_checks(with_later_checks(path, occupant)):
        return True
    return record_later_checks(path, occupant, candidate) or bool(unproven_checks(candidate))


def _check_replaceable(
    staged: Staged, path: Path, occupant: Manifest, candidate: Manifest, obstacle: str
) -> None:
    recipe = staged.recipe
    if added := added_by_a_person(path, occupant):
        raise InputError(
            f"The output {path} holds {obstacle}. These were added to it, and are never "
            f"deleted:{listed(added)}\nMove them out of it, or choose another output."
        )
    links = leading_to(path, links_around(recipe, {path: occupant}))
    if recipe.overwrite and (unproven := unproven_checks(candidate)):
        raise Held(
            f"The release at {path} stays, and this one is not kept: {why_unproven(unproven)}.\n"
            "Run it on a machine that can, or put {id} in the output to keep both."
        )
    compared = contest(candidate, occupant, staged.inputs)
    if reason := reason_to_keep(recipe, compared, is_linked=bool(links)):
        raise InputError(
            f"The output {path} holds {obstacle}, which is not replaced: {reason}.\n"
            "Put {id} in the output, to give each release its own folder, or move this one away."
        )
    # A trial with fewer checks has the id of the real release, and must not stand in its way.
    if not recipe.overwrite and not (occupant.trial and occupant.id == candidate.id):
        raise InputError(
            f"The output {path} holds {obstacle}.\n"
            "Set overwrite: true to replace it, or choose another output."
        )
    # With no files yet, it is only being looked for. It is judged once it is built.
    if recipe.evaluate and candidate.id != occupant.id and candidate.files:
        _check_no_worse(path, occupant, candidate)


def _check_no_worse(path: Path, occupant: Manifest, candidate: Manifest) -> None:
    evaluation = candidate.evaluation
    if evaluation is None or not is_judged_against(evaluation, occupant):
        raise InputError(f"The output {path} was replaced during this run.\nRun again.")
    if evaluation.is_worse:
        raise Held(
            f"{' '.join(evaluation.sentences())}\nThat release stays at {path}, and this one is "
            "not kept. Put {id} in the output to keep both, or replace it all the same with "
            "--set evaluate= --promote."
        )


def _is_intact(recipe: Publishing, path: str, manifest: Manifest) -> bool:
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
