"""The record of a rollout, which the history of `latest` keeps with the move that it follows."""

from typing import Literal

from weightship.frozen import Frozen

RolloutOutcome = Literal["unfinished", "proven", "cannot tell", "unchecked", "failed"]


class RolloutRecord(Frozen):
    """How far the rollout of one move of `latest` has come.

    It is written as "unfinished" together with the move, so no kill can lose a rollout.

    Attributes:
        detail: Why it ended so, as a clause. It quotes neither the command nor the server.
        at: When it ended, in ISO 8601.
        way_back: The id of the release to which `latest` returns if this rollout fails. None if
            there is none, or once the rollout has ended well.
    """

    outcome: RolloutOutcome
    detail: str = ""
    at: str | None = None
    way_back: str | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the rollout has ended without a failure, so that nothing is left to do."""
        return self.outcome not in ("unfinished", "failed")

    def describe(self) -> str:
        """Returns the outcome and its reason, such as "unchecked: the recipe names no server"."""
        return f"{self.outcome}: {self.detail}" if self.detail else self.outcome
