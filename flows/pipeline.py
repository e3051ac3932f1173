"""The order of a release's steps. The Prefect flow runs it with tasks, `--direct` without."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from weightship.model.plan import Plan
from weightship.recipe.model import Recipe
from weightship.release.destination import latest_link, open_destination, output_template
from weightship.release.latest import check_link
from weightship.release.manifest import Manifest, Release
from weightship.release.staged import Staged
from weightship.steps.derive_coreml_ctc import derive_coreml_ctc, plan_coreml_ctc
from weightship.steps.extend_vocab import extend_vocab
from weightship.steps.load_checkpoint import load_checkpoint
from weightship.steps.measure_dataset import check_dataset, measure_dataset
from weightship.steps.merge_lora import merge_lora
from weightship.steps.open_inputs import open_inputs
from weightship.steps.pick_checkpoint import pick_checkpoint
from weightship.steps.promote_latest import promote_latest
from weightship.steps.publish import find_up_to_date, publish
from weightship.steps.save_serving import describe_serving, save_serving
from weightship.steps.verify_behaviour import verify_behaviour
from weightship.steps.verify_hashes import verify_hashes

Result = TypeVar("Result")


class Caller(Protocol):
    """Runs one step: as it is, or as the Prefect task that wraps it."""

    def __call__(self, step: Callable[..., Result], /, *arguments: Any) -> Result: ...


def call_directly(step: Callable[..., Result], /, *arguments: Any) -> Result:
    return step(*arguments)


def run_pipeline(recipe: Recipe, call: Caller = call_directly, *, dry_run: bool = False) -> Release:
    if link := latest_link(recipe):
        check_link(Path(link))
    if recipe.dataset:
        check_dataset(recipe)
    pick = call(pick_checkpoint, recipe)
    inputs = call(open_inputs, recipe, pick)
    template = output_template(recipe, inputs.origin)
    draft = Manifest(name=recipe.name, origin=inputs.origin, recipe=recipe.written)

    def make_plan() -> tuple[Plan | None, tuple[str, ...]]:
        plan = None
        if inputs.checkpoint:
            plan = call(load_checkpoint, recipe, inputs)
            plan = call(merge_lora, recipe, plan)
            plan = call(extend_vocab, recipe, plan)
        changes = describe_serving(recipe, plan) if plan else ()
        if recipe.coreml:
            changes += plan_coreml_ctc(recipe, plan.architecture if plan else None)
        return plan, changes

    if dry_run:
        planned = draft.model_copy(update={"changes": make_plan()[1]})
        return Release(status="planned", path=template, manifest=planned, notes=pick.notes)

    with open_destination(template) as destination:
        release = find_up_to_date(recipe, inputs, destination)
        if release is None:
            plan, _ = make_plan()
            staged = Staged(destination.staging, draft)
            if plan:
                staged = call(save_serving, recipe, plan, staged)
            if recipe.coreml:
                staged = call(derive_coreml_ctc, recipe, staged)
            staged = call(verify_hashes, staged)
            if plan:
                staged = call(verify_behaviour, recipe, plan, staged)
            if recipe.dataset:
                staged = call(measure_dataset, recipe, staged)
            release = call(publish, recipe, inputs, staged, destination)

    if recipe.latest or recipe.keep:
        release = call(promote_latest, recipe, release)
    return release.model_copy(update={"notes": (*pick.notes, *release.notes)})
