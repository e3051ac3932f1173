"""Accounts for every file in an input's folder: used, carried, left with a reason, or refused."""

import fnmatch
import glob
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from weightship.checkpoints.checkpoint import Checkpoint, checkpoint_at
from weightship.checkpoints.files import ignored, links
from weightship.checkpoints.files.ignored import COPY, IGNORED, OTHER_CHECKPOINT, UNREAD
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CARD, TRAINING_CONFIG
from weightship.checkpoints.files.subfolders import is_adapter_to_place, why_model_is_left
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.trainer_arguments import open_trainer_arguments
from weightship.checkpoints.training_config import read_training_config
from weightship.errors import InputError, first_line, listed
from weightship.recipe.model import Files
from weightship.storage.files import File
from weightship.storage.folders import Folder, LocalFolder, Location
from weightship.storage.release_files import RECORDS

MAX_DEPTH = 16
NOT_LOADED = "is no part of the model that transformers loads"

_MAIN_WEIGHTS = re.compile(
    r"((pytorch|adapter)_)?model([-.].*)?\.(safetensors|bin)(\.index\.json)?"
)
_PYTORCH_ARCHIVE = re.compile(rb"PK\x03\x04.*/data\.pkl", re.DOTALL)
_SAFETENSORS = re.compile(rb'.{4}\x00{4}\{"', re.DOTALL)


@dataclass(frozen=True)
class Scope:
    """What the rest of the run means for one input's files.

    Attributes:
        is_trained: Training wrote the folder, so weights in it may belong to the model.
        model_type: The released model's. A subfolder with such a model is another checkpoint.
        inputs: The locations of all inputs. Each is accounted for on its own.
    """

    files: Files
    is_trained: bool
    model_type: object
    inputs: Collection[str]


def take_inventory(checkpoint: Checkpoint, scope: Scope) -> Checkpoint:
    """The checkpoint with `files.include` among its files, and with `left` and `loose` filled."""
    folder = checkpoint.location.folder
    files = {n: f for n, f in checkpoint.files.items() if not matches_any(n, scope.files.ignore)}
    if not read_training_config(checkpoint):
        files.pop(TRAINING_CONFIG, None)  # Another trainer's, which no loader reads.
    links.refuse_foreign(
        folder,
        [_path_in(folder, file) for name, file in files.items() if name not in scope.files.include],
        "List each under files.include if that is meant, or else under files.ignore.",
    )
    files |= _included(checkpoint, scope.files)

    used = (*files.values(), *checkpoint.weights.files)
    known = {*files, *(_path_in(folder, file) for file in used)}
    entries = dict(_entries(checkpoint, folder, "", known, scope))
    left = {path: entry for path, entry in entries.items() if isinstance(entry, str)}
    left |= {names: why for names, why in checkpoint.weights.left.items() if names.endswith("*")}
    found = {path: entry for path, entry in entries.items() if isinstance(entry, Location)}
    loose, unplaced = {}, {}
    for path, location in found.items():
        try:
            if weights := _open_loose(location, scope):
                loose[path] = weights
            else:
                left[path] = ignored.TRAINING_STATE
        except InputError as error:
            unplaced[path] = first_line(error).removeprefix(location.label).strip()
    if unplaced:
        raise unplaced_error(checkpoint, unplaced)
    card = folder.open(CARD) if left.pop(CARD, None) == UNREAD or CARD in files else None
    arguments = open_trainer_arguments(checkpoint) if scope.is_trained else ()
    files = dict(sorted(files.items()))
    return replace(checkpoint, files=files, card=card, arguments=arguments, left=left, loose=loose)


def unplaced_error(checkpoint: Checkpoint, reasons: dict[str, str], way_in: str = "") -> InputError:
    names = ", ".join(f'"{glob.escape(path.rstrip("/"))}"' for path in reasons)
    return InputError(
        f"{checkpoint.location.folder.label} holds weights that cannot be placed in the model:"
        f"{listed(f'{path} {reason}' for path, reason in reasons.items())}\n"
        f"To leave them behind, set files.ignore: [{names}]. "
        + (way_in or "To carry them as they are, list them under files.include.")
    )


def check_included(files: Files, inputs: Collection[Checkpoint]) -> None:
    carried = [path for found in inputs for path in found.files]
    if missing := [p for p in files.include if not any(matches_any(n, [p]) for n in carried)]:
        raise InputError(
            f"files.include names nothing that can be carried:{listed(missing)}\n"
            "Its paths start at the folder of the checkpoint, an adapter or the base. The model's "
            "own weights are never copied, and a link only where it is named in full."
        )


def matches_any(path: str, patterns: Collection[str]) -> bool:
    """Tells whether a pattern names this path, or a folder above it. `*` stops at a slash."""
    parts = path.rstrip("/").split("/")
    for pattern in patterns:
        wanted = pattern.removeprefix("./").rstrip("/").split("/")
        if len(wanted) <= len(parts) and all(
            part == each or fnmatch.fnmatchcase(part, each)
            for part, each in zip(parts, wanted, strict=False)
        ):
            return True
    return False


