"""The order of a release's tasks. It is the same in the Prefect flow and under `--direct`."""

from collections.abc import Callable, Sequence

from weightship.changes import Change
from weightship.checkpoints.files.account import unread_files
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.picking import Pick
from weightship.evaluation.eval_set import EvalSet
from weightship.model.plan import Plan
from weightship.recipe.model import Recipe
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Release
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.preview import preview
from weightship.release.promotion.promote import StaleEvaluation
from weightship.release.registries.followers import note_followers
from weightship.release.staged import Staged
from weightship.targets.registry import targets_of
from weightship.targets.serving import serving_notes
from weightship.targets.target import Target
from weightship.tasks import (
    add_exports,
    extend_vocab,
    load_checkpoint,
    merge_lora,
    publish,
    save_serving,
    verify_behaviour,
    verify_hashes,
    write_export,
)
from weightship.tasks.checking import measure_dataset
from weightship.tasks.evaluating import (
    check_eval_set,
    evaluate_published,
    evaluate_staged,
    open_eval_set,
)
from weightship.tasks.opening import (
    check_recipe,
    check_store,
    find_up_to_date,
    open_inputs,
    pick_checkpoint,
    staging_for,
)
from weightship.tasks.planning import check_plan
from weightship.tasks.publishing import promote_latest, push_everywhere


def make_release(
    recipe: Recipe,
    *,
    dry_run: bool = False,
    on_pick: Callable[[Pick], None] = lambda pick: None,
    on_release: Callable[[Release], None] = lambda release: None,
) -> Release:
    """`on_release` comes before the pushes, whose failure undoes nothing."""
    targets = targets_of(recipe)
    check_recipe(recipe)
    exam = open_eval_set(recipe) if recipe.evaluate else None
    pick = pick_checkpoint(recipe)
    on_pick(pick)
    inputs = open_inputs(recipe, pick, targets)
    if dry_run:
        _, changes = _plan(recipe, inputs, targets, exam)
        pushes = (f"It would be pushed to `{destination}`." for destination in recipe.push)
        return _with_notes(preview(recipe, inputs, changes), pick, inputs, *pushes)

    with staging_for(recipe, inputs, targets) as staged:
        release = find_up_to_date(recipe, inputs, staged, targets)
        if release is None:
            plan, _ = _plan(recipe, inputs, targets, exam)
            staged = _build(recipe, plan, staged, targets)
            if exam:
                staged = evaluate_staged(recipe, exam, staged)
            release = publish(staged, sign=recipe.sign, overwrite=recipe.overwrite)
    note_followers(recipe)
    link, release = latest_link(recipe), _promote(recipe, inputs, exam, release)
    release = _with_notes(release, pick, inputs, *serving_notes(release, targets, link))
    on_release(release)
    is_fit = release.state != "held" and not recipe.is_trial and recipe.promote is not False
    notes = push_everywhere(str(release.path), recipe.push, link, inputs if is_fit else None)
    return release.model_copy(update={"notes": (*release.notes, *notes)})


def _promote(recipe: Recipe, inputs: Inputs, exam: EvalSet | None, release: Release) -> Release:
    """Puts a published release through the gate, and then offers it to `latest`."""
    if exam and not release.evaluation:
        release = evaluate_published(recipe, exam, inputs, release)
    if not (recipe.latest or recipe.keep):
        return release
    # Scoring takes long and holds no lock, so another run may have moved `latest` meanwhile.
    while isinstance(outcome := promote_latest(recipe, release, inputs), StaleEvaluation):
        assert exam is not None
        release = evaluate_published(recipe, exam, inputs, release)
    return outcome


def _plan(
    recipe: Recipe, inputs: Inputs, targets: Sequence[Target], exam: EvalSet | None
) -> tuple[Plan | None, tuple[Change, ...]]:
    """The plan and its changes in words. Bad input fails here, before any weight is written."""
    if store_for(recipe.output).needs_probe:
        check_store(output_template(recipe, inputs.origin))
    plan = None
    if inputs.checkpoint:
        plan = load_checkpoint(inputs, dtype=recipe.serving.dtype)
        plan = extend_vocab(merge_lora(plan), recipe.vocab)
        if exam:
            check_eval_set(exam, plan)
    return plan, check_plan(plan, targets, recipe.serving.max_shard_size)


def _build(recipe: Recipe, plan: Plan | None, staged: Staged, targets: Sequence[Target]) -> Staged:
    if plan:
        staged = save_serving(
            plan,
            staged,
            max_shard_size=recipe.serving.max_shard_size,
            cluster=recipe.cluster,
            verify=recipe.verify,
        )
    if targets:
        # One after the other, since each may need most of the machine's memory.
        staged = add_exports(staged, [write_export(staged, target) for target in targets])
    staged = verify_hashes(staged, cluster=recipe.cluster)
    if plan:
        staged = verify_behaviour(plan, staged, recipe.verify)
    if recipe.dataset:
        staged = measure_dataset(staged, recipe.dataset, recipe.vocab)
    return staged


def _with_notes(release: Release, pick: Pick, inputs: Inputs, *further: str) -> Release:
    notes = (*pick.notes, *unread_files(inputs), *release.notes, *further)
    return release.model_copy(update={"checkpoint": inputs.origin.location, "notes": notes})
