"""The release flow: `make_release`, with a form, a report and events.

Users' deployments store the path of this module and the name of its flow as their entry
point, so neither may change.
"""

import datetime
import logging
from typing import Any

from prefect import Flow, flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.states import Cancelled

from weightship.checkpoints.training.picking import Pick, successor_of
from weightship.client import names
from weightship.errors import Error, Held, InputError
from weightship.flows import form, runs
from weightship.flows.events import failure_event, held_event, release_event
from weightship.flows.pipeline import make_release
from weightship.flows.promote import candidate_sections, emit_promotion, promotion_form_link
from weightship.recipe.settings import Recipe
from weightship.release.manifest import Release
from weightship.reports.runs import Outcome, gate_sentences, outcome_of, run_as_markdown, title_of
from weightship.storage.paths import exists, is_path_or_url

REPORT = "Release"
_STATE_NAMES: dict[Outcome, str] = {
    "planned": names.DRY_RUN,
    "published": "Completed",
    "up to date": names.UP_TO_DATE,
    "held": names.HELD,
    "waiting": names.WAITING,
    "trial": names.TRIAL,
}
_UP_TO_A_PERSON = ("waiting", "held", "reverted")  # The states in which a report offers the form.

_log = logging.getLogger(__name__)


def announce_failure(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Emits a Prefect event that names the recipe and the error of a failed or crashed run.

    It is the release flow's `on_failure` and `on_crashed` hook.
    """
    emit_event(**failure_event(runs.recipe_of(flow_run), state.message or ""))


# Shared with the flow in local_flow.py, so that the UI lists both as one.
OPTIONS: dict[str, Any] = {
    "name": names.RELEASE_FLOW,
    "persist_result": False,
    "on_failure": [announce_failure],
    "on_crashed": [announce_failure],
}


@flow(**OPTIONS)
def release(
    config_text: form.ConfigText,
    config_folder: form.ConfigFolder,
    checkpoint: form.Checkpoint = "",
    base: form.Base = "",
    more_tokens: form.MoreTokens = "",
    dtype: form.DType = form.AS_IN_THE_RECIPE,
    dry_run: form.DryRun = False,
    promote: form.Promote = form.UNLESS_A_TRIAL,
) -> State[Any]:
    """Turns a training checkpoint into a verified serving release."""
    with runs.flow_body():
        _skip_backlog()
        overrides = {
            "checkpoint": checkpoint.strip(),
            "base": base.strip(),
            "serving.dtype": "" if dtype == form.AS_IN_THE_RECIPE else dtype,
        }
        name, checkpoint = runs.deployment_name() or runs.DEFAULT_RECIPE_NAME, checkpoint.strip()
        runs.name_run(names.run_name(name, checkpoint))
        try:
            recipe = form.deployed_recipe(config_text, config_folder, overrides, more_tokens)
        except Error as error:
            return runs.failed(error, REPORT, name)
        recipe = recipe.model_copy(update={"promote": {"yes": True, "no": False}.get(promote)})
        has_existed = False
        try:
            has_existed = bool(checkpoint) and _is_known_to_have_existed(recipe.checkpoint[0])
            return completed_state(recipe, release_and_report(recipe, dry_run=dry_run))
        except Error as error:
            # Checked after the failure, since a trainer may rotate it away while it is opened.
            may_be_rotated = has_existed and isinstance(error, InputError)
            if may_be_rotated and (newer := successor_of(recipe.checkpoint[0])):
                message = f"{recipe.checkpoint[0]} is gone, and {newer} is newer."
                return runs.completed(names.SUPERSEDED, [message])
            return runs.failed(error, REPORT, recipe.name)


def _is_known_to_have_existed(checkpoint: str) -> bool:
    """Tells whether `checkpoint` exists now, or is known to have existed when this run was sent.

    The latter holds if `weightship trigger` or a trainer labelled the run as having seen it, or if
    an automation started the run. If such a checkpoint is gone, its trainer has deleted it for a
    newer one, and the run ends as superseded rather than failed.
    """
    run = runs.this_run()
    is_announced = run.created_by is not None and run.created_by.type == "AUTOMATION"
    return (
        (is_path_or_url(checkpoint) and exists(checkpoint))
        or names.SEEN_LABEL in run.labels
        or is_announced
    )


def release_and_report(recipe: Recipe, *, dry_run: bool) -> Release:
    """Makes the release within a Prefect flow run, and attaches a report to that run.

    It also names the run after the checkpoint, and emits an event when the release is published,
    promoted or held.
    """

    def name_run(pick: Pick) -> None:
        runs.name_run(names.run_name(recipe.name, pick.checkpoint))

    def announce(result: Release) -> None:
        if result.status == "published":
            emit_event(
                **release_event(names.PUBLISHED, result.path, result.manifest, result.checkpoint)
            )
        if result.promoted:
            emit_event(
                **release_event(names.PROMOTED, result.path, result.manifest, result.checkpoint)
            )
        if result.state == "held":
            emit_event(**held_event(recipe.name, " ".join(gate_sentences(result)), result))
        runs.label_run({names.RELEASE_LABEL: str(result.path)})

    runs.record_recipe(recipe.name)
    try:
        result = make_release(
            recipe, dry_run=dry_run, on_pick=name_run, on_release=announce, on_revert=emit_promotion
        )
    except Held as held:
        emit_event(**held_event(recipe.name, str(held), None))
        raise
    choice = candidate_sections(recipe) if result.state in _UP_TO_A_PERSON else []
    runs.attach_report(run_as_markdown(result, choice), REPORT, recipe.name)
    return result


def completed_state(recipe: Recipe, result: Release) -> State[Any]:
    """Logs a release run's outcome, and returns its final Prefect state, such as UpToDate.

    The state's message sums up the outcome. The state's data is `result`, which a parent flow
    receives.
    """
    is_planned = result.status == "planned"
    lines = [
        "Dry run: nothing was written." if is_planned else f"{title_of(result)}: {result.path}",
        " ".join(gate_sentences(result)),
        result.link_note,
        f"Rollout {result.rollout.describe()}." if result.rollout else "",
    ]
    if result.state in _UP_TO_A_PERSON and (form_url := promotion_form_link(recipe)):
        lines.append(f"To promote it from here: {form_url(result.id)}")
    return runs.completed(_STATE_NAMES[outcome_of(result)], lines, result)


def _skip_backlog() -> None:
    """Cancels the deployment's overdue scheduled runs that have the same parameters as this one.

    After downtime, one run thus does the work of all. Nothing happens unless this run is a
    scheduled one too.
    """
    run = runs.this_run()
    if not run.auto_scheduled:
        return
    overdue = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [run.deployment_id]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.datetime.now(datetime.UTC)},
        }
    )
    with get_client(sync_client=True) as client:
        for other in client.read_flow_runs(flow_run_filter=overdue):
            if other.auto_scheduled and other.parameters == run.parameters:
                message = f"The scheduled run {run.id} covers this one."
                client.set_flow_run_state(other.id, Cancelled(name="Skipped", message=message))
                _log.info("Skipped the overdue run of %s", other.expected_start_time)
