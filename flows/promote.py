"""The promote flow: `weightship promote` from the UI, for one recipe's releases."""

from typing import Annotated, Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from pydantic import Field

from weightship.client import names
from weightship.errors import Error, InputError
from weightship.flows import runs
from weightship.flows.candidates import candidates
from weightship.flows.events import release_event
from weightship.flows.form import ConfigFolder, ConfigText, deployed_recipe
from weightship.flows.report import checks_table
from weightship.markdown import code, document, section, text
from weightship.release.output import latest_link
from weightship.release.promotion.by_hand import Promotion, find_release
from weightship.release.registries.followers import followers_of
from weightship.tasks.promote import promote_by_hand
from weightship.tasks.push import push_everywhere

_REPORT = "Promotion"

Wanted = Annotated[
    str,
    Field(
        title="Release",
        description="Its id or the start of it, its checkpoint, or the name of the run that made "
        "it. Empty: list the releases, with their dates and scores.",
    ),
]
Reason = Annotated[str, Field(title="Reason", description="Goes into the history of latest.")]


@flow(name=names.PROMOTE_FLOW, persist_result=False)
def promote(
    config_text: ConfigText, config_folder: ConfigFolder, release: Wanted = "", reason: Reason = ""
) -> State[Any]:
    """Verifies a release and points the latest link at it: an approval, or a rollback."""
    with runs.flow_body():
        name = runs.own_name(names.PROMOTE_PREFIX) or "release"
        wanted = release.strip().removeprefix(f"{name}: ")
        runs.name_run(f"promote {names.run_name(name, wanted)}")
        try:
            recipe = deployed_recipe(config_text, config_folder, prefix=names.PROMOTE_PREFIX)
            if not (link := latest_link(recipe)):
                raise InputError(f"The recipe {recipe.name} has no `latest` to move.")
        except Error as error:
            return runs.failed(error, _REPORT, name)
        if not wanted:
            report = document(f"# Candidates: {text(recipe.name)}", candidates(recipe))
            runs.attach_report(report, _REPORT, recipe.name)
            message = "Nothing was promoted. The report, under Artifacts, lists the releases."
            return runs.completed(names.CANDIDATES, [message])
        try:
            by = f"the Prefect run {runs.this_run().id}"
            promotion = promote_by_hand(find_release(recipe, wanted), link, reason.strip(), by)
            if promotion.moved:
                emit_event(**release_event(names.PROMOTED, promotion.path, promotion.manifest))
            pushed = push_everywhere(promotion.path, followers_of(link), link)
        except Error as error:
            return runs.failed(error, _REPORT, recipe.name, candidates(recipe))
    runs.attach_report(_report(promotion, candidates(recipe)), _REPORT, recipe.name)
    if not promotion.moved:
        message = f"Nothing changed: {promotion.link} already points at {promotion.path}"
        return runs.completed(names.UNCHANGED, [message, *pushed])
    return runs.completed(
        "Completed", [f"{promotion.link} now points at {promotion.path}", *pushed]
    )


def _report(promotion: Promotion, releases: str) -> str:
    title, when = ("Promoted", "now") if promotion.moved else ("Nothing changed", "already")
    has_left = promotion.moved and promotion.previous
    return document(
        f"# {title}: {text(promotion.manifest.name)}",
        f"{code(promotion.link)} {when} points at {code(promotion.path)}, "
        f"made from {code(promotion.manifest.origin.location)}.",
        f"It pointed at {code(promotion.previous)}." if has_left else "",
        releases,
        section("Checks", checks_table(promotion.checks)),
    )
