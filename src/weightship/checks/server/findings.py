"""The results of checking a server. Unlike a release's own checks, these may be inconclusive.

The module is apart from `check`, so that `verify` without `--server` imports no HTTP client.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightship.errors import CannotTell, CheckFailed, listed

Status = Literal["passed", "failed", "cannot tell", "not run"]

NO_LOG_PROBABILITIES = (
    "the server gives no log-probabilities, and its text alone does not show which model it runs"
)


@dataclass(frozen=True)
class ServerFinding:
    """The result of one check of a running server, with the figures or the reason in `detail`."""

    name: str
    status: Status
    detail: str


def error_for(findings: Sequence[ServerFinding]) -> CheckFailed | None:
    """Returns the error to raise for these findings, or None if the server has passed.

    That is CheckFailed if any finding failed, and otherwise CannotTell if any was inconclusive.
    """
    for status, error, verdict in (
        ("failed", CheckFailed, "The server does not answer like this release:"),
        ("cannot tell", CannotTell, "The evidence cannot tell whether it is this release:"),
    ):
        if lines := [f"{each.name}: {each.detail}" for each in findings if each.status == status]:
            return error(verdict + listed(lines))
    return None
