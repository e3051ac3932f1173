"""The witness check: the verdict, and the words for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.witness import HINT, Witness, read_witness
from weightship.checks.witness import outputs, settings
from weightship.checks.witness.findings import Finding
from weightship.checks.witness.processor import Processing, compare_processor
from weightship.checks.witness.text import text_faults
from weightship.checks.witness.trial import (
    Answering,
    Trial,
    as_in_training,
    distance_of_release,
    has_8_bits,
    own_adapters,
    try_release,
    weight_comparison,
)
from weightship.checks.witness.weights import Comparison, WeightFinding
from weightship.client.witness.file import fingerprint
from weightship.errors import CheckFailed, Error, InputError, listed
from weightship.inference.building import Pair, instantiate
from weightship.inference.passes import ForwardPass, can_run_side_by_side
from weightship.model.plan import CONVERTED, NEW_ROWS, Adapted, Plan
from weightship.model.witnessed import as_quantised
from weightship.recipe.model import Verify
from weightship.release.manifest import Check, not_run, of_kind, passed
from weightship.storage.files import File

_CHECK = "witness"

_FAULTS_SHOWN = 6
_OLDER_WITNESS = (
    "as far as an older witness shows, which holds only samples of each tensor and of the chat "
    "template, and no generation config or processor"
)


@dataclass(frozen=True)
class Witnessed:
    """`distance` is that of the answer to the plain probe, if it was compared."""

    checks: Sequence[Check] = ()
    distance: outputs.Distance | None = None


@dataclass(frozen=True)
class PreparedProof:
    """The comparison of the models with the witness, as `PreparedWork`.

    Attributes:
        is_quantised_anew: Training saw the base quantised, and the source has other values.
        comparison: Of the release's weights. None if the release is meant to differ from the
            witness; the model that it was made from is then compared in its place.
        probe_passes: One for each of the witness's probes, or none if they cannot run ahead.
    """

    proof: "Proof"
    pair: Pair
    streamed: bool
    is_quantised_anew: bool
    comparison: Comparison | None = None
    probe_passes: Sequence[Answering] = ()

    @property
    def passes(self) -> list[ForwardPass[object]]:
        """Lists a pass for each probe, and one that reads the weights for their sketches."""
        sketches = [ForwardPass(self.comparison.read_sketches)] if self.comparison else []
        return [*self.probe_passes, *sketches]

    def result(self) -> Witnessed:
        """Returns the witness's checks, or raises if the release is another model."""
        return self.proof.judge(self)


