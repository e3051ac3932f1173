"""Runs `inspect`, `diff` and `stats` from end to end, and reads the configs of their flows.

Each job opens its inputs, measures them, writes the files `out` and `plot`, and returns a `Report`.
Its arguments are the options of its command.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pydantic import Field

from weightship.checkpoints.checkpoint import open_with_base_names
from weightship.errors import InputError
from weightship.inspection import checkpoint_diff, tensor_listing
from weightship.inspection.checkpoint_diff import open_pair
from weightship.inspection.model_reports import (
    comparison_sections,
    listing_sections,
    release_diff_sections,
    release_section,
)
from weightship.inspection.release_records import diff_releases
from weightship.recipe.fields import ModelText, PathText, Settings
from weightship.recipe.loading import validate
from weightship.release.manifest import read_manifest
from weightship.reports.dataset import dataset_sections
from weightship.reports.output_files import open_table
from weightship.reports.sections import Report
from weightship.storage.files import File
from weightship.storage.release_files import MANIFEST


def inspect(
    model: str,
    *,
    base: str | None = None,
    state_key: str | None = None,
    values: bool = False,
    out: str | None = None,
    fold: bool = True,
) -> Report:
    """Lists the tensors of a checkpoint, a release or a GGUF file, and says what model it is.

    The report has a `failure` if the checkpoint's index and its files disagree.

    Args:
        base: The original model, which gives the tensors of an HCT folder their names.
        state_key: The key that holds the weights, in a file that holds more than weights.
        values: Reads every tensor, for the statistics of its elements.
        out: A Parquet, CSV or TSV file to write, with a row for each tensor.
        fold: Shows tensors that differ only in their layer or expert number as one row.
    """
    manifest = None
    if file := tensor_listing.open_if_gguf(model):
        inputs, list_tensors = [file], functools.partial(tensor_listing.list_gguf, file)
    else:
        checkpoint = open_with_base_names(model, state_key, base)
        inputs = [*checkpoint.weights.files, *checkpoint.files.values()]
        list_tensors = functools.partial(tensor_listing.list_checkpoint, checkpoint)
        if record := checkpoint.location.folder.find(MANIFEST):
            with contextlib.suppress(InputError):  # Another program's file of that name.
                manifest = read_manifest(record.open())
    columns = tensor_listing.COLUMNS | (tensor_listing.VALUE_COLUMNS if values else {})
    with open_table(out, columns, inputs) as add:
        found = list_tensors(values=values)
        for row in found["tensors"]:
            add(row)
    failure = f"The index and the files of {found['model']} disagree." if found["faults"] else None
    sections = tuple(listing_sections(found, fold=fold))
    if manifest:
        found["release"] = manifest.model_dump(mode="json", include={"id", "name", "checks"})
        found["release"]["checkpoint"] = manifest.origin.location
        sections += (release_section(manifest),)
    return Report(found, sections, failure)


def diff(
    a: str,
    b: str,
    *,
    state_key_a: str | None = None,
    state_key_b: str | None = None,
    values: bool = False,
    tolerance: float | None = None,
    out: str | None = None,
    plot: str | None = None,
    fold: bool = True,
) -> Report:
    """Compares two checkpoints or releases. The report has a `failure` if they differ.

    Args:
        state_key_a: The key that holds the weights in `a`, if that file holds more than weights.
        state_key_b: The same for `b`.
        values: Measures how far each tensor is from its counterpart. `tolerance` and `plot` imply
            it.
        tolerance: The largest error of an element that counts as no difference.
        out: A Parquet, CSV or TSV file to write, with a row for each tensor.
        plot: A picture to write, of the change in each layer and module.
        fold: Shows tensors that differ only in their layer or expert number as one row, and only
            the worst errors.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}; it should be a number from 0 up.")
    values = values or tolerance is not None or bool(plot)
    pair = open_pair(a, b, state_key_a, state_key_b)
    inputs = [file for side in pair for file in (*side.weights.files, *side.files.values())]
    columns = checkpoint_diff.COLUMNS | (checkpoint_diff.VALUE_COLUMNS if values else {})
    with _optional_figure(plot, inputs) as figure, open_table(out, columns, inputs) as add:
        found = checkpoint_diff.compare_checkpoints(*pair, values=values, tolerance=tolerance)
        for row in found["tensors"]:
            add(row)
        if figure:
            from weightship.inspection.plots import draw_changes

            draw_changes(figure, found)
    kinds = ", ".join(found["differences"])
    failure = f"{found['a']} and {found['b']} differ in: {kinds}." if kinds else None
    *sections, result = comparison_sections(found, fold=fold)
    if releases := diff_releases(*pair):
        found["releases"] = releases
        sections += release_diff_sections(releases)
    return Report(found, (*sections, result), failure)


