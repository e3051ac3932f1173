"""Steps shared by the targets that write a whole model folder: compressed, MLX and ONNX."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path

import yaml

from weightship.changes import Change
from weightship.checkpoints.files.known_names import CARD, CONFIG, open_auxiliary_files
from weightship.errors import CheckFailed, InputError, listed
from weightship.markdown import code_block, document, prose, section
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.progress import Progress
from weightship.release.manifest import FileRecord
from weightship.release.verify import ReadBack, scan_file
from weightship.release.writing import write_file
from weightship.storage.disk_writes import sync
from weightship.storage.files import LocalFile, MemoryFile
from weightship.storage.folders import LocalFolder
from weightship.storage.parallel import map_in_threads
from weightship.storage.text import digest_of, json_file, read_json_object
from weightship.targets.target import Command, SavedModel, Written

_HASHING_THREADS = 4


def require_merged(plan: Plan | None, key: str) -> Plan:
    """Returns `plan`, or raises InputError if it has no merged model for an export to convert.

    That is so if an adapter stays unmerged, or if `plan` is None because the recipe has no
    checkpoint. `key` is the export's key in the recipe, such as "mlx", which the error names.
    """
    if plan is None:
        raise InputError(f"{key} needs a checkpoint.")
    if plan.release.adapters:
        raise InputError(f"{key} needs a merged model.\nRemove lora.merge: false.")
    return plan


def require_same_config(folder: Path, saved: Model, own_keys: Set[str]) -> None:
    """Raises CheckFailed unless the export's config is the saved one, but for its `own_keys`.

    A setting may act only on later layers or longer prompts than those whose outputs are matched.
    """
    found, expected = read_json_object(LocalFile(folder / CONFIG)), saved.json()
    keys = (found.keys() | expected.keys()) - own_keys
    if changed := sorted(key for key in keys if found.get(key) != expected.get(key)):
        raise CheckFailed(
            f"{folder.name}/{CONFIG} differs from the saved model's in:{listed(changed)}"
        )


def copy_auxiliary_files(source: Path, folder: Path) -> None:
    """Copies the small files of the saved model in `source` into an export's `folder`.

    They are its tokenizer, configs and licences. A file that the export already has is kept.
    """
    for name, file in open_auxiliary_files(LocalFolder(source)).items():
        if not (folder / name).exists():
            write_file(folder / name, file)


def edit_json(path: Path, edit: Callable[[Json], object]) -> None:
    """Lets `edit` change an export's JSON file in place. A missing file counts as `{}`."""
    content = read_json_object(LocalFile(path)) if path.exists() else {}
    edit(content)
    path.write_bytes(json_file(path.name, content).read())


def finish_folder(
    model: SavedModel,
    folder: Path,
    description: Change,
    *,
    library: str,
    commands: Sequence[Command] = (),
    usage: str = "",
    hashed: Mapping[str, FileRecord] | None = None,
) -> Written:
    """Adds the tokenizer, other small files and a model card to an export, and hashes its files.

    The saved model's auxiliary files, such as its configs and licences, are copied unless the
    export already has a file of the same name.

    Args:
        model: The saved model that the folder was made from.
        folder: The folder, which already holds the target's weights.
        description: What the folder holds, for its card and for the release's list of changes.
        library: The card's `library_name`.
        commands: The command lines that serve the model, run from inside the folder.
        usage: Python code that runs the model, for a target that has no server.
        hashed: The records of files that were hashed as they were written, and need no second read.
    """
    copy_auxiliary_files(model.folder, folder)
    write_card(folder, description, library, commands, usage)
    hashed = hashed or {}
    names = LocalFolder(folder).walk()
    records, read_backs = sync_and_read_back(folder, (n for n in names if n not in hashed))
    files = {**hashed, **records}
    # The card holds the release's name, which is no part of its id.
    digests = {name: files[name].sha256 for name in names if name != CARD}
    identity = digest_of([folder.name, digests])
    return Written(files, identity, changes=(description,), read_backs=read_backs)


def write_card(
    folder: Path, description: Change, library: str, commands: Sequence[Command], usage: str = ""
) -> FileRecord:
    """Writes an export's README.md, and returns its record. `finish_folder` has the arguments."""
    serve = "\n".join(map(shlex.join, commands))
    card = document(
        f"---\n{yaml.safe_dump({'library_name': library})}---",
        f"# {folder.name}",
        prose(description.done),
        "It was made from the model in the folder above, whose card has the lineage, the licence "
        "and the checks.",
        section("How to serve it", code_block(serve, "sh") if serve else ""),
        section("How to run it", code_block(usage, "python") if usage else ""),
    )
    return write_file(folder / CARD, MemoryFile(CARD, f"{card}\n".encode()))


def sync_and_read_back(
    folder: Path, names: Iterable[str]
) -> tuple[dict[str, FileRecord], dict[str, ReadBack]]:
    """Flushes the named files to disk, and reads them as verify-hashes would.

    Returns their records for the manifest, and the `read_backs` of a `Written`. A file with an
    infinity is left out of those, since only verify-hashes knows which tensors may have one.
    """
    files = {name: LocalFile(folder / name) for name in names}
    progress = Progress(f"Hashing {folder.name}/", sum(file.size for file in files.values()))

    def read_back(name: str) -> ReadBack:
        """Flushes one file, and then hashes it and searches it for NaN and infinity."""
        sync(folder / name)
        return ReadBack(files[name].version, scan_file(files[name], (), progress))

    found = dict(zip(files, map_in_threads(read_back, files, _HASHING_THREADS), strict=True))
    records = {n: FileRecord(size=files[n].size, sha256=found[n].scan.sha256) for n in files}
    return records, {name: each for name, each in found.items() if not each.scan.not_finite}
