"""Registers deployments on a Prefect server, with the automations that go with them.

Registering again changes what the configs have changed, and nothing else. What people have set on
the server stays: pauses, schedules, tags, default parameters and edits of automations.
"""

import copy
import json
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from weightship import __version__
from weightship.client import names
from weightship.client.access import password_file, stored_login
from weightship.client.api import Api, NotFound
from weightship.client.settings import NO_TELEMETRY
from weightship.errors import InputError, listed
from weightship.flows.deploy.specs import DeploymentSpec, read_specs
from weightship.flows.runs import UNUSABLE
from weightship.markdown import code, code_block, document

_OWN_SLUG = "recipe"
_SCHEDULE_LABEL = "weightship.schedule"  # The recipe's own, as it was last registered.
_CONFIG_LABEL = "weightship.config"  # The path of the file that the deployment was made from.
HEARTBEAT_SECONDS = 30  # The least that Prefect allows.
RUN_ENVIRONMENT = {
    **NO_TELEMETRY,
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
}

SILENT_RUNS = "weightship: crash runs that went silent"
STALLED_RUNS = "weightship: crash runs that never started"


@dataclass(frozen=True)
class Deployment:
    """A deployment as it is registered on the server. Its fields are keys of `--json`.

    Attributes:
        id: Its id on the server.
        flow: The name of its flow.
        name: Its own name.
        config: The path of the file that it was made from.
        schedule: Its schedules in words, or None if it has none.
        paused: Whether the deployment or any of its schedules is paused.
    """

    id: str
    flow: str
    name: str
    config: str
    schedule: str | None
    paused: bool


@dataclass(frozen=True)
class Registration:
    """The result of registering a folder of configs. Its fields are keys of `--json`.

    Attributes:
        ui_url: The address of the server's UI.
        api_url: The address of its API.
        password_file: Where the server's password is, if weightship generated it.
        deployments: The deployments that were registered.
        broken: For each file that was left out, what is wrong with it.
        unusable: The deployments that those files gave before. Their runs now fail and say why.
    """

    ui_url: str
    api_url: str
    password_file: str | None
    deployments: list[Deployment]
    broken: dict[str, str]
    unusable: list[Deployment]


def register_on_pool(api: Api, files: list[Path], pool: str, image: str | None) -> Registration:
    """Registers the YAML configs in `files` as deployments on the Prefect work pool `pool`.

    The runs use the container `image`, if one is given. Raises InputError if the pool does not
    exist, if it runs no images and is given one, or if no config can be used.
    """
    variables: dict[str, Any] = {"env": RUN_ENVIRONMENT}
    found = _read_pool(api, pool)
    if image:
        if "image" not in found["base_job_template"].get("variables", {}).get("properties", {}):
            raise InputError(f"The {found['type']} pool {pool} runs no images. Leave out --image.")
        variables["image"] = image
    specs, broken = usable_specs(files, runs_here=False)
    return register(api, specs, broken, {"work_pool_name": pool, "job_variables": variables})


def usable_specs(
    files: list[Path], *, runs_here: bool
) -> tuple[list[DeploymentSpec], dict[Path, str]]:
    """Reads YAML configs, and returns their deployments and the error of each broken file.

    Raises InputError if no config at all can be used. If `runs_here` is False, the runs are for
    workers elsewhere, so a `${NAME}` that is unset on this machine is no error.
    """
    specs, broken = read_specs(files, runs_here=runs_here)
    if not specs:
        raise InputError("No config can be used.\n" + "\n".join(broken.values()))
    return specs, broken


def register(
    api: Api,
    specs: list[DeploymentSpec],
    broken: dict[Path, str],
    on_pool: dict[str, Any] | None = None,
) -> Registration:
    """Creates or updates a Prefect deployment for each of `specs`, with its automations.

    If a broken config has deployments from before, their runs are made to fail with its error.

    Args:
        api: The server.
        specs: The deployments to register. One that the server refuses counts as broken.
        broken: For each config that could not be read, what is wrong with it.
        on_pool: The fields that put a deployment on a work pool. With None, `weightship serve`
            executes its runs.
    """
    _ensure_crash_automations(api)
    deployments, faults = [], {str(path): fault for path, fault in broken.items()}
    for spec in specs:
        try:
            deployments.append(_register_one(api, spec, on_pool))
        except InputError as error:
            faults[str(spec.path)] = f"{spec.path} was refused. {error}"
    is_generated = api.access.is_own and api.access.login == stored_login()
    file = str(password_file()) if is_generated else None
    unusable = _make_unusable(api, faults, deployments)
    return Registration(api.ui_url, api.url, file, deployments, faults, unusable)


