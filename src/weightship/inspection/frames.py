"""`diff` and `stats` as functions. Each gives the rows of its `--out` as a pandas table."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from weightship.inspection import jobs
from weightship.reports.sections import Findings

Place = str | Path


def diff(
    a: Place,
    b: Place,
    *,
    values: bool = False,
    tolerance: float | None = None,
    state_key_a: str | None = None,
    state_key_b: str | None = None,
) -> pd.DataFrame:
    """One row for each tensor. `attrs` has the rest of `weightship diff --json`."""
    keys = {"state_key_a": state_key_a, "state_key_b": state_key_b}
    return _table(jobs.diff, a, b, values=values, tolerance=tolerance, **keys)


def stats(
    dataset: Place, tokenizer: Place, *, max_length: int | None = None, chat_template: bool = True
) -> pd.DataFrame:
    """One row for each sequence. `attrs` has the totals of `weightship stats --json`."""
    return _table(
        jobs.stats, dataset, tokenizer, max_length=max_length, chat_template=chat_template
    )


def _table(job: Callable[..., Findings], *places: Place, **options: Any) -> pd.DataFrame:
    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        rows = Path(folder, "rows.parquet")
        found = job(*map(str, places), out=str(rows), **options)
        table = pd.read_parquet(rows)
    table.attrs = {key: value for key, value in found.data.items() if key != "tensors"}
    return table
