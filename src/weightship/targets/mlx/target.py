"""The MLX target: converts the saved model with mlx-lm, and checks the folder there."""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from weightship.changes import Change, remark
from weightship.checks.logits import Match, Quality, check_logits, kl_limit_requirement
from weightship.errors import CheckFailed, InputError, listed, require_extra
from weightship.model.files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.vocabulary.chat_template import all_templates, processor_template
from weightship.model_tasks import image_text_to_text, text_generation
from weightship.processes.isolated import run_isolated
from weightship.recipe.targets import Mlx
from weightship.release.manifest import Check, passed
from weightship.release.writing import write_file
from weightship.storage.files import File, MemoryFile
from weightship.targets.chat_prompts import check_prompts
from weightship.targets.mlx.adapting import published_type, restated_keys
from weightship.targets.model_folder import finish_folder, require_merged, require_same_config
from weightship.targets.target import (
    Command,
    Reference,
    SavedModel,
    Target,
    Written,
    worker_threads,
)

_SERVER = "mlx_lm.server"
_TOKENS = 64  # Each token adds to the time of two passes over all the weights.
# By bits, the largest mean KL from the saved model, unless the recipe sets another.
# Without quantising, only the vectors that mlx-lm computes as it loads are rounded.
_DEFAULT_MAX_KL = {"none": 0.03, 8: 0.1, 6: 0.7, 4: 1.5}
_SAVED_WEIGHTS = Match(
    "mlx in mlx-lm",
    "In mlx-lm, the saved weights do not answer as they do in transformers",
    "mlx-lm may lack a setting of config.json.",
)
# Float32 sums in another order differ by about 1e-6, and by more where their terms cancel.
_MAX_LAYER_ERROR = 1e-3


