"""The automations that come with the deployments."""

from typing import Any

from weightship.client import names
from weightship.client.api import Api

HEARTBEAT_SECONDS = 30  # The least that Prefect allows.
SILENT_RUNS = "weightship: crash runs that went silent"
STALLED_RUNS = "weightship: crash runs that never started"


def watch_for_dead_runs(api: Api) -> None:
    """A run that dies together with its runner would stay Running, and keep its slot."""
    _ensure(api, _crash(SILENT_RUNS, ["heartbeat", "Cancelling"], 4 * HEARTBEAT_SECONDS))
    # Long enough for a cluster to add a node and pull the image.
    starting = ["Pending", "Submitting", "InfrastructurePending", "Running"]
    _ensure(api, _crash(STALLED_RUNS, starting, 3600))


def run_on_saved_checkpoint(api: Api, recipe_name: str, deployment_id: str) -> None:
    resource = names.recipe_resource(recipe_name)["prefect.resource.id"]
    action = {
        "type": "run-deployment",
        "source": "selected",
        "deployment_id": deployment_id,
        "parameters": {"checkpoint": "{{ event.payload.checkpoint | default('') }}"},
    }
    trigger = {
        "type": "event",
        "posture": "Reactive",
        "match": {"prefect.resource.id": resource},
        "expect": [names.CHECKPOINT_SAVED],
    }
    automation = {
        "name": f"weightship: release {recipe_name} when a checkpoint is saved",
        "owner_resource": f"prefect.deployment.{deployment_id}",
        "trigger": trigger,
        "actions": [action],
    }
    _ensure(api, automation)


def _crash(name: str, after: list[str], seconds: int) -> dict[str, Any]:
    """Crashes a run that is not heard from after such an event. No finished run can be crashed."""
    trigger = {
        "type": "event",
        "posture": "Proactive",
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": {"prefect.resource.id": f"prefect.tag.{names.TAG}"},
        "for_each": ["prefect.resource.id"],
        "after": [f"prefect.flow-run.{event}" for event in after],
        "expect": ["prefect.flow-run.*"],
        "within": seconds,
    }
    message = "The run gave no sign of life: its process or its machine is gone."
    action = {"type": "change-flow-run-state", "state": "CRASHED", "message": message}
    return {"name": name, "trigger": trigger, "actions": [action]}


def _ensure(api: Api, automation: dict[str, Any]) -> None:
    """One that exists is left as people have tuned or paused it, unless its deployment is gone."""
    wanted = automation["actions"][0].get("deployment_id")
    same_name = {"automations": {"name": {"any_": [automation["name"]]}}}
    for existing in api.post("/automations/filter", same_name):
        if wanted is None or wanted in [each.get("deployment_id") for each in existing["actions"]]:
            return
        api.request("DELETE", f"/automations/{existing['id']}")
    api.post("/automations/", automation)
