"""Compares whole forward passes. The bounds are loose: they catch faults of config and wiring."""

from typing import Any

import numpy as np
import torch

from weightship.checks import measures
from weightship.checks.measures import Distance, as_array
from weightship.checks.per_module import adapted_layers
from weightship.checks.probes import main_inputs, token_ids, tower_inputs
from weightship.client.witness.passes import floats_in
from weightship.errors import CheckFailed, first_line
from weightship.inference.building import Pair
from weightship.inference.overflow import is_finite, watched_pass
from weightship.inference.passes import ForwardPass
from weightship.progress import counted
from weightship.release.manifest import Check, not_run, passed

MAX_KL = 0.05
MAX_RELATIVE_ERROR = 0.2
NAME = "behaviour end to end"
# A witness holds only some of the logits, so it has to be well inside the bounds.
_WITNESS_SHARE = 0.2


def is_settled_by(witnessed: Distance | None) -> bool:
    """Whether the release is so close to a witness's logits that this check would add nothing."""
    return (
        witnessed is not None
        and witnessed.positions > 0
        and witnessed.kl + witnessed.overtaking <= _WITNESS_SHARE * MAX_KL
        and witnessed.error <= _WITNESS_SHARE * MAX_RELATIVE_ERROR
    )


class EndToEndCheck:
    """Runs the source and the release on the same probe, as `PreparedWork`."""

    def __init__(self, pair: Pair) -> None:
        self._pair, source, tokens = pair, pair.source, pair.tokens
        layers = adapted_layers(source)
        self._unreached = unreached = set(layers)
        self._hooks = [
            layer.register_forward_hook(lambda *_, name=name: unreached.discard(name))
            for name, layer in layers.items()
        ]
        ids = token_ids(source, pair.text_ids, tokens) if tokens else None
        self._inputs = main_inputs(source, ids)
        self.passes = [ForwardPass(model, **self._inputs) for model in (source, pair.release)]

    def result(self) -> list[Check]:
        """Returns the check as passed, or raises CheckFailed if the outputs differ."""
        expected, found = (each.result() for each in self.passes)
        if not is_finite(found):
            raise _not_finite(watched_pass(self._pair.release, "forward", self._inputs).overflow)
        checks = _check(self._pair, expected, found, self._unreached)
        for hook in self._hooks:
            hook.remove()
        return checks


def _check(pair: Pair, expected: Any, found: Any, unreached: set[str]) -> list[Check]:
    source, release, tokens = pair.source, pair.release, pair.tokens
    if getattr(expected, "logits", None) is not None:
        is_over_tokens = expected.logits.shape[-1] >= tokens > 0 and expected.logits.ndim == 3
        detail = _compare_logits(expected.logits, found.logits, tokens if is_over_tokens else None)
    else:
        detail = _compare_values("outputs", expected, found)

    why = "no probe reaches them"
    for method, arguments in tower_inputs(source) if unreached else ():
        try:
            expected = getattr(source, method)(**arguments)
        except Exception as error:  # Towers differ too widely for our inputs to suit them all.
            why = f"{method} did not take the probe: {first_line(error)}"
            continue
        detail += "; " + _compare_values(method, expected, getattr(release, method)(**arguments))
    checks = [passed(NAME, f"{detail}; against {pair.reference}")]
    if unreached:
        subject = f"{counted(len(unreached), 'adapted module')}, such as {min(unreached)}"
        checks.append(not_run(f"{NAME}, other modules", f"{subject}: {why}"))
    return checks


def _compare_logits(expected: torch.Tensor, found: torch.Tensor, tokens: int | None) -> str:
    width = tokens or expected.shape[-1]
    everything = found.reshape(-1, found.shape[-1])
    kl, agreed, new, errors = [], [], [], []
    # A row at a time: a vocabulary's worth of float64 for every position would be large.
    for expected_row, row in zip(expected.reshape(-1, expected.shape[-1]), everything, strict=True):
        wanted, got = as_array(expected_row[:width]), as_array(row[:width])
        kl.append(float(measures.kl_divergence(wanted, got)))
        agreed.append(bool(wanted.argmax() == got.argmax()))
        new.append(float(row.softmax(0)[width:].sum()))
        if measures.has_few_classes(width):
            errors.append(float(measures.relative_error(wanted, got, floor=1.0)))
        else:
            unmasked = (each.clip(min=measures.MASKED_LOGIT) for each in (wanted, got))
            errors.append(float(measures.pattern_error(*unmasked)))
    mean_kl, error = sum(kl) / len(kl), float(torch.tensor(errors).median())
    detail = (
        f"KL {abs(mean_kl):.1e} (bound {MAX_KL}) and relative error {error:.1e} (bound "
        f"{MAX_RELATIVE_ERROR}) over {len(kl)} positions; top choice agrees on "
        f"{sum(agreed) / len(agreed):.0%}"
    )
    if not (mean_kl <= MAX_KL and error <= MAX_RELATIVE_ERROR):
        raise _differs(detail)
    if everything.shape[-1] > width:
        detail += f"; new and unused ids take {sum(new) / len(new):.1e} of the probability"
    return detail


def _compare_values(what: str, expected: Any, found: Any) -> str:
    pairs = zip(map(as_array, floats_in(expected)), map(as_array, floats_in(found)), strict=True)
    error = float(np.max([measures.relative_error(wanted, got) for wanted, got in pairs]))
    detail = f"{what} differ by {error:.1e} (bound {MAX_RELATIVE_ERROR})"
    if not error <= MAX_RELATIVE_ERROR:
        raise _differs(detail)
    return detail


def _not_finite(module: str | None) -> CheckFailed:
    return CheckFailed(
        f"The release gives NaN or infinity even in float32, first in {module}.\n"
        "Training may have diverged; use an earlier checkpoint, or correct the config."
    )


def _differs(detail: str) -> CheckFailed:
    return CheckFailed(f"The release does not answer like its source: {detail}.")
