"""Runs a model on the witness's probes, and compares its outputs with the recorded ones.

There are three levels: small modules (RoPE's frequencies and activation curves), single blocks, and
the final output. An *isolating* probe feeds each block seeded noise, so that rounding does not add
up over the layers. A *plain* probe is an ordinary forward pass.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from weightship.checkpoints.witness import Pass, SmallModule, Witness
from weightship.checks.rounding import precision_of
from weightship.checks.witness.findings import WitnessFinding
from weightship.client.witness import passes, probes
from weightship.inference import measures
from weightship.inference.measures import Distance, as_array

# Bounds on a relative error, in steps: multiples of the coarsest float type's epsilon.
_BLOCK_STEPS = 8
_OUTPUT_STEPS = 32
_FINEST_STEP = 2.0**-13  # In float32, kernels differ by more than its own step.
_CURVE_ERROR = 2.0**-10  # GELU's approximations are within this of each other.
# Lower outputs are masks, and are compared as equal. It is far below any block's own values.
_LOWEST_OUTPUT = -1e8


class UnexpectedProbeInputs(Exception):
    """A probe's recorded inputs are not those that the recorder makes for this model."""


def rope_and_activation_findings(witness: Witness, model: Any) -> Iterator[WitnessFinding]:
    """Compares the model's RoPE frequencies and activation functions with the witness's record.

    A record whose module has the same name in `model` yields a finding, whether they agree or not.
    Any other record yields one only if it matches none of the model's modules of its kind, and one
    of those modules matches no record.
    """
    known = list(passes.sample_small_modules(model))
    for sample in (each for each in witness.small_modules if len(each.values)):
        alike = [each for each in known if each["kind"] == sample.kind]
        counterparts = [each for each in alike if each["name"] == sample.name]
        if (
            not counterparts
            and alike
            and min(_rope_or_activation_error(sample, each) for each in alike) > 1
        ):
            # Under another transformers, a module may have another name, or be left out unused.
            recorded = [each for each in witness.small_modules if each.kind == sample.kind]
            counterparts = [
                t for t in alike if all(_rope_or_activation_error(each, t) > 1 for each in recorded)
            ]
        if counterparts:
            what = "frequencies" if sample.kind == "RoPE" else "values"
            share = _rope_or_activation_error(sample, counterparts[0])
            yield WitnessFinding(
                sample.name, f"has other {what}: another {sample.kind} setting", share
            )


def _rope_or_activation_error(sample: SmallModule, module: dict[str, Any]) -> float:
    """Returns the error of a RoPE table or activation function, divided by the allowed error.

    `sample` has the values that the witness recorded, and `module` those of the model. A result
    above 1 is a mismatch.
    """
    expected, found = torch.as_tensor(sample.values), module["values"]
    if found.shape != expected.shape:
        return torch.inf
    if sample.kind == "activation":
        return float(measures.relative_error(as_array(expected), as_array(found))) / _CURVE_ERROR
    limits = torch.finfo(precision_of(expected))  # `model.to(bfloat16)` rounds them.
    errors = (found - expected).abs() / expected.abs().clamp(min=limits.smallest_normal)
    return float(errors.max()) / max(limits.eps, _FINEST_STEP)


def run_probe(model: Any, probe: Pass) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    """Runs `model` on the test input that a witness recorded, and returns (output, block samples).

    The second value has samples of each transformer block's input and output, and is empty unless
    `probe` is of the kind that feeds each block noise. Raises UnexpectedProbeInputs if the recorded
    inputs do not suit the model.
    """
    inputs = {
        name: given.model_dump(mode="json", exclude_defaults=True)
        for name, given in probe.inputs.items()
    }
    if not _are_recorder_inputs(model, probe.method, inputs):
        raise UnexpectedProbeInputs
    call = model if probe.method == "forward" else getattr(model, probe.method)
    return passes.run_probe(call, model, probe.method, inputs, is_isolating=probe.is_isolating)


def _are_recorder_inputs(model: Any, method: str, inputs: probes.Inputs) -> bool:
    """Tells whether a witness's `inputs` are what `record_witness` would make for `model`'s method.

    The token ids need only fit the model's vocabulary, and number at most 256. No other inputs are
    run. The model thus decides their shapes, so a crafted witness cannot ask for a huge forward
    pass.
    """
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
    """Tells whether a model's hidden-state samples, `blocks`, line up with those in a witness.

    `probe` is the witness's record of one forward pass. They line up if the transformer blocks'
    inputs and outputs come in the same order and sizes. The values are not compared.
    """
    recorded = [(sample.side, len(sample.values)) for sample in probe.blocks]
    return recorded == [(sample["side"], sample["values"].numel()) for sample in blocks]


