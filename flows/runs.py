"""What every weightship flow does with its own run: its config, name, log, report and final state.

The run's page shows weightship's progress as its log, and Prefect's own lines only where they add
to that. The filters for those lines are at the end of this module.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed, Failed

from weightship.client import names
from weightship.errors import Error, Held, InputError
from weightship.flows.stopping import stoppable
from weightship.recipe.yaml_text import parse_yaml
from weightship.reports.runs import failure_as_markdown

# The one key of what a deployment holds in place of a config that has become invalid.
UNUSABLE = "unusable"
DEFAULT_RECIPE_NAME = "release"  # For a recipe with no name of its own and no deployment.
_RECIPE_LABEL = "weightship.recipe"

_FINISHED = re.compile(r"(Finished in state \w+)\(.*", re.DOTALL)
_ROUTINE = ("Beginning flow run", "Running hook", "Hook 'announce_failure' finished")
_STOPPED = re.compile(r"Crash detected! Execution was (aborted|cancelled) by ")

_log = logging.getLogger(__name__)


def this_run() -> FlowRun:
    """Returns the flow run that is in progress. Only code inside a flow may call it."""
    context = FlowRunContext.get()
    assert context and context.flow_run, "only a flow has a run"
    return context.flow_run


def deployment_of(run: FlowRun) -> DeploymentResponse | None:
    """Reads a run's deployment from the server, or returns None if the run has none."""
    if run.deployment_id is None:
        return None
    with get_client(sync_client=True) as client:
        return client.read_deployment(run.deployment_id)


def read_config(config_text: str, config_folder: str) -> tuple[Any, Path, str]:
    """Returns this run's parsed config, the folder where its paths start, and a label for errors.

    If the run has a deployment, the values stored there are used in place of `config_text` and
    `config_folder`. Whoever starts a run can send any parameter, and even switch validation off,
    but must not choose where files are written.

    Raises:
        InputError: The folder is not absolute, the text is not YAML, or the deployment was marked
            as unusable because its file is broken.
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
    """Wraps a flow's work, to handle a cancel and to send weightship's log to the run's page.

    A cancel stops the work, unless a release is already going live.
    """
    with stoppable(this_run().id), _logs_to_run(this_run().id):
        yield


def completed(name: str, lines: Iterable[str], data: Any = None) -> State[Any]:
    """Logs the lines that are not empty, and returns a Completed state with them as its message.

    `name` is the state's name, such as UpToDate, and `data` is what a parent flow receives.
    """
    message = "\n".join(filter(None, lines))
    get_run_logger().info("%s", message)
    return Completed(name=name, message=message, data=data)


def failed(error: Error, title: str, subject: str, *extra_markdown: str) -> State[Any]:
    """Logs and reports an expected error, and returns the state for the flow to end in.

    The flow returns this state, because raising would wrap the message and log a traceback. It is
    Failed, except for a Held error, which means that a release was rightly held back, so the run
    completes.

    Args:
        error: What went wrong.
        title: The report's title, such as "Release".
        subject: The name of the recipe or config that the report is about.
        extra_markdown: Further parts of the report.
    """
    is_held = isinstance(error, Held)
    get_run_logger().log(logging.WARNING if is_held else logging.ERROR, "%s", error)
    attach_report(failure_as_markdown(error, subject, extra_markdown), title, subject)
    if is_held:
        return Completed(name=names.HELD, message=str(error))
    label_run({names.EXIT_STATUS_LABEL: error.exit_status})
    return Failed(message=str(error), data=error)


def attach_report(markdown: str, title: str, subject: str) -> None:
    """Attaches a Markdown report to this run, as an artifact.

    The UI lists the reports with one title and subject as versions of one artifact.
    """
    key = re.sub(r"[^a-z0-9]+", "-", f"{title}-{subject}".lower()).strip("-")
    create_markdown_artifact(markdown, key=key, description=f"{title} report")


def label_run(labels: dict[str, Any]) -> None:
    """Adds Prefect labels to this run, for `weightship trigger --wait` to read.

    It does nothing if the run has no deployment.
    """
    if this_run().deployment_id:
        with get_client(sync_client=True) as client:
            client.update_flow_run_labels(this_run().id, labels)


def record_recipe(name: str) -> None:
    """Stores the recipe's `name` in a label of this run, so that a failure's event can name it."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(this_run().id, {_RECIPE_LABEL: name})


