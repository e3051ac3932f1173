"""Names and writes the files of a bundle, for both deriving and converting.

A bundle is a folder of packages, with a vocabulary and a config.
"""

from collections.abc import Mapping
from pathlib import Path

from weightship.checkpoints.files.inventory import refuse_outside_links
from weightship.checkpoints.files.known_names import find_licences
from weightship.release.manifest import FileRecord
from weightship.release.writing import write_file
from weightship.storage.files import File
from weightship.storage.folders import Folder

# The check in which the NumPy evaluator runs the encoder.
VALUES_CHECK = "coreml-values"
# By precision, how far converted logits may be from torch's, as a share of their spread.
LOGIT_TOLERANCE = {"float16": 0.05, "float32": 2e-3}


def compiled_name(package_name: str) -> str:
    """Returns a package's name once compiled: `Encoder.mlpackage` gives `Encoder.mlmodelc`.

    A Core ML bundle's config.json lists its models under these names.
    """
    return package_name.removesuffix(".mlpackage") + ".mlmodelc"


def licence_files(folder: Folder) -> dict[str, File]:
    """Opens the licence files in a folder, and returns them by path.

    Raises InputError if one is a link that leads out of the folder, since its target would be
    published.
    """
    found = find_licences(folder)
    refuse_outside_links(folder, found, "Put the file itself there, or remove the link.")
    return {path: location.open() for path, location in found.items()}


def under_folder(folder_name: str, files: Mapping[str, File]) -> dict[str, File]:
    """Returns the files with `folder_name/` put before each path."""
    return {f"{folder_name}/{path}": file for path, file in files.items()}


def write_files(folder: Path, files: Mapping[str, File]) -> dict[str, FileRecord]:
    """Writes each file at its path under `folder`, and returns its size and hash by that path."""
    return {path: write_file(folder / path, file) for path, file in sorted(files.items())}
