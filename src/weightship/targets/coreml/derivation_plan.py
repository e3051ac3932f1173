"""Plans the CTC-only bundle that is derived from a hybrid bundle, or from a single package.

A hybrid bundle has a TDT decoder beside its CTC head. Deriving removes the encoder's outputs that
feed that decoder, and leaves the decoder's files out. Nothing here writes a file: `derivation.py`
carries out the plan.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.changes import Change, action, remark
from weightship.errors import InputError, listed
from weightship.recipe.targets import BundleFiles, CoreML
from weightship.release.manifest import Check
from weightship.storage.files import File
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.release_files import RECORDS
from weightship.storage.text import as_plain_utf8, json_file, read_json_object
from weightship.targets.coreml import graph
from weightship.targets.coreml.bundle import compiled_name, licence_files, under_folder
from weightship.targets.coreml.ctc import check_vocabulary
from weightship.targets.coreml.graph import Message, Model
from weightship.targets.coreml.package import (
    PACKAGE_MANIFEST,
    Package,
    classifier_fields,
    open_package,
    refuse_compiled,
)

DERIVATION = "derivation.json"


@dataclass(frozen=True)
class PrunedGraph:
    """A graph from which some outputs have been removed.

    Attributes:
        spec: The edited graph.
        removed_ops: How many ops were removed with them, over all functions.
        idle_inputs: Inputs and states that the remaining outputs no longer depend on.
    """

    spec: Message
    removed_ops: int
    idle_inputs: tuple[str, ...]


@dataclass(frozen=True)
class DerivationPlan:
    """Everything that deriving will write.

    Attributes:
        source: The encoder's package, as it is in the source.
        encoder_name: The encoder's folder in the release.
        dropped: The names of the outputs that are removed.
        pruned: The encoder's graph without them.
        auxiliary_files: The files outside the encoder, by their path in the release.
        changes: What deriving does, in words for the user.
        checks: The checks that planning has already made.
    """

    source: Package
    encoder_name: str
    dropped: tuple[str, ...]
    pruned: PrunedGraph
    auxiliary_files: Mapping[str, File]
    changes: tuple[Change, ...]
    checks: tuple[Check, ...]


def plan_derivation(settings: CoreML) -> DerivationPlan:
    """Plans a CTC-only copy of the Core ML model at `coreml.source`, without writing anything.

    The copy's encoder lacks the outputs in `coreml.drop_outputs`. If the source is a bundle, which
    is a folder of packages, the copy keeps its preprocessor, licences and vocabulary, and its
    config is rewritten for CTC alone. `coreml.vocabulary` replaces the vocabulary, or adds one to a
    single .mlpackage. Raises InputError if the source is unsuitable, as when it lacks an output to
    drop or does not fit the vocabulary.
    """
    folder, names = _source_folder(settings), settings.files
    is_single = folder.label.endswith(".mlpackage") or (
        PACKAGE_MANIFEST in folder.files and "Data" in folder.folders
    )
    source = (
        open_package(folder) if is_single else _open_package_in(folder, names.encoder, "encoder")
    )
    dropped = tuple(sorted(set(settings.drop_outputs)))
    pruned = drop_outputs(source, dropped)
    encoder_name = _single_package_name(folder, names) if is_single else names.encoder
    changes = [
        action(
            "Removed",
            "remove",
            f"{', '.join(f'`{name}`' for name in dropped)} from {encoder_name}, with "
            f"{pruned.removed_ops} ops that nothing else needs. Its weight file is unchanged.",
        )
    ]
    changes += [
        remark(
            f"The input or state `{name}` stays in the interface, though no output depends on it "
            "now."
        )
        for name in pruned.idle_inputs
    ]

    auxiliary_files: dict[str, File] = {}
    config: dict[str, Any] = {}
    vocabulary = locate(settings.vocabulary).open() if settings.vocabulary else None
    if not is_single:
        config = _read_config(folder, names)
        vocabulary = vocabulary or _open_file_in(folder, names.vocabulary, "vocabulary")
        auxiliary_files = licence_files(folder) | _preprocessor_files(folder, names, config)
        auxiliary_files[names.config] = json_file(names.config, _ctc_config(config, settings))
        kept = {path.split("/")[0] for path in auxiliary_files} | {encoder_name, names.vocabulary}
        entries = sorted({*folder.files, *folder.folders} - kept - set(RECORDS))
        if left_out := [name for name in entries if not name.startswith(".")]:
            changes.append(action("Left", "leave", f"out of the bundle: {', '.join(left_out)}."))

    checks = []
    if vocabulary:
        blank_id = config.get("blank_id")
        checks.append(check_vocabulary(pruned.spec, source.label, vocabulary, blank_id))
        auxiliary_files[names.vocabulary] = as_plain_utf8(vocabulary)
    return DerivationPlan(
        source, encoder_name, dropped, pruned, auxiliary_files, (*changes,), (*checks,)
    )


def drop_outputs(package: Package, names: Sequence[str]) -> PrunedGraph:
    """Returns a copy of a Core ML graph that lacks the outputs `names` and all unneeded ops.

    The result also counts those ops, and lists the inputs that are now unused. Weights keep their
    offsets, so weight.bin needs no change. Raises InputError if an output does not exist, or the
    model would be invalid without it.
    """
    _require_droppable(package, names)
    spec = Model()
    spec.CopyFrom(package.spec)
    for description in (spec.description, *spec.description.functions):
        for position in reversed(range(len(description.output))):
            if description.output[position].name in names:
                del description.output[position]
    removed_ops = 0
    idle: set[str] = set()
    for name, _, block in graph.blocks(spec):
        used_before = _names_behind_outputs(block)
        block.outputs[:] = [output for output in block.outputs if output not in names]
        dead = set(range(len(block.operations))) - graph.live_positions(block, block.outputs)
        for position in sorted(dead, reverse=True):
            del block.operations[position]
        removed_ops += len(dead)
        inputs = {variable.name for variable in spec.mlProgram.functions[name].inputs}
        idle |= inputs & (used_before - _names_behind_outputs(block))
    return PrunedGraph(spec, removed_ops, tuple(sorted(idle)))


def _source_folder(settings: CoreML) -> Folder:
    """Returns the folder of the existing Core ML model that the recipe's `coreml.source` names.

    Raises InputError if it is a file or a compiled model (.mlmodelc), or if it holds a
    derivation.json, which shows that weightship has already removed outputs from it.
    """
    assert settings.source is not None
    location = locate(settings.source)
    if location.file is not None:
        is_old = location.file.endswith(".mlmodel")
        what = "an .mlmodel file, as old neural-network models are" if is_old else "a file"
        raise InputError(
            f"{location.label} is {what}.\n"
            "The source must be a bundle's folder, or an .mlpackage that holds an ML Program."
        )
    refuse_compiled(location.folder)
    if DERIVATION in location.folder.files:
        raise InputError(
            f"{location.label} is already derived: it holds {DERIVATION}.\n"
            "Use the bundle that it was derived from."
        )
    return location.folder


def _single_package_name(folder: Folder, names: BundleFiles) -> str:
    """Returns the folder name that a lone source .mlpackage, `folder`, gets in the release.

    It keeps its own name. It gets the recipe's `coreml.files.encoder` instead if that is not the
    default, or if its own name starts with a dot or does not end in .mlpackage.
    """
    own = folder.label.rpartition("/")[2]
    keeps_name = own.endswith(".mlpackage") and names.encoder == BundleFiles().encoder
    return own if keeps_name and not own.startswith(".") else names.encoder


def _open_package_in(folder: Folder, name: str, setting: str) -> Package:
    """Opens the .mlpackage called `name` inside `folder`.

    Raises InputError if it is missing or invalid, or is there only as a compiled .mlmodelc. For a
    missing one, the message suggests the recipe key `coreml.files.<setting>`.
    """
    if name not in folder.folders:
        if compiled_name(name) in folder.folders:
            refuse_compiled(folder.subfolder(compiled_name(name)))
        raise _missing_error(folder, name, setting)
    return open_package(folder.subfolder(name))


def _open_file_in(folder: Folder, name: str, setting: str) -> File:
    """Opens the file `name` in the source Core ML `folder`.

    If it is missing, raises an InputError that suggests the recipe key `coreml.files.<setting>`.
    """
    if name not in folder.files:
        raise _missing_error(folder, name, setting)
    return folder.open(name)


def _missing_error(folder: Folder, name: str, setting: str) -> InputError:
    """Returns the InputError for a source Core ML `folder` that lacks the file or package `name`.

    The message lists what the folder holds, and suggests the recipe key `coreml.files.<setting>`.
    """
    return InputError(
        f"{folder.label} has no {name}.\nIf the bundle has another name for it, set "
        f"coreml.files.{setting}. It holds:{listed([*folder.folders, *folder.files])}"
    )


def _preprocessor_files(folder: Folder, names: BundleFiles, config: Any) -> dict[str, File]:
    """Returns the files of the preprocessor .mlpackage in `folder`, by their path in the release.

    The result is empty if the encoder takes audio itself: `folder` has no preprocessor, and neither
    its JSON `config` nor the recipe's `coreml.files` (`names`) names one. If one is named but
    missing, raises InputError.
    """
    name = names.preprocessor
    is_named = compiled_name(name) in config["models"] or name != BundleFiles().preprocessor
    if is_named or name in folder.folders:
        return under_folder(name, _open_package_in(folder, name, "preprocessor").files)
    return {}


def _read_config(folder: Folder, names: BundleFiles) -> dict[str, Any]:
    """Reads the JSON config that the recipe's `coreml.files` names, in a Core ML model's folder.

    Raises InputError if it is missing, if its `models` entry does not list the encoder's outputs,
    or if its `blank_id` is not a whole number.
    """
    file = _open_file_in(folder, names.config, "config")
    config, key = read_json_object(file), compiled_name(names.encoder)
    models = config.get("models")
    if not isinstance(models, dict):
        fault = "`models` must map each .mlmodelc name to its inputs and outputs"
    elif not isinstance(models.get(key), dict):
        fault = f"`models` must describe {key}"
    elif not isinstance(models[key].get("outputs"), dict):
        fault = f"`outputs` of {key} must map each name to its shape"
    elif type(config.get("blank_id", 0)) is not int:
        fault = "`blank_id` must be a whole number"
    else:
        file.check_unchanged()
        return config
    raise InputError(f"{file.label} is malformed: {fault}.")


def _ctc_config(config: dict[str, Any], settings: CoreML) -> dict[str, Any]:
    """Returns a hybrid TDT and CTC model's `config`, rewritten for its CTC-only Core ML copy.

    It loses the key `tdt_decoder`, the encoder outputs in `settings.drop_outputs`, and all `models`
    but the encoder and the preprocessor. `settings.model_name` and `settings.version` replace its
    own, if they are set.
    """
    encoder = compiled_name(settings.files.encoder)
    shipped = (encoder, compiled_name(settings.files.preprocessor))
    models = {name: model for name, model in config["models"].items() if name in shipped}
    outputs = models[encoder]["outputs"]
    kept = {name: shape for name, shape in outputs.items() if name not in settings.drop_outputs}
    models[encoder] = models[encoder] | {"outputs": kept}
    named = {"model": settings.model_name, "version": settings.version}
    return (
        {key: value for key, value in config.items() if key != "tdt_decoder"}
        | {"models": models}
        | {key: value for key, value in named.items() if value}
    )


def _names_behind_outputs(block: Message) -> set[str]:
    """Returns the names of a Core ML block's outputs, and of the tensors that they depend on.

    That includes inputs, and tensors that reach an output only by being written to a state.
    """
    needed = set(block.outputs)
    for operation in reversed(block.operations):
        feeds_output = any(result.name in needed for result in operation.outputs)
        if feeds_output or graph.states_written(operation) & needed:
            needed |= graph.names_read(operation)
    return needed


def _require_droppable(package: Package, names: Collection[str]) -> None:
    """Raises InputError unless the outputs `names` exist in `package`, and can be removed from it.

    Each function must keep at least one output, and a classifier must keep the outputs that hold
    its predicted label and its probabilities.
    """
    described = graph.interfaces(package.spec)
    present = dict.fromkeys(o.name for function in described.values() for o in function.output)
    if unknown := [name for name in names if name not in present]:
        raise InputError(
            f"{package.label} has no output named {', '.join(unknown)}. Is it already derived?\n"
            f"If not, set coreml.drop_outputs to some of its outputs:{listed(present, limit=50)}"
        )
    for function, description in described.items():
        if all(output.name in names for output in description.output):
            raise InputError(
                f"coreml.drop_outputs leaves the function {function} of {package.label} with no "
                "output.\nKeep at least one."
            )
    for description in (package.spec.description, *package.spec.description.functions):
        for field, output in classifier_fields(description).items():
            if output in names:
                raise InputError(
                    f"Dropping {output} would leave the classifier field {field} of "
                    f"{package.label} dangling.\nTake it out of coreml.drop_outputs."
                )
