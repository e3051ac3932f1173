"""The order of the tasks in a person's promotion or rollback, with or without Prefect."""

import dataclasses
from collections.abc import Callable

from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import history_at
from weightship.release.promotion.history import last_rollout_of
from weightship.release.promotion.promote import BeforeMove, Promotion
from weightship.release.promotion.rollout_owner import recipe_for_link, record_rollout_owner
from weightship.release.registries.pushing import followers_of
from weightship.rollout.attempt import check_rollout
from weightship.tasks.rolling_out import OnRevert, Push, push_and_roll_out, reopen_if_not_served


def move_by_hand(
    move: Callable[[BeforeMove], Promotion],
    named: Publishing | None,
    *,
    announce: OnRevert,
    rollout: bool = True,
) -> Promotion:
    """Moves `latest` as a person chose, and brings the registries and the server into line.

    Args:
        move: Calls `promote_by_hand` or `roll_back`, with its argument as their `before_move`.
        named: The recipe that the person named, if any.
        announce: Is told of each move: this one, and the one back if the rollout fails.
        rollout: If False, a rollout is left to the recipe's next run, and no recipe is needed.
    """
    recipe = None

    def prepare_rollout(link: str, release: str) -> None:
        """Finds and checks the link's recipe, so that a rollout that cannot run moves nothing."""
        nonlocal recipe
        if rollout and (recipe := recipe_for_link(link, release, named)):
            check_rollout(recipe)
            record_rollout_owner(recipe)

    promotion = move(prepare_rollout)
    link, release_id = promotion.link, promotion.manifest.id
    if promotion.moved:
        announce(promotion.path, promotion.manifest)
    elif recipe:
        reopen_if_not_served(recipe, link)
    notes = push_and_roll_out(
        Push(promotion.path, followers_of(link), link),
        recipe,
        moved_to=release_id if promotion.moved else None,
        on_revert=announce,
    )
    record = last_rollout_of(release_id, history_at(link))
    return dataclasses.replace(promotion, notes=notes, rollout=record)