@dataclass(frozen=True)
class MlxTarget(Target):
    """Exports `mlx/`, a folder for mlx-lm, quantised if the recipe asks for that."""

    settings: Mlx
    name: ClassVar[str] = "mlx"
    title: ClassVar[str] = "export-MLX"
    libraries: ClassVar[tuple[str, ...]] = ("mlx", "mlx-lm")
    is_streamed: ClassVar[bool] = True
    tasks: ClassVar[tuple[str, ...]] = (text_generation.TASK.name, image_text_to_text.TASK.name)

    def inputs(self) -> list[File]:
        """Raises InputError unless MLX and mlx-lm are installed, and returns an empty list.

        The export depends on no files other than the model's.
        """
        for module in ("mlx", "mlx_lm"):
            require_extra("mlx", module, "The recipe's mlx section")
        return []

    def required_checks(self) -> tuple[str, ...]:
        """Returns a requirement such as "mlx KL at most 0.1" if `mlx.max_kl` is set, else ().

        An existing release that was not checked against that limit is not up to date.
        """
        return kl_limit_requirement(self.name, self.settings.max_kl)

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns a sentence on what `mlx/` will hold, before anything is written.

        Raises InputError if the recipe has no checkpoint (`plan` is None), or if the planned model
        is not a merged text decoder that mlx-lm implements, with its attention window. A trained
        vision tower, which mlx-lm would leave out, is refused too.
        """
        from weightship.model.architecture import is_text_generator
        from weightship.model.compat.head import require_head_is_used
        from weightship.targets.mlx.suitability import require_suitable

        model = (plan := require_merged(plan, "mlx")).release.model
        if not (is_text_generator(model) and _is_supported(published_type(model.json()))):
            raise InputError(f"mlx-lm has no {plan.architecture}.\nRemove mlx.")
        _check_towers(plan)
        require_head_is_used(model, "mlx-lm")
        require_suitable(model, self.settings.context_length)
        return (self._description(model.json()),)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Converts the saved `model` for mlx-lm into `folder`, quantised as `mlx.bits` says.

        Adds a model card and files such as the tokenizer's, and returns the hashes of all files.
        `model` must not be None.
        """
        from weightship.targets.mlx.runtime import convert
        from weightship.writer.saving import check_free_space

        assert model is not None
        bits = None if self.settings.bits == "none" else self.settings.bits
        sizes = (t.numel * (bits + 1) // 8 if bits else t.nbytes for t in model.tensors.values())
        check_free_space(folder.parent, sum(sizes))
        run_isolated(convert, model.folder, folder, bits, worker_threads(), without=("torch",))
        if template := _template_of_processor_alone(model.planned):
            write_file(folder / CHAT_TEMPLATE, MemoryFile(CHAT_TEMPLATE, template.encode()))
        description, options = self._description(model.planned.json()), _server_options(model)
        commands = [[*each, *options] for each in self.serve_commands(".", model.name, ())]
        written = finish_folder(model, folder, description, library="mlx", commands=commands)
        return replace(written, serve_options={_SERVER: options} if options else {})

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Checks the MLX export in `folder` against the saved model, or raises CheckFailed.

        Its tensors must be the saved ones, or exactly their quantisation, and mlx-lm must give it
        the saved model's prompts, stop tokens and attention window. Then mlx-lm runs it on up to 64
        tokens. The saved weights must answer there as they do in transformers. A quantised export
        must also stay within a KL limit of the saved model, and each of its layers must answer as
        its dequantised weights do. A float16 export must not overflow. The weights are streamed, so
        a model of any size is checked.
        """
        from weightship.checks import float16
        from weightship.targets.mlx.runtime import Examination, examine
        from weightship.targets.mlx.suitability import check_window

        assert reference is not None
        model, ids = reference.model, reference.probe_ids()[0][:_TOKENS]
        examples, prompts = (
            reference.answers(text_generation.UNDATED) if reference.task else ((), [])
        )
        job = Examination(
            source=folder.parent,
            folder=folder,
            examples=examples,
            ids=ids,
            in_float16=_has_float16(model),
            trust_remote_code=model.trust_remote_code,
            threads=worker_threads(),
            # MLX is slow on a CPU, and one passage is enough for a verdict.
            passage=reference.probes.passages[0] if reference.probes else None,
        )
        run_reference = functools.partial(reference.logits_at, ids)
        found = run_isolated(examine, job, without=("torch",), meanwhile=run_reference)
        if found.predictions:
            reference.record_predictions("mlx/", found.predictions, is_blind=True)
        detail = f"each of {found.tensors} tensors is the saved one, or what quantising that gives"
        checks = [passed("mlx tied to the saved model", detail)]
        if examples:
            checks.append(check_prompts(self.name, "mlx-lm", examples, prompts, found.prompts))
        with torch_lock():
            checks += check_window(model, found.windows, self.settings.context_length)
            checks += _check_towers(reference.plan)
        expected = run_reference()
        checks.append(check_logits(_SAVED_WEIGHTS, expected, found.saved_logits))
        if is_quantised := self.settings.bits != "none":
            checks.append(_check_layers(found.layer_errors))
        if is_quantised or (found.logits != found.saved_logits).any():
            checks.append(check_logits(self._quality_criterion(), expected, found.logits))
        if job.in_float16:
            checks.append(float16.check_export(self.name, "mlx-lm", found.overflow, len(ids)))
        own_keys = {"quantization", "quantization_config", *restated_keys(model.json())}
        require_same_config(folder, model, own_keys)
        return tuple(checks)

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns the command that serves the folder with mlx-lm's server."""
        return [[_SERVER, "--model", folder]]

    def _quality_criterion(self) -> Quality:
        """Returns the criterion that limits the export's mean KL from the saved model.

        Its limit is `mlx.max_kl`, or the default for `mlx.bits`.
        """
        max_kl = self.settings.max_kl or _DEFAULT_MAX_KL[self.settings.bits]
        finer = "Set serving.dtype: float32" if self.settings.bits == "none" else "Raise mlx.bits"
        return Quality("mlx quality", "mlx/", f"{finer}, or raise mlx.max_kl.", max_kl)

    def _description(self, config: Mapping[str, Any]) -> Change:
        """Returns a sentence on what `mlx/` holds, for its model card and the release's changes."""
        part = "text model alone" if "text_config" in config else "model"
        bits = "" if self.settings.bits == "none" else f" in {self.settings.bits} bits"
        said = f"`mlx/` has the {part}{bits}, for mlx-lm."
        if length := self.settings.context_length:
            said += (
                f" Keep a prompt with its reply within {length:,} tokens: mlx-lm does not stop "
                "there, and may answer wrongly beyond."
            )
        return remark(said)


def _check_layers(errors: Mapping[str, float]) -> Check:
    """Checks the relative error of each quantised layer in mlx-lm, or raises CheckFailed.

    `errors` compares the layers, by name, with their dequantised weights.
    """
    bound = f"(bound {_MAX_LAYER_ERROR:g})"
    if faults := [f"{n}: {e:.1e}" for n, e in errors.items() if not e <= _MAX_LAYER_ERROR]:
        raise CheckFailed(
            f"In mlx-lm, mlx/ does not answer like its own weights. These layers have too large a "
            f"relative error {bound}:{listed(faults)}"
        )
    return passed(
        "mlx quantised layers",
        f"relative error at most {max(errors.values(), default=0):.1e} {bound} from the "
        f"dequantised weights, on a sample of the rows of each of {len(errors)} layers",
    )


def _check_towers(plan: Plan) -> list[Check]:
    """Raises InputError if a tower was trained. Returns a "not run" check if that is unknown."""
    from weightship.targets.towers import check_untrained

    step = "Remove mlx. The Hugging Face model, and an FP8 or int8 folder, keep the towers."
    return check_untrained(plan, MlxTarget.name, "mlx-lm takes only the text model", step)


def _template_of_processor_alone(model: Model) -> str | None:
    """Returns the processor's chat template, if the tokenizer, which mlx-lm reads, has none."""
    has_own = CHAT_TEMPLATE in model.files or model.json(TOKENIZER_CONFIG).get("chat_template")
    return None if has_own else processor_template(model)


def _server_options(model: SavedModel) -> tuple[str, ...]:
    """Returns the options with which mlx-lm's server gives the trained prompt by default."""
    from weightship.targets.mlx.runtime import template_arguments

    planned = model.planned
    if not (model.task and any("enable_thinking" in each for each in all_templates(planned))):
        return ()
    given = (model.folder, _template_of_processor_alone(planned), planned.trust_remote_code)
    variables = run_isolated(template_arguments, *given, without=("torch",))
    return ("--chat-template-args", json.dumps(variables)) if variables else ()


def _has_float16(model: Model) -> bool:
    """Tells whether any tensor of `model` is float16, in which case mlx-lm computes in float16.

    mlx-lm ignores the dtype in config.json.
    """
    return any(tensor.dtype == "float16" for tensor in model.tensors.values())


def _is_supported(model_type: str) -> bool:
    """Tells whether mlx-lm implements this `model_type`, under that name or as an alias.

    The answer is read from mlx-lm's files, since importing it changes settings of transformers.
    """
    spec = find_spec("mlx_lm")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    is_alias = f'"{model_type}": "' in (package / "utils.py").read_text("utf-8")
    return is_alias or model_type in {path.stem for path in package.glob("models/*.py")}
