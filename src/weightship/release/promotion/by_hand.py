"""Points `latest` at the release that a person chose, older or newer."""

from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError, listed
from weightship.interrupts import pass_commit_point, stop_if_interrupted
from weightship.recipe.publishing import Publishing
from weightship.references import absolute, output_root
from weightship.release.destinations.latest import history_at, open_latest, recorded_link
from weightship.release.destinations.preflight import check_apart
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Check, Manifest
from weightship.release.promotion.catalogue import (
    entries_beside,
    entries_of,
    entries_of_recipe,
    find_entry,
    is_release,
    named,
)
from weightship.release.promotion.history import having_served, kind_by_hand, live_before, new_move
from weightship.release.scores import verdict_of
from weightship.release.unproven import unproven_checks, with_later_checks
from weightship.storage.locate import locate
from weightship.storage.places import link_target, real_place


@dataclass(frozen=True)
class Promotion:
    """`previous` is where the link pointed before. In a store, all three are URLs."""

    path: str
    manifest: Manifest
    checks: tuple[Check, ...]
    link: str
    previous: str | None
    moved: bool
    evaluation: Evaluation | None
    notes: tuple[str, ...] = ()


def promote_by_hand(
    reference: str,
    link: str | None = None,
    reason: str | None = None,
    by: str | None = None,
    *,
    within: str | None = None,
) -> Promotion:
    """Verifies the release first. The link is by default its recipe's.

    A `reference` that is no folder or URL is a name, as `find_entry` takes it `within`.
    `reason` and `by` go into the history; `by` is by default this process's user.
    """
    if within or not is_release(reference):
        entry = find_entry(reference, within)
        return _promote(entry.place, link or entry.link, reason, by)
    return _promote(absolute(reference, Path.cwd()), link, reason, by)


def roll_back(reference: str, reason: str | None = None) -> Promotion:
    """`reference` is a recipe's file, its `latest`, or the folder of its releases."""
    if is_release(reference):
        entry = find_entry(reference)
        named_link = absolute(reference, Path.cwd())
        entries, links = entries_beside(entry), {entry.link}
        links = links if named_link == entry.place else {named_link}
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
    wanted = live_before(history)
    if wanted is None:
        raise InputError(
            f"{link} has no earlier release to go back to.\nName one with `weightship promote`."
        )
    places = [e for e in entries if e.manifest.id == wanted]
    if not places:
        raise InputError(
            f"The release that was live before, {wanted}, is gone or lies elsewhere.\n"
            "Name one with `weightship promote`."
        )
    return _promote(places[0].place, link, reason, None, back_from=history[-1].id)


def find_release(recipe: Publishing, wanted: str) -> str:
    """One of the recipe's own releases, by its id, its folder or its checkpoint's name."""
    return named(entries_of_recipe(recipe), wanted, recipe.name).place


def _promote(
    reference: str,
    link: str | None,
    reason: str | None,
    by: str | None,
    back_from: str | None = None,
) -> Promotion:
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
    check_apart(path, link)
    verdict = verdict_of(path, manifest)
    while True:
        with open_latest(link) as latest:
            if back_from and (latest.current is None or latest.current.id != back_from):
                raise InputError(f"{link} was moved just now, so it was not rolled back.")
            moves = latest.target != real_place(path)
            history = having_served(latest.history, latest.current)
            move = new_move(manifest, kind_by_hand(manifest.id, history), reason, by)
            pass_commit_point()
            if not moves or latest.move_to(path, history, move):
                evaluation = verdict.evaluation if verdict else None
                return Promotion(path, manifest, checks, link, latest.target, moves, evaluation)
