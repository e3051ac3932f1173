"""export: writes a further output from the saved model, and checks it in its own runtime.

`write_export` returns what it wrote, so several can run at once on one `Staged`, and `add_exports`
records their results. The other tasks here do both, for one section of a recipe.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import create_model

from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.opaque import Opaque
from weightship.recipe.coreml import CoreML
from weightship.recipe.fields import Settings
from weightship.recipe.gguf import Gguf
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Recipe
from weightship.recipe.runtimes import Compressed, Mlx
from weightship.release.answers import Answers
from weightship.release.manifest import Check, of_kind
from weightship.release.publish import library_versions
from weightship.release.staged import Staged
from weightship.storage.files import File
from weightship.targets.compressed.target import CompressedTarget
from weightship.targets.coreml.target import CoreMLTarget, bundle_inputs
from weightship.targets.gguf.target import GgufTarget
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.onnx.target import OnnxTarget
from weightship.targets.registry import TARGETS, targets_of
from weightship.targets.target import Reference, SavedModel, Served, Target, Written, tokenizer_of
from weightship.tasks._retrying import discard_earlier_attempt
from weightship.tasks._step import step


class Export(Opaque):
    """An export that is written and checked, and that the manifest does not list yet.

    Attributes:
        opened: The target's own input files, as they were before it read them.
        checks: The checks of the written folder. `written` has those made while writing.
        answers: How the files answer the built-in questions, if a chat server runs them.
    """

    target: Target
    opened: Sequence[File]
    written: Written
    checks: tuple[Check, ...]
    answers: Answers | None


def targets_for(**sections: Any) -> tuple[Target, ...]:
    """Returns the targets that a recipe with these sections has, in the recipe's order."""
    fields: dict[str, Any] = {
        key: (field.annotation, field)
        for key, field in Recipe.model_fields.items()
        if key in TARGETS
    }
    only_targets = create_model("Targets", __base__=Settings, **fields)
    return targets_of(from_arguments(only_targets, sections, "The call of targets_for"))


@step("export", run_name="{target.title}")
def write_export(staged: Staged, target: Target) -> Export:
    """Writes and checks one target in the staging folder. Pass the result to `add_exports`."""
    _inputs_of(staged, target)
    prefix, plan, opened = _unused_prefix(staged, target), staged.plan, target.inputs()
    with torch_lock():
        target.describe(plan)
    discard_earlier_attempt(staged, prefix)

    folder, model, reference = staged.folder / prefix, None, None
    if plan:
        tensors = open_checkpoint(str(staged.folder)).weights.tensors
        model = SavedModel(staged.folder, tensors, plan.release.model, staged.manifest.name)
        reference = Reference(plan, staged.folder)
    written = target.write(model, folder)
    checks = target.check(folder, reference)
    for name in written.scaffolding:
        (folder / name).unlink()
    answers = None
    if reference and isinstance(target, Served):
        answers = _record_answers(target, folder, reference)
    return Export(target=target, opened=opened, written=written, checks=checks, answers=answers)


@step("add-exports")
def add_exports(staged: Staged, exports: Sequence[Export]) -> Staged:
    """Records what `write_export` returned. The order of `exports` is part of the release's id."""
    return functools.reduce(_with_export, exports, staged)


@step("export", run_name="{target.title}")
@torch_lock()  # A caller's own target may use torch anywhere.
def export(staged: Staged, target: Target) -> Staged:
    """Writes, checks and records one target."""
    return _with_export(staged, write_export.fn(staged, target))


@step("derive-CoreML-CTC")
def derive_coreml_ctc(staged: Staged, coreml: CoreML | Mapping[str, Any]) -> Staged:
    """Writes a CTC-only Core ML bundle, from the saved model or from a hybrid bundle."""
    coreml = from_arguments(CoreML, coreml, "derive_coreml_ctc's coreml")
    if coreml.source and not staged.inputs:
        staged = staged.made_from(bundle_inputs(coreml))
    return export.fn(staged, CoreMLTarget(coreml))


@step("export-GGUF")
def export_gguf(staged: Staged, gguf: Gguf | Mapping[str, Any] | None = None) -> Staged:
    """Writes GGUF files and a Modelfile from the saved model, and proves them in llama.cpp."""
    return export.fn(staged, GgufTarget(from_arguments(Gguf, gguf or {}, "export_gguf's gguf")))


@step("export-compressed")
def export_compressed(
    staged: Staged, compressed: Compressed | Mapping[str, Any] | None = None
) -> Staged:
    """Writes FP8 or int8 folders from the saved model, and proves them in transformers."""
    settings = from_arguments(Compressed, compressed or {}, "export_compressed's compressed")
    return functools.reduce(export.fn, CompressedTarget.from_settings(settings), staged)


@step("export-MLX")
def export_mlx(staged: Staged, mlx: Mlx | Mapping[str, Any] | None = None) -> Staged:
    """Writes a folder for mlx-lm from the saved model, and proves it there."""
    return export.fn(staged, MlxTarget(from_arguments(Mlx, mlx or {}, "export_mlx's mlx")))


@step("export-ONNX")
def export_onnx(staged: Staged) -> Staged:
    """Writes an ONNX graph from the saved model, and proves it in onnxruntime."""
    return export.fn(staged, OnnxTarget(True))


def _with_export(staged: Staged, done: Export) -> Staged:
    target, written = done.target, done.written
    inputs, prefix = _inputs_of(staged, target), _unused_prefix(staged, target)
    # As in a recipe's run, a file that changes before the release is published stops it.
    inputs = inputs.replace(others=(*inputs.others, *done.opened))
    return (
        staged.replace(inputs=inputs, verified=None)
        .recording(
            libraries=staged.manifest.libraries | library_versions(*target.libraries),
            answers=done.answers or staged.manifest.answers,
        )
        .adding(
            files={prefix + name: record for name, record in written.files.items()},
            inputs=written.inputs,
            changes=written.changes,
            checks=of_kind((*written.checks, *done.checks), "export", target.name),
            required_checks=target.required_checks(),
            identity=[written.identity],
        )
    )


def _inputs_of(staged: Staged, target: Target) -> Inputs:
    """Returns the release's inputs, and refuses a staging folder with nothing to export from."""
    if staged.inputs is None:
        raise InputError(f"{target.title} needs what save_serving returned.")
    return staged.inputs


def _unused_prefix(staged: Staged, target: Target) -> str:
    """Returns where the target writes, such as `gguf/`, or "" in a release that has no model."""
    prefix = f"{target.name}/" if staged.plan else ""
    if any(name.startswith(prefix) for name in staged.manifest.files):
        raise InputError(f"The release has files where {target.title} would write: ./{prefix}")
    return prefix


@torch_lock()
def _record_answers(target: Served, folder: Path, reference: Reference) -> Answers | None:
    from weightship.checks.server.recording import AnswerRecording

    ask_files = functools.partial(target.replies, folder)
    tokenizer = tokenizer_of(reference.plan.release.model)
    return AnswerRecording(reference.plan, reference.saved(), tokenizer, ask_files).result()
