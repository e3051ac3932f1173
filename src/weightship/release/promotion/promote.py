"""Moves `latest`: for a run, where the rules allow it, or to the release that a person chose.

A run calls `promote_latest`, and a dry run `preview_release`. A person's choice goes through
`promote_by_hand` or `roll_back`, which verify the release but apply no rule of promotion.
"""

import contextlib
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError, listed
from weightship.interrupts import pass_commit_point, stop_if_interrupted
from weightship.recipe.publishing import Publishing
from weightship.recipe.settings import Recipe
from weightship.references import absolute
from weightship.release.destinations.lookup import (
    history_at,
    live_at,
    open_latest,
    recorded_link,
    release_at,
    releases_around,
)
from weightship.release.destinations.preflight import check_latest_is_apart
from weightship.release.destinations.store import Latest
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import PENDING, Check, InputRecord, Manifest, Release
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.catalogue import (
    entries_beside,
    entries_of,
    find_entry,
    is_release,
)
from weightship.release.promotion.history import (
    History,
    fingerprints_of,
    history_ending_with,
    ids_in,
    manual_move_kind,
    new_move,
    reverted_ids,
    rollback_target,
    unfinished_rollout,
    with_fingerprints,
)
from weightship.release.promotion.ordering import compare_checkpoints
from weightship.release.promotion.retention import remove_expired
from weightship.release.promotion.rollout_owner import rollout_owner
from weightship.release.promotion.rules import (
    is_evaluated_against,
    kind_of_promotion,
    reason_not_to_promote,
    state_of,
)
from weightship.release.proof import unproven_checks, with_later_checks
from weightship.release.rollout import RolloutRecord
from weightship.release.scores import verdict_of
from weightship.storage.locate import locate
from weightship.storage.paths import link_target, output_root, resolve_links

# Is called with the link and the release's location just before a person's move, and may refuse it.
BeforeMove = Callable[[str, str], None]


@dataclass(frozen=True)
class StaleEvaluation:
    """The outcome that nothing was done, because the gate's baseline is no longer the live release.

    The caller evaluates the release again, and then retries.
    """


@dataclass(frozen=True)
class Promotion:
    """The result of a manual promotion or a rollback.

    Attributes:
        path: The folder of the release that is now live. In a store, it is a URL, and so are `link`
            and `previous`.
        checks: The checks of the verification, and those of exports that were never run.
        link: The `latest` that points at the release.
        previous: Where the link pointed before, or None if it led nowhere.
        moved: False if the link pointed at the release already.
        evaluation: The gate's latest result for the release, if there is one.
        notes: What was pushed to registries, and rolled out, afterwards.
        rollout: How the release's rollout ended, if the link has one.
    """

    path: str
    manifest: Manifest
    checks: tuple[Check, ...]
    link: str
    previous: str | None
    moved: bool
    evaluation: Evaluation | None
    notes: tuple[str, ...] = ()
    rollout: RolloutRecord | None = None


def promote_latest(
    recipe: Publishing, release: Release, inputs: Inputs | None = None
) -> Release | StaleEvaluation:
    """Points `latest` at the release if the rules allow it, then deletes releases beyond `keep`.

    Returns the release with its new state, and with notes on what was done and why. Returns
    `StaleEvaluation`, having done nothing, if `latest` has moved since the gate ran.
    """
    link, outcome, state = latest_link(recipe), None, release.state
    try:
        while link and outcome is None:
            with open_latest(link) as latest:
                if recipe.evaluate and not _is_evaluation_current(release, latest):
                    return StaleEvaluation()
                outcome = _try_to_promote(recipe, release, inputs, link, latest)
                history = history_ending_with(latest.history, latest.current)
                state = state_of(release.manifest, release.evaluation, history)
        notes = [*(outcome[1:] if outcome else ()), *remove_expired(recipe, release)]
    except InputError as error:
        raise InputError(f"{error}\nThe release itself is whole, at {release.path}.") from error
    promoted, link_note = outcome or (False, "")
    return release.model_copy(
        update={
            "promoted": promoted,
            "state": "live" if promoted else state,
            "notes": (*release.notes, *notes),
            "link_note": link_note,
        }
    )


