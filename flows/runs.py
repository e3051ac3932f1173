"""What every weightship flow does around its work: its config, its logs and its end."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prefect import get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed

from weightship.client import names
from weightship.errors import Error, Held, InputError
from weightship.flows.run_log import logs_to_run
from weightship.flows.stopping import stoppable
from weightship.recipe.yaml_text import parse_yaml
from weightship.reports.runs import failure_as_markdown

# The one key of what a deployment holds in place of a config that has become invalid.
UNUSABLE = "unusable"
DEFAULT_RECIPE_NAME = "release"  # For a recipe with no name of its own and no deployment.
_RECIPE_LABEL = "weightship.recipe"

_log = logging.getLogger(__name__)


def this_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run, "only a flow has a run"
    return context.flow_run


def deployment_of(run: FlowRun) -> DeploymentResponse | None:
    if run.deployment_id is None:
        return None
    with get_client(sync_client=True) as client:
        return client.read_deployment(run.deployment_id)


def fixed_config(config_text: str, config_folder: str) -> tuple[Any, Path, str]:
    """A config as it is written, the folder at which its paths start, and a label for messages.

    A deployment's own values outrank the run's. Whoever starts a run can send any parameter,
    and even switch validation off, but must not choose where files are written.
    """
    label = "The config"
    if deployment := deployment_of(this_run()):
        sent = (config_text, config_folder)
        config_text = deployment.parameters.get("config_text", "")
        config_folder = deployment.parameters.get("config_folder", "")
        label = f"The config of {deployment.name}"
        if sent != (config_text, config_folder):
            _log.info("Using the deployment's config, which differs from this run's parameters")
    if not Path(config_folder).is_absolute():
        raise InputError(
            f"config_folder is {config_folder!r}.\n"
            "Set it, in the deployment, to the absolute path at which relative paths start."
        )
    written = parse_yaml(config_text, label)
    if isinstance(written, dict) and list(written) == [UNUSABLE]:
        raise InputError(f"{written[UNUSABLE]}\nMend it, and serve or deploy the folder again.")
    return written, Path(config_folder), label


@contextlib.contextmanager
def flow_body() -> Iterator[None]:
    """Within this block a signal stops the run unless it is too late, and progress is logged."""
    with stoppable(this_run().id), logs_to_run(this_run().id):
        yield


def completed(name: str, lines: Iterable[str], data: Any = None) -> State[Any]:
    """A kind of Completed, whose message also ends the log."""
    message = "\n".join(filter(None, lines))
    get_run_logger().info("%s", message)
    return Completed(name=name, message=message, data=data)


def failed(error: Error, title: str, subject: str, *further: str) -> State[Any]:
    """The state for a flow to return. Raising would wrap the message and log a traceback."""
    is_held = isinstance(error, Held)  # The gate has done its work.
    get_run_logger().log(logging.WARNING if is_held else logging.ERROR, "%s", error)
    attach_report(failure_as_markdown(error, subject, further), title, subject)
    if is_held:
        return Completed(name=names.HELD, message=str(error))
    label_run({names.EXIT_STATUS_LABEL: error.exit_status})
    return Failed(message=str(error), data=error)


def attach_report(markdown: str, title: str, subject: str) -> None:
    """The UI lists the reports with one title and subject as versions of one artifact."""
    key = re.sub(r"[^a-z0-9]+", "-", f"{title}-{subject}".lower()).strip("-")
    create_markdown_artifact(markdown, key=key, description=f"{title} report")


def label_run(labels: dict[str, Any]) -> None:
    """Leaves a deployed run's result where `weightship trigger --wait` looks for it."""
    if this_run().deployment_id:
        with get_client(sync_client=True) as client:
            client.update_flow_run_labels(this_run().id, labels)


def record_recipe(name: str) -> None:
    """Labels this run with the name of its recipe, for `recipe_of`."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(this_run().id, {_RECIPE_LABEL: name})


def recipe_of(run: FlowRun) -> str:
    """Returns the name of a release run's recipe, even if the run ended before it read that."""
    if deployment := deployment_of(run):
        return deployment.name
    with get_client(sync_client=True) as client:  # `run` has only the labels that it began with.
        return str(client.read_flow_run(run.id).labels.get(_RECIPE_LABEL, DEFAULT_RECIPE_NAME))


def name_run(name: str) -> None:
    """Renames this run, unless a calling flow has chosen its name with `flow_run_name`.

    A name from the UI's form is replaced. The form always sends one, made up or typed, and
    nothing tells the two apart.
    """
    context = FlowRunContext.get()
    if not (context and context.flow and context.flow.flow_run_name):
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(this_run().id, name)


def own_name(prefix: str = "") -> str:
    """That of this run's deployment, less `prefix`. Empty where there is none."""
    deployment = deployment_of(this_run())
    return deployment.name.removeprefix(prefix) if deployment else ""
