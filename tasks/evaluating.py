"""The gate's tasks, which score a release and the live one on held-out data.

They only record the comparison. promote-latest decides by it.
"""

from weightship.checkpoints.inputs import Inputs
from weightship.evaluation.candidates import Candidate, live_release, published_candidate
from weightship.evaluation.eval_set import EvalSet, eval_set_of
from weightship.evaluation.gate import judge
from weightship.evaluation.metric_choice import examples_for
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.model_tasks.registry import task_of
from weightship.recipe.privacy import public_location
from weightship.recipe.settings import Recipe
from weightship.recipe.variables import hiding_values_in_errors
from weightship.release.manifest import Release
from weightship.release.promotion.rules import state_of
from weightship.release.scores import ScoreFolder
from weightship.release.staged import SharedByExports, Staged
from weightship.tasks._step import step


@step("open-held-out")
def open_eval_set(recipe: Recipe) -> EvalSet:
    """Opens the held-out dataset and checks the command of the recipe's `evaluate`.

    Raises InputError if either cannot work.
    """
    return eval_set_of(recipe)


@step("check-held-out")
@torch_lock()
def check_eval_set(eval_set: EvalSet, plan: Plan) -> None:
    """Raises UnfitError if the held-out dataset does not suit the planned model.

    It runs before any weight is written. An eval set that has only a command is not checked.
    """
    if eval_set.dataset:
        from weightship.evaluation.dataset_scoring import check_dataset_suits

        with hiding_values_in_errors(eval_set.variables):
            check_dataset_suits(plan, eval_set)


@torch_lock()
def with_held_out(staged: Staged, eval_set: EvalSet) -> Staged:
    """Returns `staged` set to measure its exports' quality on the held-out dataset, if it can.

    That takes a dataset, and a model that generates text. Call it after `save_serving`.
    """
    from weightship.metrics import loss

    assert staged.plan is not None
    task = task_of(staged.plan)
    if not (eval_set.dataset and task and task.metric is loss.METRIC):
        return staged
    examples = examples_for(loss.METRIC, eval_set.dataset, eval_set.settings.columns)
    return staged.replace(shared_by_exports=SharedByExports(examples))


@step("evaluate")
@torch_lock()
def evaluate_staged(recipe: Recipe, eval_set: EvalSet, staged: Staged) -> Staged:
    """Scores the staged release against a baseline, and records the result in its manifest.

    The baseline is the live release, or the base model if none is live. Under `overwrite`, it is
    the release that would be replaced, unless that has the same id and the recipe has a `latest`.
    The scores are also stored in `.scores` beside the output.
    """
    assert staged.inputs is not None
    location = staged.destination.path(staged.id)
    existing = staged.destination.existing(staged.id) if recipe.overwrite else None
    if existing and (existing.id != staged.id or not recipe.latest):
        baseline: Candidate | None = published_candidate(location, existing, "the served release")
    else:
        baseline = live_release(recipe)
    name = public_location(staged.manifest.origin.name, recipe)
    records = ScoreFolder(location, staged.id)
    release = Candidate("the new release", name, str(staged.folder), staged.manifest, records)
    return staged.with_manifest_fields(
        evaluation=judge(recipe, staged.inputs, eval_set, release, baseline)
    )


@step("evaluate-published")
@torch_lock()
def evaluate_published(
    recipe: Recipe, eval_set: EvalSet, inputs: Inputs, release: Release
) -> Release:
    """Scores a published release against what is live now, on the data as it is now.

    Returns the release with that evaluation, and with the state that follows from it. The
    evaluation is also stored beside the release.
    """
    candidate = published_candidate(release.path, release.manifest)
    evaluation = judge(recipe, inputs, eval_set, candidate, live_release(recipe))
    state = state_of(release.manifest, evaluation, None)
    return release.model_copy(update={"evaluation": evaluation, "state": state})
