"""Reads the records of a dataset file, one at a time.

A bad line of JSON Lines or CSV costs only itself. In a JSON array nothing shows where the next
record starts, so its first syntax error refuses the file.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

from weightship.datasets.quoting import quoted
from weightship.datasets.tables import (
    COLUMNAR,
    MAX_RECORD_CHARACTERS,
    Unparsed,
    columnar_rows,
    damaged,
    delimited_rows,
)
from weightship.errors import InputError, first_line
from weightship.storage.files import File, refuse_lfs_pointer

READ_CHARACTERS = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
# The first line of an array, as opposed to a stray one such as `[INFO] Exporting`.
_ARRAY_START = re.compile(r"\[\s*([\[{]|$|.*,$)")
_LONGEST_LITERAL = len(r"\ud83d\ude00")  # A read can end inside one, and so fail at its start.


def read_records(file: File, further: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """Yields each record with its number, from 1. In JSON Lines, that is its line's number.

    Of a Parquet or Arrow file, only a chat's columns and the `further` ones are read.
    """
    refuse_lfs_pointer(file)
    magic = file.read(0, 4)
    if magic in COLUMNAR:
        yield from enumerate(columnar_rows(file, further), start=1)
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
            yield from delimited_rows(table, file.label, further)
            return
        text = io.TextIOWrapper(binary, encoding, errors)
        is_lines = _is_json_lines(text)
        text.seek(0)
        if is_lines:
            yield from _lines(text)
        else:
            yield from enumerate(_Values(text, file.label).records(), start=1)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise damaged(file, error) from None


def _encoding_of_table(binary: IO[bytes]) -> str:
    """A spreadsheet on Windows saves CSV in its own code page, unless it is told otherwise."""
    from charset_normalizer import from_bytes

    head = b"".join(binary.readlines(READ_CHARACTERS))
    head = head[: len(head) // 2 * 2] if head.endswith(b"\n") else head  # No half of UTF-16.
    best = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    binary.seek(0)
    return best.encoding if best else "utf_8"


def _is_json_lines(text: IO[str]) -> bool:
    """Tells JSON Lines, even with a bad first line, from an array and from indented objects."""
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


def _lines(text: IO[str]) -> Iterator[tuple[int, Any]]:
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS):
        number += 1
        if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(READ_CHARACTERS)
            yield number, Unparsed(f"longer than {MAX_RECORD_CHARACTERS:,} characters")
        elif line := line.strip("\ufeff \t\n"):  # Files that were joined keep their marks.
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, Unparsed(_reason(error))


def _reason(error: Exception) -> str:
    """Says why the JSON decoder failed, with the text around the fault if that may be shown."""
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"{error.msg}: {quoted(repr(near))}"
    return "nested too deeply" if isinstance(error, RecursionError) else first_line(error)


class _Values:
    """Reads a JSON array's items, or objects that follow one another, through a sliding window."""

    def __init__(self, text: IO[str], label: str) -> None:
        self._text = text
        self._label = label
        self._window = ""
        self._window_start = (1, 1)  # Its line and column in the file.
        self._at = 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Any]:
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
        while True:
            self._at = _SEPARATORS.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _take_value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                if not (self._may_be_cut_off(error.pos) and self._read_more()):
                    raise self._syntax_error(error.pos, _reason(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._syntax_error(self._at, _reason(error)) from None
            else:
                if end < len(self._window) - _LONGEST_LITERAL or not self._read_more():
                    self._at = end
                    return value

    def _may_be_cut_off(self, at: int) -> bool:
        """Whether the decoder may have failed here only because the window ends too soon."""
        is_open_string = self._window.startswith('"', at) and not _STRING.match(self._window, at)
        return is_open_string or at >= len(self._window) - _LONGEST_LITERAL

    def _line_and_column(self, at: int) -> tuple[int, int]:
        line, column = self._window_start
        if breaks := self._window.count("\n", 0, at):
            return line + breaks, at - self._window.rindex("\n", 0, at)
        return line, column + at

    def _syntax_error(self, at: int, reason: str) -> InputError:
        line, column = self._line_and_column(at)
        return InputError(
            f"{self._label} is not valid JSON at line {line:,}, column {column:,}: {reason}.\n"
            "Mend it there, or export it again. Only in JSON Lines are bad records skipped."
        )
