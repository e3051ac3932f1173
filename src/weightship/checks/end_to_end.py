"""Compares the outputs of whole forward passes through the source and the release.

The bounds are loose, since rounding adds up over the layers. They catch faults of config and
wiring, which `per_module` cannot see.
"""

from typing import Any

import numpy as np
import torch

from weightship.checks.loaded_models import (
    SourceAndRelease,
    adapted_layers,
    main_inputs,
    probe_token_ids,
    tower_inputs,
)
from weightship.checks.probed_part import probed_part
from weightship.client.witness.passes import float_tensors_in
from weightship.errors import CheckFailed, first_line
from weightship.inference import measures
from weightship.inference.measures import Distance, as_array
from weightship.inference.overflow import is_finite, run_watching_overflow
from weightship.inference.passes import ForwardPass
from weightship.model.vocab_size import has_audio_vocabulary
from weightship.progress import counted
from weightship.release.manifest import Check, not_run, passed

MAX_KL = 0.05
MAX_RELATIVE_ERROR = 0.2
NAME = "behaviour end to end"
# A witness holds only some of the logits, so it settles the check only within this share of the
# bounds.
_WITNESS_SHARE = 0.2


def is_settled_by(distance: Distance | None) -> bool:
    """Tells whether the release matches its witness so well that the source need not be run.

    That takes a KL divergence and a relative error within a fifth of the end-to-end check's bounds.
    Probability gained by tokens that the witness does not list is added to the KL. `distance` is
    how far the release's logits are from the witness's, or None if that was not measured.
    """
    return (
        distance is not None
        and distance.positions > 0
        and distance.kl + distance.overtaking <= _WITNESS_SHARE * MAX_KL
        and distance.error <= _WITNESS_SHARE * MAX_RELATIVE_ERROR
    )


