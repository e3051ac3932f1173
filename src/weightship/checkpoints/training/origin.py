"""Where a checkpoint stands in training."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The checkpoint that a release was made from.

    Attributes:
        witnessed_at: When its witness was recorded, which no copy changes.
        training: A digest of the training folder's path, which release.json does not spell out.
        log: How many entries the Trainer had logged, and their digest. A later checkpoint of the
            same training starts with the same ones.
        log_starts: The same for some of that log's beginnings. They identify an earlier
            checkpoint of the same training, wherever it lies and after this one is gone.
        arguments: A digest of the Trainer's arguments. Until the first entry is logged, only this
            shows a checkpoint in another folder to be of the same training.
        averaged: The steps of the earlier checkpoints with which it was averaged.
    """

    location: str
    name: str
    step: int | None = None
    written_at: float = 0.0
    witnessed_at: float | None = None
    state_key: str | None = None
    training: str | None = None
    log: str | None = None
    log_starts: tuple[str, ...] = ()
    arguments: str | None = None
    averaged: tuple[int | None, ...] = ()

    @property
    def saved_at(self) -> float:
        """The time by which it is ordered. A copy can make `written_at` later, but not earlier."""
        return min(self.written_at, self.witnessed_at or self.written_at)
