"""What the targets that are whole model folders share: their other files, and their card."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from weightship.changes import Change
from weightship.checkpoints.files.known_names import CARD, open_auxiliary_files
from weightship.errors import InputError
from weightship.markdown import code_block, document, prose, section
from weightship.model.plan import Plan
from weightship.release.manifest import FileRecord
from weightship.release.writing import write_file
from weightship.storage.files import LocalFile, MemoryFile
from weightship.storage.folders import LocalFolder
from weightship.storage.text import digest_of
from weightship.storage.workspace import sync
from weightship.targets.target import Command, SavedModel, Written


def require_merged(plan: Plan | None, key: str) -> Plan:
    if plan is None:
        raise InputError(f"{key} needs a checkpoint.")
    if plan.release.adapters:
        raise InputError(f"{key} needs a merged model.\nRemove lora.merge: false.")
    return plan


def finish_folder(
    model: SavedModel,
    folder: Path,
    about: Change,
    *,
    library: str,
    commands: Sequence[Command] = (),
    usage: str = "",
    known: Mapping[str, FileRecord] | None = None,
) -> Written:
    """Adds the card, and each file of the saved model's that the target has not written itself.

    Args:
        commands: The command lines that serve it, from inside the folder.
        usage: Python that runs it, for a target that has no server.
        known: The files that were hashed as they were written.
    """
    for name, file in open_auxiliary_files(LocalFolder(model.folder)).items():
        if not (folder / name).exists():
            write_file(folder / name, file)
    serve = "\n".join(map(shlex.join, commands))
    card = document(
        f"---\n{yaml.safe_dump({'library_name': library})}---",
        f"# {folder.name}",
        prose(about.done),
        "It was made from the model in the folder above, whose card has the lineage, the licence "
        "and the checks.",
        section("How to serve it", code_block(serve, "sh") if serve else ""),
        section("How to run it", code_block(usage, "python") if usage else ""),
    )
    write_file(folder / CARD, MemoryFile(CARD, f"{card}\n".encode()))
    files = {
        name: (known or {}).get(name) or record_of(folder / name)
        for name in LocalFolder(folder).walk()
    }
    # The card holds the release's name, which is no part of its id.
    digests = {name: record.sha256 for name, record in files.items() if name != CARD}
    return Written(files, identity=digest_of([folder.name, digests]), changes=(about,))


def record_of(path: Path) -> FileRecord:
    sync(path)
    file = LocalFile(path)
    return FileRecord(size=file.size, sha256=file.sha256())
