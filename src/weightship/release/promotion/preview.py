"""What a dry run says: the release that would be made, and whether `latest` would move."""

from collections.abc import Iterable

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.recipe.model import Recipe
from weightship.release.destinations.latest import history_at, live_at
from weightship.release.manifest import PENDING, InputRecord, Manifest, Release
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.ordering import contest
from weightship.release.promotion.rules import reason_to_stay


def preview(recipe: Recipe, inputs: Inputs, changes: Iterable[Change]) -> Release:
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
    note = _link_note(link, recipe, draft, inputs) if link else ""
    notes = (note,) if note else ()
    return Release(status="planned", path=path, manifest=draft, notes=notes, link_note=note)


def _link_note(link: str, recipe: Recipe, draft: Manifest, inputs: Inputs) -> str:
    """Says whether `latest` would move to the planned release."""
    live = live_at(link)
    history = history_at(link)[: None if live else -1]
    if reason := reason_to_stay(recipe, contest(draft, live, inputs), history):
        return f"`{link}` would not move: {reason}."
    is_same_save = live and live.origin.written_at == draft.origin.written_at
    conditions = ["it differs from the live one, which is of this checkpoint"] * bool(is_same_save)
    conditions += ["it passes the gate"] * bool(recipe.evaluate)
    provided = f", if {' and '.join(conditions)}" if conditions else ""
    return f"`{link}` would move to this release{provided}."
