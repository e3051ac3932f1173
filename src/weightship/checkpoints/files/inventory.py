"""Accounts for every file in an input's folder, so that no trained weights are silently lost.

Each file ends up as one of these:

- The model's own weights.
- An auxiliary file, which the release copies: one that `known_names` allows or that the recipe's
  `files.include` names.
- An ignored file, with the reason.
- Extra weights, which planning must put into the model, ignore or refuse.

Symbolic links are checked too, since one can pull any file of the machine into a release.
"""

import contextlib
import fnmatch
import glob
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, build_checkpoint
from weightship.checkpoints.files import ignored
from weightship.checkpoints.files.ignored import (
    COPY,
    IGNORED_BY_RECIPE,
    OTHER_CHECKPOINT,
    UNREAD,
    reason_to_ignore_folder,
)
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CARD, CONFIG, TRAINING_CONFIG
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, INDEX_SUFFIX, MODEL_FILES
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.checkpoints.training.steps import step_of, trainer_of
from weightship.checkpoints.training_settings import open_trainer_arguments, read_training_config
from weightship.errors import InputError, first_line, listed
from weightship.recipe.settings import Files
from weightship.storage.files import File
from weightship.storage.folders import Folder, LocalFolder, Location
from weightship.storage.release_files import MANIFEST, RECORDS
from weightship.storage.text import read_json_object

MAX_DEPTH = 16
NOT_LOADED = "is no part of the model that transformers loads"

_MAIN_WEIGHTS = re.compile(
    r"((pytorch|adapter)_)?model([-.].*)?\.(safetensors|bin)(\.index\.json)?"
)
_PYTORCH_ARCHIVE = re.compile(rb"PK\x03\x04.*/data\.pkl", re.DOTALL)
_SAFETENSORS = re.compile(rb'.{4}\x00{4}\{"', re.DOTALL)

_SAVED_AT_THE_END = re.compile(r"(.*[-_])?(best|final|last|latest|merged)([-_].*)?")

# The Hub's cache, DVC and git-annex keep a file under its digest.
_DIGEST_NAME = re.compile(r"(.*--)?[0-9a-f]{30,}(\.\w+)?")


@dataclass(frozen=True)
class InventoryScope:
    """What the inventory of one input needs to know about the rest of the run.

    Attributes:
        files: The recipe's `files` section, with its `include` and `ignore` patterns.
        is_trained: Whether training wrote the folder, so that weights in it may belong to the
            model. False for a base.
        model_type: The `model_type` of the released model. A subfolder with a model of that type is
            another checkpoint.
        inputs: The locations of all inputs. One that lies inside another is skipped there, since it
            gets an inventory of its own.
    """

    files: Files
    is_trained: bool
    model_type: object
    inputs: Collection[str]


def take_inventory(checkpoint: Checkpoint, scope: InventoryScope) -> Checkpoint:
    """Classifies the files in a checkpoint's folder as copied, ignored or extra weights.

    Extra weights are weight files or adapters that lie beside the model's own. Returns the
    checkpoint with the recipe's `files.ignore` and `files.include` applied to its `files`, and with
    `ignored`, `extra_weights`, `card` (the README) and `arguments` (the trainer's) filled in.

    Raises:
        InputError: If a link would publish a file from outside the folder, or a file looks like
            weights but cannot be read.
    """
    folder = checkpoint.location.folder
    files = {n: f for n, f in checkpoint.files.items() if not matches_any(n, scope.files.ignore)}
    if not read_training_config(checkpoint):
        files.pop(TRAINING_CONFIG, None)  # Another trainer's file, which no loader reads.
    refuse_outside_links(
        folder,
        [
            _relative_path(folder, file)
            for name, file in files.items()
            if name not in scope.files.include
        ],
        "List each under files.include if that is meant, or else under files.ignore.",
    )
    files |= _open_included_files(checkpoint, scope.files)

    used = (*files.values(), *checkpoint.weights.files)
    known = {*files, *(_relative_path(folder, file) for file in used)}
    entries = dict(_classify_contents(checkpoint, folder, "", known, scope))
    reasons = {path: entry for path, entry in entries.items() if isinstance(entry, str)}
    reasons |= {
        names: why for names, why in checkpoint.weights.ignored.items() if names.endswith("*")
    }
    found = {path: entry for path, entry in entries.items() if isinstance(entry, Location)}
    extra, unreadable = {}, {}
    for path, location in found.items():
        try:
            if weights := _open_extra_weights(location, scope):
                extra[path] = weights
            else:
                reasons[path] = ignored.TRAINING_STATE
        except InputError as error:
            unreadable[path] = first_line(error).removeprefix(location.label).strip()
    if unreadable:
        raise extra_weights_error(checkpoint, unreadable)
    card = folder.open(CARD) if reasons.pop(CARD, None) == UNREAD or CARD in files else None
    arguments = open_trainer_arguments(checkpoint) if scope.is_trained else ()
    files = dict(sorted(files.items()))
    return replace(
        checkpoint,
        files=files,
        card=card,
        arguments=arguments,
        ignored=reasons,
        extra_weights=extra,
    )


