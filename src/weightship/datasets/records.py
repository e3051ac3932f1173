"""Reads the records of a dataset file one at a time: JSON Lines, JSON, CSV, TSV, Parquet or Arrow.

A bad line of JSON Lines or CSV costs only itself, and comes out as an `UnparsedRecord`. In a JSON
array nothing shows where the next record starts, so its first syntax error refuses the file.

After `read_records` come the readers of JSON, then of Parquet and Arrow, then of CSV and TSV.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from weightship.datasets.layouts import READ_KEYS, RECORD_KEYS, TURN_LIST_KEYS
from weightship.datasets.quoting import quote_or_withhold
from weightship.datasets.tools import TOOL_KEYS, without_nulls
from weightship.errors import InputError, first_line
from weightship.storage.files import File, refuse_lfs_pointer

READ_CHARACTERS = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_JSON_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
# The first line of an array, as opposed to a stray one such as `[INFO] Exporting`.
_ARRAY_START = re.compile(r"\[\s*([\[{]|$|.*,$)")
_LONGEST_LITERAL = len(r"\ud83d\ude00")  # A read can end inside one, and so fail at its start.

MAX_RECORD_CHARACTERS = 64 << 20
_PARQUET_MAGIC, _ARROW_MAGIC = _COLUMNAR_MAGICS = (b"PAR1", b"\xff\xff\xff\xff")
_CELL_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20
_BATCH_ROWS = 256


class NoKnownColumnError(InputError):
    """Raised for a table that has none of the columns that its reader needs."""


@dataclass(frozen=True)
class UnparsedRecord:
    """Stands in for a record that is not valid in its file's format.

    Attributes:
        why: What exactly is wrong.
        kind: The heading under which such records are counted.
    """

    why: str
    kind: str = "not valid JSON"


def read_records(file: File, extra_columns: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """Yields the number, from 1, and the value of each record in a dataset file.

    The file may be JSON Lines, JSON, CSV, TSV, Parquet or Arrow. In JSON Lines the number is the
    line's, and in CSV the row's; a bad line or row gives an `UnparsedRecord`. CSV and TSV are known
    by the file's name, and all else by its content. Text may be compressed with gzip.

    Args:
        extra_columns: Columns that the caller needs besides a chat's own (`messages` and the like).
            Of a Parquet or Arrow file no other columns are read. A table must have at least one
            column of a chat, or one of these.

    Raises:
        InputError: The file is damaged, or is a table with none of those columns.
    """
    refuse_lfs_pointer(file)
    magic = file.read(0, 4)
    if magic in _COLUMNAR_MAGICS:
        yield from enumerate(_columnar_rows(file, extra_columns), start=1)
        return
    try:
        binary: Any = file.stream()
        if magic.startswith(_GZIP_MAGIC):
            binary = gzip.GzipFile(fileobj=binary)
        encoding = json.detect_encoding(binary.read(4))
        binary.seek(0)
        # Stray bytes become lone surrogates, which spoil only their own record.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        if file.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            table = io.TextIOWrapper(binary, _encoding_of_table(binary), errors, newline="")
            yield from _delimited_rows(table, file.label, extra_columns)
            return
        text = io.TextIOWrapper(binary, encoding, errors)
        is_lines = _is_json_lines(text)
        text.seek(0)
        if is_lines:
            yield from _json_lines(text)
        else:
            yield from enumerate(_JsonStream(text, file.label).records(), start=1)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise _damage_error(file, error) from None


def read_schema(file: File) -> Any:
    """Returns the Arrow schema of a Parquet or Arrow file, or None for a file of another format."""
    if (magic := file.read(0, 4)) not in _COLUMNAR_MAGICS:
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        stream = file.stream()
        return (
            pq.read_schema(stream) if magic == _PARQUET_MAGIC else pa.ipc.open_stream(stream).schema
        )
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _damage_error(file, error) from None


def _damage_error(file: File, error: Exception) -> InputError:
    """Returns an InputError that says a dataset file is truncated or damaged.

    `error` may quote private data, so its text is withheld outside an `allow_quoting(True)` block.
    For the same reason, raise the result `from None`.
    """
    why = quote_or_withhold(first_line(error))
    return InputError(f"{file.label} is truncated or damaged: {why}.\nCopy or export it again.")


def _is_json_lines(text: IO[str]) -> bool:
    """Tells whether a text is JSON Lines, and not an array or a series of indented objects.

    It judges by the first lines, of which the very first may be bad. The stream is not rewound.
    """
    head = text.read(READ_CHARACTERS)
    first, *others = [line.strip() for line in head.strip().split("\n", 20)]
    if first.startswith("{") and not others and len(head) == READ_CHARACTERS:
        # The first record is longer than the head, as one with an inline image may be.
        return text.readline(MAX_RECORD_CHARACTERS).rstrip().endswith("}") and bool(text.read(1))
    if first.startswith("[") and first.endswith("]") and any(others):
        return True
    if _ARRAY_START.match(first):
        return False
    return first != "{" and any(line[:1] + line[-1:] == "{}" for line in [first, *others])


def _json_lines(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each line that is not blank, in JSON Lines.

    A line that is too long, or is not JSON, gives an `UnparsedRecord`.
    """
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS):
        number += 1
        if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(READ_CHARACTERS)
            yield number, UnparsedRecord(f"longer than {MAX_RECORD_CHARACTERS:,} characters")
        elif line := line.strip("\ufeff \t\n"):  # Joined files keep their byte order marks.
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, UnparsedRecord(_describe_json_error(error))


