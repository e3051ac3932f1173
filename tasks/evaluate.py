"""evaluate: scores a release beside the one in service, for promote-latest to decide by."""

from weightship.checkpoints.inputs import Inputs
from weightship.evaluation.candidates import Candidate, live_release, published
from weightship.evaluation.eval_set import EvalSet, eval_set_of
from weightship.evaluation.gate import judge
from weightship.evaluation.variables import unexpanded_in_errors
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.model import Recipe
from weightship.recipe.privacy import public_location
from weightship.release.manifest import Release
from weightship.release.promotion.states import state_of
from weightship.release.scores import ScoreFolder
from weightship.release.staged import Staged
from weightship.tasks._step import step


@step("open-held-out")
def open_eval_set(recipe: Recipe) -> EvalSet:
    """Opens the held-out data, and refuses data or a command that cannot work."""
    return eval_set_of(recipe)


@step("check-held-out")
@torch_lock()
def check_eval_set(exam: EvalSet, plan: Plan) -> None:
    """Refuses, before any weight is written, data that does not suit this kind of model."""
    if exam.dataset:
        from weightship.evaluation.built_in import check_fit

        with unexpanded_in_errors(exam.variables):
            check_fit(plan.release.model, exam.dataset)


@step("evaluate")
@torch_lock()
def evaluate_staged(recipe: Recipe, exam: EvalSet, staged: Staged) -> Staged:
    """Compares the staged release with the one that it would replace, or else the live one."""
    assert staged.inputs is not None
    place = staged.destination.path(staged.id)
    existing = staged.destination.existing(staged.id) if recipe.overwrite else None
    if existing and (existing.id != staged.id or not recipe.latest):
        served: Candidate | None = published(place, existing, "the served release")
    else:
        served = live_release(recipe)
    name = public_location(staged.manifest.origin.name, recipe)
    records = ScoreFolder(place, staged.id)
    release = Candidate("the new release", name, str(staged.folder), staged.manifest, records)
    return staged.recording(evaluation=judge(recipe, staged.inputs, exam, release, served))


@step("evaluate-published")
@torch_lock()
def evaluate_published(recipe: Recipe, exam: EvalSet, inputs: Inputs, release: Release) -> Release:
    """Compares a published release with what is live now, on the data as it is now."""
    candidate = published(release.path, release.manifest)
    evaluation = judge(recipe, inputs, exam, candidate, live_release(recipe))
    state = state_of(release.manifest, evaluation, None)
    return release.model_copy(update={"evaluation": evaluation, "state": state})
