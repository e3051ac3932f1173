"""Opens an .mlpackage, and checks that its graph is consistent and its weights are all there."""

import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from weightship.checkpoints.files.inventory import refuse_outside_links
from weightship.errors import InputError, listed
from weightship.storage.files import File, MemoryFile, refuse_lfs_pointer
from weightship.storage.folders import Folder, LocalFolder
from weightship.storage.text import json_file, read_json_object
from weightship.targets.coreml import graph
from weightship.targets.coreml.graph import Message, Model, find_blob

MAX_GRAPH_BYTES = 512 << 20
MAX_RANK = 32
PACKAGE_MANIFEST = "Manifest.json"
# The files that belong to a package beside those that its graph names. Xcode writes the last two.
_OWN_FILES = re.compile(
    r"Manifest\.json|Data/[^/]+/(weights/weight\.bin|(Metadata|FeatureDescriptions)\.json)"
)
_MODEL_PATH = "@model_path/"


@dataclass(frozen=True)
class Package:
    """An .mlpackage that holds an ML Program, with its files open and its graph parsed.

    Attributes:
        label: Its path or URL.
        files: Every file that Core ML reads, by its path in the package.
        graph_path: The path of the file that `spec` was read from.
        spec: The graph, as Core ML's `Model` message.
        weight_files: The weight files, by the name that the graph has for them.
    """

    label: str
    files: Mapping[str, File]
    graph_path: str
    spec: Message
    weight_files: Mapping[str, File]

    def files_with(self, spec: Message) -> dict[str, File]:
        """Returns the package's files by path, with its graph file replaced by `spec`.

        `spec` is serialised deterministically, in memory. Nothing is written.
        """
        content = MemoryFile(self.graph_path, spec.SerializeToString(deterministic=True))
        return {**self.files, self.graph_path: content}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the package's label and files, so that unpickling parses the graph again."""
        return _parse_package, (
            self.label,
            self.files,
        )  # Generated protobuf classes cannot be pickled.


def read_package(path: Path) -> Package:
    """Opens and parses the .mlpackage at a local path, or raises InputError if it is invalid."""
    return open_package(LocalFolder(path))


def open_package(folder: Folder) -> Package:
    """Opens the .mlpackage `folder` and parses its graph, leaving out stray files in it.

    It keeps the manifest, the graph, the weights and Xcode's metadata. Raises InputError unless the
    folder is a complete, consistent ML Program package with no link that leads out of it.
    """
    refuse_compiled(folder)
    if PACKAGE_MANIFEST not in folder.files:
        raise InputError(f"{folder.label} is not an .mlpackage: it has no {PACKAGE_MANIFEST}.")
    found = {path: at for path, at in sorted(folder.walk().items()) if "/." not in f"/{path}"}
    package = _parse_package(
        folder.label, {path: location.open() for path, location in found.items()}
    )
    read = (package.files[package.graph_path], *package.weight_files.values())
    files = {
        p: file for p, file in package.files.items() if file in read or _OWN_FILES.fullmatch(p)
    }
    refuse_outside_links(folder, files, "Put the file itself there.")
    return replace(package, files=files)


def refuse_compiled(folder: Folder) -> None:
    """Raises InputError if the folder is a compiled model (.mlmodelc), which cannot be edited."""
    if "coremldata.bin" in folder.files or folder.label.endswith(".mlmodelc"):
        raise InputError(
            f"{folder.label} is a compiled model (.mlmodelc), which cannot be edited.\n"
            "Use the .mlpackage that it was compiled from."
        )


def with_fixed_identifiers(manifest_file: File) -> File:
    """Returns an .mlpackage's Manifest.json with each entry's UUID derived from the entry's path.

    coremltools writes random UUIDs, which would make the bytes differ from run to run.
    """
    manifest = read_json_object(manifest_file)
    entries = manifest["itemInfoEntries"]
    fixed = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, entries[old]["path"])) for old in entries}
    manifest["itemInfoEntries"] = {
        fixed[old]: entries[old] for old in sorted(entries, key=fixed.__getitem__)
    }
    manifest["rootModelIdentifier"] = fixed[manifest["rootModelIdentifier"]]
    return json_file(PACKAGE_MANIFEST, manifest)


def classifier_fields(description: Message) -> dict[str, str]:
    """Returns the names of a Core ML classifier's label and probability outputs.

    The keys are the fields of `description` that name them, `predictedFeatureName` and
    `predictedProbabilitiesName`. Unset fields are left out, so other models give {}.
    """
    fields = ("predictedFeatureName", "predictedProbabilitiesName")
    return {field: getattr(description, field) for field in fields if getattr(description, field)}


