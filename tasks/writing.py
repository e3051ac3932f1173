"""The tasks that write into the staging folder: the Hugging Face model, and then its exports.

An export is written from the saved model, and checked in its own runtime. `write_export` returns
what it wrote, so several can run at once on one `Staged`, and `add_exports` records their results.
`export` does both for one target, and the tasks after it do so for one section of a recipe.
"""

import functools
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import create_model

from weightship.changes import remark
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.curve import read_training_curve
from weightship.checks.server.recording import with_models
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.model_tasks.registry import describe_task, task_of
from weightship.model_tasks.task import AnyTask
from weightship.opaque import Opaque
from weightship.recipe.fields import Settings
from weightship.recipe.loading import from_arguments
from weightship.recipe.settings import Cluster, Recipe, Serving, Verify
from weightship.recipe.targets import Compressed, CoreML, Gguf, Mlx
from weightship.release.evidence import Evidence
from weightship.release.manifest import Check, Need, not_run, with_kind
from weightship.release.publish import library_versions
from weightship.release.staged import SharedByExports, Staged
from weightship.storage.files import File
from weightship.targets.compressed.target import CompressedTarget
from weightship.targets.coreml.target import CoreMLTarget, bundle_inputs
from weightship.targets.gguf.target import GgufTarget
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.onnx.target import OnnxTarget
from weightship.targets.registry import TARGETS, targets_of
from weightship.targets.target import (
    Reference,
    SavedModel,
    Target,
    Written,
    require_served,
)
from weightship.tasks._cluster import open_cluster
from weightship.tasks._step import step
from weightship.tasks.planning import extend_vocab

_HELD_OUT = remark("The exports are compared with the model on a sample of the held-out data.")


@step("save-serving")
@torch_lock()
def save_serving(
    plan: Plan,
    staged: Staged,
    *,
    max_shard_size: int | str = "5GB",
    cluster: Cluster | Mapping[str, Any] | None = None,
    verify: Verify | Mapping[str, Any] | None = None,
) -> Staged:
    """Streams the planned model into the staging folder, in Hugging Face's format.

    If `merge_lora` or `extend_vocab` was skipped, it runs first, with its defaults.

    Args:
        plan: The model to write.
        staged: What `staging` yielded, with nothing written yet.
        max_shard_size: The recipe's `serving.max_shard_size`.
        cluster: The recipe's `cluster` section, to write the shards on Dask workers.
        verify: The `verify` section that `verify_behaviour` will get. With it, the behaviour check
            runs during the writing where that is possible, and `verify_behaviour` has only to
            record the result.
    """
    from weightship.writer.saving import save

    given = {"max_shard_size": max_shard_size}
    serving = from_arguments(Serving, given, "The call of save_serving")
    if staged.manifest.files:
        raise InputError("save_serving writes once, and before any export.")
    _discard_earlier_attempt(staged)
    if extend_vocab.name not in plan.edits:
        plan = extend_vocab(plan, {})
    inputs = plan.inputs
    assert inputs.checkpoint is not None
    # The curve is read now, while a trainer is unlikely to have rotated the checkpoint away.
    staged = staged.with_inputs(inputs).with_manifest_fields(curve=read_training_curve(inputs))
    staged = staged.replace(shared_by_exports=SharedByExports())
    task = task_of(plan)
    if verify is not None:
        verify = from_arguments(Verify, verify, "save_serving's verify")
    with open_cluster(cluster) as cluster_map:
        # The check reads from this machine's page cache, which a cluster's workers do not fill.
        if verify is not None and verify.behaviour and cluster_map is None:
            from weightship.checks.while_writing import can_check_while_writing, save_and_check

            if can_check_while_writing(plan):
                saved = save_and_check(plan, staged, serving.max_shard_size, verify)
                return _with_task(saved, plan, task)
        return _with_task(save(plan, staged, serving.max_shard_size, cluster_map), plan, task)


