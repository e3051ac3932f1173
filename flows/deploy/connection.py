"""Imports Prefect, pointed at a given server. Importing this module imports no Prefect."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from weightship.client.address import Access
from weightship.flows.deploy.server import client_environment


@contextlib.contextmanager
def connected(access: Access) -> Iterator[None]:
    """Within this block, Prefect and every process that it starts talk to that server."""
    variables = client_environment(access)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        import prefect.main  # noqa: F401
        from prefect.settings import temporary_settings

        # For a process that had imported Prefect already, and so read the environment.
        updates: dict[Any, str] = {"api.url": variables["PREFECT_API_URL"]}
        if auth := variables.get("PREFECT_API_AUTH_STRING"):
            updates["api.auth_string"] = auth
        if ui_url := variables.get("PREFECT_UI_URL"):
            updates["ui_url"] = ui_url
        with temporary_settings(updates):
            yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
