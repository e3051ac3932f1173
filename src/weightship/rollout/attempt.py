"""Checks a recipe's `rollout` before any work, and rolls out one release."""

import datetime
import re
from urllib.parse import urlsplit

from weightship.errors import CheckFailed, InputError, listed
from weightship.recipe.commands import only_a_file_names
from weightship.recipe.publishing import Publishing
from weightship.recipe.variables import hiding_values_in_errors, variables_in
from weightship.release.output import latest_link
from weightship.release.promotion.reverting import LiveMove
from weightship.release.rollout import RolloutOutcome, RolloutRecord
from weightship.rollout.command import check_command, run_command
from weightship.rollout.server import wait_for_server

_MORE_TIME = "If it needs longer, raise rollout.timeout."


class RolloutFailed(CheckFailed):
    """The command failed, or the server did not come to run the release.

    Attributes:
        record: What the history is to say. The message adds what the command or the server said.
    """

    def __init__(self, live: LiveMove, detail: str, evidence: str = "") -> None:
        super().__init__(f"The rollout of release {live.manifest.id} failed: {detail}.{evidence}")
        self.record = _ended("failed", detail).model_copy(update={"way_back": live.way_back})


def check_rollout(recipe: Publishing) -> None:
    """Raises InputError if the recipe has a `rollout` that cannot work, or that no file named."""
    if (settings := recipe.rollout) is None:
        return
    if settings.server and not _is_server_address(settings.server):
        raise InputError(
            "rollout.server should be a URL such as http://127.0.0.1:8000, with no query.\n"
            "An API key goes into the variable WEIGHTSHIP_SERVER_API_KEY."
        )
    if settings.server:
        from weightship.checks.server.client import api_key

        api_key()
    if settings.command:
        if not recipe.is_from_a_file:
            raise InputError(only_a_file_names("rollout"))
        known = {
            "release": re.sub(r"\{\w+\}", "", recipe.output.replace("{name}", recipe.name)),
            "latest": latest_link(recipe) or "",
            "name": recipe.name,
        }
        with hiding_values_in_errors(variables_in(recipe.written.get("rollout"))):
            check_command(settings, recipe.folder, known)


def try_rollout(recipe: Publishing, live: LiveMove) -> RolloutRecord | None:
    """Runs the recipe's command for the move `live`, and waits until the server runs its release.

    Returns how the rollout ended, or None if `latest` moved on while the server was awaited.

    Raises:
        RolloutFailed: The command or the check failed.
        RolloutStopped: Ctrl-C or SIGTERM arrived.
    """
    assert recipe.rollout
    settings = recipe.rollout
    limit = f"{settings.timeout:,g} seconds"
    if settings.command:
        try:
            status, output = run_command(recipe, live)
        except InputError as error:
            raise RolloutFailed(live, "the command could not start", f"\n{error}") from None
        if status is None:
            detail = f"the command was stopped after {limit}"
            raise RolloutFailed(live, detail, f"{listed(output)}\n{_MORE_TIME}")
        if status:
            raise RolloutFailed(live, f"the command ended with status {status}", listed(output))
    if not settings.server:
        return _ended("unchecked", "the command succeeded, and the recipe names no server to check")
    if (seen := wait_for_server(recipe, live)) is None:
        return None
    if seen.kind == "this release":
        return _ended("proven", "the server answers like the release")
    if seen.kind == "cannot tell":
        return _ended(
            "cannot tell", "the server is up, but nothing proves that it runs the release"
        )
    if seen.kind == "key refused":
        raise RolloutFailed(live, "the server refused the check's API key", f"\n{seen.message}")
    what = "ran another model" if seen.kind == "another model" else "gave no usable answer"
    detail = f"after {limit}, the server still {what}"
    raise RolloutFailed(live, detail, f"\n{seen.message}\n{_MORE_TIME}")


def _ended(outcome: RolloutOutcome, detail: str) -> RolloutRecord:
    """Returns the record of a rollout that has ended just now."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return RolloutRecord(outcome=outcome, detail=detail, at=now)


def _is_server_address(url: str) -> bool:
    """Tells whether `url` is an HTTP address with a host, a valid port if any, and no query."""
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and not re.search(r"[\s?#]", url)
