"""Compares one running model with all that the witness recorded of weights and outputs.

`weights` and `outputs` do the measuring. This module tells them what the plan allows for, and
decides what can be compared.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weightship.checkpoints.keys import plain_name
from weightship.checkpoints.witness import EightBits, Pass, Witness
from weightship.checks.loaded_models import SourceAndRelease
from weightship.checks.rounding import coarsest, float_dtypes
from weightship.checks.witness import outputs
from weightship.checks.witness.findings import WitnessFinding
from weightship.checks.witness.weights import Allowances, WeightComparison
from weightship.inference.measures import Distance
from weightship.inference.passes import ForwardPass
from weightship.model.architecture import architecture_of
from weightship.model.assembly import main_dtype
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Layers
from weightship.model.plan import NEW_ROWS, Plan
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.tensors.lazy import stored_parts

# These run on a decomposition of each weight, which training rounds and no file holds.
_REBUILDING_METHODS = ("FROD", "OSF")

# A call of `outputs.run_probe` for one model and one probe.
ProbePass = ForwardPass[tuple[torch.Tensor, list[dict[str, Any]]]]


@dataclass(frozen=True)
class ModelFindings:
    """What the comparison of one running model with the witness found.

    Attributes:
        weights: A finding for each tensor.
        outputs: The findings on small modules, blocks and final outputs, in the order of the model.
        distance: How far the output on the plain probe is from the recorded one. None if that was
            not compared.
        skipped: Why some tensors or outputs were not compared.
    """

    weights: list[WitnessFinding]
    outputs: list[WitnessFinding]
    distance: Distance | None
    skipped: list[str]

    @property
    def faults(self) -> list[WitnessFinding]:
        """Lists the weights and outputs that differ from the witness by more than is allowed."""
        return [finding for finding in (*self.weights, *self.outputs) if finding.is_fault]


def weight_comparison(witness: Witness, plan: Plan, pair: SourceAndRelease) -> WeightComparison:
    """Returns an object that can compare the weights of `pair.release` with the witness."""
    source = pair.planned.model
    adapters = (*pair.planned.adapters, *pair.written.adapters)
    is_rebuilt = any(each.peft_type in _REBUILDING_METHODS for each in adapters)
    allowances = Allowances(
        rebuilding=torch.finfo(coarsest({witness.precision})).eps if is_rebuilt else 0.0,
        factors=coarsest({"float32", *float_dtypes(*(each.tensors for each in adapters))}),
        vocabulary=vocabulary_axes(source) if _has_new_rows(plan) else {},
        first_new_id=pair.source_vocab_size,
        in_checkpoint=_tensors_in_checkpoint(plan),
    )
    return WeightComparison(witness, pair.release, pair.source, architecture_of(source), allowances)


def compare_weights_and_outputs(
    witness: Witness,
    plan: Plan,
    pair: SourceAndRelease,
    comparison: WeightComparison,
    passes: Sequence[ProbePass] = (),
) -> ModelFindings:
    """Compares `pair.release` with the witness: its weights and, if those agree, its outputs.

    The result also says what could not be compared, such as the outputs of 8-bit layers. As a side
    effect, the model may be switched to SDPA attention, if training used that.

    Args:
        comparison: The comparison of its weights, from `weight_comparison`.
        passes: A forward pass for each test input in the witness, if they have been set up already.
    """
    model = pair.release
    weights = comparison.findings
    if any(finding.is_fault for finding in weights):
        return ModelFindings(weights, [], None, [])

    findings = list(outputs.rope_and_activation_findings(witness, model))
    skipped = [f"training could not run a probe: {reason}" for reason in witness.failures]
    if names := comparison.uncompared():
        skipped.append(
            f"transformers rearranges {counted(len(names), 'tensor')}, such as {names[0]}"
        )
    if has_8_bit_layers(witness):
        skipped.append("8-bit layers round their inputs too, which nothing here repeats")
        return ModelFindings(weights, findings, None, skipped)

    eps = _coarsest_eps(witness, pair)
    set_training_attention(model, witness)
    passes = passes or [ForwardPass(outputs.run_probe, model, probe) for probe in witness.passes]
    version, distance = witness.libraries.get("transformers"), None
    probes = zip(witness.passes, passes, strict=True)
    for probe, forward_pass in sorted(probes, key=lambda each: not each[0].is_isolating):
        try:
            output, blocks = forward_pass.result()
        except outputs.UnexpectedProbeInputs:
            findings.append(
                WitnessFinding(probe.method, "took other inputs in training than it does now")
            )
            continue
        if outputs.has_the_same_blocks(probe, blocks):
            findings += outputs.block_findings(probe, blocks, eps)
        elif version != transformers.__version__:
            skipped.append(f"transformers {version} divides {probe.method} into other blocks")
            continue
        else:
            findings.append(WitnessFinding(probe.method, "runs other blocks than in training"))
            continue
        if probe.method != "forward" and version != transformers.__version__:
            continue  # Versions differ in whether a tower scales its features, or the model does.
        found = outputs.output_distance(probe, output, _first_new_id(plan, pair))
        findings.append(outputs.output_finding(probe, found, eps))
        distance = distance if probe.is_isolating else found
    return ModelFindings(weights, findings, distance, skipped)


def distance_of_release(witness: Witness, plan: Plan, pair: SourceAndRelease) -> Distance | None:
    """Runs the release on the witness's test input, and returns how far the two outputs are apart.

    It uses the first ordinary forward pass that the witness recorded. Returns None if there is
    none, or if its inputs do not suit the model.
    """
    plain: list[Pass] = [probe for probe in witness.passes if not probe.is_isolating]
    with contextlib.suppress(outputs.UnexpectedProbeInputs):
        if plain:
            output = outputs.run_probe(pair.release, plain[0])[0]
            return outputs.output_distance(plain[0], output, _first_new_id(plan, pair))
    return None


def set_training_attention(model: Any, witness: Witness) -> Any:
    """Switches a loaded model to SDPA attention if training used that, and returns the model.

    It then also turns off attention soft-capping, as in Gemma 2. SDPA does not apply the cap, so
    the witness's outputs were computed without it.
    """
    if witness.attention == "sdpa":
        with contextlib.suppress(ValueError):  # For that very reason, only older versions allow it.
            model.set_attn_implementation("sdpa")
        for module in model.modules():
            if hasattr(module, "attn_logit_softcapping"):
                module.attn_logit_softcapping = None
    return model


def has_8_bit_layers(witness: Witness) -> bool:
    """Tells whether training ran any layer in bitsandbytes' 8-bit quantisation."""
    return any(isinstance(scheme, EightBits) for scheme in witness.quantisations)