def extra_weights_error(
    checkpoint: Checkpoint, reasons: dict[str, str], hint: str = ""
) -> InputError:
    """Builds the error for extra weight files in a checkpoint's folder that the model cannot use.

    Args:
        reasons: For each path, a clause that follows the path and says what is wrong.
        hint: How to get the weights into the release. By default, it suggests `files.include`.
    """
    names = ", ".join(f'"{glob.escape(path.rstrip("/"))}"' for path in reasons)
    return InputError(
        f"{checkpoint.location.folder.label} holds weights that cannot be placed in the model:"
        f"{listed(f'{path} {reason}' for path, reason in reasons.items())}\n"
        f"To leave them behind, set files.ignore: [{names}]. "
        + (hint or "To carry them as they are, list them under files.include.")
    )


def check_included(files: Files, inputs: Collection[Checkpoint]) -> None:
    """Raises InputError unless each pattern of `files.include` matches a file of some input.

    Only the `files` of each input count, and those do not include the model's own weights.
    """
    carried = [path for found in inputs for path in found.files]
    if missing := [p for p in files.include if not any(matches_any(n, [p]) for n in carried)]:
        raise InputError(
            f"files.include names nothing that can be carried:{listed(missing)}\n"
            "Its paths start at the folder of the checkpoint, an adapter or the base. The model's "
            "own weights are never copied, and a link only where it is named in full."
        )


def matches_any(path: str, patterns: Collection[str]) -> bool:
    """Tells whether a glob in `patterns` matches `path`, or a folder above it.

    A `*` does not match a slash.
    """
    parts = path.rstrip("/").split("/")
    for pattern in patterns:
        wanted = pattern.removeprefix("./").rstrip("/").split("/")
        if len(wanted) <= len(parts) and all(
            part == each or fnmatch.fnmatchcase(part, each)
            for part, each in zip(parts, wanted, strict=False)
        ):
            return True
    return False


def refuse_outside_links(folder: Folder, paths: Iterable[str], hint: str) -> None:
    """Raises InputError if one of `paths` links to a file of another name outside `folder`.

    A link that keeps its target's name is allowed, as in a model folder that is made of links. So
    is one into the Hub's cache, DVC or git-annex. The message ends with `hint`.
    """
    targets = {path: _outside_target(folder, path) for path in paths}
    if strays := [f"{p} -> {to}" for p, to in targets.items() if to and to.name != Path(p).name]:
        raise InputError(
            f"{folder.label} has links that would publish a file from outside it:"
            f"{listed(strays)}\n{hint}"
        )


