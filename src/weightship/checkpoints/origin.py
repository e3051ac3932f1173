"""Where a checkpoint stands in training."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The checkpoint that a release was made from."""

    location: str
    name: str
    step: int | None = None
    written_at: float = 0.0
    state_key: str | None = None
