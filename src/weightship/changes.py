"""Describes what the steps of a release do, for release.json and for a dry run.

A step returns a `Change` for each thing that it does. The change holds its sentence in two tenses,
so that no code has to parse or rewrite English.
"""

from dataclasses import dataclass
from typing import Literal

# An "edit" alters the model, and a "remark" only states a fact. "input files" lists what was taken
# from an input's folder and what was left there.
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
    """Returns a `Change`, a sentence about what a step does to a release, in two tenses.

    `action("Took", "take", "3 tensors.")` reads "Took 3 tensors." in release.json, and "Would take
    3 tensors." in a dry run.
    """
    return Change(kind, f"{past} {rest}", f"Would {infinitive} {rest}")


def remark(sentence: str) -> Change:
    """Returns a `Change` that states a fact about the release, for its list of changes.

    Unlike an `action`, it reads alike in a dry run and in release.json.
    """
    return Change("remark", sentence, sentence)
