"""The measures by which one model's outputs are compared with another's.

Each takes NumPy arrays, computes in float64, and gives NaN where an input has one, so that no
comparison with a bound can pass. The bounds belong to the checks that use the measures.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

# Models mask a token with a logit of -inf, or of the lowest float. Raised to this value, the token
# still has no probability, and two masks are equal.
MASKED_LOGIT = -1e4
_TINY = 1e-30
_MANY_CLASSES = 16


@dataclass(frozen=True)
class Distance:
    """How far a model's outputs are from the expected ones.

    Attributes:
        error: The median relative error of a row of outputs.
        positions: How many rows were compared as distributions. If none was, `kl` and `agreement`
            are NaN.
        kl: The mean KL divergence over those positions.
        agreement: The share of those positions that have the same top choice.
        overtaking: Where only the expected top tokens are known, as in a witness: the probability
            that another token has gained on them.
    """

    error: float
    positions: int = 0
    kl: float = math.nan
    agreement: float = math.nan
    overtaking: float = 0.0

    def __str__(self) -> str:
        if not self.positions:
            return f"a relative error of {self.error:.1e}"
        return f"a KL of {self.kl:.1e}, and the same top token at {self.agreement:.0%} of positions"


def as_array(values: "torch.Tensor") -> np.ndarray:
    """Converts a torch tensor of any float type to a float64 NumPy array."""
    return values.double().numpy(force=True)


@np.errstate(all="ignore")
def kl_divergence(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Returns KL(expected || found) in nats, for logits along the last axis."""
    log_p, log_q = _log_softmax(expected), _log_softmax(found)
    p = np.exp(log_p)
    return np.where(p == 0, 0.0, p * (log_p - log_q)).sum(axis=-1)


@np.errstate(all="ignore")
def relative_error(
    expected: np.ndarray,
    found: np.ndarray,
    *,
    axis: int | None = None,
    order: float = 2,
    scale: np.ndarray | None = None,
    floor: float = _TINY,
) -> np.ndarray:
    """Returns the norm of the difference, as a share of the norm of the expected values.

    Args:
        axis: The axis along which the norms are taken. By default they cover the whole arrays.
        order: 2 for the Euclidean norm, or infinity for the largest magnitude.
        scale: The values whose norm is the divisor, in place of `expected`.
        floor: The smallest divisor.
    """

    def norm(values: np.ndarray) -> Any:
        return np.linalg.vector_norm(np.asarray(values, np.float64), axis=axis, ord=order)

    difference = np.subtract(found, expected, dtype=np.float64)
    return norm(difference) / np.maximum(norm(expected if scale is None else scale), floor)


def error_of_like_arrays(expected: np.ndarray, found: np.ndarray) -> float:
    """Returns the relative error of a whole array, or infinity if its shape is another."""
    return float(relative_error(expected, found)) if expected.shape == found.shape else math.inf


@np.errstate(all="ignore")
def pattern_error(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Returns the relative error between two rows of logits, after subtracting each row's mean.

    This catches faults in near-uniform logits, where the KL divergence stays small.
    """
    expected, found = (row - row.mean(dtype=np.float64) for row in (expected, found))
    return relative_error(expected, found)


def has_few_classes(width: int) -> bool:
    """Tells whether `width`, a model's number of outputs, is under 16.

    So few outputs, such as a reward model's lone score, may be near zero by chance, and are then a
    poor divisor for a relative error.
    """
    return width < _MANY_CLASSES


@np.errstate(all="ignore")
def logit_distance(expected: Iterable[np.ndarray], found: Iterable[np.ndarray]) -> Distance:
    """Returns the KL divergence, relative error and top-token agreement of two sets of logits.

    Each side gives a row for each position, and only the positions and token ids that both have
    count. The KL is the mean over the positions, and the error the median. The rows are compared
    one at a time, to save memory.
    """
    kl, errors, agreed = [], [], []
    for rows in zip(expected, found, strict=False):
        width = min(map(len, rows))  # A converter may drop rows that no token has.
        wanted, got = (_shifted(row[:width]).clip(min=MASKED_LOGIT) for row in rows)
        kl.append(kl_divergence(wanted, got))
        errors.append(pattern_error(wanted, got))
        agreed.append(wanted.argmax() == got.argmax())
    mean_kl = abs(float(np.mean(kl)))  # Rounding may leave it just below zero.
    return Distance(float(np.median(errors)), len(kl), mean_kl, float(np.mean(agreed)))


def _shifted(logits: np.ndarray) -> np.ndarray:
    """Returns the logits in float64, shifted so that the largest of each row is zero."""
    return logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the log-probabilities along the last axis, in float64."""
    shifted = _shifted(logits)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