class Proof:
    """Compares the text at once, with the source's `tokenizer`, and the models after `prepare`."""

    def __init__(
        self, file: File, plan: Plan, folder: Path, tokenizer: Any, verify: Verify
    ) -> None:
        self._file, self._plan, self._folder, self._verify = file, plan, folder, verify
        self._witness = read_witness(file)
        self._text = self._witness.text if tokenizer is not None else None
        self._text_faults = text_faults(self._text, tokenizer, plan, folder) if self._text else []

    @property
    def has_the_outputs(self) -> bool:
        """Whether the witness holds the logits that a pass through the source would give."""
        witness, plan, recipe = self._witness, self._plan, self._plan.inputs.settings
        kinds = {(each.method, each.is_over_tokens) for each in witness.passes}
        is_whole = kinds == {("forward", True)} and not witness.failures
        is_changed = any(_recipe_changes(plan)) or recipe.config or recipe.allow_other_base
        return is_whole and not (is_changed or witness.quantisations or self._verify.prompts)

    def prepare(self, pair: Pair, streamed: bool) -> PreparedProof:
        """Loads a copy of the release for each pass, so that the passes can run side by side."""
        witness, plan = self._witness, self._plan
        is_side_by_side = streamed and can_run_side_by_side(plan)
        subject = instantiate(pair.written, streamed=True) if is_side_by_side else pair.release
        comparison = weight_comparison(witness, plan, replace(pair, release=subject))
        is_quantised_anew = not comparison.has_the_base_as_quantised()
        if plan.inputs.adapters or plan.averaged or is_quantised_anew:
            return PreparedProof(self, pair, streamed, is_quantised_anew)
        passes = []
        for probe in witness.passes if streamed and not has_8_bits(witness) else ():
            model = as_in_training(instantiate(pair.written, streamed=True), witness)
            passes.append(ForwardPass(outputs.run, model, probe))
        return PreparedProof(self, pair, streamed, is_quantised_anew, comparison, passes)

    def judge(self, prepared: PreparedProof) -> Witnessed:
        """Raises unless the release is the witnessed model, but for what the recipe changes."""
        witness, plan, pair = self._witness, self._plan, prepared.pair
        written, is_quantised_anew = pair.written.model, prepared.is_quantised_anew
        if prepared.comparison:
            tried, comparison = pair, prepared.comparison
        else:
            tried = _as_trained(witness, plan, pair, is_quantised_anew, prepared.streamed)
            comparison = weight_comparison(witness, plan, tried)
        trial = _trial(witness, plan, tried, comparison, prepared.probe_passes, prepared.streamed)
        configs = settings.compare_settings(witness, plan, written, pair.tokens)
        processing = Processing([], [])
        if witness.processor:
            processing = compare_processor(witness.processor, written, self._folder)
        faults = [*trial.faults, *self._text_faults, *processing.faults]
        if faults or configs.faults:
            of_base = [f.subject for f in faults if isinstance(f, WeightFinding) and f.is_of_base]
            if of_base and plan.inputs.settings.allow_other_base and not self._verify.needs_witness:
                why = f"as allow_other_base permits, training saw another {of_base[0]}"
                return Witnessed([*of_kind([not_run(_CHECK, why)], "witness")])
            raise self._refusal(trial, faults, configs.faults)

        exceptions = [*_recipe_changes(plan), *configs.exceptions]
        sentences = [self._figures(trial, processing), *_recipe_statements(plan)]
        if is_quantised_anew:
            exceptions.append(f"the base, which training saw in {witness.quantisations[0].kind}")
            sentences += _about_quantisation(witness, plan, pair)
        claim = [f"it is {witness.label}"]
        claim += [f"apart from {' and '.join(exceptions)}"] if exceptions else []
        claim += [] if witness.has_sketches else [_OLDER_WITNESS]
        skipped = [*trial.skipped, *processing.skipped]
        if not self._text and (witness.text or pair.text_ids):
            skipped.append(f"the {'release' if witness.text else 'witness'} has no tokenizer")
        rest = [not_run(f"{_CHECK}, the rest", "; ".join(skipped))] if skipped else []
        detail = ". ".join([", ".join(claim), *sentences])
        proven = passed(_CHECK, detail).model_copy(update={"claim": ", ".join(claim)})
        return Witnessed([*of_kind([proven, *rest], "witness")], trial.distance)

    def _figures(self, trial: Trial, processing: Processing) -> str:
        witness = self._witness
        tensors = f"{len(trial.weights)} of {len(witness.weights)} tensors within rounding"
        figures = [f"{tensors}, {'in every row' if witness.has_sketches else 'where sampled'}"]
        if trial.outputs:
            worst = max(finding.share for finding in trial.outputs)
            figures.append(f"{len(trial.outputs)} outputs within {worst:.0%} of their bounds")
        if trial.distance:
            figures.append(str(trial.distance))
        compared = ["config", *["generation config"] * (witness.generation is not None)]
        compared += ["processor"] * bool(witness.processor and not processing.skipped)
        figures.append(f"the same {' and '.join(compared)}")
        if text := self._text:
            is_whole = text.templates or text.processor_templates
            chat = " and chat template" if is_whole else " and chat" if text.chats else ""
            figures.append("the same token ids" + ("" if self._plan.inputs.chat_template else chat))
        return "; ".join(figures)

    def _refusal(self, trial: Trial, faults: list[Finding], of_settings: list[Finding]) -> Error:
        details = listed(faults, _FAULTS_SHOWN) + listed(of_settings, _FAULTS_SHOWN)
        why = _other_save(self._witness, self._plan)
        if why and any(finding.is_fault for finding in trial.weights):
            return InputError(
                f"The witness {self._file.label} belongs to another save: {why}. It says nothing "
                f"about this one, which differs from it:{details}\n"
                f"Record a witness after each save. {HINT}"
            )
        if of_settings:
            details += "\nThe recipe's config and generation can set what training had."
        return CheckFailed(f"The release is not {self._witness.label}:{details}")


def _as_trained(
    witness: Witness, plan: Plan, pair: Pair, is_quantised_anew: bool, streamed: bool
) -> Pair:
    """Puts the model that the release was made from in the release's place.

    The rest of the behaviour check has proven the release to be made from that one.
    """
    model = as_quantised(plan.source.model, witness) if is_quantised_anew else plan.source.model
    trained = Adapted(model, own_adapters(plan))
    live = instantiate(trained, streamed=streamed)
    return replace(pair, source=live, release=live, planned=trained, written=trained)


def _trial(
    witness: Witness,
    plan: Plan,
    pair: Pair,
    comparison: Comparison,
    passes: Sequence[Answering],
    streamed: bool,
) -> Trial:
    """Tries `pair.release`; if its outputs differ, again without the recipe's new `config`."""
    trial = try_release(witness, plan, pair, comparison, passes)
    if any(finding.is_fault for finding in trial.outputs):
        model, undone = settings.without_recipe_changes(pair.written.model, plan, witness)
        if undone:
            live = instantiate(replace(pair.written, model=model), streamed=streamed)
            return try_release(witness, plan, replace(pair, release=live), comparison)
    return trial


def _recipe_changes(plan: Plan) -> Iterator[str]:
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
    recipe = plan.inputs.settings
    given = [*["lora.alpha"] * bool(recipe.lora.alpha), *(f"config.{key}" for key in recipe.config)]
    if given:
        yield f"The recipe sets {settings.quoted(given)}"
    if plan.release.adapters:
        yield "The adapter ran unmerged, on its base"


def _about_quantisation(witness: Witness, plan: Plan, pair: Pair) -> Iterator[str]:
    if distance := distance_of_release(witness, plan, pair):
        yield f"With its own base, the release has {distance}"
    if plan.release.adapters:
        yield f"Load the base in {witness.quantisations[0].kind} to get the trained model"
    else:
        yield "`lora.merge_into: quantised` merges into the base as training saw it"


def _other_save(witness: Witness, plan: Plan) -> str | None:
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
