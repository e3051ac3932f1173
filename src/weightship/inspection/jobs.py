"""The three jobs from end to end: open, measure, write `out` and `plot`, lay out a report."""

import contextlib
import functools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from weightship.checkpoints.selection import open_beside_base
from weightship.errors import InputError
from weightship.inspection import comparison, gguf_listing, listing
from weightship.inspection.model_reports import (
    comparison_sections,
    listing_sections,
    release_section,
)
from weightship.inspection.opening import open_pair
from weightship.inspection.release_differences import release_differences, release_sections
from weightship.release.manifest import read_manifest
from weightship.reports.dataset import dataset_sections
from weightship.reports.output_files import table_rows
from weightship.reports.sections import Findings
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
) -> Findings:
    manifest = None
    if file := gguf_listing.gguf_at(model):
        inputs, list_it = [file], functools.partial(gguf_listing.list_gguf, file)
    else:
        checkpoint = open_beside_base(model, state_key, base)
        inputs = [*checkpoint.weights.files, *checkpoint.files.values()]
        list_it = functools.partial(listing.list_checkpoint, checkpoint)
        if record := checkpoint.location.folder.find(MANIFEST):
            with contextlib.suppress(InputError):  # Another program's file of that name.
                manifest = read_manifest(record.open())
    columns = listing.COLUMNS | (listing.VALUE_COLUMNS if values else {})
    with table_rows(out, columns, inputs) as add:
        found = list_it(values=values)
        for row in found["tensors"]:
            add(row)
    failure = f"The index and the files of {found['model']} disagree." if found["faults"] else None
    sections = tuple(listing_sections(found, fold=fold))
    if manifest:
        found["release"] = manifest.model_dump(mode="json", include={"id", "name", "checks"})
        found["release"]["checkpoint"] = manifest.origin.location
        sections += (release_section(manifest),)
    return Findings(found, sections, failure)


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
) -> Findings:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}; it should be a number from 0 up.")
    values = values or tolerance is not None or bool(plot)
    pair = open_pair(a, b, state_key_a, state_key_b)
    inputs = [file for side in pair for file in (*side.weights.files, *side.files.values())]
    columns = comparison.COLUMNS | (comparison.VALUE_COLUMNS if values else {})
    with _picture(plot, inputs) as figure, table_rows(out, columns, inputs) as add:
        found = comparison.compare_checkpoints(*pair, values=values, tolerance=tolerance)
        for row in found["tensors"]:
            add(row)
        if figure:
            from weightship.inspection.plots import draw_changes

            draw_changes(figure, found)
    kinds = ", ".join(found["differences"])
    failure = f"{found['a']} and {found['b']} differ in: {kinds}." if kinds else None
    *sections, result = comparison_sections(found, fold=fold)
    if releases := release_differences(*pair):
        found["releases"] = releases
        sections += release_sections(releases)
    return Findings(found, (*sections, result), failure)


def stats(
    dataset: str,
    tokenizer: str,
    *,
    max_length: int | None = None,
    chat_template: bool = True,
    out: str | None = None,
    plot: str | None = None,
    may_quote: bool = True,
) -> Findings:
    """Measures a dataset. `may_quote` lets findings and errors show the dataset's text."""
    from weightship.datasets import statistics
    from weightship.datasets.conversations import read_conversations
    from weightship.datasets.opening import open_dataset
    from weightship.datasets.quoting import quoting
    from weightship.datasets.tokenizer import open_tokenizer

    with quoting(may_quote):
        file = open_dataset(dataset)
        read_conversations(file)  # Refuses what is no dataset before a tokenizer is fetched.
        with _picture(plot, [file]) as figure, table_rows(out, statistics.COLUMNS, [file]) as add:
            found = statistics.measure(
                file,
                open_tokenizer(tokenizer),
                max_length=max_length,
                chat_template=chat_template,
                add_row=add,
            )
            if figure:
                from weightship.inspection.plots import draw_histogram

                draw_histogram(figure, found)
        return Findings(found, tuple(dataset_sections(found)))


def _picture(target: str | None, inputs: Iterable[File]) -> AbstractContextManager[Any]:
    if not target:
        return nullcontext()
    from weightship.inspection.plots import picture

    return picture(target, inputs)
