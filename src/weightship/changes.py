"""What the steps of a release do, in the words of its record and in those of a dry run."""

from dataclasses import dataclass
from typing import Literal

# "input files" lists what was taken from an input's folder and what was left there.
ChangeKind = Literal["edit", "input files", "remark"]


@dataclass(frozen=True)
class Change:
    """One sentence about what a step does to a release. Tokens and names stand in backticks.

    Attributes:
        done: The sentence as release.json records it.
        planned: The sentence as a dry run prints it.
    """

    kind: ChangeKind
    done: str
    planned: str


def action(past: str, infinitive: str, rest: str, kind: ChangeKind = "edit") -> Change:
    """Describes something that a step does, as in `action("Took", "take", "3 tensors.")`."""
    return Change(kind, f"{past} {rest}", f"Would {infinitive} {rest}")


def remark(sentence: str) -> Change:
    """Describes a fact about the release, which reads the same before and after the run."""
    return Change("remark", sentence, sentence)
