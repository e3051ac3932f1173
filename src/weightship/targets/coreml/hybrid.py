"""Reads a hybrid bundle or a single package, and plans the CTC-only bundle. Writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.changes import Change, action, remark
from weightship.errors import InputError, listed
from weightship.recipe.coreml import BundleFiles, CoreML
from weightship.release.manifest import Check, passed
from weightship.storage.files import File
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.release_files import RECORDS
from weightship.storage.text import as_plain_utf8, json_file, read_json_object
from weightship.targets.coreml.bundle import compiled_name, inside, licence_files
from weightship.targets.coreml.ctc import find_ctc_head
from weightship.targets.coreml.package import (
    PACKAGE_MANIFEST,
    Package,
    open_package,
    refuse_compiled,
)
from weightship.targets.coreml.pruning import Pruned, drop_outputs

DERIVATION = "derivation.json"


@dataclass(frozen=True)
class Derivation:
    """Everything that deriving will write.

    Attributes:
        location: The source, for the release's records.
        encoder_name: The encoder's folder in the release.
        companions: The files outside the encoder, by their path in the release.
        checks: Those that planning has already made.
    """

    location: str
    source: Package
    encoder_name: str
    dropped: tuple[str, ...]
    pruned: Pruned
    companions: Mapping[str, File]
    changes: tuple[Change, ...]
    checks: tuple[Check, ...]


def plan_derivation(settings: CoreML) -> Derivation:
    folder, names = _source_folder(settings), settings.files
    is_single = folder.label.endswith(".mlpackage") or (
        PACKAGE_MANIFEST in folder.files and "Data" in folder.folders
    )
    source = open_package(folder) if is_single else _package_in(folder, names.encoder, "encoder")
    dropped = tuple(sorted(set(settings.drop_outputs)))
    pruned = drop_outputs(source, dropped)
    encoder_name = _name_of_single(folder, names) if is_single else names.encoder
    changes = [
        action(
            "Removed",
            "remove",
            f"{', '.join(f'`{name}`' for name in dropped)} from {encoder_name}, with "
            f"{pruned.swept} ops that nothing else needs. Its weight file is unchanged.",
        )
    ]
    changes += [
        remark(
            f"The input or state `{name}` stays in the interface, though no output depends on it "
            "now."
        )
        for name in pruned.idle_inputs
    ]

    companions: dict[str, File] = {}
    config: dict[str, Any] = {}
    vocabulary = locate(settings.vocabulary).open() if settings.vocabulary else None
    if not is_single:
        config = _read_config(folder, names)
        vocabulary = vocabulary or _file_in(folder, names.vocabulary, "vocabulary")
        companions = licence_files(folder) | _preprocessor_files(folder, names, config)
        companions[names.config] = json_file(names.config, _ctc_config(config, settings))
        kept = {path.split("/")[0] for path in companions} | {encoder_name, names.vocabulary}
        entries = sorted({*folder.files, *folder.folders} - kept - set(RECORDS))
        if left_out := [name for name in entries if not name.startswith(".")]:
            changes.append(action("Left", "leave", f"out of the bundle: {', '.join(left_out)}."))

    checks = []
    if vocabulary:
        head = find_ctc_head(pruned.spec, source.label, vocabulary, config.get("blank_id"))
        detail = f"The vocabulary fits the {head.width} classes of {head.output}."
        checks.append(passed("coreml-vocabulary", detail))
        companions[names.vocabulary] = as_plain_utf8(vocabulary)
    return Derivation(
        folder.label, source, encoder_name, dropped, pruned, companions, (*changes,), (*checks,)
    )


def _source_folder(settings: CoreML) -> Folder:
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


def _name_of_single(folder: Folder, names: BundleFiles) -> str:
    own = folder.label.rpartition("/")[2]
    keeps_name = own.endswith(".mlpackage") and names.encoder == BundleFiles().encoder
    return own if keeps_name and not own.startswith(".") else names.encoder


def _package_in(folder: Folder, name: str, setting: str) -> Package:
    if name not in folder.folders:
        if compiled_name(name) in folder.folders:
            refuse_compiled(folder.subfolder(compiled_name(name)))
        raise _missing(folder, name, setting)
    return open_package(folder.subfolder(name))


def _file_in(folder: Folder, name: str, setting: str) -> File:
    if name not in folder.files:
        raise _missing(folder, name, setting)
    return folder.open(name)


def _missing(folder: Folder, name: str, setting: str) -> InputError:
    return InputError(
        f"{folder.label} has no {name}.\nIf the bundle has another name for it, set "
        f"coreml.files.{setting}. It holds:{listed([*folder.folders, *folder.files])}"
    )


def _preprocessor_files(folder: Folder, names: BundleFiles, config: Any) -> dict[str, File]:
    """Empty for a bundle whose encoder takes audio itself, and whose config agrees."""
    name = names.preprocessor
    is_named = compiled_name(name) in config["models"] or name != BundleFiles().preprocessor
    if is_named or name in folder.folders:
        return inside(name, _package_in(folder, name, "preprocessor").files)
    return {}


def _read_config(folder: Folder, names: BundleFiles) -> dict[str, Any]:
    file = _file_in(folder, names.config, "config")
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
    """The config without the TDT decoder, and naming no model that the release lacks."""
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