def _open_included_files(checkpoint: Checkpoint, files: Files) -> dict[str, File]:
    """Opens the files that the recipe's `files.include` names and `files.ignore` does not, by path.

    The model's own weights, adapter_config.json and a release's own files such as release.json are
    never included. A hidden file, or a link that leads outside the checkpoint's folder, is included
    only if `files.include` has its exact path.
    """
    folder = checkpoint.location.folder
    found = {name: Location(folder, name) for name in folder.files}
    for name in folder.folders:
        if matches_any(
            name, [pattern.removeprefix("./").split("/")[0] for pattern in files.include]
        ):
            found |= {f"{name}/{path}": at for path, at in folder.subfolder(name).walk().items()}
    used = {_relative_path(folder, file) for file in checkpoint.weights.files}

    def is_wanted(path: str) -> bool:
        """Tells whether the recipe's `files.include` brings this path into the release."""
        if path in (*used, *RECORDS, ADAPTER_CONFIG) or _MAIN_WEIGHTS.fullmatch(path):
            return False
        # Naming a pattern or a folder is no consent to publish hidden files or links' targets.
        is_plain = "/." not in f"/{path}" and not _outside_target(folder, path)
        is_matched = is_plain and matches_any(path, files.include)
        return (path in files.include or is_matched) and not matches_any(path, files.ignore)

    return {path: location.open() for path, location in found.items() if is_wanted(path)}


def _classify_contents(
    checkpoint: Checkpoint, folder: Folder, prefix: str, known: set[str], scope: InventoryScope
) -> Iterator[tuple[str, str | Location]]:
    """Classifies the files in and below `folder` as ignored, or as weights beside the model's.

    It yields pairs of a path and either a reason to ignore it, such as "training state", or the
    `Location` of a weight file or an adapter. A subfolder may be classified whole, and its path
    then ends in a slash. Paths in `known` and other inputs of the run are skipped.

    Args:
        prefix: The path of `folder` inside the checkpoint's folder: empty, or ending in a slash.
        known: The paths that are already in use: the model's weights, and the files to copy.
    """
    if prefix.count("/") > MAX_DEPTH:
        raise InputError(f"{folder.label} is more than {MAX_DEPTH} folders deep in an input.")
    for name in folder.files:
        if prefix + name not in known and f"{folder.label}/{name}" not in scope.inputs:
            yield prefix + name, _classify_file(checkpoint, folder, prefix, name, scope)
    for name in folder.folders:
        if f"{folder.label}/{name}" not in scope.inputs:
            yield from _classify_subfolder(checkpoint, folder, prefix, name, known, scope)


def _classify_subfolder(
    checkpoint: Checkpoint,
    parent: Folder,
    prefix: str,
    name: str,
    known: set[str],
    scope: InventoryScope,
) -> Iterable[tuple[str, str | Location]]:
    """Classifies the subfolder `name` of `parent`, as pairs of a path and a reason or a `Location`.

    A reason says why the release ignores the path, and a `Location` points to weights other than
    the model's own. A folder that is ignored whole, or is an adapter, gives one pair. Otherwise its
    contents are classified one by one.

    Args:
        prefix: The path of `parent` inside the checkpoint's folder: empty, or ending in a slash.
        known: The paths that are already in use, which give no pair.
    """
    path, root = f"{prefix}{name}/", checkpoint.location.folder
    why = checkpoint.weights.ignored.get(path) or ignored.reason_to_ignore_folder(name)
    if any(each.startswith(path) for each in known):
        return (
            ()
            if why
            else _classify_contents(checkpoint, parent.subfolder(name), path, known, scope)
        )
    if matches_any(path, scope.files.ignore):
        return [(path, IGNORED_BY_RECIPE)]
    # A link to outside is followed one level only: it may be an adapter's folder, or a whole disk.
    is_alias = _is_link(parent, name) and not _outside_target(root, path)
    if _is_in_shared_folder(checkpoint) or is_alias or _outside_target(root, prefix):
        return [(path, why or UNREAD)]
    if why and not (scope.is_trained and why == OTHER_CHECKPOINT):
        return [(path, why)]
    try:
        folder = parent.subfolder(name)
        if scope.is_trained and _is_extra_adapter(checkpoint, folder):
            return [(path, Location(folder))]
    except InputError:
        if not why:  # With a reason, it is another checkpoint, being written or rotated away.
            raise
    why = why or _reason_to_ignore_model(folder, scope.model_type)
    if why := why or (ignored.EXPORT if path in _export_folders(root) else None):
        return [(path, why)]
    inside = dict(_classify_contents(checkpoint, folder, path, known, scope))
    return [(path, UNREAD)] if all(why == UNREAD for why in inside.values()) else inside.items()


