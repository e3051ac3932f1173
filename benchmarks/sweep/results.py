"""What became of each case, kept in one JSON Lines file for each format."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

TUNINGS = {"lora": "LoRA", "full": "full"}


class Case(NamedTuple):
    """A family or model type, how it is fine-tuned, and the format that it is released in."""

    name: str
    tuning: str
    format: str


class Outcome(StrEnum):
    """How a case can end."""

    RIGHT = "right"
    NOT_IN_RUNTIME = "not in the runtime"
    REFUSED = "refused"
    REFUSED_LATE = "refused late"
    WRONG = "wrong"
    CRASHED = "crashed"
    NOT_JUDGED = "not judged"
    NO_MODEL = "no tiny model"

    @property
    def is_fault(self) -> bool:
        """Tells whether weightship did what it must never do."""
        return self in (Outcome.REFUSED_LATE, Outcome.WRONG, Outcome.CRASHED)


@dataclass(frozen=True)
class Result:
    """The end of one case.

    Attributes:
        detail: The refusal or the exception, or how far the release is from the live model.
        not_run: The names of the release's own checks that were not run.
    """

    outcome: Outcome
    detail: str
    not_run: tuple[str, ...] = ()


def read_results(folder: Path) -> dict[Case, Result]:
    """Returns the stored results."""
    results = {}
    for file in sorted(folder.glob("*.jsonl")):
        for row in map(json.loads, file.read_text().splitlines()):
            result = Result(Outcome(row["outcome"]), row["detail"], tuple(row["not_run"]))
            results[Case(row["name"], row["tuning"], file.stem)] = result
    return results


def store_result(folder: Path, case: Case, result: Result) -> None:
    """Stores a result in place of the case's earlier one. Sorted lines keep diffs short."""
    folder.mkdir(parents=True, exist_ok=True)
    file, key = folder / f"{case.format}.jsonl", {"name": case.name, "tuning": case.tuning}
    start = json.dumps(key).removesuffix("}")
    lines = file.read_text().splitlines() if file.exists() else []
    lines = [line for line in lines if not line.startswith(start)]
    lines.append(json.dumps(key | asdict(result)))
    draft = file.with_suffix(".new")
    draft.write_text("\n".join(sorted(lines)) + "\n")
    draft.replace(file)
