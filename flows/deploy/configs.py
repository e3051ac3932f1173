"""Finds the configs that `serve` and `deploy` are given."""

from pathlib import Path

from weightship.errors import InputError
from weightship.references import absolute
from weightship.storage.folders import LocalFolder


def config_files(folder: str) -> list[Path]:
    """The YAML files directly in a folder, or the one file that is named."""
    path = Path(absolute(folder, Path.cwd()))
    if path.is_file():
        return [path]
    files = [
        path / name
        for name in LocalFolder(path).files
        if name.lower().endswith((".yaml", ".yml")) and not name.startswith(".")
    ]
    if not files:
        raise InputError(f"{path} holds no .yaml file.\n`weightship init` writes a first recipe.")
    return files
