"""A runtime's logits against a reference's: as a proof, and as a measure of quality."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import psutil

from weightship.errors import CheckFailed
from weightship.model.model import Model
from weightship.progress import in_units
from weightship.release.manifest import Check, Need, not_run, passed

MAX_KL = 1e-4
# Near-uniform logits hide a fault from the KL, but not from their own pattern.
MAX_RELATIVE_ERROR = 0.01


@dataclass(frozen=True)
class Distance:
    kl: float
    relative_error: float
    agreement: float
    positions: int


def distance(expected: Iterable[np.ndarray], found: Iterable[np.ndarray]) -> Distance:
    """Over the positions that both have."""
    kl, errors, agreed = [], [], []
    for wanted, got in zip(expected, found, strict=False):
        width = min(len(wanted), len(got))  # A converter may drop rows that no token has.
        p, q = _log_softmax(wanted[:width]), _log_softmax(got[:width])
        agreed.append(p.argmax() == q.argmax())
        kl.append((np.exp(p) * (p - q)).sum())
        errors.append((p - q).std() / max(p.std(), 1e-30))
    figures = (abs(np.mean(kl)), np.median(errors), np.mean(agreed))
    return Distance(float(figures[0]), float(figures[1]), float(figures[2]), len(kl))


def proof(name: str, found: Distance, fault: str, hint: str = "", bound: float = MAX_KL) -> Check:
    """For two runs of the same weights. `fault` and `hint` are the lines of the error."""
    # KL grows with the square of the error.
    error_bound = MAX_RELATIVE_ERROR * math.sqrt(max(bound / MAX_KL, 1))
    detail = (
        f"KL {found.kl:.1e} (bound {bound:g}) and relative error {found.relative_error:.1e} "
        f"(bound {error_bound:.2g}) over {found.positions} positions; top choice agrees on "
        f"{found.agreement:.1%}"
    )
    if not (found.kl <= bound and found.relative_error <= error_bound):
        raise CheckFailed(f"{fault}: {detail}.\n{hint}".strip())
    return passed(name, detail)


def quality(name: str, found: Distance, limit: float, subject: str, way_out: str) -> Check:
    """For quantised weights against the saved model."""
    detail = (
        f"KL {found.kl:.2g} (limit {limit:g}) over {found.positions} positions; "
        f"top choice agrees on {found.agreement:.1%}"
    )
    if not found.kl <= limit:
        raise CheckFailed(f"{subject} has lost too much: {detail}.\n{way_out}")
    return passed(name, detail)


def for_want_of_memory(model: Model, *names: str) -> tuple[Check, ...]:
    """These checks as not run, unless a runtime can hold the model in float32."""
    needed = 6 * sum(tensor.numel for tensor in model.tensors.values())
    if needed < (free := psutil.virtual_memory().available):
        return ()
    why = f"it would take {in_units(needed)} of memory, and {in_units(free)} are free"
    return tuple(not_run(name, why, Need(memory=needed)) for name in names)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = (logits.astype(np.float64) - logits.max()).clip(min=-1e4)
    return shifted - np.log(np.exp(shifted).sum())