def own_adapters(plan: Plan) -> tuple[Adapter, ...]:
    """Returns the checkpoint's own adapters, without the further ones that the recipe lists."""
    return plan.source.adapters[: len(plan.source.adapters) - len(plan.inputs.adapters)]


def _coarsest_eps(witness: Witness, pair: SourceAndRelease) -> float:
    """Returns the epsilon of the coarsest float type in training, the source or the release.

    A model's type is the one that most of its weights have. If training was quantised, the result
    is at least float16's.
    """
    dtypes = {
        witness.precision,
        *(main_dtype(m.model.tensors) for m in (pair.planned, pair.written)),
    }
    if witness.quantisations:
        dtypes.add("float16")  # Kernels differ by as much in how they round the blocks' scales.
    return torch.finfo(coarsest(dtypes)).eps


def _has_new_rows(plan: Plan) -> bool:
    """Tells whether the recipe added token rows, or lists further adapters, which may have."""
    return bool(plan.inputs.adapters) or any(NEW_ROWS in each for each in plan.causes.values())


def _first_new_id(plan: Plan, pair: SourceAndRelease) -> int | None:
    """Returns the first token id that training did not know, or None if the recipe adds no rows.

    A recipe with further adapters is assumed to add rows.
    """
    return pair.source_vocab_size if _has_new_rows(plan) else None


def _tensors_in_checkpoint(plan: Plan) -> dict[str, bool]:
    """Maps each of the model's tensor names to True if the checkpoint saved that tensor.

    False means that it comes from elsewhere, usually the base model.
    """
    source, checkpoint = plan.source.model, plan.inputs.checkpoint
    assert checkpoint is not None
    layers = Layers(architecture_of(source), source.tensors)
    saved = {layers.find(plain_name(key)) for each in own_adapters(plan) for key in each.saved()}
    labels = {file.label for file in checkpoint.weight_files}
    return {
        name: name in saved or any(part.file.label in labels for part in stored_parts(tensor))
        for name, tensor in runtime_tensors(source).items()
    }