def _ensure_crash_automations(api: Api) -> None:
    """Adds the automations that mark a run as Crashed if it goes silent or never starts.

    A run that dies together with its runner would otherwise stay Running, and keep its deployment's
    only concurrency slot.
    """
    _ensure_automation(
        api, _crash_automation(SILENT_RUNS, ["heartbeat", "Cancelling"], 4 * HEARTBEAT_SECONDS)
    )
    # Long enough for a cluster to add a node and pull the image.
    starting = ["Pending", "Submitting", "InfrastructurePending", "Running"]
    _ensure_automation(api, _crash_automation(STALLED_RUNS, starting, 3600))


def _ensure_checkpoint_automation(api: Api, recipe_name: str, deployment_id: str) -> None:
    """Adds the automation that runs a recipe's deployment whenever a checkpoint is saved for it.

    The checkpoint-saved event names the checkpoint to release. An existing automation of that name
    is kept, unless it runs another deployment.
    """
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
    _ensure_automation(api, automation)


def _register_one(api: Api, spec: DeploymentSpec, on_pool: dict[str, Any] | None) -> Deployment:
    """Creates or updates the Prefect deployment that `spec` describes, and returns it.

    An existing one keeps the pause, schedules, tags and default parameters that people have set. A
    release flow also gets the automation that runs it when a checkpoint is saved. `on_pool` has the
    fields that put it on a work pool, and is None for `weightship serve`.
    """
    fixed = {"config_text": spec.text, "config_folder": str(spec.path.parent)}
    schedule = spec.schedule
    existing = _read_deployment(api, spec.flow.name, spec.name)
    form = _form_schema(spec, fixed)
    defaults = {k: v for k, v in existing.get("parameters", {}).items() if k in form["properties"]}
    own_schedule = schedule.model_dump() if schedule else None
    labels = {_SCHEDULE_LABEL: json.dumps(own_schedule), _CONFIG_LABEL: str(spec.path)}
    # `paused` is not sent, so the server keeps it. All else that a person set is sent again.
    body = {
        "flow_id": api.post("/flows/", {"name": spec.flow.name})["id"],
        "name": spec.name,
        "version": __version__,
        "description": document(
            spec.flow.description or "", code(spec.path), code_block(spec.text)
        ),
        "tags": sorted({names.TAG, *existing.get("tags", ())}),
        "labels": existing.get("labels", {}) | labels,
        "entrypoint": f"{spec.flow.fn.__module__}.{spec.flow.fn.__name__}",
        "pull_steps": [],
        "parameters": defaults | fixed,
        "parameter_openapi_schema": form,
        "enforce_parameter_schema": True,
        "concurrency_limit": 1,
        "schedules": _merged_schedules(existing, own_schedule),
        **(on_pool or {"job_variables": {}}),
    }
    made = api.post("/deployments/", body)
    if made["work_pool_name"] and not on_pool:
        leave = {"work_pool_name": None, "work_queue_name": None}
        api.request("PATCH", f"/deployments/{made['id']}", leave)
    if spec.flow.name == names.RELEASE_FLOW:
        _ensure_checkpoint_automation(api, spec.name, made["id"])
    return Deployment(
        id=made["id"],
        flow=spec.flow.name,
        name=spec.name,
        config=str(spec.path),
        schedule=", ".join(_describe_schedule(each["schedule"]) for each in made["schedules"])
        or None,
        paused=made["paused"] or any(not each["active"] for each in made["schedules"]),
    )


def _read_deployment(api: Api, flow: str, name: str) -> dict[str, Any]:
    """Returns the server's record of a deployment, or an empty dict if there is none."""
    try:
        return api.get(f"/deployments/name/{flow}/{name}")
    except NotFound:
        return {}


