"""What deriving and converting both end with: a folder of packages, a vocabulary and a config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.release.staged import write_file
from weightship.storage.files import File
from weightship.storage.folders import Folder

_LICENCE = re.compile(r"(.*[-_.])?(licen[cs]e|notice|copying|use_policy).*", re.IGNORECASE)


@dataclass(frozen=True)
class Bundle:
    """A bundle that was written and checked.

    Attributes:
        files: Every file, by its path in the bundle.
        identity: A digest of the inputs, and of the settings that change bytes.
    """

    files: Mapping[str, FileRecord]
    inputs: tuple[InputRecord, ...]
    changes: tuple[str, ...]
    checks: tuple[Check, ...]
    identity: str


def compiled_name(package_name: str) -> str:
    """The name that a config has for a package: that of the folder it compiles to."""
    return package_name.removesuffix(".mlpackage") + ".mlmodelc"


def licence_files(folder: Folder) -> dict[str, File]:
    def is_licence(name: str) -> bool:
        return _LICENCE.fullmatch(name) is not None and not name.startswith(".")

    found = {name: folder.open(name) for name in filter(is_licence, folder.files)}
    for name in filter(is_licence, folder.folders):
        found |= inside(name, {k: v.open() for k, v in folder.subfolder(name).walk().items()})
    return found


def inside(folder_name: str, files: Mapping[str, File]) -> dict[str, File]:
    return {f"{folder_name}/{path}": file for path, file in files.items()}


def write_files(folder: Path, files: Mapping[str, File]) -> dict[str, FileRecord]:
    return {path: write_file(folder / path, file) for path, file in sorted(files.items())}
