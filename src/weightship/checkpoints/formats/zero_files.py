"""Which files make up a DeepSpeed checkpoint, and whether every rank's is there."""

import itertools
import re
from collections.abc import Mapping

from weightship.checkpoints.formats.torch_file import is_torch_file, name_when_saved
from weightship.errors import InputError, listed
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Folder, Location
from weightship.storage.text import read_text

LATEST = "latest"
MAX_TAG_BYTES = 4096

_ANY_STATES = re.compile(r"(.*mp_rank_\d+_(model|optim)|layer_\d+(-model_\d+)?-model)_states\.pt")
_RANK_STATES = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_([0-9]+)_?)?mp_rank_00_(model|optim)_states(?:\.pt)?"
)


def find_tag_folder(location: Location) -> Folder | None:
    """The folder of one save, from itself, a file in it, or the folder above it."""
    folder = location.folder
    if location.file is not None:
        return folder if _ANY_STATES.fullmatch(location.file) else None
    if _holds_ranks(folder):
        return folder
    if LATEST in folder.files:
        tag = read_text(folder.open(LATEST), MAX_TAG_BYTES).strip()
        if tag not in folder.folders:
            raise InputError(
                f"{folder.label}/{LATEST} names {tag!r}, which is not in that folder.\n"
                "Name the folder of the step that you want."
            )
        tags = [tag]
    else:
        tags = [name for name in folder.folders if re.fullmatch(r"global_step\d+|checkpoint", name)]
    saves = [save for save in map(folder.subfolder, tags) if _holds_ranks(save)]
    if len(saves) > 1:
        raise InputError(
            f"{folder.label} holds several DeepSpeed saves, and no file `{LATEST}`. Name one:"
            + listed(save.label for save in saves)
        )
    return saves[0] if saves else None


def open_ranks(folder: Folder) -> tuple[dict[int, File], dict[int, File], bool]:
    """Returns the model files and the optimizer files by rank, and whether this is stage 3."""
    names = [name for name in folder.files if _ANY_STATES.fullmatch(name)]
    matches = [match for match in map(_RANK_STATES.fullmatch, names) if match]
    if others := [name for name in names if not _RANK_STATES.fullmatch(name)]:
        raise InputError(
            f"{folder.label} was trained with tensor, pipeline or expert parallelism, which is "
            f"not supported.\nExport the whole model from the training run, and name that. "
            f"The files that say so:{listed(others, 4)}"
        )
    files: dict[str, dict[int, File]] = {"model": {}, "optim": {}}
    for match in sorted(matches, key=_rank):
        ranks = files[match[2]]
        if _rank(match) in ranks:
            raise InputError(
                f"{folder.label} holds both {ranks[_rank(match)].name} and {match[0]}; one is "
                "left from an earlier save.\nRemove the stale one."
            )
        ranks[_rank(match)] = _open(folder, match)
    if not files["model"]:
        raise InputError(
            f"{folder.label} holds DeepSpeed's optimizer files, but no *_model_states.pt.\n"
            "Gather the files of every rank, from every node, in this folder."
        )
    return files["model"], files["optim"], any(m[1] and m[2] == "model" for m in matches)


def require_ranks(folder: Folder, kind: str, files: Mapping[int, File], ranks: int) -> None:
    missing = itertools.islice((rank for rank in range(max(ranks, 1)) if rank not in files), 1000)
    if names := [f"zero_pp_rank_{rank}_mp_rank_00_{kind}.pt" for rank in missing]:
        raise InputError(
            f"{folder.label} was saved by {ranks} ranks, and lacks some of their files.\n"
            f"Gather the files of every rank, from every node, in this folder:{listed(names)}"
        )
    if surplus := [file.name for rank, file in files.items() if rank >= ranks]:
        raise InputError(
            f"{folder.label} was saved by {ranks} ranks, but holds the files of more.\n"
            f"Remove those left from an earlier save:{listed(surplus)}"
        )


def _holds_ranks(folder: Folder) -> bool:
    return any(map(_ANY_STATES.fullmatch, folder.files))


def _rank(match: re.Match[str]) -> int:
    return int(match[1] or 0)


def _open(folder: Folder, match: re.Match[str]) -> File:
    file = folder.open(match[0])
    refuse_lfs_pointer(file)
    if not is_torch_file(file):
        raise InputError(f"{file.label} ({file.size:,} bytes) is not a file that torch.save wrote.")
    # Nothing else in a rank's file says which rank wrote it.
    saved = _RANK_STATES.fullmatch(name_when_saved(file) or "")
    if saved and _rank(saved) != _rank(match):
        raise InputError(
            f"{file.label} is a copy of the file of rank {_rank(saved)}.\n"
            f"Fetch the file that rank {_rank(match)} wrote."
        )
    return file
