"""Checks an export by its logits: they must match the expected ones, or have lost little.

A target makes its `Match` and `Quality` when it is configured, so this module imports no NumPy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.errors import CheckFailed
from weightship.model.model import Model
from weightship.progress import format_size
from weightship.release.manifest import Check, Need, not_run, passed
from weightship.resources import available_memory

if TYPE_CHECKING:
    import numpy as np

MAX_KL = 1e-4
MAX_RELATIVE_ERROR = 0.01
_BYTES_PER_PARAMETER = 6


@dataclass(frozen=True)
class Match:
    """The criterion that two runs of the same weights differ only as much as their arithmetic.

    Attributes:
        name: The check's name in the release.
        fault: What a failure means, as the first words of its error.
        hint: The error's second line.
        max_kl: The bound on the mean KL divergence. The bound on the relative error grows with it.
    """

    name: str
    fault: str
    hint: str = ""
    max_kl: float = MAX_KL


@dataclass(frozen=True)
class Quality:
    """The criterion that quantised weights stay close to the saved model.

    Attributes:
        name: The check's name in the release.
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
    """Checks that the logits `found` are within `criterion`'s bounds of the `expected` ones.

    Both have a row for each position. A `Quality` bounds the KL divergence, and a `Match` the
    relative error too. Returns the passed check, or raises CheckFailed.
    """
    from weightship.inference.measures import logit_distance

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


def kl_limit_requirement(label: str, max_kl: float | None) -> tuple[str, ...]:
    """Returns the name of the check that a recipe's KL limit requires, or () if it sets none.

    For example: `("mlx KL at most 0.05",)`. `label` names the export. A release that lacks this
    check does not count as up to date.
    """
    return (f"{label} KL at most {max_kl:g}",) if max_kl else ()


def not_run_if_too_large(model: Model, *names: str) -> tuple[Check, ...]:
    """Returns a "not run" result for each check in `names`, if `model` is too large to load.

    Loading it in float32 is taken to need 6 bytes of free memory per parameter. The result is empty
    if it fits, and the caller should then run the checks.
    """
    needed = _BYTES_PER_PARAMETER * sum(tensor.numel for tensor in model.tensors.values())
    if needed < (free := available_memory()):
        return ()
    why = f"it would take {format_size(needed)} of memory, and {format_size(free)} are free"
    return tuple(not_run(name, why, Need(memory=needed)) for name in names)