def _describe_json_error(error: Exception) -> str:
    """Returns a phrase that says why the JSON decoder failed.

    For a syntax error it quotes the text around the fault, but only inside an `allow_quoting(True)`
    block, since datasets may be private.
    """
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"{error.msg}: {quote_or_withhold(repr(near))}"
    return "nested too deeply" if isinstance(error, RecursionError) else first_line(error)


class _JsonStream:
    """Reads a JSON array's items, or objects that follow one another, through a sliding window.

    The window is the part of the text that is in memory, and positions count from its start.
    """

    def __init__(self, text: IO[str], label: str) -> None:
        self._text = text
        self._label = label
        self._window = ""
        self._window_start = (1, 1)  # Its line and column in the file.
        self._at = 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Any]:
        """Yields each item of a JSON array, or each of a series of JSON objects.

        Raises InputError at the first syntax error.
        """
        in_array = False
        while start := self._next_character():
            if start == "]" or (start == "[" and not in_array):
                in_array = start == "["
                self._at += 1
            else:
                yield self._take_value()
        if in_array:
            raise self._syntax_error(self._at, "the file ends before its array does")

    def _read_more(self) -> bool:
        """Drops the text that is already parsed from the buffer, and appends more of the file.

        Returns False at the end of the file. Raises InputError if the unparsed text, which is one
        record, is already longer than `MAX_RECORD_CHARACTERS`.
        """
        rest = self._window[self._at :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{self._label} has a record of more than {MAX_RECORD_CHARACTERS:,} characters.\n"
                "The file should be an array of records, or have one record on each line."
            )
        if more := self._text.read(max(READ_CHARACTERS, len(rest))):
            self._window_start = self._line_and_column(self._at)
            self._window, self._at = rest + more, 0
        return bool(more)

    def _next_character(self) -> str:
        """Skips whitespace and commas, and returns the next character without consuming it.

        Returns "" at the end of the file.
        """
        while True:
            self._at = _JSON_SEPARATORS.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _take_value(self) -> Any:
        """Decodes and consumes the next JSON value, reading more of the file until it is complete.

        Raises InputError if it is not valid JSON.
        """
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                if not (self._may_be_cut_off(error.pos) and self._read_more()):
                    raise self._syntax_error(error.pos, _describe_json_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._syntax_error(self._at, _describe_json_error(error)) from None
            else:
                if end < len(self._window) - _LONGEST_LITERAL or not self._read_more():
                    self._at = end
                    return value

    def _may_be_cut_off(self, at: int) -> bool:
        """Tells whether a JSON error at index `at` may only mean that the buffer ends too soon."""
        is_open_string = self._window.startswith('"', at) and not _STRING.match(self._window, at)
        return is_open_string or at >= len(self._window) - _LONGEST_LITERAL

    def _line_and_column(self, at: int) -> tuple[int, int]:
        """Returns the line and the column in the file, from 1, of index `at` in the buffer."""
        line, column = self._window_start
        if breaks := self._window.count("\n", 0, at):
            return line + breaks, at - self._window.rindex("\n", 0, at)
        return line, column + at

    def _syntax_error(self, at: int, reason: str) -> InputError:
        """Returns the error for invalid JSON at index `at` in the buffer, with line and column."""
        line, column = self._line_and_column(at)
        advice = "Mend it there, or export it again. Only in JSON Lines are bad records skipped."
        if (line, column) == (1, 1):  # It never was JSON, but CoNLL or plain text, for example.
            advice = "A dataset is JSON, JSON Lines, Parquet, Arrow, or a .csv or .tsv file."
        return InputError(
            f"{self._label} is not valid JSON at line {line:,}, column {column:,}: {reason}.\n"
            + advice
        )


def _columnar_rows(file: File, extra_columns: Collection[str]) -> Iterator[Any]:
    """Yields each row of a Parquet file or an Arrow stream as a dict, reading a batch at a time.

    Only a chat's columns, such as `messages`, and `extra_columns` are read. Any other text column
    gets the value "unread".
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        stream = file.stream()
        if file.read(0, 4) == _PARQUET_MAGIC:
            table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns, unread = _choose_columns(table.schema_arrow, extra_columns, file.label)
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                yield from _rows_of(batch, unread)
            return
        while stream.tell() < file.size:  # The shards of a saved dataset follow one another.
            batches = pa.ipc.open_stream(stream)
            columns, unread = _choose_columns(batches.schema, extra_columns, file.label)
            for batch in (each.select(columns) for each in batches):
                batch.validate(full=True)  # Arrow trusts a stream's offsets.
                yield from _rows_of(batch, unread)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _damage_error(file, error) from None


def _rows_of(batch: Any, unread: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yields each row of an Arrow batch as a dict, with the placeholders in `unread` added.

    Arrow fills in a null for each key that another row has. In tools and their calls those would
    become parameters, so a row with tools loses its nulls.
    """
    for row in batch.to_pylist():
        yield (without_nulls(row) if any(map(row.get, TOOL_KEYS)) else row) | unread


def _choose_columns(
    schema: Any, extra_columns: Collection[str], label: str
) -> tuple[list[str], dict[str, str]]:
    """Chooses the columns of a Parquet or Arrow table to read: a chat's, and `extra_columns`.

    Raises InputError if the table has neither a column such as `messages` or `instruction`, nor one
    of `extra_columns`.

    Returns:
        The names of the columns to read, and a placeholder value for each text column that is not
        read. The caller adds the placeholders to every row, so that the report lists those columns
        as text that was not counted.
    """
    wanted = dict.fromkeys((*RECORD_KEYS, *extra_columns))
    if not any(key in schema.names for key in wanted):
        raise _no_column_error(label, ", ".join(schema.names[:20]))
    columns = [n for n in schema.names if n in READ_KEYS or n in wanted]  # Others may hold audio.
    others = (each for each in schema if each.name not in columns and "string" in str(each.type))
    return columns, {each.name: "unread" for each in others}


def _no_column_error(label: str, found: str) -> InputError:
    """Returns the error for the table `label`, whose header `found` has no column that is read."""
    return NoKnownColumnError(
        f"{label} has none of the columns that are read. It has: {quote_or_withhold(found)}."
    )


def _encoding_of_table(binary: IO[bytes]) -> str:
    """Guesses whether a CSV file is UTF-8, UTF-16 or Windows-1252, and rewinds the stream.

    A spreadsheet on Windows saves CSV in its own code page, unless it is told otherwise.
    """
    from charset_normalizer import from_bytes

    head = b"".join(binary.readlines(READ_CHARACTERS))
    head = head[: len(head) // 2 * 2] if head.endswith(b"\n") else head  # No half of UTF-16.
    best = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    binary.seek(0)
    return best.encoding if best else "utf_8"


def _delimited_rows(
    text: IO[str], label: str, extra_columns: Collection[str]
) -> Iterator[tuple[int, Any]]:
    """Yields the number, as in a spreadsheet, and a dict of each data row of a CSV or TSV file.

    The header must name a chat's column, such as `messages`, or one of `extra_columns`; its names,
    in lower case, are the keys. Empty rows, repeated headers and an empty cell for a list of turns
    are skipped. A row with bad quoting, or with text beyond the header's last column, gives an
    `UnparsedRecord` in place of the dict.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    above, separator, header = _find_header(text, label, (*RECORD_KEYS, *extra_columns))
    # Strict, or an unclosed quote would swallow the rows after it without a word.
    rows = csv.reader(text, delimiter=separator, strict=True)
    for number in itertools.count(above + 1):
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, UnparsedRecord(str(error), "not valid CSV")
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            why = f"{len(cells)} cells under {len(header)} columns"
            yield (
                number,
                UnparsedRecord(f"{why}; a text with {separator!r} needs quotes", "not valid CSV"),
            )
        elif any(map(str.strip, cells)) and _column_names(cells) != header:
            record = dict(zip(header, cells, strict=False))
            # An empty cell for a list of turns means that the row has another layout.
            yield number, {k: v for k, v in record.items() if k and (v or k not in TURN_LIST_KEYS)}


def _find_header(text: IO[str], label: str, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Reads a CSV or TSV file up to its header: the first line that names a `wanted` column.

    Returns:
        The header's line number, the separator, and the names of the columns in lower case. The
        separator is the comma, tab, semicolon or bar that gives the most known names: those in
        `wanted`, and a chat's, such as `messages`.

    Raises:
        InputError: None of the first 20 lines is a header, or it has a known name twice.
    """
    known, lines = {*wanted, *READ_KEYS}, []
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        lines.append(text.readline(1 << 16).replace("\0", ""))
        splits = {
            s: _column_names(next(csv.reader(lines[-1:], delimiter=s), []))
            for s in _CELL_SEPARATORS
        }
        separator = max(splits, key=lambda s: (len(known & {*splits[s]}), len(splits[s])))
        header = splits[separator]
        if {*wanted} & {*header}:
            if twice := {name for name in header if name in known and header.count(name) > 1}:
                raise InputError(f"{label} has two columns called {min(twice)}.\nRename one.")
            return number, separator, header
    raise _no_column_error(label, repr("".join(lines).strip().partition("\n")[0][:200]))


def _column_names(cells: list[str]) -> list[str]:
    """Returns a row's cells as names of columns: in lower case, and with no space around them."""
    return [cell.strip("\ufeff \t\xa0").lower() for cell in cells]
