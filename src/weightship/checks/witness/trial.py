"""Puts one model through all that the witness recorded of weights and outputs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weightship.checkpoints.keys import plain_name
from weightship.checkpoints.witness import EightBits, Pass, Witness
from weightship.checks.rounding import coarsest, float_dtypes
from weightship.checks.witness import outputs
from weightship.checks.witness.findings import Finding
from weightship.checks.witness.outputs import Distance
from weightship.checks.witness.weights import Allowances, Comparison
from weightship.inference.building import Pair
from weightship.inference.passes import ForwardPass
from weightship.model.architecture import architecture_of
from weightship.model.assembly import main_dtype
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Layers
from weightship.model.plan import NEW_ROWS, Plan
from weightship.model.runtime import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.tensors.lazy import stored_parts

# `outputs.run`, for one model and probe.
Answering = ForwardPass[tuple[torch.Tensor, list[dict[str, Any]]]]


@dataclass(frozen=True)
class Trial:
    """What was found.

    Attributes:
        outputs: Of small modules, blocks and answers, in the order of the model.
        distance: Of the answer to the plain probe. None if that was not run.
        skipped: Why some tensors or outputs were not compared.
    """

    weights: list[Finding]
    outputs: list[Finding]
    distance: Distance | None
    skipped: list[str]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in (*self.weights, *self.outputs) if finding.is_fault]


def weight_comparison(witness: Witness, plan: Plan, pair: Pair) -> Comparison:
    source = pair.planned.model
    adapters = (*pair.planned.adapters, *pair.written.adapters)
    allowances = Allowances(
        factors=coarsest({"float32", *float_dtypes(*(each.tensors for each in adapters))}),
        vocabulary=vocabulary_axes(source) if _has_new_rows(plan) else {},
        tokens=pair.tokens,
        in_checkpoint=_in_checkpoint(plan),
    )
    return Comparison(witness, pair.release, pair.source, architecture_of(source), allowances)


def try_release(
    witness: Witness,
    plan: Plan,
    pair: Pair,
    comparison: Comparison,
    passes: Sequence[Answering] = (),
) -> Trial:
    """`pair.release` is the model on trial. Its outputs are not compared if its weights are wrong.

    `comparison` is of its weights. `passes` run it on each of the witness's probes, if they have
    been set up already.
    """
    model = pair.release
    weights = comparison.findings
    if any(finding.is_fault for finding in weights):
        return Trial(weights, [], None, [])

    findings = list(outputs.small_module_findings(witness, model))
    skipped = [f"training could not run a probe: {reason}" for reason in witness.failures]
    if names := comparison.uncompared():
        skipped.append(
            f"transformers rearranges {counted(len(names), 'tensor')}, such as {names[0]}"
        )
    if has_8_bits(witness):
        skipped.append("8-bit layers round their inputs too, which nothing here repeats")
        return Trial(weights, findings, None, skipped)

    step = _coarsest_step(witness, pair)
    as_in_training(model, witness)
    passes = passes or [ForwardPass(outputs.run, model, probe) for probe in witness.passes]
    version, distance = witness.libraries.get("transformers"), None
    probes = zip(witness.passes, passes, strict=True)
    for probe, forward_pass in sorted(probes, key=lambda each: not each[0].is_isolating):
        try:
            answer, blocks = forward_pass.result()
        except outputs.OtherInputs:
            findings.append(Finding(probe.method, "took other inputs in training than it does now"))
            continue
        if outputs.has_the_same_blocks(probe, blocks):
            findings += outputs.block_findings(probe, blocks, step)
        elif version != transformers.__version__:
            skipped.append(f"transformers {version} divides {probe.method} into other blocks")
            continue
        else:
            findings.append(Finding(probe.method, "runs other blocks than in training"))
            continue
        if probe.method != "forward" and version != transformers.__version__:
            continue  # Versions differ in whether a tower scales its features, or the model does.
        found = outputs.distance(probe, answer, _first_new_id(plan, pair))
        findings.append(outputs.answer_finding(probe, found, step))
        distance = distance if probe.is_isolating else found
    return Trial(weights, findings, distance, skipped)


def has_8_bits(witness: Witness) -> bool:
    return any(isinstance(scheme, EightBits) for scheme in witness.quantisations)


def distance_of_release(witness: Witness, plan: Plan, pair: Pair) -> Distance | None:
    plain: list[Pass] = [probe for probe in witness.passes if not probe.is_isolating]
    with contextlib.suppress(outputs.OtherInputs):
        if plain:
            answer = outputs.run(pair.release, plain[0])[0]
            return outputs.distance(plain[0], answer, _first_new_id(plan, pair))
    return None


def own_adapters(plan: Plan) -> tuple[Adapter, ...]:
    """The checkpoint's, without the further ones that the recipe lists."""
    return plan.source.adapters[: len(plan.source.adapters) - len(plan.inputs.adapters)]


def _coarsest_step(witness: Witness, pair: Pair) -> float:
    dtypes = {
        witness.precision,
        *(main_dtype(m.model.tensors) for m in (pair.planned, pair.written)),
    }
    if witness.quantisations:
        dtypes.add("float16")  # Kernels differ by as much in how they round the blocks' scales.
    return torch.finfo(coarsest(dtypes)).eps


def _has_new_rows(plan: Plan) -> bool:
    return bool(plan.inputs.adapters) or any(NEW_ROWS in each for each in plan.causes.values())


def _first_new_id(plan: Plan, pair: Pair) -> int | None:
    return pair.tokens if _has_new_rows(plan) else None


def _in_checkpoint(plan: Plan) -> dict[str, bool]:
    source, checkpoint = plan.source.model, plan.inputs.checkpoint
    assert checkpoint is not None
    layers = Layers(architecture_of(source), source.tensors)
    saved = {layers.find(plain_name(key)) for each in own_adapters(plan) for key in each.saved()}
    labels = {file.label for file in checkpoint.weight_files}
    return {
        name: name in saved or any(part.file.label in labels for part in stored_parts(tensor))
        for name, tensor in runtime_tensors(source).items()
    }


def as_in_training(model: Any, witness: Witness) -> Any:
    """SDPA leaves out what other kernels apply, such as Gemma 2's cap on attention scores."""
    if witness.attention == "sdpa":
        with contextlib.suppress(ValueError):  # For that very reason, only older versions allow it.
            model.set_attn_implementation("sdpa")
        for module in model.modules():
            if hasattr(module, "attn_logit_softcapping"):
                module.attn_logit_softcapping = None
    return model
