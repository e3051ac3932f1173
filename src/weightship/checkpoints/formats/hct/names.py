"""Tensor names, which HCT files do not hold.

Writers name a file after its tensor, with `_` for `.` and `/`. That cannot be undone
(`q_norm.weight` and `q.norm.weight` give the same), so names are only ever mapped forward.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from weightship.checkpoints.formats.safetensors_file import MAX_RANK
from weightship.errors import InputError, listed
from weightship.storage.files import File
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Shape

MANIFEST = "manifest.json"
SUFFIX = ".hct"
# Ends the fault for a file that is listed under its stem.
UNNAMED = f"is named neither by a {MANIFEST} nor by a tensor of the base"


@dataclass(frozen=True)
class Entry:
    name: str
    shape: Shape | None = None


def read_manifest(file: File) -> dict[str, Entry]:
    """The manifest's entries, by file name."""
    entries: dict[str, Entry] = {}
    for name, entry in read_json_object(file).items():
        match entry:
            case {"file": str(target), "shape": list(shape)} if (
                name.isprintable()
                and len(shape) <= MAX_RANK
                and all(type(size) is int and size >= 0 for size in shape)
            ):
                if target in entries:
                    raise InputError(
                        f"{file.label} gives {target} for both {entries[target].name} and {name}; "
                        "one overwrote the other.\nRemove both entries and that file."
                    )
                entries[target] = Entry(name, tuple(shape))
            case _:
                raise InputError(
                    f"{file.label}: the entry {name!r} has no `file` and `shape`.\n"
                    "Mend it, or move the manifest away so that the base's names are used."
                )
    return entries


def match_names(files: Iterable[str], known: Collection[str], folder: str) -> dict[str, Entry]:
    """Entries for those files that one of the known names would be written to."""
    candidates = defaultdict(list)
    for name in sorted(set(known)):
        candidates[name.replace(".", "_").replace("/", "_") + SUFFIX].append(name)
    found = {file: candidates[file] for file in files if file in candidates}
    if clashes := [f"{file}: {' or '.join(names)}" for file, names in found.items() if names[1:]]:
        raise InputError(
            f"Some files of {folder} fit several tensor names. Say which in a {MANIFEST}, as "
            f'{{"NAME": {{"file": ..., "shape": [...]}}}}:{listed(clashes)}'
        )
    return {file: Entry(name) for file, (name,) in found.items()}