class EndToEndCheck:
    """The check that the source and the release answer one probe alike, as `PreparedWork`.

    It also notes which adapted layers the probe never reaches, so that the report can name them.
    """

    def __init__(self, pair: SourceAndRelease) -> None:
        self._pair, source, source_vocab_size = pair, pair.source, pair.source_vocab_size
        self._part = probed_part(source, source_vocab_size)  # Before the hooks, as it runs layers.
        layers = adapted_layers(source)
        self._unreached = unreached = set(layers)
        self._hooks = [
            layer.register_forward_hook(lambda *_, name=name: unreached.discard(name))
            for name, layer in layers.items()
        ]
        parts = [model.get_submodule(self._part) for model in (source, pair.release)]
        ids = (
            probe_token_ids(source, pair.text_ids, source_vocab_size) if source_vocab_size else None
        )
        self._inputs, self._has_drawn = main_inputs(parts[0], ids), False
        self._parts = parts
        self.passes = [ForwardPass(self._run, part) for part in parts]

    def result(self) -> list[Check]:
        """Compares the source's and the release's outputs on a test input, and returns the checks.

        Adapted layers that the input never reached are reported as not checked. Raises CheckFailed
        if the outputs differ, or if the release's are not finite.
        """
        expected, found = (each.result() for each in self.passes)
        if self._has_drawn:  # The passes' threads shared one generator, and got unlike numbers.
            expected, found = map(self._run_seeded, self._parts)
        if not is_finite(found):
            part = self._pair.release.get_submodule(self._part)
            raise _not_finite_error(run_watching_overflow(part, "forward", self._inputs).overflow)
        checks = _compare_outputs(self._pair, expected, found, self._unreached)
        if self._part:
            why = f"it needs inputs of its own, so the probe ran through `{self._part}`"
            checks.append(not_run(f"{NAME}, the model's own forward", why))
        for hook in self._hooks:
            hook.remove()
        return checks

    def _run(self, part: Any) -> Any:
        """Runs a model on the probe, and notes if it draws random numbers, as VITS does."""
        before = torch.get_rng_state()
        outputs = part(**self._inputs)
        if not torch.equal(before, torch.get_rng_state()):
            self._has_drawn = True
        return outputs

    def _run_seeded(self, part: Any) -> Any:
        """Runs a model on the probe, with the same random numbers every time."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return part(**self._inputs)


def _compare_outputs(
    pair: SourceAndRelease, expected: Any, found: Any, unreached: set[str]
) -> list[Check]:
    """Compares the source's output, `expected`, with the release's, and returns the checks.

    `unreached` names the adapted layers that the forward pass did not run. If there are any, the
    image and audio encoders are run and compared too. Hooks remove from `unreached` the layers that
    run then, and the rest are reported as not checked. Raises CheckFailed if the outputs differ.
    """
    source, release, source_vocab_size = pair.source, pair.release, pair.source_vocab_size
    if getattr(expected, "logits", None) is not None:
        is_over_tokens = not has_audio_vocabulary(pair.planned.model) and (
            expected.logits.shape[-1] >= source_vocab_size > 0 and expected.logits.ndim == 3
        )
        detail = _compare_logits(
            expected.logits, found.logits, source_vocab_size if is_over_tokens else None
        )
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
    checks = [passed(NAME, f"{detail}; against {pair.reference_label}")]
    if unreached:
        subject = f"{counted(len(unreached), 'adapted module')}, such as {min(unreached)}"
        checks.append(not_run(f"{NAME}, other modules", f"{subject}: {why}"))
    return checks


def _compare_logits(
    expected: torch.Tensor, found: torch.Tensor, source_vocab_size: int | None
) -> str:
    """Compares two sets of logits, and returns their KL divergence and relative error as text.

    They are the mean KL and the median error over the positions. Raises CheckFailed if either is
    above its bound. Only the first `source_vocab_size` columns are compared. With None, as for a
    classifier or for audio codes, all columns are compared, and there must be as many.
    """
    if source_vocab_size is None and expected.shape != found.shape:
        raise _mismatch_error(f"it has {found.shape[-1]} logits, not {expected.shape[-1]}")
    width = source_vocab_size or expected.shape[-1]
    everything = found.reshape(-1, found.shape[-1])
    kl, agreed, new_mass, errors = [], [], [], []
    # A row at a time: a vocabulary's worth of float64 for every position would be large.
    for expected_row, row in zip(expected.reshape(-1, expected.shape[-1]), everything, strict=True):
        wanted, got = as_array(expected_row[:width]), as_array(row[:width])
        kl.append(float(measures.kl_divergence(wanted, got)))
        agreed.append(bool(wanted.argmax() == got.argmax()))
        new_mass.append(float(row.softmax(0)[width:].sum()))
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
        raise _mismatch_error(detail)
    if everything.shape[-1] > width:
        detail += (
            f"; new and unused ids take {sum(new_mass) / len(new_mass):.1e} of the probability"
        )
    return detail


def _compare_values(what: str, expected: Any, found: Any) -> str:
    """Compares two outputs that are not logits, by the worst relative error of their tensors.

    Returns that error as text for the report, under the name `what`. Raises CheckFailed if it is
    above the bound.
    """
    pairs = zip(
        map(as_array, float_tensors_in(expected)),
        map(as_array, float_tensors_in(found)),
        strict=True,
    )
    errors = []
    for wanted, got in pairs:
        if wanted.shape != got.shape:  # A model that speaks decides for how long.
            raise _mismatch_error(f"its {what} have the shape {got.shape}, not {wanted.shape}")
        errors.append(measures.relative_error(wanted, got))
    error = float(np.max(errors))
    detail = f"{what} differ by {error:.1e} (bound {MAX_RELATIVE_ERROR})"
    if not error <= MAX_RELATIVE_ERROR:
        raise _mismatch_error(detail)
    return detail


def _not_finite_error(module: str | None) -> CheckFailed:
    """Returns the error for a release whose float32 output stops being finite in `module`."""
    return CheckFailed(
        f"The release gives NaN or infinity even in float32, first in {module}.\n"
        "Training may have diverged; use an earlier checkpoint, or correct the config."
    )


def _mismatch_error(detail: str) -> CheckFailed:
    """Returns the error for a release whose outputs are too far from its source's.

    `detail` gives the measured differences and their bounds.
    """
    return CheckFailed(f"The release does not answer like its source: {detail}.")
