"""Opens a dataset: one file, or a folder that `save_to_disk` of the `datasets` library wrote.

Such a folder has Arrow shards and a `state.json` that lists them. A dataset with several splits has
a `dataset_dict.json`, and a folder of that kind for each split.
"""

from collections.abc import Sequence
from pathlib import Path

from weightship.errors import InputError, listed
from weightship.references import absolute
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.text import read_json_object

TRAIN_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "test", "eval", "dev")


def open_dataset(path: str, splits: Sequence[str] = TRAIN_SPLITS) -> File:
    """Opens a dataset file, or a folder that `save_to_disk` wrote, as one file.

    A folder's Arrow shards appear end to end in it.

    Args:
        path: A path or URL, and never a Hub id.
        splits: The names of splits, in order of preference. The first that the folder has is
            opened. A dataset's only split is opened whatever its name.

    Raises:
        InputError: A folder is no saved dataset, lacks a shard, or has no split to take.
    """
    location = locate(absolute(path, Path.cwd()))
    if location.file is not None:
        return location.open()
    folder = location.folder
    if "dataset_dict.json" in folder.files:
        chosen = [name for name in splits if name in folder.folders] or folder.folders
        if not chosen or (len(chosen) > 1 and chosen[0] not in splits):
            raise InputError(
                f"{folder.label} has no split called {' or '.join(splits)}.\n"
                f"Name the folder of one:{listed(folder.folders)}"
            )
        folder = folder.subfolder(chosen[0])
    return _JoinedShards(folder.label, [folder.open(name) for name in _shard_names(folder)])


def _shard_names(folder: Folder) -> list[str]:
    """Returns the names of a saved dataset's shards, which its `state.json` lists.

    Raises InputError if that file or a shard is missing.
    """
    if "state.json" not in folder.files:
        raise InputError(
            f"{folder.label} is a folder, but none that `save_to_disk` wrote.\n"
            f"Name one of its files:{listed(folder.files)}"
        )
    entries = read_json_object(folder.open("state.json")).get("_data_files")
    entries = entries if isinstance(entries, list) else [None]
    names = [str(each.get("filename") if isinstance(each, dict) else each) for each in entries]
    if missing := [name for name in names if name not in folder.files]:
        raise InputError(f"{folder.label} lacks what its state.json names:{listed(missing)}")
    return names


class _JoinedShards(File):
    """Several files, presented end to end as one."""

    def __init__(self, label: str, files: Sequence[File]) -> None:
        """Presents `files` as one. Raises InputError if any of them is a Git LFS pointer."""
        for file in files:
            refuse_lfs_pointer(file)
        self.label, self._files = label, files
        self.size = sum(file.size for file in files)
        self.fingerprint = " ".join(file.fingerprint for file in files)
        self.written_at = max((file.written_at for file in files), default=0.0)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from `offset` on, reading the dataset's shards as one joined file."""
        for file in self._files:
            part = buffer[: max(file.size - offset, 0)]
            if part.nbytes:
                file.read_into(offset, part)
            buffer, offset = buffer[part.nbytes :], max(offset - file.size, 0)

    def check_unchanged(self) -> None:
        """Raises if any of the dataset's shards has changed since it was opened."""
        for file in self._files:
            file.check_unchanged()
