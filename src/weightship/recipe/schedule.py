"""The `schedule` of a recipe."""

from weightship.recipe.fields import Settings


class Schedule(Settings):
    cron: str
    timezone: str | None = None