def _is_in_shared_folder(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint was given as one file, other than a PEFT adapter's.

    The folder of such a file may hold anything else, whereas an adapter's folder is its own.
    """
    file = checkpoint.location.file
    return file is not None and file not in ADAPTER_FILES


def _classify_file(
    checkpoint: Checkpoint, folder: Folder, prefix: str, name: str, scope: InventoryScope
) -> str | Location:
    """Returns why a release ignores the file `name`, or its location if it may hold more weights.

    `prefix` is the path of `folder` inside the checkpoint's folder.
    """
    if matches_any(prefix + name, scope.files.ignore):
        return IGNORED_BY_RECIPE
    if why := checkpoint.weights.ignored.get(prefix + name) or ignored.reason_to_ignore_file(name):
        return why
    if _is_in_shared_folder(checkpoint):
        return OTHER_CHECKPOINT if ignored.is_named_like_weights(name) else UNREAD
    if not ignored.is_named_like_weights(name) and (
        prefix or not _has_weights_header(folder, name)
    ):
        return UNREAD
    # A second main weight file counts as a copy without being compared: in a base, training loaded
    # the same file as this run does, and on the Hub the comparison is not worth a download.
    is_alike = (name in ADAPTER_FILES) == checkpoint.is_adapter_alone
    is_main = not prefix and _MAIN_WEIGHTS.fullmatch(name)
    if is_main and is_alike and (folder.commit or not scope.is_trained):
        return COPY
    return Location(folder, name)


def _has_weights_header(folder: Folder, name: str) -> bool:
    """Tells whether a local file starts like a `torch.save` archive or a safetensors file.

    Returns False for a remote file, and for one that cannot be read.
    """
    if not isinstance(folder, LocalFolder):
        return False
    try:
        start = folder.open(name).read(0, 400)
    except InputError:  # A broken link, a socket, or somebody else's file.
        return False
    return bool(_PYTORCH_ARCHIVE.match(start) or _SAFETENSORS.match(start))


def _open_extra_weights(location: Location, scope: InventoryScope) -> Checkpoint | None:
    """Opens a weight file, or an adapter's folder, that was found beside a checkpoint's weights.

    Returns None for a `torch.save` file that holds no tensor. Raises InputError if the weights
    cannot be read, or lie beside a base on the Hub.
    """
    if location.file is None:
        adapter = build_checkpoint(location, read_weights(location, Hints()))
        return take_inventory(adapter, scope)
    if location.folder.commit and not scope.is_trained:
        raise InputError(NOT_LOADED)
    file = location.open()
    is_archive = _PYTORCH_ARCHIVE.match(file.read(0, 400)) and zipfile.is_zipfile(file.stream())
    if is_archive and not any("/data/" in n for n in zipfile.ZipFile(file.stream()).namelist()):
        return None
    found = build_checkpoint(location, read_file(file))
    is_adapter = location.file in ADAPTER_FILES and ADAPTER_CONFIG in found.files
    return replace(found, files={ADAPTER_CONFIG: found.files[ADAPTER_CONFIG]} if is_adapter else {})


def _relative_path(folder: Folder, file: File) -> str:
    """Returns the path of an opened file relative to the folder."""
    # A Hub file's label is its path in the cache, below the commit's folder.
    return file.label.rpartition(f"/{folder.commit}/" if folder.commit else f"{folder.label}/")[2]


def _is_extra_adapter(checkpoint: Checkpoint, folder: Folder) -> bool:
    """Tells whether a subfolder holds a further adapter that may belong to the trained model.

    It returns False for a release, and for an adapter that is only another checkpoint of the
    training. If `checkpoint` is a whole model, that means an adapter in `checkpoint-N`, unless it
    was trained on that model. If `checkpoint` is an adapter, it means one in `checkpoint-N` or
    beside a trainer_state.json, or one of the same rank and modules with a name such as `best` or
    `step_5`.
    """
    if not _has_only_an_adapter(folder) or MANIFEST in folder.files:
        return False
    name, config = folder.label.rpartition("/")[2], read_json_object(folder.open(ADAPTER_CONFIG))
    is_step = trainer_of(name.removeprefix("tmp-")) is not None
    if not checkpoint.is_adapter_alone:
        return not is_step or _is_trained_on(checkpoint, folder, config)
    # PEFT saves a second adapter under its name, which may read like a checkpoint's.
    own = checkpoint.json(ADAPTER_CONFIG) or {}
    is_alike = all(
        _unordered(own.get(k)) == _unordered(config.get(k)) for k in ("r", "target_modules")
    )
    is_so_named = (
        step_of(name) is not None and reason_to_ignore_folder(name)
    ) or _SAVED_AT_THE_END.fullmatch(name)
    return not (is_step or _is_a_finished_save(folder) or (is_alike and is_so_named))


def _reason_to_ignore_model(folder: Folder, model_type: object) -> str | None:
    """Returns the reason "another checkpoint" if a subfolder holds one, and otherwise None.

    That is a release, a folder with trainer_state.json, an adapter, or a model whose config has
    this `model_type`.
    """
    saved = {file.removesuffix(INDEX_SUFFIX) for file in folder.files}
    if MANIFEST in saved or _is_a_finished_save(folder) or _has_only_an_adapter(folder):
        return OTHER_CHECKPOINT
    if CONFIG in saved and saved & set(MODEL_FILES):
        is_alike = read_json_object(folder.open(CONFIG)).get("model_type") == model_type
        return OTHER_CHECKPOINT if is_alike else None
    return None


def _export_folders(folder: Folder) -> set[str]:
    """Returns the subfolders, such as `gguf/`, that a release's checks name as its exports.

    The set is empty unless `folder` has a readable release.json.
    """
    # Another tool may write a file of that name, in any shape.
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):
        if MANIFEST in folder.files:
            checks = read_json_object(folder.open(MANIFEST))["checks"]
            return {f"{check['output']}/" for check in checks if check.get("output")}
    return set()


def _has_only_an_adapter(folder: Folder) -> bool:
    """Tells whether a folder holds an adapter's config and weights, and no whole model."""
    has_model = any(name.startswith(MODEL_FILES) for name in folder.files)
    return (
        ADAPTER_CONFIG in folder.files
        and not has_model
        and bool({*ADAPTER_FILES} & {*folder.files})
    )


def _is_a_finished_save(folder: Folder) -> bool:
    """Tells whether a folder has a file that a trainer writes last, such as trainer_state.json."""
    return any(each.last_file in folder.files for each in all_trainers())


def _is_trained_on(model: Checkpoint, folder: Folder, config: dict[str, object]) -> bool:
    """Tells whether the adapter in `folder` was trained on `model`, rather than merged into it.

    That is so if the base in the adapter's `config` is "." or has the same last path component as
    `model`, and that config is no older than the model's weights.
    """
    named = str(config.get("base_model_name_or_path")).rstrip("/").rpartition("/")[2]
    is_later = folder.open(ADAPTER_CONFIG).written_at >= model.origin.written_at
    return named in (model.label.rpartition("/")[2], ".") and is_later


def _unordered(value: object) -> object:
    """Sorts a list as strings, so that its order does not count. Other values pass unchanged."""
    return sorted(map(str, value)) if isinstance(value, list) else value


def _outside_target(folder: Folder, path: str) -> Path | None:
    """Returns the real path of `path` if symbolic links lead it out of `folder`, or else None.

    A target that is named by a digest does not count, since the Hub's cache, DVC and git-annex link
    to their files in that way.
    """
    if not isinstance(folder, LocalFolder):
        return None
    target = Path(os.path.realpath(folder.path / path))
    is_inside = target.is_relative_to(os.path.realpath(folder.path))
    return None if is_inside or _DIGEST_NAME.fullmatch(target.name) else target


def _is_link(folder: Folder, path: str) -> bool:
    """Tells whether a path in a folder is a symbolic link. Only a local folder has any."""
    return isinstance(folder, LocalFolder) and (folder.path / path).is_symlink()
