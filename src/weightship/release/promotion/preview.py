"""What a dry run says: the release that would be made, and whether `latest` would move."""

from collections.abc import Iterable, Iterator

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
    path, notes = output_template(recipe, inputs.origin), _about_latest(recipe, draft, inputs)
    return Release(status="planned", path=path, manifest=draft, notes=tuple(notes))


def _about_latest(recipe: Recipe, draft: Manifest, inputs: Inputs) -> Iterator[str]:
    if not (link := latest_link(recipe)):
        return
    live = live_at(link)
    history = history_at(link)[: None if live else -1]
    if reason := reason_to_stay(recipe, contest(draft, live, inputs), history):
        yield f"`{link}` would not move: {reason}."
        return
    is_same_save = live and live.origin.written_at == draft.origin.written_at
    conditions = ["it differs from the live one, which is of this checkpoint"] * bool(is_same_save)
    conditions += ["it passes the gate"] * bool(recipe.evaluate)
    provided = f", if {' and '.join(conditions)}" if conditions else ""
    yield f"`{link}` would move to this release{provided}."
