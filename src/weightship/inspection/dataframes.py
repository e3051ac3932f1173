"""`diff` and `stats` for Python callers. Each gives the rows of its `--out` as a pandas table."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from weightship.inspection import jobs
from weightship.reports.sections import Report

Location = str | Path


def diff(
    a: Location,
    b: Location,
    *,
    values: bool = False,
    tolerance: float | None = None,
    state_key_a: str | None = None,
    state_key_b: str | None = None,
) -> pd.DataFrame:
    """Compares two checkpoints, and returns a table with one row for each tensor.

    The arguments are those of `weightship diff`. The table's `attrs` has the rest of what `--json`
    prints.
    """
    keys = {"state_key_a": state_key_a, "state_key_b": state_key_b}
    return _run_as_dataframe(jobs.diff, a, b, values=values, tolerance=tolerance, **keys)


def stats(
    dataset: Location,
    tokenizer: Location,
    *,
    max_length: int | None = None,
    chat_template: bool = True,
    columns: dict[str, str] | None = None,
) -> pd.DataFrame:
    """Measures a dataset in tokens, and returns a table with one row for each sequence.

    The arguments are those of `weightship stats`. The table's `attrs` has the totals that `--json`
    prints.
    """
    options = {"max_length": max_length, "chat_template": chat_template, "columns": columns}
    return _run_as_dataframe(jobs.stats, dataset, tokenizer, **options)


def _run_as_dataframe(
    job: Callable[..., Report], *locations: Location, **options: Any
) -> pd.DataFrame:
    """Runs `job`, which is `diff` or `stats`, and returns the table that its `--out` would write.

    The table's `attrs` has the rest of what the job's `--json` prints.
    """
    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        rows = Path(folder, "rows.parquet")
        found = job(*map(str, locations), out=str(rows), **options)
        table = pd.read_parquet(rows)
    table.attrs = {key: value for key, value in found.data.items() if key != "tensors"}
    return table
