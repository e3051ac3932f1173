"""Reads a held-out file as the examples that one metric scores a model on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from weightship.datasets.records import read_records
from weightship.errors import InputError
from weightship.storage.files import File

MAX_RECORDS = 200_000

Example = TypeVar("Example")


class Unfit(InputError):
    """A model that cannot be scored on this data."""


@dataclass(frozen=True, kw_only=True)
class RecordFormat(Generic[Example]):
    """What a metric needs a held-out record to hold.

    Attributes:
        description: Says it to a user, after "should hold".
        columns: Those that `read` looks at, besides a chat's. Others of a table may go unread.
        read: Returns a record's example, or None if the record is unusable.
        is_ignored: Whether a record is left out on purpose, and so does not count as unusable.
    """

    description: str
    columns: tuple[str, ...]
    read: Callable[[Any], Example | None]
    is_ignored: Callable[[Any], bool] = lambda record: False


@dataclass(frozen=True)
class Examples(Generic[Example]):
    """The usable records of a held-out file. Each pass over them reads the file again."""

    file: File
    format: RecordFormat[Example]
    columns: tuple[str, ...]

    def __iter__(self) -> Iterator[Example]:
        return (example for _, example in self.numbered())

    def numbered(self) -> Iterator[tuple[int, Example]]:
        """Yields each example with the number of its record in the file."""
        return ((number, example) for number, example in self._read() if example is not None)

    def check_usable(self) -> tuple[str, ...]:
        """Refuses a file that is mostly unusable. Otherwise returns a note on what is left out."""
        is_usable = [example is not None for _, example in self._read()]
        usable, total = sum(is_usable), len(is_usable)
        if not usable or 2 * usable < total:
            raise Unfit(
                f"Only {usable:,} of the {total:,} records of {self.file.label} can score this "
                f"kind of model.\nEach should hold {self.format.description}."
            )
        left_out = total - usable
        return (f"Left out {left_out:,} of {total:,} records as unusable.",) if left_out else ()

    def _read(self) -> Iterator[tuple[int, Example | None]]:
        records = read_records(self.file, self.columns)
        for number, record in itertools.islice(records, MAX_RECORDS):
            if not self.format.is_ignored(record):
                yield number, self.format.read(record)
        if next(records, None):
            raise InputError(
                f"{self.file.label} has more than {MAX_RECORDS:,} records.\nTake a sample."
            )


def first_text(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    """Returns the text under the first of these keys that has one, unless that text is damaged."""
    text = next((record[key] for key in keys if isinstance(record.get(key), str)), None)
    # Stray bytes were read as lone surrogates.
    return text if text is None or text == text.encode(errors="replace").decode() else None
