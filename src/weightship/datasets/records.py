"""The records of a dataset file, one at a time. One that will not parse does not hide the rest."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO, Any

from weightship.datasets.layouts import KEY_GROUPS, RECORD_KEYS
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

MAX_BROKEN_OBJECTS_IN_A_ROW = 2000
READ_CHARACTERS = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_OBJECT_START = re.compile(r"\{")
_RECORD_KEY = re.compile(rf'(?<!\\)"({"|".join(RECORD_KEYS)})"\s*:')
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
        is_lines = _is_json_lines(text.read(READ_CHARACTERS))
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


def _is_json_lines(head: str) -> bool:
    first, *others = [line.strip() for line in head.strip().split("\n", 20)]
    if first.startswith("["):
        return first.endswith("]") and any(others)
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
                yield number, _unparsed(error)


def _unparsed(error: Exception) -> Unparsed:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return Unparsed(f"{error.msg}: {quoted(repr(near))}")
    return Unparsed("nested too deeply" if isinstance(error, RecursionError) else first_line(error))


class _Values:
    """The items of a JSON array, or objects that follow one another, through a sliding window.

    Streaming parsers stop for good at the first syntax error. This one goes on at the next
    object that is a record.
    """

    def __init__(self, text: IO[str], label: str) -> None:
        self._text = text
        self._label = label
        self._window = ""
        self._at = 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Any]:
        in_array = False
        while start := self._next_character():
            if start == "]" or (start == "[" and not in_array):
                in_array = start == "["
                self._at += 1
                continue
            value = self._take_value()
            if isinstance(value, str) and self._next_character() == ":":
                value = Unparsed(f"the key {quoted(repr(value[:40]))} is in no object")
            if isinstance(value, Unparsed):
                yield from [value] * self._skip_damage()
                in_array = in_array and bool(self._next_character())
            else:
                yield value
        if in_array:
            yield Unparsed("the file ends before its array does")

    def _read_more(self) -> bool:
        rest = self._window[self._at :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{self._label} has a record of more than {MAX_RECORD_CHARACTERS:,} characters.\n"
                "The file should be an array of records, or have one record on each line."
            )
        if more := self._text.read(max(READ_CHARACTERS, len(rest))):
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
                near_end = error.pos >= len(self._window) - _LONGEST_LITERAL
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    return _unparsed(error)
            except (ValueError, RecursionError) as error:
                return _unparsed(error)
            else:
                if end < len(self._window) - _LONGEST_LITERAL or not self._read_more():
                    self._at = end
                    return value

    def _skip_damage(self) -> int:
        """Moves to the next whole record, and returns how many it passed."""
        keys: Counter[str] = Counter()
        broken, skipped = 0, ""
        self._at += 1
        while True:
            found = _OBJECT_START.search(self._window, self._at)
            stop = found.start() if found else len(self._window)
            skipped += self._window[self._at : stop]
            *_, tail = pieces = _RECORD_KEY.split(skipped)
            keys.update(pieces[1::2])
            passed = max(1, *(sum(keys[key] for key in group) for group in KEY_GROUPS))
            skipped = tail[-32:]
            self._at = stop
            if not found:
                if not self._read_more():
                    return passed
                continue
            value = self._peek_value()
            if isinstance(value, dict) and any(key in value for key in RECORD_KEYS):
                return passed
            broken += isinstance(value, Unparsed)
            if broken > MAX_BROKEN_OBJECTS_IN_A_ROW:
                raise InputError(
                    f"{self._label} is not valid JSON: more than {MAX_BROKEN_OBJECTS_IN_A_ROW:,} "
                    f"objects in a row will not parse. The last: {value.why}"
                )
            self._at += 1

    def _peek_value(self) -> Any:
        window, at = self._window, self._at
        value = self._take_value()
        self._at = at if self._window is window else 0
        return value