def _with_task(staged: Staged, plan: Plan, task: AnyTask | None) -> Staged:
    """Returns `staged` with the saved model's task in its manifest, and the usage for its card."""
    if task is None:
        return staged
    assert staged.manifest.model is not None
    record = staged.manifest.model.model_copy(update={"task": task.name, "library": task.library})
    # The same files under another task have other checks and another card, and so another id.
    named = [task.name] if plan.inputs.settings.task else []
    return (
        staged.replace(usage=task.usage(plan.release.model))
        .with_manifest_fields(model=record, libraries=library_versions(task.library))
        .with_added(changes=describe_task(plan), identity=named)
    )


class Export(Opaque):
    """An export that is written and checked, and that the manifest does not list yet.

    Attributes:
        target: The format that was exported, with its settings.
        opened: The target's own input files, as they were before it read them.
        written: The records of the files that the target wrote.
        checks: The checks of the written folder. `written` has those made while writing.
        evidence: How the files answer the probes of `verify --server`, if a server runs them.
    """

    target: Target
    opened: Sequence[File]
    written: Written
    checks: tuple[Check, ...]
    evidence: Evidence | None


def targets_for(**sections: Any) -> tuple[Target, ...]:
    """Builds the export targets that the given recipe sections ask for, to pass to `write_export`.

    Each keyword is a recipe's key: `targets_for(compressed=True, mlx={"bits": 4})`. The targets
    always come in this order: coreml, gguf, compressed, mlx, onnx. `compressed` gives one target
    for each of its `schemes`.
    """
    fields: dict[str, Any] = {
        key: (field.annotation, field)
        for key, field in Recipe.model_fields.items()
        if key in TARGETS
    }
    only_targets = create_model("Targets", __base__=Settings, **fields)
    return targets_of(from_arguments(only_targets, sections, "The call of targets_for"))


@step("export", run_name="{target.title}")
def write_export(staged: Staged, target: Target) -> Export:
    """Writes one export, such as GGUF, into the staging folder, and checks it in its runtime.

    `staged` is left as it is, so several exports can run at once. Pass the results to
    `add_exports`.
    """
    with staged.running_exports.counting_one():
        return _write_and_check(staged, target)


def _write_and_check(staged: Staged, target: Target) -> Export:
    """Writes and checks one export, such as GGUF, in the staging folder, and returns the result."""
    _require_inputs(staged, target)
    prefix, plan, opened = _unused_prefix(staged, target), staged.plan, target.inputs()
    with torch_lock():
        task = task_of(plan) if plan else None
        if plan:
            require_served(target, plan)
        target.describe(plan)
    _discard_earlier_attempt(staged, prefix)

    folder, model, reference = staged.folder / prefix, None, None
    if plan:
        tensors = open_checkpoint(str(staged.folder)).weights.tensors
        assert staged.shared_by_exports is not None
        reference = Reference(plan, staged.folder, task, staged.shared_by_exports)
        planned, name = plan.release.model, staged.manifest.name
        model = SavedModel(staged.folder, tensors, planned, name, task, reference.run_ahead)
    written = target.write(model, folder)
    checks = target.check(folder, reference)
    if not (checks or written.checks):
        checks = (not_run(target.name, "the target has no check", Need()),)
    for name in written.scaffolding:
        (folder / name).unlink()
    evidence = reference.evidence() if reference else None
    return Export(target=target, opened=opened, written=written, checks=checks, evidence=evidence)


@step("add-exports")
def add_exports(staged: Staged, exports: Sequence[Export]) -> Staged:
    """Returns `staged` with the results of `write_export` added to its manifest.

    The order of `exports` is part of the release's id.
    """
    return functools.reduce(_with_export, exports, staged)


@step("export", run_name="{target.title}")
@torch_lock()  # A caller's own target may use torch anywhere.
def export(staged: Staged, target: Target) -> Staged:
    """Writes one export, such as GGUF, checks it, and records it in the staged manifest."""
    return _with_export(staged, write_export.fn(staged, target))


@step("derive-CoreML-CTC")
def derive_coreml_ctc(staged: Staged, coreml: CoreML | Mapping[str, Any]) -> Staged:
    """Writes a CTC-only Core ML bundle, from the saved model or from a hybrid bundle.

    A hybrid bundle has a transducer beside its CTC head. If `coreml.source` names one,
    `save_serving` need not have run.
    """
    coreml = from_arguments(CoreML, coreml, "derive_coreml_ctc's coreml")
    if coreml.source and not staged.inputs:
        staged = staged.with_inputs(bundle_inputs(coreml))
    return export.fn(staged, CoreMLTarget(coreml))