def promote_by_hand(
    reference: str,
    link: str | None = None,
    reason: str | None = None,
    by: str | None = None,
    *,
    within: str | None = None,
    before_move: BeforeMove | None = None,
) -> Promotion:
    """Verifies a release and points `latest` at it, whether it is older or newer than the live one.

    Args:
        reference: The release's folder or URL, or else a name such as its id or its checkpoint's.
        link: The link to move. By default it is that of the release's recipe.
        reason: The person's words, for the history.
        by: Who promotes, for the history. By default it is this process's user.
        within: The recipe or folder in which to look up a name.
    """
    if within or not is_release(reference):
        entry = find_entry(reference, within)
        return _verify_and_move(entry.location, link or entry.link, reason, by, before_move)
    return _verify_and_move(absolute(reference, Path.cwd()), link, reason, by, before_move)


def roll_back(
    reference: str, reason: str | None = None, *, before_move: BeforeMove | None = None
) -> Promotion:
    """Verifies the release that was live before the current one, and points `latest` back at it.

    Raises InputError unless `reference` leads to exactly one `latest`, whose earlier release still
    exists.

    Args:
        reference: A recipe's file, its `latest`, or the folder of its releases.
        reason: The person's words, for the history.
    """
    if is_release(reference):
        entry = find_entry(reference)
        named_link = absolute(reference, Path.cwd())
        entries, links = entries_beside(entry), {entry.link}
        links = links if named_link == entry.location else {named_link}
    else:
        entries = entries_of(reference)
        links = {entry.link for entry in entries}
    found = sorted(filter(None, links))
    if len(found) != 1:
        several = f"has several links:{listed(found)}\nName one of them."
        raise InputError(f"{reference} {several if found else 'has no `latest` to move back.'}")
    link, history = found[0], history_at(found[0])
    if not history[-1].id:
        raise InputError(f"{link} points at no release.\nName one with `weightship promote`.")
    wanted = rollback_target(history)
    if wanted is None:
        raise InputError(
            f"{link} has no earlier release to go back to.\nName one with `weightship promote`."
        )
    targets = [e for e in entries if e.manifest.id == wanted]
    if not targets:
        raise InputError(
            f"The release that was live before, {wanted}, is gone or lies elsewhere.\n"
            "Name one with `weightship promote`."
        )
    return _verify_and_move(
        targets[0].location, link, reason, None, before_move, back_from=history[-1].id
    )


def preview_release(recipe: Recipe, inputs: Inputs, changes: Iterable[Change]) -> Release:
    """Returns a dry run's result: the planned release, and whether `latest` would point at it."""
    records = (
        InputRecord(role=role, location=found.label, digest=PENDING, commit=found.commit)
        for role, found in inputs.by_role().items()
    )
    draft = Manifest(
        name=recipe.name,
        origin=inputs.origin,
        recipe=recipe.written,
        inputs=tuple(records),
        changes=tuple(change.planned for change in changes),
    )
    path, link = output_template(recipe, inputs.origin), latest_link(recipe)
    note = _preview_link_note(link, recipe, draft, inputs) if link else ""
    notes = (note,) if note else ()
    return Release(status="planned", path=path, manifest=draft, notes=notes, link_note=note)


def _is_evaluation_current(release: Release, latest: Latest) -> bool:
    """Tells whether the release was evaluated against the one that is live now.

    For a release that is itself live, any evaluation will do.
    """
    if latest.current and latest.current.id == release.id:
        return release.evaluation is not None
    return is_evaluated_against(release.evaluation, latest.current)


def _try_to_promote(
    recipe: Publishing, release: Release, inputs: Inputs | None, link: str, latest: Latest
) -> tuple[bool, str] | None:
    """Points the opened `latest` at `release`, if the gate and the rules of promotion allow it.

    Returns whether this run has put the release in service, and a sentence for the user that says
    what happened. Returns None if another run moved the link meanwhile, so that the caller has to
    open it again.
    """
    location, manifest = resolve_links(release.path), release.manifest
    there = release_at(location)
    if there is None or there.id != release.id:
        return False, "A run beside this one has already removed or replaced this release."
    if latest.target == location:
        if ids_in(latest.history[-1:]) == (release.id,) or release.status != "published":
            # A release that this run made is new in service, whoever moved the link.
            return release.status == "published", f"`{link}` points at this release."
        history = latest.history
        move = new_move(manifest, "overwrite", rollout=_rollout(link, manifest, history))
    else:
        around = _readable_releases_around(recipe)
        history = with_fingerprints(history_ending_with(latest.history, latest.current), around)
        comparison = compare_checkpoints(manifest, latest.current, inputs, around)
        reason = reason_not_to_promote(recipe, comparison, history)
        is_served = latest.current and latest.current.id == release.id  # A copy of it is live.
        if release.evaluation and release.evaluation.is_worse and not is_served:
            reason = "this release is worse, and is held"
        if latest.is_foreign:
            reason = f"it points at `{latest.target}`, which is not a release"
        if reason:
            option = [] if manifest.latest else ["--latest", link]
            command = shlex.join(["weightship", "promote", str(release.path), *option])
            return False, f"`{link}` was not moved: {reason}. To move it, run `{command}`."
        move = new_move(
            manifest, kind_of_promotion(comparison), rollout=_rollout(link, manifest, history)
        )
    pass_commit_point()
    has_moved = latest.move_to(location, history, move)
    return (True, f"`{link}` now points at this release.") if has_moved else None


