"""Finds what a person needs to promote from the UI: a recipe's releases, and its promote form."""

import contextlib
import json
from collections.abc import Callable
from urllib.parse import quote

from prefect import get_client
from prefect.exceptions import ObjectNotFound

from weightship.client import names
from weightship.client.api import ui_url_of
from weightship.errors import Error
from weightship.recipe.model import Recipe
from weightship.release.promotion.catalogue import entries_of_recipe
from weightship.reports.listing import candidates_section
from weightship.reports.sections import Section


def candidates(recipe: Recipe) -> list[Section]:
    """Returns a section with the recipe's releases, or no section if they cannot be listed."""
    try:
        entries = entries_of_recipe(recipe)
    except Error:  # A report is no reason to fail a run.
        return []
    return [candidates_section(entries, promotion_form(recipe))]


def promotion_form(recipe: Recipe) -> Callable[[str], str] | None:
    """Returns a function from a release's id to the address of the form that promotes it.

    Returns None if the recipe has no promote deployment on the server.
    """
    name = f"{names.PROMOTE_FLOW}/{names.PROMOTE_PREFIX}{recipe.name}"
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound):
        deployment = client.read_deployment_by_name(name)
        if deployment.parameters.get("config_folder") == recipe.folder:
            ui_url = ui_url_of(str(client.api_url).rstrip("/"))
            form = f"{ui_url}/deployments/deployment/{deployment.id}/run?parameters="
            return lambda release_id: form + quote(json.dumps({"release": release_id}))
    return None