def _merged_schedules(
    existing: dict[str, Any], from_recipe: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Returns the schedules to register, given the existing deployment and the recipe's schedule.

    Those on the server stay as people have left them. Only the one that came from the recipe is
    replaced or removed, and only if the recipe has changed it since it was last registered.
    """
    kept = ("slug", "schedule", "active", "parameters")
    found = [{key: each[key] for key in kept} for each in existing.get("schedules", ())]
    if existing.get("labels", {}).get(_SCHEDULE_LABEL) == json.dumps(from_recipe):
        return found
    others = [each for each in found if each["slug"] != _OWN_SLUG]
    # A pause or a Dry run that was set on it holds under its new times too.
    old = next((each for each in found if each not in others), {"slug": _OWN_SLUG})
    return [old | {"schedule": from_recipe}, *others] if from_recipe else others


def _describe_schedule(schedule: dict[str, Any]) -> str:
    """Returns a schedule as a short text: its interval, or its cron or rrule with the time zone."""
    if "interval" in schedule:
        return f"every {schedule['interval']:g} s"
    return f"{schedule.get('cron') or schedule.get('rrule')} {schedule.get('timezone') or 'UTC'}"


def _make_unusable(api: Api, faults: dict[str, str], served: list[Deployment]) -> list[Deployment]:
    """Makes the Prefect deployments of broken config files fail when run, and returns them.

    `faults` has each broken file's error, by path. That error replaces the deployment's
    `config_text`, so that a run reports it. The deployments in `served`, which were just
    registered, are left alone.
    """
    unusable, in_use = [], {each.id for each in served}
    for path, fault in faults.items():
        ours = {"deployments": {"tags": {"all_": [names.TAG]}}}
        for each in api.post("/deployments/filter", ours):
            if each["id"] not in in_use and _is_made_from(each, path):
                parameters = each["parameters"] | {"config_text": json.dumps({UNUSABLE: fault})}
                api.request("PATCH", f"/deployments/{each['id']}", {"parameters": parameters})
                flow = api.get(f"/flows/{each['flow_id']}")["name"]
                unusable.append(
                    Deployment(each["id"], flow, each["name"], path, None, each["paused"])
                )
    return unusable


def _is_made_from(deployment: dict[str, Any], config: str) -> bool:
    """Tells whether a deployment on the server was registered from the config at that path."""
    if _CONFIG_LABEL in deployment["labels"]:
        return deployment["labels"][_CONFIG_LABEL] == config
    # Version 0.2.0 stored the path only as a line of the description. Such a deployment gets
    # its label when its config is next registered.
    return code(config) in (deployment["description"] or "").splitlines()


def _form_schema(spec: DeploymentSpec, fixed: dict[str, str]) -> dict[str, Any]:
    """Returns the JSON schema of a deployment's form in Prefect's UI.

    It has the flow's parameters, except those in `fixed`, which the deployment sets itself.
    """
    schema = copy.deepcopy(spec.flow.parameters.model_dump_for_openapi())
    schema["properties"] = {k: v for k, v in schema["properties"].items() if k not in fixed}
    schema["required"] = [name for name in schema.get("required", []) if name not in fixed]
    # Prefect replaces each title with the parameter's name.
    for name, hint in typing.get_type_hints(spec.flow.fn, include_extras=True).items():
        if name in schema["properties"] and (title := FieldInfo.from_annotation(hint).title):
            schema["properties"][name]["title"] = title
    return schema


def _read_pool(api: Api, name: str) -> dict[str, Any]:
    """Returns the server's record of a work pool, or raises InputError that lists the pools."""
    pools = {pool["name"]: pool for pool in api.post("/work_pools/filter", {})}
    if name not in pools:
        raise InputError(
            f"The server at {api.url} has no work pool named {name!r}.\n"
            "Make one with `prefect work-pool create`"
            + (f", or use one of:{listed(pools)}" if pools else ".")
        )
    return pools[name]


def _crash_automation(name: str, after: list[str], seconds: int) -> dict[str, Any]:
    """Builds a Prefect automation that marks a weightship run as Crashed if it goes silent.

    It fires if a run emits no event within `seconds` of one of those in `after`, such as
    "heartbeat". A run that has finished is safe from it, since Prefect lets no finished run be
    crashed.
    """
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


def _ensure_automation(api: Api, automation: dict[str, Any]) -> None:
    """Creates a Prefect automation, unless the server has one of that name.

    One that exists is left as people have tuned or paused it. It is replaced only if it runs
    another deployment than the wanted one, as after a deployment was deleted and registered again.
    """
    wanted = automation["actions"][0].get("deployment_id")
    same_name = {"automations": {"name": {"any_": [automation["name"]]}}}
    for existing in api.post("/automations/filter", same_name):
        if wanted is None or wanted in [each.get("deployment_id") for each in existing["actions"]]:
            return
        api.request("DELETE", f"/automations/{existing['id']}")
    api.post("/automations/", automation)