def stats(
    dataset: str,
    tokenizer: str,
    *,
    max_length: int | None = None,
    chat_template: bool = True,
    columns: Mapping[str, str] | None = None,
    out: str | None = None,
    plot: str | None = None,
    may_quote: bool = True,
) -> Report:
    """Measures the lengths of a dataset's sequences in tokens, and reports its bad records.

    Args:
        max_length: The length at which to count what a trainer would cut off.
        chat_template: Also measures each chat under the tokenizer's template.
        columns: The dataset's own names for columns, by their usual ones, as in `evaluate.columns`.
        out: A Parquet, CSV or TSV file to write, with a row for each sequence.
        plot: A picture to write, of the histogram of lengths.
        may_quote: Lets the report and errors show the dataset's text.
    """
    from weightship.datasets import statistics
    from weightship.datasets.opening import open_dataset
    from weightship.datasets.quoting import allow_quoting
    from weightship.datasets.tokenizer import open_tokenizer
    from weightship.model_tasks.reading import check_columns_exist, check_renames, read_dataset

    check_renames(renames := columns or {}, "columns")
    with allow_quoting(may_quote):
        file = open_dataset(dataset)
        if renames:
            check_columns_exist(file, renames)
        # This refuses what is no dataset, before a tokenizer is fetched.
        records = read_dataset(file, renames)
        with (
            _optional_figure(plot, [file]) as figure,
            open_table(out, statistics.COLUMNS, [file]) as add,
        ):
            found = statistics.measure(
                file,
                records,
                open_tokenizer(tokenizer),
                max_length=max_length,
                chat_template=chat_template,
                add_row=add,
            )
            if figure:
                from weightship.inspection.plots import draw_histogram

                draw_histogram(figure, found)
        return Report(found, tuple(dataset_sections(found)))


def _optional_figure(target: str | None, inputs: Iterable[File]) -> AbstractContextManager[Any]:
    """Returns a context manager that yields a matplotlib figure, and then saves it to `target`.

    With no `target`, it yields None and matplotlib is not imported. `inputs` are files that must
    not be overwritten.
    """
    if not target:
        return nullcontext()
    from weightship.inspection.plots import saving_figure

    return saving_figure(target, inputs)


class InspectConfig(Settings):
    """The YAML config of the inspect flow. Its keys are the options of `weightship inspect`."""

    model: ModelText
    base: ModelText | None = None
    state_key: str | None = None
    values: bool = False
    out: PathText | None = None


class DiffConfig(Settings):
    """The YAML config of the diff flow. Its keys are the options of `weightship diff`."""

    a: ModelText
    b: ModelText
    state_key_a: str | None = None
    state_key_b: str | None = None
    values: bool = False
    tolerance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    out: PathText | None = None
    plot: PathText | None = None


class StatsConfig(Settings):
    """The YAML config of the stats flow. Its keys are the options of `weightship stats`."""

    dataset: PathText
    tokenizer: ModelText
    max_length: int | None = Field(default=None, ge=1)
    chat_template: bool = True
    columns: dict[str, str] = Field(default_factory=dict)
    out: PathText | None = None
    plot: PathText | None = None


_CONFIGS: dict[str, type[Settings]] = {
    "inspect": InspectConfig,
    "diff": DiffConfig,
    "stats": StatsConfig,
}


def read_options(written: Any, folder: Path, label: str) -> dict[str, Any]:
    """Validates the config of an inspect, diff or stats flow, and returns the job's arguments.

    The config's `flow` key says which of the three it is for.

    Args:
        written: The config's parsed YAML.
        folder: The folder that the config's relative paths start from.
        label: Names the config in the InputError that is raised if it is not valid.
    """
    flow = written.get("flow") if isinstance(written, Mapping) else None
    if not isinstance(flow, str) or flow not in _CONFIGS:
        raise InputError(
            f"{label} is not valid:\n  flow: should be one of {', '.join(_CONFIGS)}; "
            "a release's recipe has no such key"
        )
    options = {key: value for key, value in written.items() if key != "flow"}
    arguments = validate(_CONFIGS[flow], options, folder, label).model_dump()
    # No dataset text is quoted: the Prefect server keeps a flow's report and errors, for everyone
    # who can open it.
    return arguments | ({"may_quote": False} if flow == "stats" else {})
