"""The rows of a table: Parquet, Arrow, CSV or TSV."""

import csv
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from weightship.datasets.layouts import READ_KEYS, RECORD_KEYS, TURN_LISTS
from weightship.datasets.quoting import quoted
from weightship.errors import InputError, first_line
from weightship.storage.files import File

MAX_RECORD_CHARACTERS = 64 << 20
_PARQUET, _ARROW_STREAM = COLUMNAR = (b"PAR1", b"\xff\xff\xff\xff")
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20
_BATCH_ROWS = 256


@dataclass(frozen=True)
class Unparsed:
    """Stands in for a record that is not what its file's format allows."""

    why: str
    kind: str = "not valid JSON"


def damaged(file: File, error: Exception) -> InputError:
    """Returns the error to raise `from None`, since a library's own may quote the file."""
    why = quoted(first_line(error))
    return InputError(f"{file.label} is truncated or damaged: {why}.\nCopy or export it again.")


def columnar_rows(file: File, further: Collection[str]) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        stream = file.stream()
        if file.read(0, 4) == _PARQUET:
            table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns, unread = _columns(table.schema_arrow, further, file.label)
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                yield from (row | unread for row in batch.to_pylist())
            return
        while stream.tell() < file.size:  # The shards of a saved dataset follow one another.
            batches = pa.ipc.open_stream(stream)
            columns, unread = _columns(batches.schema, further, file.label)
            for batch in (each.select(columns) for each in batches):
                batch.validate(full=True)  # Arrow trusts a stream's offsets.
                yield from (row | unread for row in batch.to_pylist())
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(file, error) from None


def _columns(schema: Any, further: Collection[str], label: str) -> tuple[list[str], dict[str, str]]:
    """Those to read, and a stand-in for the text of the others, so that it is seen as uncounted."""
    wanted = dict.fromkeys((*RECORD_KEYS, *further))
    if not any(key in schema.names for key in wanted):
        raise _no_column(label, wanted, ", ".join(schema.names[:20]))
    columns = [n for n in schema.names if n in READ_KEYS or n in wanted]  # Others may hold audio.
    others = (each for each in schema if each.name not in columns and "string" in str(each.type))
    return columns, {each.name: "unread" for each in others}


def _no_column(label: str, wanted: Collection[str], found: str) -> InputError:
    return InputError(
        f"{label} has none of the columns {', '.join(wanted)}. It has: {quoted(found)}."
    )


def delimited_rows(
    text: IO[str], label: str, further: Collection[str]
) -> Iterator[tuple[int, Any]]:
    """Each with its row's number in a spreadsheet. Empty rows and repeated headers are passed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    above, separator, header = _header(text, label, (*RECORD_KEYS, *further))
    # Strict, or an unclosed quote would swallow the rows after it without a word.
    rows = csv.reader(text, delimiter=separator, strict=True)
    for number in itertools.count(above + 1):
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, Unparsed(str(error), "not valid CSV")
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            why = f"{len(cells)} cells under {len(header)} columns"
            yield (
                number,
                Unparsed(f"{why}; a text with {separator!r} needs quotes", "not valid CSV"),
            )
        elif any(map(str.strip, cells)) and _names(cells) != header:
            record = dict(zip(header, cells, strict=False))
            # A table cannot leave a key out, as a record of another layout would.
            yield number, {k: v for k, v in record.items() if k and (v or k not in TURN_LISTS)}


def _header(text: IO[str], label: str, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column, with whichever separator shows the most."""
    known, lines = {*wanted, *READ_KEYS}, []
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        lines.append(text.readline(1 << 16).replace("\0", ""))
        splits = {s: _names(next(csv.reader(lines[-1:], delimiter=s), [])) for s in _SEPARATORS}
        separator = max(splits, key=lambda s: (len(known & {*splits[s]}), len(splits[s])))
        header = splits[separator]
        if {*wanted} & {*header}:
            if twice := {name for name in header if name in known and header.count(name) > 1}:
                raise InputError(f"{label} has two columns called {min(twice)}.\nRename one.")
            return number, separator, header
    raise _no_column(label, wanted, repr("".join(lines).strip().partition("\n")[0][:200]))


def _names(cells: list[str]) -> list[str]:
    return [cell.strip("\ufeff \t\xa0").lower() for cell in cells]
