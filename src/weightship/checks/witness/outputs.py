"""Runs a model on the witness's probes, and compares what it makes of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from weightship.checkpoints.witness import Pass, SmallModule, Witness
from weightship.checks import measures
from weightship.checks.measures import Distance, as_array
from weightship.checks.rounding import precision_of
from weightship.checks.witness.findings import Finding
from weightship.client.witness import passes, probes

# Bounds on a relative error, in steps of the coarsest float type that was involved.
_BLOCK_STEPS = 8
_ANSWER_STEPS = 32
_FINEST_STEP = 2.0**-13  # In float32, kernels differ by more than its own step.
_CURVE_ERROR = 2.0**-10  # GELU's approximations are within this of each other.
# Lower outputs are masks, and are compared as equal. It is far below any block's own values.
_LOWEST_OUTPUT = -1e8


class OtherInputs(Exception):
    """A probe's inputs are not those that the recorder makes for this model."""


def small_module_findings(witness: Witness, model: Any) -> Iterator[Finding]:
    known = list(passes.small_modules(model))
    for sample in (each for each in witness.small_modules if len(each.values)):
        alike = [each for each in known if each["kind"] == sample.kind]
        twins = [each for each in alike if each["name"] == sample.name]
        if not twins and alike and min(_small_share(sample, each) for each in alike) > 1:
            # Under another transformers, a module may have another name, or be left out unused.
            recorded = [each for each in witness.small_modules if each.kind == sample.kind]
            twins = [t for t in alike if all(_small_share(each, t) > 1 for each in recorded)]
        if twins:
            what = "frequencies" if sample.kind == "RoPE" else "values"
            share = _small_share(sample, twins[0])
            yield Finding(sample.name, f"has other {what}: another {sample.kind} setting", share)


def _small_share(sample: SmallModule, twin: dict[str, Any]) -> float:
    expected, found = torch.as_tensor(sample.values), twin["values"]
    if found.shape != expected.shape:
        return torch.inf
    if sample.kind == "activation":
        return float(measures.relative_error(as_array(expected), as_array(found))) / _CURVE_ERROR
    limits = torch.finfo(precision_of(expected))  # `model.to(bfloat16)` rounds them.
    errors = (found - expected).abs() / expected.abs().clamp(min=limits.smallest_normal)
    return float(errors.max()) / max(limits.eps, _FINEST_STEP)


def run(model: Any, probe: Pass) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    """Returns the answer, and the samples of the blocks. Raises OtherInputs."""
    inputs = {
        name: given.model_dump(mode="json", exclude_defaults=True)
        for name, given in probe.inputs.items()
    }
    if not _are_made_for(model, probe.method, inputs):
        raise OtherInputs
    call = model if probe.method == "forward" else getattr(model, probe.method)
    return passes.run(call, model, probe.method, inputs, is_isolating=probe.is_isolating)


def _are_made_for(model: Any, method: str, inputs: probes.Inputs) -> bool:
    """The model decides the shapes, so a witness cannot make a pass larger than a usual one."""
    (ids,) = (inputs.get("input_ids") or inputs.get("decoder_input_ids") or {}).get("ids", [[]])
    with contextlib.suppress(Exception):  # No probe can be made for this model.
        rows = getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)
        if len(ids) > probes.max_tokens(model) or any(index >= rows for index in ids):
            return False
        if method == "forward":
            return inputs == probes.main_inputs(model, ids) and {"ids": [[]]} not in inputs.values()
        own = dict(probes.tower_inputs(model))[method]
        # Versions of transformers differ in whether a tower is told the size of its image.
        size = {"image_sizes": {"ids": [own.get("pixel_values", {}).get("noise", [])[2:]]}}
        return size | inputs == size | own
    return False


def has_the_same_blocks(probe: Pass, blocks: list[dict[str, Any]]) -> bool:
    recorded = [(sample.side, len(sample.values)) for sample in probe.blocks]
    return recorded == [(sample["side"], sample["values"].numel()) for sample in blocks]


def block_findings(probe: Pass, blocks: list[dict[str, Any]], step: float) -> Iterator[Finding]:
    bound = _BLOCK_STEPS * max(step, _FINEST_STEP)
    for sample, found in zip(probe.blocks, (each["values"] for each in blocks), strict=True):
        expected = torch.as_tensor(sample.values).view(found.shape)
        # The rows of large and of small inputs, each on their own.
        error = max(_typical_error(expected[odd::2], found[odd::2]) for odd in (0, 1))
        text = f"its {sample.side} differs by {error:.1%}, where rounding explains {bound:.1%}"
        yield Finding(sample.name, text, error / bound)


def answer_finding(probe: Pass, distance: Distance, step: float) -> Finding:
    bound = (_BLOCK_STEPS if probe.is_isolating else _ANSWER_STEPS) * max(step, _FINEST_STEP)
    subject = "the output" if probe.method == "forward" else f"the output of {probe.method}"
    subject += " after the last block" if probe.is_isolating else ""
    text = f"differs by {distance.error:.1%}, where rounding explains {bound:.1%}"
    return Finding(subject, text, distance.error / bound)


def distance(probe: Pass, answer: torch.Tensor, tokens: int | None) -> Distance:
    """Measures how far an answer is from the recorded one, over the columns that were recorded.

    Args:
        tokens: The first id whose rows the recipe has set. It and later ids are not compared.
    """
    columns = torch.tensor(probe.columns)
    if len(answer) != probe.height or answer.shape[1] <= int(columns.max()):
        return Distance(torch.inf)
    rows = answer[list(probe.rows)].float()
    found = rows.gather(1, columns)
    expected = torch.as_tensor(probe.values).view(found.shape)
    is_new = columns >= tokens if probe.is_over_tokens and tokens else columns < 0
    found = found.where(~is_new, expected)
    floor = 1.0 if measures.has_few_classes(columns.shape[1]) else 1e-30
    error = _typical_error(expected, found, floor)
    if probe.is_isolating or not probe.is_over_tokens:
        return Distance(error)
    unmasked = (as_array(each).clip(min=measures.MASKED_LOGIT) for each in (expected, found))
    agreement = (expected.argmax(1) == found.argmax(1)).float().mean()
    kl = abs(float(measures.kl_divergence(*unmasked).mean()))
    best_other = rows.scatter_(1, columns, -torch.inf)[:, :tokens].amax(1, keepdim=True)
    odds = torch.cat([found, best_other], 1).softmax(1)
    overtaking = (odds[:, -1] - odds[:, :-1].amin(1)).clamp(min=0).mean()
    return Distance(error, len(found), kl, float(agreement), float(overtaking))


def _typical_error(expected: torch.Tensor, found: torch.Tensor, floor: float = 1e-30) -> float:
    """Returns the median error of a row, since rounding may send a few rows to other experts."""
    wanted, got = (as_array(each).clip(min=_LOWEST_OUTPUT) for each in (expected, found))
    usable = np.isfinite(wanted).all(axis=1)  # Noise may overflow float16 where text does not.
    errors = torch.from_numpy(measures.relative_error(wanted, got, axis=1, floor=floor)[usable])
    return float(errors.nan_to_num(torch.inf).median()) if usable.any() else 0.0
