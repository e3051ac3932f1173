"""pick-checkpoint: which checkpoint a recipe means."""

from dataclasses import dataclass

from weightship.recipe.model import Recipe


@dataclass(frozen=True)
class Pick:
    """`checkpoint` is None for a recipe that has only `coreml.source`."""

    checkpoint: str | None
    notes: tuple[str, ...] = ()


def pick_checkpoint(recipe: Recipe) -> Pick:
    return Pick(recipe.checkpoint[0] if recipe.checkpoint else None)