def _parse_package(label: str, files: Mapping[str, File]) -> Package:
    """Builds a `Package` from an .mlpackage's `files`, parsing its graph and locating its weights.

    `label` is the package's path or URL. Raises InputError if it is invalid, as with a Git LFS
    pointer, an inconsistent graph or a damaged weight.
    """
    for file in files.values():
        refuse_lfs_pointer(file)
    graph_path = _graph_path(files)
    spec = _read_graph(files[graph_path])
    if faults := list(dict.fromkeys(_graph_inconsistencies(spec))):
        raise InputError(f"{label} is not a consistent model. Export it again.{listed(faults)}")
    weight_files: dict[str, File] = {}
    for value in _stored_values(spec):
        name = value.blobFileValue.fileName
        path = posixpath.join(posixpath.dirname(graph_path), name.removeprefix(_MODEL_PATH))
        if path not in files:
            raise InputError(f"{label} lacks the weight file {path!r}.\nCopy or download it again.")
        if len(value.type.tensorType.dimensions) > MAX_RANK:
            raise InputError(f"{label} has a weight with more than {MAX_RANK} dimensions.")
        weight_files[name] = files[path]
        find_blob(value, weight_files)
    return Package(label, files, graph_path, spec, weight_files)


def _graph_path(files: Mapping[str, File]) -> str:
    """Returns the path of the graph file among an .mlpackage's `files`, as Manifest.json gives it.

    Raises InputError if the manifest names no root model, or one that is not in `files`.
    """
    file = files[PACKAGE_MANIFEST]
    manifest = read_json_object(file)
    try:
        root = str(manifest["rootModelIdentifier"])  # A number would index a list or a text.
        path = "Data/" + manifest["itemInfoEntries"][root]["path"]
    except (KeyError, TypeError):
        raise InputError(f"{file.label} names no root model.\nExport the package again.") from None
    if path not in files:
        raise InputError(f"{file.label} names {path!r}, which the package lacks.")
    return path


def _read_graph(file: File) -> Message:
    """Parses the graph file of an .mlpackage into Core ML's `Model` protobuf message.

    Raises InputError if it is too large, damaged, or not an ML Program.
    """
    if file.size > MAX_GRAPH_BYTES:
        raise InputError(f"{file.label} has {file.size:,} bytes; the limit is {MAX_GRAPH_BYTES:,}.")
    try:
        spec = Model.FromString(file.read())
    except DecodeError:
        spec = Model()
    kind = spec.WhichOneof("Type")
    if kind is None:
        raise InputError(f"{file.label} is damaged, or no Core ML model.\nCopy or export it again.")
    if kind != "mlProgram":
        what = "an old neural-network model" if kind.startswith("neural") else f"a {kind} model"
        raise InputError(
            f"{file.label} is {what}, not an ML Program.\n"
            'Convert the original again with convert_to="mlprogram".'
        )
    return spec


def _stored_values(spec: Message) -> Iterator[Message]:
    """Yields the constants of a Core ML model whose data lies in a weight file."""
    for _, _, block in graph.blocks(spec):
        for operation in graph.nested_operations(block.operations):
            yield from (v for v in graph.constants(operation) if v.HasField("blobFileValue"))


def _graph_inconsistencies(spec: Message) -> Iterator[str]:
    """Yields an error phrase for each inconsistency that it finds in the Core ML model `spec`.

    Examples are a tensor that is used before it is defined, and a function whose outputs differ
    from those that the model's description lists.
    """
    functions, described = spec.mlProgram.functions, graph.interfaces(spec)
    default = spec.description.defaultFunctionName
    if (default or spec.description.functions) and default not in described:
        yield f"the default function {default!r} is not one of: {', '.join(described)}"
    for name in sorted(set(described) ^ set(functions)):
        yield f"the function {name!r} is in only one of the description and the program"
    for description in (spec.description, *spec.description.functions):
        outputs = {output.name for output in description.output}
        for field, output in classifier_fields(description).items():
            if output not in outputs:
                yield f"the classifier field {field} names {output!r}, which is not an output"
    for name, function in sorted(functions.items()):
        if function.opset not in function.block_specializations:
            yield f"{name} has no block for its opset {function.opset!r}"
    for name, _, block in graph.blocks(spec):
        inputs = {variable.name for variable in functions[name].inputs}
        for missing in sorted(graph.free_names(block) - inputs):
            yield f"{name} uses {missing!r} before anything defines it"
        if name in described and set(block.outputs) != {o.name for o in described[name].output}:
            yield f"{name} returns other outputs than its description lists"
