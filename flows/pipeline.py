"""The order of a release's tasks. It is the same in the Prefect flow and under `--direct`."""

from collections.abc import Callable, Sequence

from weightship.changes import Change
from weightship.checkpoints.files.usage import describe_unread_files
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.picking import Pick
from weightship.evaluation.eval_set import EvalSet
from weightship.model.plan import Plan
from weightship.recipe.settings import Recipe
from weightship.release.destinations.lookup import history_at
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Release
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.history import last_rollout_of
from weightship.release.promotion.promote import StaleEvaluation, preview_release
from weightship.release.promotion.rollout_owner import record_rollout_owner
from weightship.release.promotion.rules import state_of
from weightship.release.registries.pushing import record_followers
from weightship.release.staged import Staged
from weightship.targets.registry import serving_notes, targets_of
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
)
from weightship.tasks._step import timing_steps
from weightship.tasks.checking import measure_dataset
from weightship.tasks.evaluating import (
    check_eval_set,
    evaluate_published,
    evaluate_staged,
    open_eval_set,
    with_held_out,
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
from weightship.tasks.publishing import promote_latest, remove_expired
from weightship.tasks.rolling_out import (
    OnRevert,
    Push,
    finishing_rollout_on_failure,
    push_and_roll_out,
)
from weightship.tasks.side_by_side import write_exports


@timing_steps()
def make_release(
    recipe: Recipe,
    *,
    dry_run: bool = False,
    on_pick: Callable[[Pick], None] = lambda pick: None,
    on_release: Callable[[Release], None] = lambda release: None,
    on_revert: OnRevert = lambda location, manifest: None,
) -> Release:
    """Makes a recipe's release or finds it up to date, then promotes, pushes and rolls it out.

    Inside a Prefect flow each step is a task, and outside one it is a plain call.

    Args:
        recipe: The loaded recipe.
        dry_run: Check the inputs and return what would change, but write nothing.
        on_pick: Is called once the checkpoint has been picked.
        on_release: Is called once the release is published and `latest` is settled. That is before
            the pushes, whose failure undoes nothing, and before the rollout.
        on_revert: Is called if `latest` goes back after a failed rollout.
    """
    targets = targets_of(recipe)
    check_recipe(recipe)
    if dry_run:
        eval_set, pick, inputs = _open(recipe, targets, on_pick)
        _, changes = _plan(recipe, inputs, targets, eval_set)
        notes = [f"It would be pushed to `{destination}`." for destination in recipe.push]
        notes += ["If it goes live, it would be rolled out."] * recipe.may_roll_out
        return _with_notes(preview_release(recipe, inputs, changes), pick, inputs, *notes)

    with finishing_rollout_on_failure(recipe, on_revert):
        eval_set, pick, inputs = _open(recipe, targets, on_pick)
        with staging_for(recipe, inputs, targets) as staged:
            release = find_up_to_date(recipe, inputs, staged, targets)
            if release is None:
                plan, _ = _plan(recipe, inputs, targets, eval_set)
                staged = _build(recipe, plan, staged, targets, eval_set)
                if eval_set:
                    staged = evaluate_staged(recipe, eval_set, staged)
                release = publish(staged, sign=recipe.sign, overwrite=recipe.overwrite)
        record_followers(recipe)
        record_rollout_owner(recipe)
        release = _promote(recipe, inputs, eval_set, release)
    base = inputs.base.label if inputs.base else None
    serving = serving_notes(release, targets, latest_link(recipe), base)
    release = _with_notes(release, pick, inputs, *serving)
    on_release(release)
    return _deliver(recipe, inputs, release, on_revert)


def _open(
    recipe: Recipe, targets: Sequence[Target], on_pick: Callable[[Pick], None]
) -> tuple[EvalSet | None, Pick, Inputs]:
    """Opens the recipe's held-out data, picks its checkpoint, and opens all the inputs."""
    eval_set = open_eval_set(recipe) if recipe.evaluate else None
    pick = pick_checkpoint(recipe)
    on_pick(pick)
    return eval_set, pick, open_inputs(recipe, pick, targets)


def _deliver(recipe: Recipe, inputs: Inputs, release: Release, on_revert: OnRevert) -> Release:
    """Pushes a release, rolls out the live one if that is due, and returns the updated release."""
    link = latest_link(recipe)
    may_serve = release.state != "held" and not recipe.is_trial and recipe.promote is not False
    notes = push_and_roll_out(
        Push(str(release.path), recipe.push, link, inputs if may_serve else None),
        recipe if recipe.may_roll_out else None,
        moved_to=release.id if release.promoted else None,
        on_revert=on_revert,
    )
    if recipe.rollout and release.promoted and not recipe.has_own_latest:
        notes += ("It was not rolled out, since this run's `latest` is not the recipe's own.",)
    if recipe.may_roll_out and recipe.keep and release.promoted:
        # Until now, `keep` had to spare what going back would have needed.
        notes += tuple(
            each for each in remove_expired(recipe, release) if each not in release.notes
        )
    release = release.model_copy(update={"notes": (*release.notes, *notes)})
    history = history_at(link) if link else ()
    if rollout := last_rollout_of(release.id, history):
        # `latest` may have moved on during the rollout.
        state = state_of(release.manifest, release.evaluation, history)
        return release.model_copy(update={"rollout": rollout, "state": state})
    return release


def _promote(recipe: Recipe, inputs: Inputs, eval_set: EvalSet | None, release: Release) -> Release:
    """Points `latest` at a published release if it may go live, and returns the updated release.

    A release that scores worse than the live one, for example, may be held. With an `eval_set`,
    the release is scored first if it has no evaluation, and again if another run moves `latest`
    meanwhile. Old releases beyond the recipe's `keep` are removed too. A recipe with neither
    `latest` nor `keep` gets only the scoring.
    """
    if eval_set and not release.evaluation:
        release = evaluate_published(recipe, eval_set, inputs, release)
    if not (recipe.latest or recipe.keep):
        return release
    # Scoring takes long and holds no lock, so another run may have moved `latest` meanwhile.
    while isinstance(outcome := promote_latest(recipe, release, inputs), StaleEvaluation):
        assert eval_set is not None
        release = evaluate_published(recipe, eval_set, inputs, release)
    return outcome


def _plan(
    recipe: Recipe, inputs: Inputs, targets: Sequence[Target], eval_set: EvalSet | None
) -> tuple[Plan | None, tuple[Change, ...]]:
    """Loads the checkpoint, plans its merge and new tokens, and returns the plan and its changes.

    Bad input fails here, before any weight is written. The plan is None for a recipe with no
    checkpoint.
    """
    if store_for(recipe.output).needs_probe:
        check_store(output_template(recipe, inputs.origin))
    plan = None
    if inputs.checkpoint:
        plan = load_checkpoint(inputs, dtype=recipe.serving.dtype)
        plan = extend_vocab(merge_lora(plan), recipe.vocab)
        if eval_set:
            check_eval_set(eval_set, plan)
    return plan, check_plan(plan, targets, recipe.serving.max_shard_size)


def _build(
    recipe: Recipe,
    plan: Plan | None,
    staged: Staged,
    targets: Sequence[Target],
    eval_set: EvalSet | None,
) -> Staged:
    """Writes the model and its exports into the staging folder, and checks hashes and behaviour.

    It also measures the recipe's `dataset`, if there is one. `plan` is None for a recipe with no
    checkpoint.
    """
    if plan:
        staged = save_serving(
            plan,
            staged,
            max_shard_size=recipe.serving.max_shard_size,
            cluster=recipe.cluster,
            verify=recipe.verify,
        )
    if targets:
        if plan and eval_set:
            staged = with_held_out(staged, eval_set)
        staged = add_exports(staged, write_exports(staged, targets))
    staged = verify_hashes(staged, cluster=recipe.cluster)
    if plan:
        staged = verify_behaviour(plan, staged, recipe.verify)
    if recipe.dataset:
        staged = measure_dataset(staged, recipe.dataset, recipe.vocab, recipe.evaluate)
    return staged


def _with_notes(release: Release, pick: Pick, inputs: Inputs, *extra_notes: str) -> Release:
    """Returns `release` with its checkpoint's full location, and the run's notes for the user.

    The notes are those on how the checkpoint was picked and on input files that went unread, then
    the release's own, and then `extra_notes`.
    """
    notes = (*pick.notes, *describe_unread_files(inputs), *release.notes, *extra_notes)
    return release.model_copy(update={"checkpoint": inputs.origin.location, "notes": notes})
