"""Says which input files a release takes, and which it leaves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from weightship.changes import Change, action
from weightship.checkpoints.files.ignored import IGNORED, UNREAD, is_named_like_weights
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CARD
from weightship.checkpoints.inputs import Inputs
from weightship.storage.files import File

_NAMES_SHOWN = 40


def taken_and_left(inputs: Inputs, released: Mapping[str, File]) -> Iterator[Change]:
    """For the release's own record, so it names no file that may be private."""
    labels = {file.label for file in released.values()}
    for role, found in inputs.by_role().items():
        carried = [n for n, f in found.files.items() if f.label in labels or n == ADAPTER_CONFIG]
        weights = [file.name for file in found.weights.files]
        if taken := [*weights, *found.loose, *carried]:
            yield action("Took", "take", f"from the {role}: {_names(taken)}.", "input files")
        left = defaultdict(list)
        for path, why in found.left.items():
            if not _may_be_private(path, why):
                left[why].append(path)
        offered = dict.fromkeys([*found.files, *([CARD] if found.card else [])])
        if replaced := [name for name in offered if name not in carried]:
            left["replaced"] = replaced
        if left:
            reasons = "; ".join(f"{_names(paths)} ({why})" for why, paths in left.items())
            yield action("Left", "leave", f"in the {role}: {reasons}.", "input files")


def unread_files(inputs: Inputs) -> Iterator[str]:
    """For the run's report alone: the name of a file can give away as much as its content."""
    for role, found in inputs.by_role().items():
        if paths := [path for path, why in found.left.items() if _may_be_private(path, why)]:
            yield f"Left in the {role}, as no loader reads them: {_names(paths)}."


def _may_be_private(path: str, why: str) -> bool:
    return why == UNREAD or (why == IGNORED and not is_named_like_weights(path) and path[-1] != "/")


def _names(paths: Iterable[str]) -> str:
    names = [f"`{path.encode(errors='replace').decode()}`" for path in paths]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
