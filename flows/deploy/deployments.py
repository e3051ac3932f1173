"""Registers deployments. Doing it again changes what the configs changed, and nothing else."""

import copy
import json
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from weightship import __version__
from weightship.client import names
from weightship.client.api import Api, NotFound
from weightship.client.password import password_file, stored_login
from weightship.client.settings import NO_TELEMETRY
from weightship.errors import InputError, listed
from weightship.flows.deploy import automations
from weightship.flows.deploy.specs import DeploymentSpec, read_specs
from weightship.flows.runs import UNUSABLE
from weightship.markdown import code, code_block, document

_OWN_SLUG = "recipe"
_SCHEDULE_LABEL = "weightship.schedule"  # The recipe's own, as it was last registered.
_CONFIG_LABEL = "weightship.config"  # The path of the file that the deployment was made from.
RUN_ENVIRONMENT = {
    **NO_TELEMETRY,
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(automations.HEARTBEAT_SECONDS),
}


@dataclass(frozen=True)
class Deployed:
    id: str
    flow: str
    name: str
    config: str
    schedule: str | None
    paused: bool


@dataclass(frozen=True)
class Registration:
    """`broken` says, for each file that was left out, what is wrong with it.

    `unusable` has the deployments that those files gave before. `password_file` is where
    the server's password is, if weightship generated it.
    """

    ui_url: str
    api_url: str
    password_file: str | None
    deployments: list[Deployed]
    broken: dict[str, str]
    unusable: list[Deployed]


def deploy(api: Api, files: list[Path], pool: str, image: str | None) -> Registration:
    """Registers the configs on a work pool."""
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
    automations.watch_for_dead_runs(api)
    deployments, faults = [], {str(path): fault for path, fault in broken.items()}
    for spec in specs:
        try:
            deployments.append(_register(api, spec, on_pool))
        except InputError as error:
            faults[str(spec.path)] = f"{spec.path} was refused. {error}"
    is_generated = api.access.is_own and api.access.login == stored_login()
    file = str(password_file()) if is_generated else None
    unusable = _make_unusable(api, faults, deployments)
    return Registration(api.ui_url, api.url, file, deployments, faults, unusable)


def _register(api: Api, spec: DeploymentSpec, on_pool: dict[str, Any] | None) -> Deployed:
    fixed = {"config_text": spec.text, "config_folder": str(spec.path.parent)}
    schedule = spec.schedule
    before = _deployment_named(api, spec.flow.name, spec.name)
    form = _form(spec, fixed)
    defaults = {k: v for k, v in before.get("parameters", {}).items() if k in form["properties"]}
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
        "tags": sorted({names.TAG, *before.get("tags", ())}),
        "labels": before.get("labels", {}) | labels,
        "entrypoint": f"{spec.flow.fn.__module__}.{spec.flow.fn.__name__}",
        "pull_steps": [],
        "parameters": defaults | fixed,
        "parameter_openapi_schema": form,
        "enforce_parameter_schema": True,
        "concurrency_limit": 1,
        "schedules": _schedules(before, own_schedule),
        **(on_pool or {"job_variables": {}}),
    }
    made = api.post("/deployments/", body)
    if made["work_pool_name"] and not on_pool:
        leave = {"work_pool_name": None, "work_queue_name": None}
        api.request("PATCH", f"/deployments/{made['id']}", leave)
    if spec.flow.name == names.RELEASE_FLOW:
        automations.run_on_saved_checkpoint(api, spec.name, made["id"])
    return Deployed(
        id=made["id"],
        flow=spec.flow.name,
        name=spec.name,
        config=str(spec.path),
        schedule=", ".join(_in_words(each["schedule"]) for each in made["schedules"]) or None,
        paused=made["paused"] or any(not each["active"] for each in made["schedules"]),
    )


def _deployment_named(api: Api, flow: str, name: str) -> dict[str, Any]:
    try:
        return api.get(f"/deployments/name/{flow}/{name}")
    except NotFound:
        return {}


def _schedules(before: dict[str, Any], own: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Those on the server, as people have left them, unless the recipe's own has changed."""
    kept = ("slug", "schedule", "active", "parameters")
    found = [{key: each[key] for key in kept} for each in before.get("schedules", ())]
    if before.get("labels", {}).get(_SCHEDULE_LABEL) == json.dumps(own):
        return found
    others = [each for each in found if each["slug"] != _OWN_SLUG]
    # A pause or a Dry run that was set on it holds under its new times too.
    old = next((each for each in found if each not in others), {"slug": _OWN_SLUG})
    return [old | {"schedule": own}, *others] if own else others


def _in_words(schedule: dict[str, Any]) -> str:
    if "interval" in schedule:
        return f"every {schedule['interval']:g} s"
    return f"{schedule.get('cron') or schedule.get('rrule')} {schedule.get('timezone') or 'UTC'}"


def _make_unusable(api: Api, faults: dict[str, str], served: list[Deployed]) -> list[Deployed]:
    """Makes the runs of broken configs' deployments fail and say why. Returns those deployments."""
    unusable, in_use = [], {each.id for each in served}
    for path, fault in faults.items():
        ours = {"deployments": {"tags": {"all_": [names.TAG]}}}
        for each in api.post("/deployments/filter", ours):
            if each["id"] not in in_use and _is_made_from(each, path):
                parameters = each["parameters"] | {"config_text": json.dumps({UNUSABLE: fault})}
                api.request("PATCH", f"/deployments/{each['id']}", {"parameters": parameters})
                flow = api.get(f"/flows/{each['flow_id']}")["name"]
                unusable.append(
                    Deployed(each["id"], flow, each["name"], path, None, each["paused"])
                )
    return unusable


def _is_made_from(deployment: dict[str, Any], config: str) -> bool:
    """Tells whether a deployment on the server was registered from the config at that path."""
    if _CONFIG_LABEL in deployment["labels"]:
        return deployment["labels"][_CONFIG_LABEL] == config
    # Version 0.2.0 stored the path only as a line of the description. Such a deployment gets
    # its label when its config is next registered.
    return code(config) in (deployment["description"] or "").splitlines()


def _form(spec: DeploymentSpec, fixed: dict[str, str]) -> dict[str, Any]:
    """The flow's parameters, less those that the deployment fixes."""
    schema = copy.deepcopy(spec.flow.parameters.model_dump_for_openapi())
    schema["properties"] = {k: v for k, v in schema["properties"].items() if k not in fixed}
    schema["required"] = [name for name in schema.get("required", []) if name not in fixed]
    # Prefect replaces each title with the parameter's name.
    for name, hint in typing.get_type_hints(spec.flow.fn, include_extras=True).items():
        if name in schema["properties"] and (title := FieldInfo.from_annotation(hint).title):
            schema["properties"][name]["title"] = title
    return schema


def _read_pool(api: Api, name: str) -> dict[str, Any]:
    pools = {pool["name"]: pool for pool in api.post("/work_pools/filter", {})}
    if name not in pools:
        raise InputError(
            f"The server at {api.url} has no work pool named {name!r}.\n"
            "Make one with `prefect work-pool create`"
            + (f", or use one of:{listed(pools)}" if pools else ".")
        )
    return pools[name]
