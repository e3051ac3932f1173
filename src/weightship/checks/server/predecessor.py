"""Finds the answers of the release that a new one is to replace, for the new one to keep."""

from weightship.checks.server.recording import record_other_release
from weightship.checks.server.rivals import has_same_weights
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import open_latest, releases_of
from weightship.release.evidence import SAVED, Evidence, Predecessor, Recorded
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.staged import Staged


def predecessor_of(staged: Staged, evidence: Evidence) -> Predecessor | None:
    """Returns the answers of the release in service to the probes in `evidence`, if there is one.

    They are copied from its own evidence. It is run only if it was never asked the same, as when an
    earlier version made it, or the chat template has changed since.
    """
    found = _in_service(staged.recipe)
    if found is None:
        return None
    location, manifest = found
    if has_same_weights(manifest, staged.manifest):  # Then a server may still run the one before.
        return manifest.evidence.before if manifest.evidence else None
    theirs = manifest.evidence.models if manifest.evidence else {}
    models = {
        label: _shared(theirs[label], own)
        for label, own in evidence.models.items()
        if label in theirs
    }
    if SAVED in evidence.models and (
        SAVED not in models or not _is_enough(models[SAVED], evidence)
    ):
        assert staged.plan is not None
        recorded = record_other_release(staged.plan, location)
        models = {SAVED: recorded} if recorded else {}
    return Predecessor(id=manifest.id, models=models)


def _in_service(recipe: Publishing) -> tuple[str, Manifest] | None:
    """Returns the live release with its location or, with no `latest`, the recipe's newest."""
    if link := latest_link(recipe):
        with open_latest(link) as latest:
            return (str(latest.target), latest.current) if latest.current else None
    released = (each for each in releases_of(recipe).items() if not each[1].trial)
    return max(released, key=lambda each: each[1].created_at, default=None)


def _shared(theirs: Recorded, own: Recorded) -> Recorded:
    """Returns another release's record of a model, with only the probes that `own` has too."""
    tables = {key: table for key, table in theirs.tables.items() if key in own.tables}
    return theirs.model_copy(update={"tables": tables})


def _is_enough(shared: Recorded, evidence: Evidence) -> bool:
    """Tells whether a record has the first probe, which has the most positions."""
    return next(iter(evidence.models[SAVED].tables)) in shared.tables