def block_findings(
    probe: Pass, blocks: list[dict[str, Any]], eps: float
) -> Iterator[WitnessFinding]:
    """Compares samples of each transformer block's input and output with those in a witness.

    `probe` is the witness's record of one forward pass, and `blocks` has the model's samples. Each
    gets a finding, whether it agrees or not. `eps` is the epsilon of the least precise float type
    involved, and sets the allowed error.
    """
    bound = _BLOCK_STEPS * max(eps, _FINEST_STEP)
    for sample, found in zip(probe.blocks, (each["values"] for each in blocks), strict=True):
        expected = torch.as_tensor(sample.values).view(found.shape)
        # The rows of large and of small inputs, each on their own.
        error = max(_median_row_error(expected[odd::2], found[odd::2]) for odd in (0, 1))
        text = f"its {sample.side} differs by {error:.1%}, where rounding explains {bound:.1%}"
        yield WitnessFinding(sample.name, text, error / bound)


def output_finding(probe: Pass, distance: Distance, eps: float) -> WitnessFinding:
    """Returns a finding on whether a model's final output is within rounding of the witness's.

    `distance` is how far it is from the output in `probe`, the witness's record of one forward
    pass. `eps` is the epsilon of the least precise float type involved, and sets the allowed error.
    """
    bound = (_BLOCK_STEPS if probe.is_isolating else _OUTPUT_STEPS) * max(eps, _FINEST_STEP)
    subject = "the output" if probe.method == "forward" else f"the output of {probe.method}"
    subject += " after the last block" if probe.is_isolating else ""
    text = f"differs by {distance.error:.1%}, where rounding explains {bound:.1%}"
    return WitnessFinding(subject, text, distance.error / bound)


def output_distance(probe: Pass, output: torch.Tensor, first_new_id: int | None) -> Distance:
    """Measures how far a model's `output` is from the sample of it that a witness's `probe` holds.

    It gives the relative error, which is infinite if `output` has another number of rows, or too
    few columns. For the token logits of an ordinary forward pass, it also gives the KL divergence
    and the top-token agreement.

    Args:
        first_new_id: The first token id whose rows the recipe has set. It and later ids are not
            compared. None if there are no such ids.
    """
    columns = torch.tensor(probe.columns)
    if len(output) != probe.height or output.shape[1] <= int(columns.max()):
        return Distance(torch.inf)
    rows = output[list(probe.rows)].float()
    found = rows.gather(1, columns)
    expected = torch.as_tensor(probe.values).view(found.shape)
    is_new = columns >= first_new_id if probe.is_over_tokens and first_new_id else columns < 0
    found = found.where(~is_new, expected)
    floor = 1.0 if measures.has_few_classes(columns.shape[1]) else 1e-30
    error = _median_row_error(expected, found, floor)
    if probe.is_isolating or not probe.is_over_tokens:
        return Distance(error)
    unmasked = (as_array(each).clip(min=measures.MASKED_LOGIT) for each in (expected, found))
    agreement = (expected.argmax(1) == found.argmax(1)).float().mean()
    kl = abs(float(measures.kl_divergence(*unmasked).mean()))
    best_other = rows.scatter_(1, columns, -torch.inf)[:, :first_new_id].amax(1, keepdim=True)
    probabilities = torch.cat([found, best_other], 1).softmax(1)
    overtaking = (probabilities[:, -1] - probabilities[:, :-1].amin(1)).clamp(min=0).mean()
    return Distance(error, len(found), kl, float(agreement), float(overtaking))


def _median_row_error(expected: torch.Tensor, found: torch.Tensor, floor: float = 1e-30) -> float:
    """Returns the median relative error of the rows of `found`, against those of `expected`.

    It takes the median because rounding may route a few tokens to other experts. `floor` is the
    smallest divisor. A row in which `expected` has NaN or positive infinity is skipped, and if all
    are, the result is 0.
    """
    wanted, got = (as_array(each).clip(min=_LOWEST_OUTPUT) for each in (expected, found))
    usable = np.isfinite(wanted).all(axis=1)  # Noise may overflow float16 where text does not.
    errors = torch.from_numpy(measures.relative_error(wanted, got, axis=1, floor=floor)[usable])
    return float(errors.nan_to_num(torch.inf).median()) if usable.any() else 0.0
