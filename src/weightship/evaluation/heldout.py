"""A held-out file's records, as each kind of model is scored on them."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from weightship.datasets.conversations import Conversation, to_conversation
from weightship.datasets.layouts import RECORD_KEYS
from weightship.datasets.messages import RESPONSE
from weightship.datasets.records import read_records
from weightship.errors import InputError
from weightship.references import is_url, parent_of
from weightship.storage.files import File, MemoryFile
from weightship.storage.locate import locate

MAX_RECORDS = 200_000

_TEXTS = ("text", "sentence", "sentence1", "premise")
_SECOND_TEXTS = ("text_pair", "sentence2", "hypothesis")
_LABELS = ("label", "labels")
_SOUNDS = ("audio", "audio_filepath", "file_name")
_TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")
_UNWANTED_IF_FALSE = ("label", "kto_tag")
_COLUMNS = (*_TEXTS, *_SECOND_TEXTS, *_LABELS, *_SOUNDS, *_TRANSCRIPTS, *_UNWANTED_IF_FALSE)

Example = TypeVar("Example")


class Unfit(InputError):
    """A model that cannot be scored on this data."""


@dataclass(frozen=True)
class Labelled:
    """One text or a pair, and its label as text. Which class that means depends on the model."""

    texts: tuple[str, ...]
    label: str


@dataclass(frozen=True)
class Recording:
    """`sound` is a path from the dataset's folder, or the bytes of a sound file."""

    sound: str | bytes
    transcript: str

    def open(self, dataset: File) -> File:
        if isinstance(self.sound, bytes):
            return MemoryFile(f"A recording in {dataset.label}", self.sound)
        if is_url(self.sound):
            return locate(self.sound).open()
        return locate(os.path.join(parent_of(dataset.label), self.sound)).open()  # noqa: PTH118


def as_dialogue(record: Any) -> Conversation | str | None:
    """Any record of `stats` that has a response, or plain text."""
    if isinstance(record, dict) and not any(record.get(key) is not None for key in RECORD_KEYS):
        return _text(record, ("text",)) or None
    found = to_conversation(0, dict(record) if isinstance(record, dict) else record)
    if not isinstance(found, Conversation):
        return None
    return found if any(turn["role"] == RESPONSE for turn in found.messages) else None


def as_labelled(record: Any) -> Labelled | None:
    if not isinstance(record, dict) or (text := _text(record, _TEXTS)) is None:
        return None
    label = next((record[key] for key in _LABELS if record.get(key) is not None), None)
    is_missing = label is None or (isinstance(label, float) and math.isnan(label))  # As in pandas.
    if is_missing or isinstance(label, list | dict) or not str(label).strip():
        return None
    second = _text(record, _SECOND_TEXTS)
    return Labelled((text,) if second is None else (text, second), str(label))


def as_recording(record: Any) -> Recording | None:
    if not isinstance(record, dict) or (transcript := _text(record, _TRANSCRIPTS)) is None:
        return None
    sound = next((record[key] for key in _SOUNDS if record.get(key)), None)
    if isinstance(sound, dict):  # As the datasets library stores it.
        sound = sound.get("bytes") or sound.get("path")
    is_named = isinstance(sound, bytes) or (isinstance(sound, str) and "\0" not in sound)
    return Recording(sound, transcript) if sound and is_named else None


_NEEDS: dict[Callable[[Any], Any], str] = {
    as_dialogue: "chats, prompts with completions, preference pairs, or a `text`",
    as_labelled: "a `text` and a `label`",
    as_recording: "an `audio` file and its `text`",
}


def examples(file: File, read: Callable[[Any], Example | None]) -> Iterator[Example]:
    return (example for _, example in numbered_examples(file, read))


def numbered_examples(
    file: File, read: Callable[[Any], Example | None]
) -> Iterator[tuple[int, Example]]:
    """Yields each usable record with its number in the file."""
    for number, record in _records(file, read):
        if (example := read(record)) is not None:
            yield number, example


def check_usable(file: File, read: Callable[[Any], Any]) -> tuple[str, ...]:
    """Refuses a file that is mostly of another kind, and otherwise notes what is left out."""
    usable = [read(record) is not None for _, record in _records(file, read)]
    if not any(usable) or 2 * sum(usable) < len(usable):
        raise Unfit(
            f"Only {sum(usable):,} of the {len(usable):,} records of {file.label} can score this "
            f"kind of model.\nEach should hold {_NEEDS[read]}."
        )
    left_out = len(usable) - sum(usable)
    return (f"Left out {left_out:,} of {len(usable):,} records as unusable.",) if left_out else ()


def check_dataset(file: File) -> None:
    """Refuses a file on which no kind of model could be scored."""
    if all(next(examples(file, read), None) is None for read in _NEEDS):
        raise InputError(
            f"{file.label} has no record to evaluate on.\nIt "
            f"should hold {'; or '.join(_NEEDS.values())}."
        )


def _records(file: File, read: Callable[[Any], Any]) -> Iterator[tuple[int, Any]]:
    records = read_records(file, _COLUMNS)
    for number, record in itertools.islice(records, MAX_RECORDS):
        if not (read is as_dialogue and _is_unwanted(record)):
            yield number, record
    for _ in records:
        raise InputError(f"{file.label} has more than {MAX_RECORDS:,} records.\nTake a sample.")


def _is_unwanted(record: Any) -> bool:
    """KTO's data marks the answers that a model should not give."""
    return isinstance(record, dict) and any(
        str(record.get(key)).strip().lower() == "false" for key in _UNWANTED_IF_FALSE
    )


def _text(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    text = next((record[key] for key in keys if isinstance(record.get(key), str)), None)
    # Stray bytes were read as lone surrogates.
    return text if text is None or text == text.encode(errors="replace").decode() else None