def _rollout(link: str, release: Manifest, history: History) -> RolloutRecord | None:
    """Returns the rollout to record with a move of `link` to `release`, or None if it has none."""
    return unfinished_rollout(release.id, history) if rollout_owner(link) else None


def _readable_releases_around(recipe: Publishing) -> list[Manifest]:
    """Returns the manifests of all releases whose location matches the recipe's `output`.

    Other recipes' releases are included. If the search fails, the list is empty.
    """
    with contextlib.suppress(InputError):  # Another recipe's damaged release stops no promotion.
        return list(releases_around(recipe.output).values())
    return []


def _verify_and_move(
    reference: str,
    link: str | None,
    reason: str | None,
    by: str | None,
    before_move: BeforeMove | None,
    back_from: str | None = None,
) -> Promotion:
    """Verifies the release at `reference`, and points `latest` at it as a person's choice.

    Args:
        link: The `latest` to move. With None, it is the one that the release records.
        reason: The person's words, for the link's history.
        by: Who promotes, for the link's history. With None, it is this process's user.
        back_from: For a rollback, the id of the release to roll back. Raises InputError if that one
            is no longer live, so that a promotion made meanwhile is not undone.
    """
    from weightship.release.verify import verify_release

    path = link_target(locate(reference).label)
    manifest, checks = verify_release(path)
    checks += unproven_checks(with_later_checks(path, manifest))
    stop_if_interrupted()
    link = link or recorded_link(path, manifest)
    if link is None:
        raise InputError(f"{path} records no `latest`.\nName the link with --latest PATH.")
    if output_root(path) is None or output_root(path) != output_root(link):
        raise InputError(f"{link} and {path} must be in one s3:// bucket, or both on a disk.")
    check_latest_is_apart(path, link)
    if before_move:
        before_move(link, path)
    verdict = verdict_of(path, manifest)
    while True:
        with open_latest(link) as latest:
            if back_from and (latest.current is None or latest.current.id != back_from):
                raise InputError(f"{link} was moved just now, so it was not rolled back.")
            has_to_move = latest.target != resolve_links(path)
            history = history_ending_with(latest.history, latest.current)
            kind, rollout = (
                manual_move_kind(manifest.id, history),
                _rollout(link, manifest, history),
            )
            move = new_move(manifest, kind, reason, by, rollout=rollout)
            pass_commit_point()
            if not has_to_move or latest.move_to(path, history, move):
                evaluation = verdict.evaluation if verdict else None
                return Promotion(
                    path, manifest, checks, link, latest.target, has_to_move, evaluation
                )


def _preview_link_note(link: str, recipe: Recipe, draft: Manifest, inputs: Inputs) -> str:
    """Returns the note that says whether `latest` would move to the planned release."""
    live = live_at(link)
    history = history_at(link)[: None if live else -1]
    if reason := reason_not_to_promote(recipe, compare_checkpoints(draft, live, inputs), history):
        return f"`{link}` would not move: {reason}."
    is_same_save = live and live.origin.written_at == draft.origin.written_at
    conditions = ["it differs from the live one, which is of this checkpoint"] * bool(is_same_save)
    own, reverted = set(fingerprints_of(draft)), reverted_ids(history)
    if any(move.id in reverted and own & set(move.fingerprints) for move in history):
        conditions.append("it differs from the one of this checkpoint whose rollout failed")
    conditions += ["it passes the gate"] * bool(recipe.evaluate)
    provided = f", if {' and '.join(conditions)}" if conditions else ""
    return f"`{link}` would move to this release{provided}."
