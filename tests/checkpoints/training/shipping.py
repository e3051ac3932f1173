"""A recipe's runs, as the schedule and the callback start them."""

import tiny

from weightship.flows.pipeline import make_release
from weightship.recipe.loading import parse_recipe

RECIPE = {
    "checkpoint": "run/checkpoint-*",
    "output": "out/{id}",
    "latest": "latest",
    "verify": {"behaviour": False},
}


def ship(folder, sent=None, **settings):
    """A callback sends a checkpoint, and the schedule none."""
    overrides = {"checkpoint": str(sent)} if sent else {}
    return make_release(parse_recipe(RECIPE | settings, folder, "chat", overrides, label="recipe"))


def live_step(folder, link="latest"):
    return tiny.read_json(folder / link / "release.json")["origin"]["step"]


def is_streamed(release):
    """Whether the behaviour check ran without loading the models whole."""
    return any("(streamed)" in check.detail for check in release.checks)
