"""Reads a dataset of any task for `stats`, through the readers by which the gate scores it."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightship.datasets.columns import declared_columns
from weightship.datasets.conversations import BadRecord, Conversation, to_conversation
from weightship.datasets.layouts import READ_KEYS, RECORD_KEYS, TURN_LIST_KEYS
from weightship.datasets.lengths import DatasetRecord
from weightship.datasets.messages import RecordNotes, excerpt
from weightship.datasets.records import NoKnownColumnError, read_records, read_schema
from weightship.datasets.texts import TextRecord
from weightship.errors import InputError, listed
from weightship.metrics import loss
from weightship.metrics.metric import RecordFormat
from weightship.model_tasks.registry import all_tasks
from weightship.storage.files import File

MAX_BAD_RECORDS_FIRST = 10_000  # A file that starts with more is taken to be no dataset.

# Each format, with the names of all its columns.
_Formats = Mapping[RecordFormat[Any], frozenset[str]]


def all_formats() -> list[RecordFormat[Any]]:
    """Returns the format of records of every task's metric, each once."""
    return list(dict.fromkeys(task.metric.records for task in all_tasks()))


def columns_to_read(renames: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the columns of every format of records, and those that `renames` names.

    With all of them, a table for another kind of model reads as unusable, and not as broken.
    """
    named = (each for name in renames.values() for each in (name, name.lower()))
    return (*(name for layout in all_formats() for name in layout.names), *named)


def check_renames(renames: Mapping[str, str], option: str) -> None:
    """Raises InputError if a key of `renames`, which `option` gave, is no column's usual name."""
    if unknown := sorted(renames.keys() - {*READ_KEYS, *columns_to_read({})}):
        wanted = listed(each.description for each in all_formats())
        raise InputError(
            f"{option} has the key {unknown[0]}, which no score reads.\nWrite the usual "
            f"name first and yours second, as in {{label: category}}. A record holds:{wanted}"
        )


def check_columns_exist(file: File, renames: Mapping[str, str]) -> None:
    """Raises InputError if `renames` names a column that no record of the file has.

    It reads only as far as the first record of each.
    """
    missing, declared = set(renames.values()), declared_columns(file)
    found: list[str] = []
    rows = (row for _, row in read_records(file, columns_to_read(renames)) if isinstance(row, dict))
    with contextlib.suppress(NoKnownColumnError):  # `read_dataset` shows such a table's header.
        for names in [declared] if declared else map(list, rows):
            missing = {name for name in missing if {name, name.lower()}.isdisjoint(names)}
            if not missing:
                return
            found = found or names
    if found:
        raise InputError(
            f"{file.label} has no column {' or '.join(sorted(missing))}. "
            f"It has {excerpt(found)}.\nName one of those."
        )


def read_dataset(file: File, renames: Mapping[str, str]) -> Iterator[DatasetRecord]:
    """Returns an iterator over all the records of a file: chats, other texts, and bad records.

    `renames` maps a column's usual name to the dataset's own, for the records that have that. This
    call already reads the file up to its first usable record. So it raises InputError itself,
    before anything is yielded, if there is none among the first `MAX_BAD_RECORDS_FIRST`.
    """
    formats = {layout: frozenset(layout.names) for layout in all_formats()}
    rows = read_records(file, _without_media(file, columns_to_read(renames)))
    records = (_read_record(number, row, formats, renames) for number, row in rows)
    bad: list[BadRecord] = []
    wanted = (
        "To read a column of another name, pass --column text=body, or set columns. "
        f"A record should hold:{listed(each.description for each in formats if each.texts)}"
    )
    try:
        for record in itertools.islice(records, MAX_BAD_RECORDS_FIRST):
            if not isinstance(record, BadRecord):
                return itertools.chain(bad, [record], records)
            bad.append(record)
    except NoKnownColumnError as error:
        raise InputError(f"{error}\n{wanted}") from None
    reasons = [f"record {one.number}: {one.kind}; {one.detail}".rstrip("; ") for one in bad[:3]]
    where = f" among its first {len(bad):,}" if len(bad) == MAX_BAD_RECORDS_FIRST else ""
    raise InputError(f"{file.label} has no usable record{where}.{listed(reasons)}\n{wanted}")


def _without_media(file: File, columns: Sequence[str]) -> Sequence[str]:
    """Returns `columns`, less those in which a table of chats holds the bytes of its media."""
    schema = read_schema(file)
    if schema is None or set(schema.names).isdisjoint(RECORD_KEYS):
        return columns
    media = {each.name for each in schema if "binary" in str(each.type)}
    return [name for name in columns if name not in media]


def _read_record(
    number: int, record: Any, formats: _Formats, renames: Mapping[str, str]
) -> DatasetRecord:
    """Reads one record in the way that counts most of its text: as a chat, or in one of `formats`.

    A format counts only if it reads every chat field of the record, as a query's does `answer`.
    """
    if not isinstance(record, dict):
        return to_conversation(number, record)
    renames = {usual: own for usual, own in renames.items() if {own, own.lower()} & record.keys()}
    as_chat = loss.METRIC.records.renamed(record, renames)
    if any(map(as_chat.get, TURN_LIST_KEYS)):  # The usual case, which nothing else can read.
        return to_conversation(number, as_chat)
    chat_keys = {key for key in RECORD_KEYS if as_chat.get(key) is not None}
    readings = [
        _read_texts(number, layout.renamed(record, renames), layout, chat_keys)
        for layout, names in formats.items()
        if chat_keys <= names
    ]
    usable: list[Conversation | TextRecord] = [each for each in readings if each]
    if chat_keys:
        chat = to_conversation(number, as_chat)
        if not usable:
            return chat
        usable = [chat, *usable] if isinstance(chat, Conversation) else usable
    if not usable:
        return BadRecord(number, "no text in a known layout", f"has {excerpt([*record])}")
    return max(usable, key=lambda each: (sum(map(len, each.texts)), -len(each.uncounted)))


def _read_texts(
    number: int, record: dict[str, Any], layout: RecordFormat[Any], needed: set[str]
) -> TextRecord | None:
    """Returns the texts that a metric reads in a record, or None if it reads none.

    The result is also None unless the metric's `layout` reads all the fields in `needed`.
    """
    if layout.texts is None or (example := layout.read(record)) is None:
        return None
    # Of a column's several names, only the first that a record has is read.
    groups = ((each,) if isinstance(each, str) else each for each in layout.columns)
    used = {next((n for n in group if record.get(n) is not None), "") for group in groups}
    notes = RecordNotes()
    notes.note_uncounted(record, used)
    return TextRecord(number, layout.texts(example), notes.uncounted) if needed <= used else None
