"""What a dry run says: the release that would be made, and whether `latest` would move."""

from collections.abc import Iterable, Iterator

from weightship.recipe.model import Recipe
from weightship.release.destinations.latest import history_at, live_at
from weightship.release.manifest import PENDING, InputRecord, Manifest, Release
from weightship.release.ordering import contest
from weightship.release.output import latest_link, output_template
from weightship.release.promotion import reason_to_stay
from weightship.weights.inputs import Inputs

# The steps say what they did, for the release's record.
_WOULD = {
    f"{past} ": f"Would {present} "
    for past, present in (
        pair.split(":")
        for pair in "Added:add Averaged:average Combined:combine Converted:convert Derived:derive "
        "Dequantised:dequantise Dropped:drop Gave:give Kept:keep Left:leave Made:make Merged:merge "
        "Numbered:number Padded:pad Removed:remove Renamed:rename Replaced:replace "
        "Restated:restate Set:set Stored:store Tied:tie Took:take Untied:untie "
        "Wrote:write".split()
    )
} | {"The release has ": "The release would have "}


def preview(recipe: Recipe, inputs: Inputs, changes: Iterable[str]) -> Release:
    records = (
        InputRecord(role=role, location=found.label, digest=PENDING, commit=found.commit)
        for role, found in inputs.by_role().items()
    )
    draft = Manifest(
        name=recipe.name,
        origin=inputs.origin,
        recipe=recipe.written,
        inputs=tuple(records),
        changes=tuple(map(_as_planned, changes)),
    )
    path, notes = output_template(recipe, inputs.origin), _about_latest(recipe, draft, inputs)
    return Release(status="planned", path=path, manifest=draft, notes=tuple(notes))


def _as_planned(sentence: str) -> str:
    start = next(filter(sentence.startswith, _WOULD), "")
    return _WOULD.get(start, "") + sentence.removeprefix(start)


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
