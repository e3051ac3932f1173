"""What the check of a server finds. Unlike a release's own checks, it may be unable to tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightship.errors import CannotTell, CheckFailed, listed

Status = Literal["passed", "failed", "cannot tell", "not run"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str


def objection(findings: Sequence[Finding]) -> CheckFailed | None:
    """What to raise, unless the server has passed."""
    for status, error, verdict in (
        ("failed", CheckFailed, "The server does not answer like this release:"),
        ("cannot tell", CannotTell, "The evidence cannot tell whether it is this release:"),
    ):
        if lines := [f"{each.name}: {each.detail}" for each in findings if each.status == status]:
            return error(verdict + listed(lines))
    return None
