"""verify-behaviour: runs the staged release beside its source under PEFT, unmerged."""

from weightship.model.plan import Plan
from weightship.recipe.model import Recipe
from weightship.release.manifest import not_run
from weightship.release.staged import Staged


def verify_behaviour(recipe: Recipe, plan: Plan, staged: Staged) -> Staged:
    if not recipe.verify.behaviour:
        return staged.adding(
            checks=[not_run("behaviour", "the recipe sets verify.behaviour: false")]
        )
    from weightship.behaviour.comparison import compare

    try:
        return staged.adding(checks=compare(plan, staged.folder, recipe.verify.prompts))
    finally:
        plan.inputs.check_unchanged()  # A rewritten input is the likelier cause of a difference.
