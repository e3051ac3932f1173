"""Describes a built-in score: what it reads, how it runs a model, and how it is compared.

A `Metric` is that description. Its `RecordFormat` says what a held-out record must hold, and
`Examples` reads a held-out file in that format.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from weightship.datasets.columns import declared_classes, declared_columns
from weightship.datasets.layouts import READ_KEYS
from weightship.datasets.records import NoKnownColumnError, read_records
from weightship.datasets.texts import Texts
from weightship.errors import InputError
from weightship.metrics.cells import is_text, unpack_list
from weightship.metrics.paired_comparison import compare_scores
from weightship.model.model import Model
from weightship.recipe.publishing import Evaluate
from weightship.release.evaluation import ScoreComparison, StoppingComparison
from weightship.release.scores import Scorecard
from weightship.storage.files import File

MAX_RECORDS = 200_000
_MAX_LISTED_COLUMNS = 20
_NO_KNOWN_COLUMN = "It has no column of a known name; `weightship stats` shows what it has"

Example = TypeVar("Example")

# The comparison of each score, and of the chance of stopping if the model writes text.
Comparisons = tuple[list[ScoreComparison], StoppingComparison | None]


class UnfitError(InputError):
    """Raised when a model and the held-out data do not suit each other, so there is no score."""


@dataclass(frozen=True, kw_only=True)
class RecordFormat(Generic[Example]):
    """What a metric needs a held-out record to hold, and how it reads one.

    Attributes:
        description: Tells a user what a record needs. It follows "should hold" in a message.
        columns: The columns that `read` looks at, besides a chat's. A table's other columns may go
            unread. A tuple holds the names that one column may have, the usual one first.
        read: Returns a record's example, or None if the record is unusable.
        is_ignored: Tells whether a record is left out on purpose, and so does not count as
            unusable.
        texts: Returns what `stats` counts of an example that is no chat. None if it has no text.
    """

    description: str
    columns: tuple[str | tuple[str, ...], ...]
    read: Callable[[Any], Example | None]
    is_ignored: Callable[[Any], bool] = lambda record: False
    texts: Callable[[Example], Texts] | None = None

    @property
    def names(self) -> list[str]:
        """Every name in `columns`."""
        return [n for each in self.columns for n in ((each,) if isinstance(each, str) else each)]

    def renamed(self, record: Any, renames: Mapping[str, str]) -> Any:
        """Returns a record with each column that `evaluate.columns` names under its usual name.

        No other column can then stand in for that one.
        """
        if not (renames and isinstance(record, dict)):
            return record
        groups = (each for each in self.columns if isinstance(each, tuple))
        replaced = {name for group in groups if renames.keys() & group for name in group}
        values = {}
        for usual, name in renames.items():
            column = name if name in record else name.lower()  # A CSV file's are in lower case.
            replaced.add(column)
            values[usual] = record.get(column)
        return {key: value for key, value in record.items() if key not in replaced} | values


@dataclass(frozen=True)
class Examples(Generic[Example]):
    """The usable records of a held-out file, as one metric reads them.

    Nothing is kept in memory: each pass over the examples reads the file again.

    Attributes:
        columns: The columns to read if the file is a table.
        renames: The recipe's `evaluate.columns`.
    """

    file: File
    format: RecordFormat[Example]
    columns: tuple[str, ...]
    renames: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Example]:
        return (example for _, example in self.numbered())

    def numbered(self) -> Iterator[tuple[int, Example]]:
        """Yields (record number, parsed example) for each usable record of the held-out file."""
        return ((number, example) for number, example in self._read() if example is not None)

    def class_names(self, columns: tuple[str, ...]) -> dict[int, str]:
        """Returns the table's own names for the numbers in a column that has one of these names."""
        named = [name for usual, name in self.renames.items() if usual in columns]
        declared = declared_columns(self.file)
        column = next((name for name in named or columns if name in declared), None)
        return declared_classes(self.file, column) if column else {}

    def check_usable(self) -> tuple[str, ...]:
        """Raises UnfitError unless the metric can read at least half of the file's records.

        Records that the metric ignores on purpose do not count. Returns a note on how many are
        unusable, or no note if all are usable.
        """
        is_usable = [example is not None for _, example in self._read()]
        usable, total = sum(is_usable), len(is_usable)
        if not usable or 2 * usable < total:
            raise UnfitError(
                f"Only {usable:,} of the {total:,} records of {self.file.label} can score this "
                f"kind of model.\nEach should hold {self.format.description}. "
                + describe_columns(self.file, self.columns)
            )
        left_out = total - usable
        return (f"Left out {left_out:,} of {total:,} records as unusable.",) if left_out else ()

    def _read(self) -> Iterator[tuple[int, Example | None]]:
        """Reads the held-out file, and yields each record's number with its parsed example.

        The example is None if the metric cannot use the record. Records that the metric ignores on
        purpose, such as KTO's undesirable answers, are skipped. Raises InputError if the file has
        more than `MAX_RECORDS` records.
        """
        records = read_records(self.file, self.columns)
        for number, record in itertools.islice(records, MAX_RECORDS):
            renamed = self.format.renamed(record, self.renames)
            if not self.format.is_ignored(renamed):
                yield number, self.format.read(renamed)
        if next(records, None):
            raise InputError(
                f"{self.file.label} has more than {MAX_RECORDS:,} records.\nTake a sample."
            )


