"""Decides whether a release is the model that the witness recorded, and words the verdict.

A release may differ from the witness in what the recipe asks for, such as its dtype or added
tokens. The verdict names each such exception.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.witness import HINT, Witness, read_witness
from weightship.checks.loaded_models import SourceAndRelease
from weightship.checks.witness import outputs, settings
from weightship.checks.witness.findings import WitnessFinding
from weightship.checks.witness.preprocessing import (
    ProcessorComparison,
    compare_processor,
    compare_tokenizer,
)
from weightship.checks.witness.weights import WeightComparison, WeightFinding
from weightship.checks.witness.weights_and_outputs import (
    ModelFindings,
    ProbePass,
    compare_weights_and_outputs,
    distance_of_release,
    has_8_bit_layers,
    own_adapters,
    set_training_attention,
    weight_comparison,
)
from weightship.client.witness.file import fingerprint
from weightship.errors import CheckFailed, Error, InputError, listed
from weightship.inference.building import instantiate
from weightship.inference.measures import Distance
from weightship.inference.passes import ForwardPass, can_run_side_by_side
from weightship.model.plan import CONVERTED, NEW_ROWS, Adapted, Plan
from weightship.model.witnessed import as_quantised
from weightship.recipe.settings import Verify
from weightship.release.manifest import Check, not_run, passed, with_kind
from weightship.storage.files import File

_CHECK = "witness"

_FAULTS_SHOWN = 6
_OLDER_WITNESS = (
    "as far as an older witness shows, which holds only samples of each tensor and of the chat "
    "template, and no generation config or processor"
)


@dataclass(frozen=True)
class WitnessResult:
    """What the witness check found. The defaults are for a release that has no witness.

    Attributes:
        distance: How far the model's output on the plain probe is from the recorded one. None if
            that was not compared.
    """

    checks: Sequence[Check] = ()
    distance: Distance | None = None


class WitnessCheck:
    """The check of one release against its witness.

    Making one reads the witness and compares the tokenizer at once. `prepare` then loads the
    models, and `judge` gives the verdict.

    Args:
        file: The witness.
        folder: Where the release's files lie.
        tokenizer: The source's tokenizer, or None if it has none.
    """

    def __init__(
        self, file: File, plan: Plan, folder: Path, tokenizer: Any, verify: Verify
    ) -> None:
        self._file, self._plan, self._folder, self._verify = file, plan, folder, verify
        self._witness = read_witness(file)
        self._text = self._witness.text if tokenizer is not None else None
        self._text_faults = (
            compare_tokenizer(self._text, tokenizer, plan, folder) if self._text else []
        )

    @property
    def has_source_logits(self) -> bool:
        """Tells whether the witness's logits can stand in for running the unmerged checkpoint.

        They cannot if the recipe changes the model, allows another base or gives its own prompts,
        if training saw a quantised base, or if the witness holds anything but successful forward
        passes over text.
        """
        witness, plan, recipe = self._witness, self._plan, self._plan.inputs.settings
        kinds = {(each.method, each.is_over_tokens) for each in witness.passes}
        is_whole = kinds == {("forward", True)} and not witness.failures
        is_changed = any(_recipe_changes(plan)) or recipe.config or recipe.allow_other_base
        return is_whole and not (is_changed or witness.quantisations or self._verify.prompts)

    def prepare(self, pair: SourceAndRelease, streamed: bool) -> "PreparedWitnessCheck":
        """Sets up the comparison of the release's weights and outputs with the witness.

        `streamed` leaves the weights on disk. A copy of the release is then loaded for each
        recorded forward pass, so that they can run at once, unless training used 8-bit layers. If
        the release's weights are meant to differ from training's, as with an average, the set-up is
        put off until the result is asked for.
        """
        witness, plan = self._witness, self._plan
        is_side_by_side = streamed and can_run_side_by_side(plan)
        subject = instantiate(pair.written, streamed=True) if is_side_by_side else pair.release
        comparison = weight_comparison(witness, plan, replace(pair, release=subject))
        is_base_unlike_training = not comparison.has_the_base_as_quantised()
        if plan.inputs.adapters or plan.averaged or is_base_unlike_training:
            return PreparedWitnessCheck(self, pair, streamed, is_base_unlike_training)
        passes = []
        for probe in witness.passes if streamed and not has_8_bit_layers(witness) else ():
            model = set_training_attention(instantiate(pair.written, streamed=True), witness)
            passes.append(ForwardPass(outputs.run_probe, model, probe))
        return PreparedWitnessCheck(
            self, pair, streamed, is_base_unlike_training, comparison, passes
        )

    def judge(self, prepared: "PreparedWitnessCheck") -> WitnessResult:
        """Compares the release with the witness, and returns the checks' results for the report.

        It covers the weights, outputs, configs, tokenizer and processor. If the base's weights
        differ and the recipe sets `allow_other_base`, the check is reported as not run, unless the
        recipe requires a witness.

        Raises:
            CheckFailed: The release is not the witnessed model, apart from what the recipe changes.
            InputError: The weights differ because the witness belongs to another save.
        """
        witness, plan, pair = self._witness, self._plan, prepared.pair
        written, is_base_unlike_training = pair.written.model, prepared.is_base_unlike_training
        if prepared.comparison:
            compared, comparison = pair, prepared.comparison
        else:
            compared = _pair_of_trained_model(
                witness, plan, pair, is_base_unlike_training, prepared.streamed
            )
            comparison = weight_comparison(witness, plan, compared)
        findings = _compare_model(
            witness, plan, compared, comparison, prepared.probe_passes, prepared.streamed
        )
        configs = settings.compare_settings(witness, plan, written, pair.source_vocab_size)
        processor = ProcessorComparison([], [])
        if witness.processor:
            processor = compare_processor(witness.processor, written, self._folder)
        faults = [*findings.faults, *self._text_faults, *processor.faults]
        if faults or configs.faults:
            of_base = [f.subject for f in faults if isinstance(f, WeightFinding) and f.is_of_base]
            if of_base and plan.inputs.settings.allow_other_base and not self._verify.needs_witness:
                why = f"as allow_other_base permits, training saw another {of_base[0]}"
                return WitnessResult([*with_kind([not_run(_CHECK, why)], "witness")])
            raise self._refusal_error(findings, faults, configs.faults)

        exceptions = [*_recipe_changes(plan), *configs.exceptions]
        sentences = [self._describe_figures(findings, processor), *_recipe_statements(plan)]
        if is_base_unlike_training:
            exceptions.append(f"the base, which training saw in {witness.quantisations[0].kind}")
            sentences += _quantisation_statements(witness, plan, pair)
        claim = [f"it is {witness.label}"]
        claim += [f"apart from {' and '.join(exceptions)}"] if exceptions else []
        claim += [] if witness.has_sketches else [_OLDER_WITNESS]
        skipped = [*findings.skipped, *processor.skipped]
        if not self._text and (witness.text or pair.text_ids):
            skipped.append(f"the {'release' if witness.text else 'witness'} has no tokenizer")
        rest = [not_run(f"{_CHECK}, the rest", "; ".join(skipped))] if skipped else []
        detail = ". ".join([", ".join(claim), *sentences])
        proven = passed(_CHECK, detail).model_copy(update={"claim": ", ".join(claim)})
        return WitnessResult([*with_kind([proven, *rest], "witness")], findings.distance)

    def _describe_figures(self, findings: ModelFindings, processor: ProcessorComparison) -> str:
        """Returns the report's sentence on what matched the witness, and how closely.

        It starts like "291 of 291 tensors within rounding, in every row".
        """
        witness = self._witness
        tensors = f"{len(findings.weights)} of {len(witness.weights)} tensors within rounding"
        figures = [f"{tensors}, {'in every row' if witness.has_sketches else 'where sampled'}"]
        if findings.outputs:
            worst = max(finding.share for finding in findings.outputs)
            figures.append(f"{len(findings.outputs)} outputs within {worst:.0%} of their bounds")
        if findings.distance:
            figures.append(str(findings.distance))
        compared = ["config", *["generation config"] * (witness.generation is not None)]
        compared += ["processor"] * bool(witness.processor and not processor.skipped)
        figures.append(f"the same {' and '.join(compared)}")
        if text := self._text:
            is_whole = text.templates or text.processor_templates
            chat = " and chat template" if is_whole else " and chat" if text.chats else ""
            figures.append("the same token ids" + ("" if self._plan.inputs.chat_template else chat))
        return "; ".join(figures)

    def _refusal_error(
        self,
        findings: ModelFindings,
        faults: list[WitnessFinding],
        settings_faults: list[WitnessFinding],
    ) -> Error:
        """Returns the error for a release that differs from its witness, with the differences.

        That is CheckFailed, or InputError if the weights differ and the witness seems to have been
        recorded for another checkpoint.
        """
        details = listed(faults, _FAULTS_SHOWN) + listed(settings_faults, _FAULTS_SHOWN)
        why = _evidence_of_other_save(self._witness, self._plan)
        if why and any(finding.is_fault for finding in findings.weights):
            return InputError(
                f"The witness {self._file.label} belongs to another save: {why}. It says nothing "
                f"about this one, which differs from it:{details}\n"
                f"Record a witness after each save. {HINT}"
            )
        if settings_faults:
            details += "\nThe recipe's config and generation can set what training had."
        return CheckFailed(f"The release is not {self._witness.label}:{details}")


@dataclass(frozen=True)
class PreparedWitnessCheck:
    """A witness check whose models are loaded, as `PreparedWork`.

    Attributes:
        is_base_unlike_training: Training saw the base quantised, and the source has other values.
        comparison: The comparison of the release's weights. None if the release is meant to differ
            from the witness; the model that it was made from is then compared in its place.
        probe_passes: One for each of the witness's probes, or none if they cannot run ahead.
    """

    check: WitnessCheck
    pair: SourceAndRelease
    streamed: bool
    is_base_unlike_training: bool
    comparison: WeightComparison | None = None
    probe_passes: Sequence[ProbePass] = ()

    @property
    def passes(self) -> list[ForwardPass[object]]:
        """Lists the work that can run ahead on threads, before the witness check is judged.

        That is at most a forward pass for each input that the witness recorded, and one pass that
        sums the weights' rows, to compare with the witness's sums. The list is empty if the
        release's weights are meant to differ from training's.
        """
        sketches = [ForwardPass(self.comparison.read_sketches)] if self.comparison else []
        return [*self.probe_passes, *sketches]

    def result(self) -> WitnessResult:
        """Compares the release with its witness, and returns the checks' results.

        Raises CheckFailed if they differ, or InputError if the witness is of another checkpoint.
        """
        return self.check.judge(self)


def _pair_of_trained_model(
    witness: Witness,
    plan: Plan,
    pair: SourceAndRelease,
    is_base_unlike_training: bool,
    streamed: bool,
) -> SourceAndRelease:
    """Loads the model as training had it, and returns `pair` with that as source and release.

    That model is the checkpoint without the recipe's further adapters or averaging. With
    `is_base_unlike_training`, its base is quantised as in training. The witness is compared with it
    in place of the release, which the rest of the behaviour check has proven to be made from the
    same checkpoint.
    """
    model = (
        as_quantised(plan.source.model, witness) if is_base_unlike_training else plan.source.model
    )
    trained = Adapted(model, own_adapters(plan))
    live = instantiate(trained, streamed=streamed)
    return replace(pair, source=live, release=live, planned=trained, written=trained)


def _compare_model(
    witness: Witness,
    plan: Plan,
    pair: SourceAndRelease,
    comparison: WeightComparison,
    passes: Sequence[ProbePass],
    streamed: bool,
) -> ModelFindings:
    """Compares the weights and outputs of `pair.release` with the witness.

    If the outputs differ, the recipe's `config` may have changed them on purpose. If undoing such
    overrides brings the config closer to the witness's, the model is loaded without them and
    compared again.
    """
    findings = compare_weights_and_outputs(witness, plan, pair, comparison, passes)
    if any(finding.is_fault for finding in findings.outputs):
        model, undone = settings.without_recipe_changes(pair.written.model, plan, witness)
        if undone:
            live = instantiate(replace(pair.written, model=model), streamed=streamed)
            return compare_weights_and_outputs(
                witness, plan, replace(pair, release=live), comparison
            )
    return findings


def _recipe_changes(plan: Plan) -> Iterator[str]:
    """Yields phrases for the deliberate differences between the release and the trained model.

    They cover the dtype, added tokens, the chat template, further adapters and averaging, as in
    "the added tokens". The recipe's `config` is not covered.
    """
    causes = {cause for each in plan.causes.values() for cause in each}
    if CONVERTED in causes and not plan.release.adapters:
        yield "its dtype"
    if NEW_ROWS in causes:
        yield "the added tokens"
    if plan.inputs.chat_template:
        yield "the recipe's chat template"
    if plan.inputs.adapters:
        yield "the further adapters"
    if plan.averaged:
        yield "the earlier checkpoints of the average"


def _recipe_statements(plan: Plan) -> Iterator[str]:
    """Yields up to two sentences for the witness check's report, about the recipe's choices.

    One lists which of `lora.alpha` and the `config` keys the recipe sets. The other says that the
    adapter ran unmerged.
    """
    recipe = plan.inputs.settings
    given = [*["lora.alpha"] * bool(recipe.lora.alpha), *(f"config.{key}" for key in recipe.config)]
    if given:
        yield f"The recipe sets {settings.quoted(given)}"
    if plan.release.adapters:
        yield "The adapter ran unmerged, on its base"


def _quantisation_statements(witness: Witness, plan: Plan, pair: SourceAndRelease) -> Iterator[str]:
    """Yields report sentences for a release whose base was quantised in training, but is not now.

    One says how far the release's output is from the witness's, if a forward pass can measure that.
    The other says how to get the trained model exactly.
    """
    if distance := distance_of_release(witness, plan, pair):
        yield f"With its own base, the release has {distance}"
    if plan.release.adapters:
        yield f"Load the base in {witness.quantisations[0].kind} to get the trained model"
    else:
        yield "`lora.merge_into: quantised` merges into the base as training saw it"


def _evidence_of_other_save(witness: Witness, plan: Plan) -> str | None:
    """Returns a reason to think that the witness was recorded for another checkpoint, or None.

    An example is "it was recorded at step 400, not 500". The reason may be a weight file whose
    fingerprint differs from the one in the witness. If the witness lists none of this checkpoint's
    weight files, it may be another training step or another file name.
    """
    checkpoint = plan.inputs.checkpoint
    assert checkpoint is not None
    for file in checkpoint.weights.files:
        if witness.saved.get(file.name) not in (None, fingerprint(file.size, file.read)):
            at_step = f" at step {witness.step}" if witness.step else ""
            return f"it was recorded{at_step} beside another {file.name}"
    step = plan.inputs.origin.step
    is_unknown = not any(file.name in witness.saved for file in checkpoint.weights.files)
    if is_unknown and None not in (step, witness.step) and step != witness.step:
        return f"it was recorded at step {witness.step}, not {step}"
    if is_unknown and checkpoint.location.file and witness.saved:
        return f"it was recorded beside {[*witness.saved][-1]}, before {checkpoint.location.file}"
    return None
