"""Scores, kept in `.scores/ID/` beside a release, on a disk or in a store.

A published release is never edited, while the data and the live release change. Nothing here
holds held-out text. A file that is lost or damaged only costs another scoring. Each file has a
checksum. Files of earlier versions have none, so the records also refuse impossible figures.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from weightship.errors import InputError
from weightship.references import parent_of
from weightship.release.destinations.store import store_for
from weightship.release.evaluation import FIRST_RELEASED_METHOD, MAX_FIGURE, Direction, Evaluation
from weightship.release.manifest import Manifest, Record
from weightship.storage.places import file_at
from weightship.storage.text import digest_of, read_json_object

_FOLDER = ".scores"
_CHECKSUM = "checksum"
SUMMARY, VERDICT = "summary", "verdict"

Figure = Annotated[float, Field(gt=-MAX_FIGURE, lt=MAX_FIGURE)]
Count = Annotated[float, Field(ge=0, lt=MAX_FIGURE, multiple_of=1)]

Kind = TypeVar("Kind", bound=Record)


class Score(Record):
    """The ratio of two sums over the records, such as word errors to words.

    Attributes:
        counts: Zero for a record that the model cannot take.
        standard_error: That of a command's single figure, where it gives one.
    """

    better: Direction
    totals: tuple[Figure, ...]
    counts: tuple[Count, ...]
    is_per_record: bool = True
    standard_error: Figure | None = None

    @model_validator(mode="after")
    def _has_a_value(self) -> Self:
        if len(self.totals) != len(self.counts) or not any(self.counts):
            raise ValueError("needs a total and a count for each record, and a count above zero")
        return self

    @property
    def value(self) -> float:
        return sum(self.totals) / sum(self.counts)


class Scorecard(Record):
    """How one model did on the dataset, or under the command.

    Attributes:
        details: Further figures of each record, which the comparison needs but does not show.
        hidden: For each record, a checksum of where the chat template leaves out text, or zero.
        restored: `scores` and `details` with that text put back. Empty if none is left out.
        numbered_classes: The model's classes, if the dataset's labels were read as their numbers.
        never_stops: It is a chat model that predicts the responses, but not that they end.
        answers: By prompt.
    """

    scores: dict[str, Score] = Field(min_length=1)
    details: dict[str, Score] = Field(default_factory=dict)
    hidden: tuple[int, ...] = ()
    restored: dict[str, Score] = Field(default_factory=dict)
    numbered_classes: dict[int, str] = Field(default_factory=dict)
    never_stops: bool = False
    answers: dict[str, str] = Field(default_factory=dict)
    notes: tuple[str, ...] = ()
    method: int = FIRST_RELEASED_METHOD


class Summary(Record):
    """A release's latest scores, whichever side of the comparison it was on."""

    exam: str
    values: dict[str, Figure] = Field(min_length=1)


class Sample(Record):
    prompt: str
    answer: str
    rivals_answer: str | None = None


class Verdict(Record):
    """A release's latest evaluation. `changes` is each tensor's distance from the rival's."""

    evaluation: Evaluation
    samples: tuple[Sample, ...] = ()
    changes: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _decides_something(self) -> Self:
        if self.evaluation.is_damaged:
            raise ValueError("holds no figures that could decide")
        return self


@dataclass(frozen=True)
class ScoreFolder:
    """The records of the release with this id, which is at `place` or would go there."""

    place: Path | str
    id: str

    @property
    def folder(self) -> str:
        return f"{parent_of(os.fspath(self.place))}/{_FOLDER}/{_as_name(self.id)}"

    def read(self, name: str, kind: type[Kind]) -> Kind | None:
        """Returns the record, or None if its file is missing or damaged."""
        with contextlib.suppress(InputError, ValidationError):
            if file := file_at(self._path(name)):
                content = read_json_object(file)
                if content.pop(_CHECKSUM, None) in (None, digest_of(content)):
                    return kind.model_validate(content)
        return None

    def write(self, name: str, record: Record) -> None:
        content = record.model_dump(mode="json")
        content[_CHECKSUM] = digest_of(content)
        store_for(self.place).put(self._path(name), json.dumps(content).encode())

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}.json"


def verdict_against(release_id: str) -> str:
    """Names the record of a comparison with that release, which later verdicts leave in place."""
    return f"against-{_as_name(release_id)}"


def _as_name(release_id: str) -> str:
    # The id is from a release.json, which may be anyone's.
    return "".join(filter(str.isalnum, release_id)) or "_"


def verdict_of(place: Path | str, manifest: Manifest) -> Verdict | None:
    """Returns the release's latest verdict, or else the one that it was published with."""
    if found := ScoreFolder(place, manifest.id).read(VERDICT, Verdict):
        return found
    if manifest.evaluation and not manifest.evaluation.is_damaged:
        return Verdict(evaluation=manifest.evaluation)
    return None