def recipe_of(run: FlowRun) -> str:
    """Returns the name of a release run's recipe, even if the run ended before reading it.

    That is its deployment's name, or else the label that `record_recipe` set, or else "release".
    """
    if deployment := deployment_of(run):
        return deployment.name
    with get_client(sync_client=True) as client:  # `run` has only the labels that it began with.
        return str(client.read_flow_run(run.id).labels.get(_RECIPE_LABEL, DEFAULT_RECIPE_NAME))


def name_run(name: str) -> None:
    """Renames the current Prefect flow run, unless its flow has a `flow_run_name`.

    A name from the UI's form is replaced. The form always sends one, made up or typed, and
    nothing tells the two apart.
    """
    context = FlowRunContext.get()
    if not (context and context.flow and context.flow.flow_run_name):
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(this_run().id, name)


def deployment_name(prefix: str = "") -> str:
    """Returns the name of this run's deployment without `prefix`, or "" if the run has none."""
    deployment = deployment_of(this_run())
    return deployment.name.removeprefix(prefix) if deployment else ""


@contextlib.contextmanager
def _logs_to_run(run_id: UUID) -> Iterator[None]:
    """Sends weightship's log lines to the run's page within this block, from whichever thread.

    It also drops Prefect's routine lines about the run's tasks, and names the task in the others.
    """

    def add_run_ids(record: logging.LogRecord) -> bool:
        task = TaskRunContext.get()
        record.flow_run_id, record.task_run_id = run_id, task and task.task_run.id
        return True

    def filter_task_line(record: logging.LogRecord) -> bool:
        if str(getattr(record, "flow_run_id", "")) != str(run_id):
            return True
        # The graph shows each task's state, and the flow logs an error once, in its own words.
        message = record.getMessage()
        if _FINISHED.match(message) or _STOPPED.match(message) or _has_expected_error(record):
            return False
        # The run's page does not say which task a line such as a retry's is from.
        record.msg, record.args = f"{getattr(record, 'task_run_name', '')}: {message}", None
        return True

    handler = APILogHandler()
    handler.addFilter(add_run_ids)
    ours, tasks = logging.getLogger("weightship"), logging.getLogger("prefect.task_runs")
    level = ours.level
    ours.setLevel(min(ours.getEffectiveLevel(), logging.INFO))
    ours.addHandler(handler)
    tasks.addFilter(filter_task_line)
    try:
        yield
    finally:
        tasks.removeFilter(filter_task_line)
        ours.removeHandler(handler)
        ours.setLevel(level)


def _filter_flow_line(record: logging.LogRecord) -> bool:
    """Rewords one of Prefect's log lines about a flow run, and tells whether to keep the line.

    "Finished in state X(...)" loses the quoted message, whose line breaks Prefect escapes. A stop
    from outside is no longer called a crash. Routine lines, such as "Beginning flow run", and the
    tracebacks of expected errors are dropped.
    """
    message = record.getMessage()
    if finished := _FINISHED.match(message):
        record.msg, record.args = finished[1], None
    elif _STOPPED.match(message):
        record.msg, record.args = "Stopped from outside, before anything was published.", None
    return not (_has_expected_error(record) or message.startswith(_ROUTINE))


def _has_expected_error(record: logging.LogRecord) -> bool:
    """Tells whether a log record carries a weightship.Error, which the flow reports by itself."""
    return bool(record.exc_info) and isinstance(record.exc_info and record.exc_info[1], Error)


# A process that was started for one run logs its first and last lines outside the flow, so this
# filter is added on import.
if os.environ.get("PREFECT__FLOW_RUN_ID"):
    logging.getLogger("prefect.flow_runs").addFilter(_filter_flow_line)