@step("export-GGUF")
def export_gguf(staged: Staged, gguf: Gguf | Mapping[str, Any] | None = None) -> Staged:
    """Writes GGUF files and a Modelfile from the saved model, and checks them in llama.cpp."""
    return export.fn(staged, GgufTarget(from_arguments(Gguf, gguf or {}, "export_gguf's gguf")))


@step("export-compressed")
def export_compressed(
    staged: Staged, compressed: Compressed | Mapping[str, Any] | None = None
) -> Staged:
    """Writes FP8 or int8 folders from the saved model, and checks them in transformers."""
    settings = from_arguments(Compressed, compressed or {}, "export_compressed's compressed")
    return functools.reduce(export.fn, CompressedTarget.from_settings(settings), staged)


@step("export-MLX")
def export_mlx(staged: Staged, mlx: Mlx | Mapping[str, Any] | None = None) -> Staged:
    """Writes a folder for mlx-lm from the saved model, and checks it in mlx-lm."""
    return export.fn(staged, MlxTarget(from_arguments(Mlx, mlx or {}, "export_mlx's mlx")))


@step("export-ONNX")
def export_onnx(staged: Staged) -> Staged:
    """Writes an ONNX graph from the saved model, and checks it in onnxruntime."""
    return export.fn(staged, OnnxTarget(True))


def _discard_earlier_attempt(staged: Staged, prefix: str = "") -> None:
    """Removes what a failed attempt left in the staging folder, so that a retry starts clean.

    `prefix` is the subfolder to remove, such as `gguf/`; with "", the whole folder is emptied. The
    caller must have shown that the manifest lists no file there.
    """
    for entry in staged.folder.iterdir():
        if not f"{entry.name}/".startswith(prefix):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _with_export(staged: Staged, result: Export) -> Staged:
    """Returns `staged` with one export's files, inputs, changes and checks in its manifest.

    The folder then no longer counts as verified, so `verify_hashes` must follow.
    """
    target, written = result.target, result.written
    inputs, prefix = _require_inputs(staged, target), _unused_prefix(staged, target)
    # As in a recipe's run, a file that changes before the release is published stops it.
    inputs = inputs.replace(others=(*inputs.others, *result.opened))
    serve_options = {**(staged.manifest.serve_options or {}), **written.serve_options}
    read_backs = {**staged.read_backs, **{prefix + n: r for n, r in written.read_backs.items()}}
    shared, changes = staged.shared_by_exports, written.changes
    if shared and shared.is_probe_held_out and _HELD_OUT not in staged.changes:
        changes = (_HELD_OUT, *changes)
    return (
        staged.replace(inputs=inputs, read_backs=read_backs, verified=None)
        .with_manifest_fields(
            libraries=staged.manifest.libraries | library_versions(*target.libraries),
            evidence=with_models(staged.manifest.evidence, result.evidence),
            serve_options=serve_options or None,
        )
        .with_added(
            files={prefix + name: record for name, record in written.files.items()},
            inputs=written.inputs,
            changes=changes,
            checks=with_kind((*written.checks, *result.checks), "export", target.name),
            required_checks=target.required_checks(),
            identity=[written.identity],
        )
    )


def _require_inputs(staged: Staged, target: Target) -> Inputs:
    """Returns the input files that the staged release is made from, for the export `target`.

    Raises InputError if there are none yet, as before `save_serving` has run.
    """
    if staged.inputs is None:
        raise InputError(f"{target.title} needs what save_serving returned.")
    return staged.inputs


def _unused_prefix(staged: Staged, target: Target) -> str:
    """Returns the subfolder that `target` is to write, such as `gguf/`, if it is still free.

    In a release with no Hugging Face model, such as a Core ML bundle, the export goes at the top
    and the result is "". Raises InputError if the manifest lists files there already.
    """
    prefix = f"{target.name}/" if staged.plan else ""
    if any(name.startswith(prefix) for name in staged.manifest.files):
        raise InputError(f"The release has files where {target.title} would write: ./{prefix}")
    return prefix
