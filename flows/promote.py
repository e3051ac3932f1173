"""The promote flow: `weightship promote` from the UI, for one recipe's releases.

It also finds what a person needs for that choice, which the release flow reports too: the recipe's
releases, and the links to this flow's form.

Users' deployments store the path of this module and the name of its flow as their entry point, so
neither may change.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote

from prefect import flow, get_client
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound
from pydantic import Field

from weightship.client import names
from weightship.client.api import ui_url_of
from weightship.errors import Error, InputError
from weightship.flows import runs
from weightship.flows.by_hand import move_by_hand
from weightship.flows.events import release_event
from weightship.flows.form import ConfigFolder, ConfigText, deployed_recipe
from weightship.recipe.settings import Recipe
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.promotion.catalogue import entries_of_recipe, find_release
from weightship.reports.release import candidates_section
from weightship.reports.runs import link_sentence, promotion_as_markdown
from weightship.reports.sections import Section, as_markdown, as_markdown_page
from weightship.tasks.publishing import promote_by_hand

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
    """Verifies a release and points the latest link at it: an approval, or a rollback.

    The link's registries and its server get the release too. With no release named, the run only
    lists the releases in its report.
    """
    with runs.flow_body():
        name = runs.deployment_name(names.PROMOTE_PREFIX) or runs.DEFAULT_RECIPE_NAME
        wanted = release.strip().removeprefix(f"{name}: ")
        runs.name_run(f"promote {names.run_name(name, wanted)}")
        try:
            recipe = deployed_recipe(config_text, config_folder, prefix=names.PROMOTE_PREFIX)
            if not (link := latest_link(recipe)):
                raise InputError(f"The recipe {recipe.name} has no `latest` to move.")
        except Error as error:
            return runs.failed(error, _REPORT, name)
        if not wanted:
            report = as_markdown_page(f"Candidates: {recipe.name}", [], candidate_sections(recipe))
            runs.attach_report(report, _REPORT, recipe.name)
            message = "Nothing was promoted. The report, under Artifacts, lists the releases."
            return runs.completed(names.CANDIDATES, [message])
        try:
            by = f"the Prefect run {runs.this_run().id}"
            found = find_release(recipe, wanted)
            promotion = move_by_hand(
                lambda check: promote_by_hand(found, link, reason.strip(), by, before_move=check),
                recipe,
                announce=emit_promotion,
            )
        except Error as error:
            return runs.failed(error, _REPORT, recipe.name, as_markdown(candidate_sections(recipe)))
    runs.attach_report(
        promotion_as_markdown(promotion, candidate_sections(recipe)), _REPORT, recipe.name
    )
    if promotion.moved:
        return runs.completed("Completed", [link_sentence(promotion), *promotion.notes])
    message = f"Nothing changed: {link_sentence(promotion)}"
    return runs.completed(names.UNCHANGED, [message, *promotion.notes])


def emit_promotion(location: str, manifest: Manifest) -> None:
    """Emits the Prefect event that says that `latest` now points at the release at `location`."""
    emit_event(**release_event(names.PROMOTED, location, manifest))


def candidate_sections(recipe: Recipe) -> list[Section]:
    """Returns one report section of the recipe's recent releases, for choosing one to promote.

    The list of sections is empty if the releases cannot be read.
    """
    try:
        entries = entries_of_recipe(recipe)
    except Error:  # A report is no reason to fail a run.
        return []
    return [candidates_section(entries, promotion_form_link(recipe))]


def promotion_form_link(recipe: Recipe) -> Callable[[str], str] | None:
    """Returns a function from a release's id to the URL of the form that promotes the release.

    Returns None unless the Prefect server has a promote deployment with the recipe's name and
    folder.
    """
    name = f"{names.PROMOTE_FLOW}/{names.PROMOTE_PREFIX}{recipe.name}"
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound):
        deployment = client.read_deployment_by_name(name)
        if deployment.parameters.get("config_folder") == recipe.folder:
            ui_url = ui_url_of(str(client.api_url).rstrip("/"))
            form = f"{ui_url}/deployments/deployment/{deployment.id}/run?parameters="
            return lambda release_id: form + quote(json.dumps({"release": release_id}))
    return None
