"""export: writes a further output from the saved model, and checks it in its own runtime."""

import functools
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.errors import InputError
from weightship.model.libraries import taking_turns
from weightship.recipe.coreml import CoreML
from weightship.recipe.gguf import Gguf
from weightship.recipe.loading import from_arguments
from weightship.recipe.runtimes import Compressed, Mlx
from weightship.release.manifest import of_kind
from weightship.release.publish import library_versions
from weightship.release.staged import Staged
from weightship.targets.compressed.target import one_for_each_scheme
from weightship.targets.coreml.target import CoreMLTarget, bundle_inputs
from weightship.targets.gguf.target import GgufTarget
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.onnx.target import OnnxTarget
from weightship.targets.saved_model import SavedReference
from weightship.targets.target import SavedModel, Served, Target
from weightship.tasks._retrying import discard_earlier_attempt
from weightship.tasks._step import step


@step("export", run_name="{target.title}")
@taking_turns()
def export(staged: Staged, target: Target) -> Staged:
    """Writes the target into its own folder, or at the root of a release that has no model."""
    plan, inputs = staged.plan, staged.inputs
    if inputs is None:
        raise InputError(f"{target.title} needs what save_serving returned.")
    prefix = f"{target.name}/" if plan else ""
    if any(name.startswith(prefix) for name in staged.manifest.files):
        raise InputError(f"The release has files where {target.title} would write: ./{prefix}")
    # As in a recipe's run, a file that changes before the release is published stops it.
    inputs = inputs.replace(others=(*inputs.others, *target.inputs()))
    target.describe(plan)
    discard_earlier_attempt(staged, prefix)

    model, reference = None, None
    if plan:
        tensors = open_checkpoint(str(staged.folder)).weights.tensors
        model = SavedModel(staged.folder, tensors, plan.release.model, staged.manifest.name)
        reference = SavedReference(plan, staged.folder)
    written = target.write(model, staged.folder / prefix)
    checks = target.check(staged.folder / prefix, reference)
    for name in written.scaffolding:
        (staged.folder / prefix / name).unlink()
    if reference and isinstance(target, Served):
        from weightship.checks.server.recording import start_answers
        from weightship.model.vocabulary.tokenizer import load_tokenizer

        ask_files = functools.partial(target.replies, staged.folder / prefix)
        tokenizer = load_tokenizer(reference.plan.release.model)
        answers = start_answers(reference.plan, reference.saved(), tokenizer, ask_files)
        staged = staged.recording(answers=answers.result())
    return (
        staged.replace(inputs=inputs, verified=None)
        .recording(libraries=staged.manifest.libraries | library_versions(*target.libraries))
        .adding(
            files={prefix + name: record for name, record in written.files.items()},
            inputs=written.inputs,
            changes=written.changes,
            checks=of_kind((*written.checks, *checks), "export", target.name),
            required_checks=target.required_checks(),
            identity=[written.identity],
        )
    )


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
    return functools.reduce(export.fn, one_for_each_scheme(settings), staged)


@step("export-MLX")
def export_mlx(staged: Staged, mlx: Mlx | Mapping[str, Any] | None = None) -> Staged:
    """Writes a folder for mlx-lm from the saved model, and proves it there."""
    return export.fn(staged, MlxTarget(from_arguments(Mlx, mlx or {}, "export_mlx's mlx")))


@step("export-ONNX")
def export_onnx(staged: Staged) -> Staged:
    """Writes an ONNX graph from the saved model, and proves it in onnxruntime."""
    return export.fn(staged, OnnxTarget(True))
