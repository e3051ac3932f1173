"""The gate's stored scores, kept in `.scores/ID/` beside a release, on a disk or in a store.

They lie outside the release because a published release is never edited, while the held-out data
and the live release change. The folder has a `Scorecard` for each eval set, the latest `Summary`
and `Verdict`, and the verdict against each live release that this one was compared with.

Nothing here holds held-out text. A file that is lost or damaged only costs another scoring. Each
file has a checksum. Files of earlier versions have none, so the records also refuse impossible
figures.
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
from weightship.release.evaluation import (
    FIRST_RELEASED_METHOD,
    MAX_FIGURE,
    USES_STORED_KEYS,
    Direction,
    Evaluation,
    stored_as,
)
from weightship.release.manifest import Manifest, Record
from weightship.storage.paths import file_at
from weightship.storage.text import digest_of, read_json_object

_FOLDER = ".scores"
_CHECKSUM = "checksum"
SUMMARY, VERDICT = "summary", "verdict"  # The names of two records in a `ScoreFolder`.

Figure = Annotated[float, Field(gt=-MAX_FIGURE, lt=MAX_FIGURE)]
Count = Annotated[float, Field(ge=0, lt=MAX_FIGURE, multiple_of=1)]

RecordT = TypeVar("RecordT", bound=Record)


class Score(Record):
    """One model's score, as the ratio of two sums over the records: word errors to words, say.

    Each record's figures are kept, so that two models can be compared record by record.

    Attributes:
        better: Whether a higher or a lower value is the better one.
        totals: Each record's part of the numerator.
        counts: Each record's part of the denominator. Zero for a record that the model cannot take.
        is_per_record: False for a command's single figure, which is stored as one total.
        standard_error: The standard error of a command's single figure, if the command gives one.
    """

    better: Direction
    totals: tuple[Figure, ...]
    counts: tuple[Count, ...]
    is_per_record: bool = True
    standard_error: Figure | None = None

    @model_validator(mode="after")
    def _check_has_value(self) -> Self:
        """Raises ValueError unless the totals and counts pair up, and their ratio is defined."""
        if len(self.totals) != len(self.counts) or not any(self.counts):
            raise ValueError("needs a total and a count for each record, and a count above zero")
        return self

    @property
    def value(self) -> float:
        """The score over the whole held-out set: the sum of `totals` over the sum of `counts`."""
        return sum(self.totals) / sum(self.counts)


class Scorecard(Record):
    """One model's results on the held-out dataset, or from the recipe's command.

    Attributes:
        scores: The scores that are compared and shown, by name.
        details: Further figures of each record, which the comparison needs but does not show.
        hidden: For each record, a checksum of where the chat template leaves out text, or zero.
            Empty if the template leaves out none.
        restored: `scores` and `details` with that text put back. Empty if none is left out.
        numbered_classes: The model's classes, if the dataset's labels were read as their numbers.
        never_stops: The model is a chat model that predicts the responses, but not that they end.
        answers: The model's answer to each sample prompt.
        notes: Sentences on records that were left out, or scored only in part.
        method: The version of the gate's rules. A scorecard of another version is not reused.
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
    """A release's latest scores, whether it got them as the new release or as the baseline.

    Attributes:
        eval_set_digest: Identifies the eval set. Two summaries are comparable only if it is equal.
        values: Each score's value, by name.
    """

    model_config = USES_STORED_KEYS

    eval_set_digest: Annotated[str, stored_as("exam")]
    values: dict[str, Figure] = Field(min_length=1)


class Sample(Record):
    """A sample prompt, with the release's answer and the baseline's if there is one."""

    model_config = USES_STORED_KEYS

    prompt: str
    answer: str
    baseline_answer: Annotated[str | None, stored_as("rivals_answer")] = None


class Verdict(Record):
    """An evaluation of a release, with what the reports show beside it.

    Attributes:
        samples: Both models' answers to the sample prompts.
        changes: Each tensor's relative distance from the baseline's tensor of the same name.
    """

    evaluation: Evaluation
    samples: tuple[Sample, ...] = ()
    changes: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_not_damaged(self) -> Self:
        """Raises ValueError if the evaluation has impossible values, such as a NaN.

        A damaged verdict on disk then fails to load, and is not reused.
        """
        if self.evaluation.is_damaged:
            raise ValueError("holds no figures that could decide")
        return self


@dataclass(frozen=True)
class ScoreFolder:
    """Reads and writes the records that are kept beside one release.

    Attributes:
        location: The release's path or URL. The release need not be published yet.
        id: The release's id.
    """

    location: Path | str
    id: str

    @property
    def folder(self) -> str:
        """The path or URL of the release's `.scores/ID` folder."""
        return f"{parent_of(os.fspath(self.location))}/{_FOLDER}/{_safe_name(self.id)}"

    def read(self, name: str, kind: type[RecordT]) -> RecordT | None:
        """Reads `NAME.json` from the release's scores folder, as a record of the class `kind`.

        Returns None if the file is missing or damaged.
        """
        with contextlib.suppress(InputError, ValidationError):
            if file := file_at(self._path(name)):
                content = read_json_object(file)
                if content.pop(_CHECKSUM, None) in (None, digest_of(content)):
                    return kind.model_validate(content)
        return None

    def write(self, name: str, record: Record) -> None:
        """Writes or replaces `NAME.json` in the release's scores folder, adding a checksum."""
        content = record.model_dump(mode="json")
        content[_CHECKSUM] = digest_of(content)
        store_for(self.location).put(self._path(name), json.dumps(content).encode())

    def _path(self, name: str) -> str:
        """Returns the path or URL of `NAME.json` in the release's scores folder."""
        return f"{self.folder}/{name}.json"


def verdict_name_against(release_id: str) -> str:
    """Returns "against-ID", the name for storing a gate verdict with `release_id` as baseline.

    The release's latest verdict is replaced at each evaluation, but this copy stays. So the
    evaluation by which a release went live can still be found.
    """
    return f"against-{_safe_name(release_id)}"


def _safe_name(release_id: str) -> str:
    """Reduces a release's id to letters and digits, so that it is safe in a path.

    The id comes from a release.json, which may be anyone's.
    """
    return "".join(filter(str.isalnum, release_id)) or "_"


def verdict_of(location: Path | str, manifest: Manifest) -> Verdict | None:
    """Returns the gate's latest verdict on a release, or else the one in its `manifest`.

    The latest is stored in `.scores` beside `location`. The result is None if the release was never
    evaluated, or if both are damaged.
    """
    if found := ScoreFolder(location, manifest.id).read(VERDICT, Verdict):
        return found
    if manifest.evaluation and not manifest.evaluation.is_damaged:
        return Verdict(evaluation=manifest.evaluation)
    return None
