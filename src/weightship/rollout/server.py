"""Waits until a server answers like the live release.

After the command, the server may be down, loading, or still serving the release before, as in a
rolling update. None of that is a failure until the time is up.
"""

import functools
import logging
import time
from dataclasses import dataclass
from typing import Literal

from weightship.checks.server.findings import error_for
from weightship.errors import CannotTell, Error
from weightship.recipe.publishing import Publishing
from weightship.redaction import redact_logs_of
from weightship.release.promotion.reverting import LiveMove
from weightship.rollout.command import filled, placeholder_values
from weightship.rollout.secrets import quotable_finding
from weightship.rollout.watching import has_moved_on, pause, result_within

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 10.0
# A check that has begun gets at least this long, however little of `rollout.timeout` is left.
SECONDS_FOR_A_CHECK = 120.0
_CONNECT_SECONDS = 10

_log = logging.getLogger(__name__)
redact_logs_of("httpx")


@dataclass(frozen=True)
class Sighting:
    """What one check of the server showed, with the check's `message` free of secrets."""

    kind: Literal["this release", "cannot tell", "another model", "key refused", "no answer"]
    message: str = ""


def wait_for_server(recipe: Publishing, live: LiveMove) -> Sighting | None:
    """Checks `rollout.server` again and again, until it runs the release or the time is up.

    Returns the last sighting, or None if `latest` has moved on meanwhile.
    """
    assert recipe.rollout
    deadline = time.monotonic() + recipe.rollout.timeout
    seconds, earlier = FIRST_PAUSE_SECONDS, None
    _log.info("Checking that the server runs release %s", live.manifest.id)
    while True:
        look = functools.partial(look_at_server, recipe, live)
        patience = max(deadline - time.monotonic(), SECONDS_FOR_A_CHECK)
        seen = result_within(patience, look, live) or Sighting(
            "no answer", f"One check of the server took over {patience:,.0f} seconds."
        )
        left = deadline - time.monotonic()
        # Replicas that are half updated give mixed answers, so one unclear check decides nothing.
        if seen.kind == "this release" or seen.kind == earlier == "cannot tell":
            return seen
        if has_moved_on(live):
            return None
        if left <= 0 and seen.kind != "cannot tell":
            return seen
        if left > 0 and seen.kind != earlier:
            _log.info("Waiting for up to %.0f s. %s", left, seen.message)
        pause(min(seconds, left), live)
        seconds, earlier = min(2 * seconds, LONGEST_PAUSE_SECONDS), seen.kind


def look_at_server(recipe: Publishing, live: LiveMove) -> Sighting:
    """Checks once whether `rollout.server` runs the release that `live` put in service."""
    from weightship.checks.server.check import check_server
    from weightship.checks.server.client import KeyRefused

    assert recipe.rollout and recipe.rollout.server
    url, model = recipe.rollout.server, recipe.rollout.model
    model = model and filled(model, placeholder_values(recipe, live))
    try:
        error = error_for(check_server(live.location, live.manifest, url, model))
    except Error as unanswered:
        message = quotable_finding(str(unanswered), recipe)
        is_for_the_key = isinstance(unanswered, KeyRefused)
        return Sighting("key refused" if is_for_the_key else "no answer", message)
    if error is None:
        return Sighting("this release")
    message = quotable_finding(str(error), recipe)
    if not isinstance(error, CannotTell):
        return Sighting("another model", message)
    # A release with no recorded answers is inconclusive before a single request is sent.
    if _is_up(url):
        return Sighting("cannot tell", message)
    return Sighting("no answer", "The server is down, or still loading.")


def _is_up(url: str) -> bool:
    """Tells whether anything answers at `url`, other than with a server's error such as 503."""
    import httpx

    try:
        with httpx.stream("GET", url, timeout=_CONNECT_SECONDS) as answer:
            return not answer.is_server_error
    except httpx.HTTPError:
        return False
