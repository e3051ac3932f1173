"""The inspect, diff and stats flows: each command's job, with a form and a report.

Users' deployments store the path of this module and the name of each flow as their entry
point, so neither may change.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from prefect import Flow, flow
from prefect.client.schemas.objects import State
from pydantic import Field

from weightship.errors import CheckFailed, Error, InputError
from weightship.flows import form, runs
from weightship.inspection import jobs
from weightship.inspection.jobs import read_options
from weightship.markdown import code, document, text
from weightship.reports.sections import Report, as_markdown

AS_IN_THE_CONFIG: Final = "as in the config"
_WHERE = "A path on the worker, a Hub id or a URL."


def _field(title: str, description: str) -> Any:
    """Returns a field of Prefect's run form. "Empty: as in the config." ends its description."""
    return Field(title=title, description=f"{description} Empty: {AS_IN_THE_CONFIG}.")


Values = Annotated[
    Literal["as in the config", "yes", "no"],
    Field(title="Read values", description="Adds figures of each tensor's elements."),
]


@flow(name="inspect", persist_result=False)
def inspect(
    config_text: form.ConfigText,
    config_folder: form.ConfigFolder,
    model: Annotated[str, _field("Model", _WHERE)] = "",
    values: Values = AS_IN_THE_CONFIG,
) -> State[Any]:
    """Lists a checkpoint's tensors, and says what it is."""
    return _run_job(jobs.inspect, config_text, config_folder, model=model, values=values)


@flow(name="diff", persist_result=False)
def diff(
    config_text: form.ConfigText,
    config_folder: form.ConfigFolder,
    a: Annotated[str, _field("Model A", f"The reference. {_WHERE}")] = "",
    b: Annotated[str, _field("Model B", _WHERE)] = "",
    values: Values = AS_IN_THE_CONFIG,
    tolerance: Annotated[
        str, _field("Tolerance", "The largest error to accept; any other difference fails the run.")
    ] = "",
) -> State[Any]:
    """Compares two checkpoints: tensors, config, vocabulary and other files."""
    return _run_job(
        jobs.diff, config_text, config_folder, a=a, b=b, values=values, tolerance=tolerance
    )


@flow(name="stats", persist_result=False)
def stats(
    config_text: form.ConfigText,
    config_folder: form.ConfigFolder,
    dataset: Annotated[str, _field("Dataset", "A file of records, or a saved dataset.")] = "",
    tokenizer: Annotated[str, _field("Tokenizer", f"The model that has it. {_WHERE}")] = "",
    max_length: Annotated[str, _field("Longest sequence", "Shows the share cut off at it.")] = "",
) -> State[Any]:
    """Measures a chat dataset in a model's tokens."""
    fields = {"dataset": dataset, "tokenizer": tokenizer, "max_length": max_length}
    return _run_job(jobs.stats, config_text, config_folder, **fields)


FLOWS: dict[str, Flow[..., Any]] = {"inspect": inspect, "diff": diff, "stats": stats}


def check_config(written: Any, folder: Path, label: str) -> None:
    """Raises InputError unless `written`, parsed YAML, is a valid inspect, diff or stats config.

    Its relative paths start at `folder`, and `label` names it in the error.
    """
    read_options(written, folder, label)


def _run_job(
    job: Callable[..., Report], config_text: str, config_folder: str, **fields: str
) -> State[Any]:
    """Runs `inspect`, `diff` or `stats` in a flow, attaches its report, and returns the state.

    The job's options are the deployment's config, overridden by those of the run form's `fields`
    that are filled in. The run fails if the report has a `failure`, such as a missing shard. A diff
    with no tolerance is the exception: if the models differ, it completes in the state Different.
    """
    kind = job.__name__
    filled = {
        key: form.escape_variables(typed.strip())
        for key, typed in fields.items()
        if typed.strip() not in ("", AS_IN_THE_CONFIG)
    }
    name = runs.deployment_name() or kind
    with runs.flow_body():
        runs.name_run(name)
        try:
            written, folder, label = runs.read_config(config_text, config_folder)
            if not isinstance(written, Mapping) or written.get("flow") != kind:
                raise InputError(f"{label} must say `flow: {kind}`.")
            options = form.read_with_fields(
                lambda given: read_options({**written, **given}, folder, label), filled, label
            )
            subjects = [options[key] for key in ("model", "a", "b", "dataset") if key in options]
            runs.name_run(f"{name}: {' and '.join(Path(each).name for each in subjects)}")
            found = job(**options)
        except Error as error:
            return runs.failed(error, kind, name)
    # Two models are expected to differ, unless a tolerance makes the run a check.
    is_expected = job is jobs.diff and options["tolerance"] is None
    files = [options[key] for key in ("out", "plot") if options.get(key)]
    wrote = [f"Wrote {code(file)}." for file in files]
    report = document(*wrote, as_markdown(found.sections))
    if found.failure and not is_expected:
        return runs.failed(CheckFailed(found.failure), kind, name, report)
    runs.attach_report(
        document(f"**{text(found.failure)}**" if found.failure else "", report), kind, name
    )
    lines = [
        found.failure or "",
        *(f"Wrote {file}" for file in files),
        "The report is under Artifacts.",
    ]
    return runs.completed("Different" if found.failure else "Completed", lines)
