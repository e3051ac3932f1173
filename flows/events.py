"""The events that weightship sends for Prefect's automations to react to.

Each `*_event` function returns the keyword arguments of `prefect.events.emit_event`. This module
imports no Prefect, so that `weightship promote` can send its event over plain HTTP.
"""

import datetime
import logging
import uuid
from pathlib import Path
from typing import Any

from weightship.client import names
from weightship.client.access import find_server
from weightship.client.api import Api
from weightship.errors import Error
from weightship.release.manifest import Manifest, Release

_TIMEOUT_SECONDS = 10

_log = logging.getLogger(__name__)


def release_event(
    name: str, path: Path | str, manifest: Manifest, checkpoint: str | None = None
) -> dict[str, Any]:
    """Returns the arguments of Prefect's `emit_event` for a release's publishing or promotion.

    Args:
        name: The event's name, such as "weightship.release.published".
        path: The release's folder or URL.
        manifest: The release's manifest.
        checkpoint: The checkpoint's real location, which only a run knows. By default it is the one
            that the manifest records.
    """
    payload = {
        "recipe": manifest.name,
        "id": manifest.id,
        "path": str(path),
        "checkpoint": checkpoint or manifest.origin.location,
        "step": manifest.origin.step,
    }
    return {"event": name, "resource": names.recipe_resource(manifest.name), "payload": payload}


def held_event(recipe_name: str, reason: str, release: Release | None) -> dict[str, Any]:
    """Returns the arguments of Prefect's `emit_event` that say that a release was held, and why.

    `release` is None if nothing was published. That happens under the recipe's `overwrite`, where
    publishing a held release would replace the one in service.
    """
    payload: dict[str, Any] = {"recipe": recipe_name}
    if release:
        payload = release_event("", release.path, release.manifest, release.checkpoint)["payload"]
    return {
        "event": names.RELEASE_HELD,
        "resource": names.recipe_resource(recipe_name),
        "payload": payload | {"reason": reason},
    }


def failure_event(recipe_name: str, message: str) -> dict[str, Any]:
    """Returns the arguments of Prefect's `emit_event` that say that a recipe's run has failed."""
    return {
        "event": names.FAILED,
        "resource": names.recipe_resource(recipe_name),
        "payload": {"recipe": recipe_name, "error": message},
    }


def announce_promotion(path: Path | str, manifest: Manifest) -> None:
    """Tells the Prefect server, if there is one, that `latest` points at the release in `path`.

    It is for use outside any flow. A failure is only logged, since the link has moved already.
    """
    event = release_event(names.PROMOTED, path, manifest)
    event |= {"id": str(uuid.uuid4()), "occurred": datetime.datetime.now(datetime.UTC).isoformat()}
    try:
        if url := find_server():
            with Api(url, timeout=_TIMEOUT_SECONDS) as api:
                api.post("/events", [event])
    except Error as error:
        _log.warning("The link has moved, but no automation was told. %s", error)