def _included(checkpoint: Checkpoint, files: Files) -> dict[str, File]:
    folder = checkpoint.location.folder
    found = {name: Location(folder, name) for name in folder.files}
    for name in folder.folders:
        if matches_any(
            name, [pattern.removeprefix("./").split("/")[0] for pattern in files.include]
        ):
            found |= {f"{name}/{path}": at for path, at in folder.subfolder(name).walk().items()}
    used = {_path_in(folder, file) for file in checkpoint.weights.files}

    def is_wanted(path: str) -> bool:
        if path in (*used, *RECORDS, ADAPTER_CONFIG) or _MAIN_WEIGHTS.fullmatch(path):
            return False
        # A pattern or a folder is no consent to what is hidden in it, or linked from it.
        is_plain = "/." not in f"/{path}" and not links.outside_target(folder, path)
        is_matched = is_plain and matches_any(path, files.include)
        return (path in files.include or is_matched) and not matches_any(path, files.ignore)

    return {path: location.open() for path, location in found.items() if is_wanted(path)}


def _entries(
    checkpoint: Checkpoint, folder: Folder, prefix: str, known: set[str], scope: Scope
) -> Iterator[tuple[str, str | Location]]:
    """Each path that is not `known`: with the reason to leave it, or where its weights are."""
    if prefix.count("/") > MAX_DEPTH:
        raise InputError(f"{folder.label} is more than {MAX_DEPTH} folders deep in an input.")
    for name in folder.files:
        if prefix + name not in known and f"{folder.label}/{name}" not in scope.inputs:
            yield prefix + name, _file_entry(checkpoint, folder, prefix, name, scope)
    for name in folder.folders:
        if f"{folder.label}/{name}" not in scope.inputs:
            yield from _folder_entries(checkpoint, folder, prefix, name, known, scope)


def _folder_entries(
    checkpoint: Checkpoint, parent: Folder, prefix: str, name: str, known: set[str], scope: Scope
) -> Iterable[tuple[str, str | Location]]:
    path, root = f"{prefix}{name}/", checkpoint.location.folder
    why = checkpoint.weights.left.get(path) or ignored.why_folder_is_left(name)
    if any(each.startswith(path) for each in known):
        return () if why else _entries(checkpoint, parent.subfolder(name), path, known, scope)
    if matches_any(path, scope.files.ignore):
        return [(path, IGNORED)]
    # A link is followed one level, for it may be an adapter's folder, or as well a whole disk.
    is_alias = links.is_link(parent, name) and not links.outside_target(root, path)
    if _is_among_others(checkpoint) or is_alias or links.outside_target(root, prefix):
        return [(path, why or UNREAD)]
    if why and not (scope.is_trained and why == OTHER_CHECKPOINT):
        return [(path, why)]
    try:
        folder = parent.subfolder(name)
        if scope.is_trained and is_adapter_to_place(checkpoint, folder):
            return [(path, Location(folder))]
    except InputError:
        if not why:  # Otherwise a checkpoint that is being written, or rotated away.
            raise
    if why := why or why_model_is_left(folder, scope.model_type):
        return [(path, why)]
    inside = dict(_entries(checkpoint, folder, path, known, scope))
    return [(path, UNREAD)] if all(why == UNREAD for why in inside.values()) else inside.items()


def _is_among_others(checkpoint: Checkpoint) -> bool:
    """A file that is named may lie among any others, unless it is a saved folder's own."""
    file = checkpoint.location.file
    return file is not None and file not in ADAPTER_FILES


def _file_entry(
    checkpoint: Checkpoint, folder: Folder, prefix: str, name: str, scope: Scope
) -> str | Location:
    if matches_any(prefix + name, scope.files.ignore):
        return IGNORED
    if why := checkpoint.weights.left.get(prefix + name) or ignored.why_file_is_left(name):
        return why
    if _is_among_others(checkpoint):
        return OTHER_CHECKPOINT if ignored.is_named_like_weights(name) else UNREAD
    if not ignored.is_named_like_weights(name) and (
        prefix or not _starts_like_weights(folder, name)
    ):
        return UNREAD
    # Training loaded the file that we load, and a second one on the Hub is not worth a download.
    is_alike = (name in ADAPTER_FILES) == checkpoint.is_adapter_alone
    is_main = not prefix and _MAIN_WEIGHTS.fullmatch(name)
    if is_main and is_alike and (folder.commit or not scope.is_trained):
        return COPY
    return Location(folder, name)


def _starts_like_weights(folder: Folder, name: str) -> bool:
    if not isinstance(folder, LocalFolder):
        return False
    try:
        start = folder.open(name).read(0, 400)
    except InputError:  # A broken link, a socket, or somebody else's file.
        return False
    return bool(_PYTORCH_ARCHIVE.match(start) or _SAFETENSORS.match(start))


def _open_loose(location: Location, scope: Scope) -> Checkpoint | None:
    """None for a file of `torch.save` that holds no tensor."""
    if location.file is None:
        adapter = checkpoint_at(location, read_weights(location, Hints()))
        return take_inventory(adapter, scope)
    if location.folder.commit and not scope.is_trained:
        raise InputError(NOT_LOADED)
    file = location.open()
    is_archive = _PYTORCH_ARCHIVE.match(file.read(0, 400)) and zipfile.is_zipfile(file.stream())
    if is_archive and not any("/data/" in n for n in zipfile.ZipFile(file.stream()).namelist()):
        return None
    found = checkpoint_at(location, read_file(file))
    is_adapter = location.file in ADAPTER_FILES and ADAPTER_CONFIG in found.files
    return replace(found, files={ADAPTER_CONFIG: found.files[ADAPTER_CONFIG]} if is_adapter else {})


def _path_in(folder: Folder, file: File) -> str:
    # A Hub file's label is its place in the cache.
    return file.label.rpartition(f"/{folder.commit}/" if folder.commit else f"{folder.label}/")[2]
