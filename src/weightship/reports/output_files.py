"""Writes the files that a command's options name: whole or not at all, and never over an input."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from weightship.errors import InputError
from weightship.redaction import redacted
from weightship.references import absolute
from weightship.storage.disk_writes import draft_of
from weightship.storage.files import File
from weightship.storage.paths import local_path

_ROWS_PER_GROUP = 10_000
_SEPARATORS = {".csv": ",", ".tsv": "\t"}

_AddRow = Callable[[dict[str, Any]], object]


@contextmanager
def open_output(target: str, inputs: Iterable[File]) -> Iterator[IO[bytes]]:
    """Yields a stream whose content replaces the local file `target` when the block ends.

    A temporary file is opened at once, so that a bad path fails before the work is done. Raises
    InputError if `target` is remote, is no regular file, is one of `inputs`, or cannot be written.
    """
    target = absolute(target, Path.cwd())
    if (path := local_path(target)) is None:
        raise InputError(f"Cannot write {target}: name a local file.")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file.")
        if os.path.realpath(path) in {os.path.realpath(file.label) for file in inputs}:
            raise InputError(f"{path} is one of the inputs. Name another file to write.")
        with draft_of(path) as draft, draft.open("xb") as stream:
            yield stream
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def open_table(
    target: str | None, columns: Mapping[str, str], inputs: Iterable[File]
) -> Iterator[_AddRow]:
    """Yields a function that adds one row to the table file `target`.

    With no `target`, that function does nothing. The suffix decides the format: .csv, .tsv, or by
    default Parquet. The suffixes .json, .jsonl, .txt, .xls and .xlsx raise InputError.

    Args:
        columns: Each column's name and Arrow type, such as "int64" or "list<int64>".
        inputs: The files that must not be overwritten.
    """
    suffix = Path(target or "").suffix.lower()
    if not target:
        yield lambda row: None
    elif suffix in (".json", ".jsonl", ".txt", ".xls", ".xlsx"):
        raise InputError(
            f"Cannot write {redacted(target)}: end its name in .parquet, .csv or .tsv."
        )
    else:
        write = _write_delimited if suffix in _SEPARATORS else _write_parquet
        with open_output(target, inputs) as stream, write(stream, columns, suffix) as add:
            yield add


@contextmanager
def _write_delimited(
    stream: IO[bytes], columns: Mapping[str, str], suffix: str
) -> Iterator[_AddRow]:
    """Writes the header of a CSV or TSV file, and yields a function that writes one row."""

    def cell(value: Any) -> Any:
        """Returns `value` for a cell: a list as JSON, and `'` before text that starts a formula."""
        if isinstance(value, list | tuple):
            return json.dumps(value, ensure_ascii=False)
        # A spreadsheet would run such a name as a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    with io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text, delimiter=_SEPARATORS[suffix])
        writer.writerow(columns)
        yield lambda row: writer.writerow([cell(row.get(name)) for name in columns])


@contextmanager
def _write_parquet(
    stream: IO[bytes], columns: Mapping[str, str], _suffix: str
) -> Iterator[_AddRow]:
    """Starts a Parquet file in `stream`, and yields a function that adds one row to it.

    `columns` gives each column's Arrow type. Rows are written in groups, and the rest when the
    block ends.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow_type(name: str) -> Any:
        """Returns the Arrow type for a name such as "int64" or "list<int64>"."""
        inner = name.removeprefix("list<").removesuffix(">")
        return pa.type_for_alias(name) if inner == name else pa.list_(arrow_type(inner))

    schema = pa.schema({name: arrow_type(kind) for name, kind in columns.items()})
    rows: list[dict[str, Any]] = []

    def flush() -> None:
        """Writes the buffered rows to the Parquet file, and empties the buffer."""
        writer.write_table(pa.Table.from_pylist(rows, schema))
        rows.clear()

    def add(row: dict[str, Any]) -> None:
        """Buffers one row, and writes the buffer out once it is full."""
        rows.append(row)
        if len(rows) == _ROWS_PER_GROUP:
            flush()

    with pq.ParquetWriter(stream, schema) as writer:
        yield add
        flush()
