"""Judges an export by its logits: they match the expected ones, or have lost little.

A target makes its `Match` and `Quality` when it is configured, so this module imports no NumPy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from weightship.errors import CheckFailed
from weightship.model.model import Model
from weightship.progress import in_units
from weightship.release.manifest import Check, Need, not_run, passed

if TYPE_CHECKING:
    import numpy as np

MAX_KL = 1e-4
MAX_RELATIVE_ERROR = 0.01
_BYTES_PER_PARAMETER = 6


@dataclass(frozen=True)
class Match:
    """The check that two runs of the same weights differ by no more than their arithmetic does.

    Attributes:
        fault: What a failure means, as the first words of its error.
        hint: The error's second line.
    """

    name: str
    fault: str
    hint: str = ""
    max_kl: float = MAX_KL


@dataclass(frozen=True)
class Quality:
    """The check that quantised weights stay close to the saved model.

    Attributes:
        subject: The file or folder, as the first words of the error.
        hint: The error's second line.
        max_kl: The recipe's limit, or else the target's default. docs/targets.md has the
            measurements that the defaults come from.
    """

    name: str
    subject: str
    hint: str
    max_kl: float


def check_logits(
    criterion: Match | Quality, expected: Iterable["np.ndarray"], found: Iterable["np.ndarray"]
) -> Check:
    """Compares logits, a row for each position. Returns the passed check, or raises CheckFailed."""
    from weightship.checks.measures import logit_distance

    distance, max_kl = logit_distance(expected, found), criterion.max_kl
    is_close = distance.kl <= max_kl
    if isinstance(criterion, Quality):
        fault = f"{criterion.subject} has lost too much"
        figures = f"KL {distance.kl:.2g} (limit {max_kl:g})"
    else:
        # KL grows with the square of the error.
        max_error = MAX_RELATIVE_ERROR * math.sqrt(max(max_kl / MAX_KL, 1))
        fault, is_close = criterion.fault, is_close and distance.error <= max_error
        figures = (
            f"KL {distance.kl:.1e} (bound {max_kl:g}) and relative error {distance.error:.1e} "
            f"(bound {max_error:.2g})"
        )
    detail = (
        f"{figures} over {distance.positions} positions; "
        f"top choice agrees on {distance.agreement:.1%}"
    )
    if not is_close:
        raise CheckFailed(f"{fault}: {detail}.\n{criterion.hint}".strip())
    return passed(criterion.name, detail)


def required_limit(label: str, max_kl: float | None) -> tuple[str, ...]:
    """Names a limit that the recipe sets, as one of a target's `required_checks`.

    A release that was not checked against this limit is then not up to date.
    """
    return (f"{label} KL at most {max_kl:g}",) if max_kl else ()


def for_want_of_memory(model: Model, *names: str) -> tuple[Check, ...]:
    """Returns the named checks as not run, or none if a runtime can hold the model in float32."""
    needed = _BYTES_PER_PARAMETER * sum(tensor.numel for tensor in model.tensors.values())
    if needed < (free := psutil.virtual_memory().available):
        return ()
    why = f"it would take {in_units(needed)} of memory, and {in_units(free)} are free"
    return tuple(not_run(name, why, Need(memory=needed)) for name in names)
