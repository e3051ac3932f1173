"""What deriving and converting both end with: a folder of packages, a vocabulary and a config."""

from collections.abc import Mapping
from pathlib import Path

from weightship.checkpoints.files.known_names import licences_in
from weightship.checkpoints.files.links import refuse_foreign
from weightship.release.manifest import FileRecord
from weightship.release.writing import write_file
from weightship.storage.files import File
from weightship.storage.folders import Folder

# The check in which the NumPy evaluator runs the encoder.
VALUES_CHECK = "coreml-values"


def compiled_name(package_name: str) -> str:
    """The name that a config has for a package: that of the folder it compiles to."""
    return package_name.removesuffix(".mlpackage") + ".mlmodelc"


def licence_files(folder: Folder) -> dict[str, File]:
    found = licences_in(folder)
    refuse_foreign(folder, found, "Put the file itself there, or remove the link.")
    return {path: location.open() for path, location in found.items()}


def inside(folder_name: str, files: Mapping[str, File]) -> dict[str, File]:
    return {f"{folder_name}/{path}": file for path, file in files.items()}


def write_files(folder: Path, files: Mapping[str, File]) -> dict[str, FileRecord]:
    return {path: write_file(folder / path, file) for path, file in sorted(files.items())}