def describe_columns(file: File, columns: tuple[str, ...]) -> str:
    """Returns the end of an error: the columns that a dataset has, and how to get them read.

    The names are shown only if one is among `columns` or is a chat's. Otherwise they may be
    held-out text, as in a table that was made from a file with no header.
    """
    found: list[str] = declared_columns(file)
    first: dict[str, Any] = {}
    if not found:
        with contextlib.suppress(NoKnownColumnError):
            records = (each for _, each in read_records(file, columns) if isinstance(each, dict))
            first = next(records, first)
            found = list(first)
    names = ", ".join(name[:40] for name in found[:_MAX_LISTED_COLUMNS])
    is_header = not {*columns, *READ_KEYS}.isdisjoint(found)
    has = f"Its columns are {names}" if is_header else _NO_KNOWN_COLUMN
    for name in columns:
        if isinstance(cell := first.get(name), str) and unpack_list(cell) is None:
            return (
                f"{has}.\nThe lists in {name} cannot be read back: NumPy's, for one, have no "
                "commas. Save the dataset as JSON Lines or Parquet."
            )
    return f"{has}.\nTo read others, set evaluate.columns, as in {{label: category}}."


def compare_each_score(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares each of a release's scores, `own`, with the baseline's score of the same name.

    The second result, which for a language model compares the chances of stopping, is always None.
    """
    return compare_scores(own.scores, baseline.scores if baseline else None), None


@dataclass(frozen=True, kw_only=True)
class Metric(Generic[Example]):
    """One way to score a model on held-out data.

    A `module` is the model as transformers builds it. Only `score` is given one with weights.

    Attributes:
        name: The key of its main score in a `Scorecard`. Stored scores are recognised by it.
        records: The format of the held-out records that it reads.
        score: Runs a module on the examples. It may raise UnfitError.
        compare: Compares a release's scorecard with its baseline's, if there is a baseline.
        why_unfit: Says why the metric cannot score a module of its task, or returns None if it can.
        check: Raises UnfitError, before any weight is written, if the examples cannot score a
            release.
        linked_files: Gives the files that the examples name. Their content counts as held-out data.
        why_unscored: A sentence on why a record may have a count of zero. If it is given, a model
            is refused when most records have that count.
    """

    name: str
    records: RecordFormat[Example]
    score: Callable[[Any, Model, Examples[Example], Evaluate], Scorecard]
    compare: Callable[[Scorecard, Scorecard | None], Comparisons] = compare_each_score
    why_unfit: Callable[[Any], str | None] = lambda module: None
    check: Callable[[Any, Model, Examples[Example]], None] = lambda module, model, examples: None
    linked_files: Callable[[Examples[Example]], Iterable[File]] = lambda examples: ()
    why_unscored: str | None = None


def first_text(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    """Returns the record's text under the first of these keys that holds one.

    The result is None if no key holds text, or if that text has bytes that could not be decoded.
    """
    text = next((record[key] for key in keys if isinstance(record.get(key), str)), None)
    return text if is_text(text) else None


def has_audio_input(module: Any) -> bool:
    """Tells whether the model's input is sound, as a waveform or as features."""
    return module.main_input_name in ("input_features", "input_values")
