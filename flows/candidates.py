"""What whoever promotes needs to see: a recipe's releases, and the form that moves `latest`."""

import contextlib
import json
from urllib.parse import quote

from prefect import get_client
from prefect.exceptions import ObjectNotFound

from weightship.client import names
from weightship.client.api import ui_url_of
from weightship.errors import Error
from weightship.markdown import code, section, table, text
from weightship.recipe.model import Recipe
from weightship.release.evaluation import figure
from weightship.release.promotion.catalogue import Entry, entries_of_recipe
from weightship.reports import facts

_SHOWN = 20
_ID_LETTERS = 8


def candidates(recipe: Recipe) -> str:
    """In Markdown: the newest releases and the live one, each with a link that promotes it."""
    try:
        entries = entries_of_recipe(recipe)
    except Error:  # A report is no reason to fail a run.
        return ""
    shown = [each for n, each in enumerate(entries) if n < _SHOWN or each.state == "live"]
    form = _form_of(recipe)
    columns = ("Release", "State", "Checkpoint", "Published", "Scores")
    rows = [_row(entry, form) for entry in shown]
    lead = "Each link opens the form that promotes that release." if form and rows else ""
    return section("Releases", lead, table(columns, rows) if rows else "There are none yet.")


def promotion_form(recipe: Recipe, release_id: str) -> str | None:
    """The address of the deployment's form, filled in. None where the recipe is not deployed."""
    form = _form_of(recipe)
    return form and _filled(form, release_id)


def _form_of(recipe: Recipe) -> str | None:
    name = f"{names.PROMOTE_FLOW}/{names.PROMOTE_PREFIX}{recipe.name}"
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound):
        deployment = client.read_deployment_by_name(name)
        if deployment.parameters.get("config_folder") == recipe.folder:
            ui_url = ui_url_of(str(client.api_url).rstrip("/"))
            return f"{ui_url}/deployments/deployment/{deployment.id}/run"
    return None


def _filled(form: str, release_id: str) -> str:
    return f"{form}?parameters={quote(json.dumps({'release': release_id}))}"


def _row(entry: Entry, form: str | None) -> tuple[str, ...]:
    manifest, scores = entry.manifest, facts.scores_of(entry)
    short, is_live = code(manifest.id[:_ID_LETTERS]), entry.state == "live"
    values = scores.values if scores else {}
    return (
        f"[{short}]({_filled(form, manifest.id)})" if form and not is_live else short,
        "**live**" if is_live else entry.state + " (trial)" * manifest.trial,
        text(manifest.origin.name),
        facts.when(manifest.created),
        text(", ".join(f"{name} {figure(value)}" for name, value in values.items()) or "none"),
    )
