"""The one order of checkpoints, which patterns, `latest`, `push` and `keep` all use.

Within a training, the step decides. Between trainings, the time of writing does. A plain copy gives
files new times, so each checkpoint counts as written at the earliest time that is known for its
weights, or for a later step of its training: from a witness, a release or the files.

Nothing here reads a file. `run` gathers the evidence into `Origin`s.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightship.checkpoints.training.origin import Origin, fingerprinted_length, have_common_log
from weightship.references import parent_of

# The time that a checkpoint counts as written at, its step, and its own earliest time.
SortKey = tuple[float, int, float]
# How one checkpoint compares with another. "later step" is a higher step of the same training, and
# "newer" is later by its time alone.
Age = Literal["later step", "newer", "same", "older", "unknown"]


@dataclass(frozen=True)
class Save:
    """One observation of a checkpoint: in its folder now, or as a release recorded it.

    Attributes:
        weights: A digest of its tensors, where a release has one. Saves with the same digest are
            copies of one checkpoint.
        released_at: When that release was made.
    """

    origin: Origin
    weights: str | None = None
    released_at: float | None = None


def sort_keys(saves: Sequence[Save], served: Sequence[Origin]) -> list[SortKey]:
    """Returns a sort key for each checkpoint in `saves`, such that the newest has the greatest.

    The step decides within a training, and the time of writing between trainings. Copies of a
    checkpoint share one key. A key depends on all of `saves`, so only keys from one call can be
    compared.

    Args:
        served: The checkpoints that are or were live. If one has a lower step but a later time than
            another save in its folder, it can mark the start of a new training there.
    """
    groups = _group_copies(saves)
    origins = [[saves[index].origin for index in group] for group in groups]
    earliest = [min(origin.saved_at for origin in group) for group in origins]
    times: dict[int, float] = {}
    for first in sorted(range(len(groups)), key=earliest.__getitem__):
        pending = [] if first in times else [first]
        times.setdefault(first, earliest[first])
        while pending:  # All that came before a checkpoint in its training was written before it.
            later = origins[pending.pop()]
            for number, group in enumerate(origins):
                if number not in times and _has_earlier_step(group, later, served):
                    times[number] = earliest[first]
                    pending.append(number)
    keys = {
        index: (times[number], max(each.step or 0 for each in origins[number]), earliest[number])
        for number, group in enumerate(groups)
        for index in group
    }
    return [keys[index] for index in range(len(saves))]


def newest_first(origins: Sequence[Origin], served: Save | None) -> list[Origin]:
    """Sorts checkpoints newest first: by step within a training, and otherwise by time.

    `served` is the live release's checkpoint. If it is the highest step, then a lower step written
    after its release may start a new training. Such a step comes first, so that a person is asked
    about it and a schedule does not skip it for ever.
    """
    keys = sort_keys([Save(origin) for origin in origins], [served.origin] if served else [])
    rank = {origin: (key, origin.location) for origin, key in zip(origins, keys, strict=True)}
    top = max(origins, key=rank.__getitem__, default=None)

    def may_start_anew(origin: Origin) -> bool:
        """Tells whether a checkpoint may be the start of a new training in the live one's folder.

        It must have a lower step than the live checkpoint, be saved after that was released, and be
        neither proven nor ruled out to share its training. Always False unless the live checkpoint
        would otherwise sort as the newest.
        """
        if not (top and served and served.released_at is not None):
            return False
        is_later = top.saved_at <= served.released_at < origin.saved_at
        return top.step == served.origin.step and is_later and is_out_of_order(origin, top)

    return sorted(origins, key=lambda each: (may_start_anew(each), rank[each]), reverse=True)


def compare_age(
    candidate: Save, current: Save, others: Sequence[Save] = (), *, are_times_reset: bool = False
) -> Age:
    """Says whether the checkpoint `candidate` is newer than `current`, the current release's.

    Returns "later step" for a higher step of the same training, "newer" if it is later by time
    alone, "same" or "older". Returns "unknown" if the lower step was saved later and the two may or
    may not be of one training, or if only a copy's file times make `candidate` the newer.

    Args:
        others: All other known saves: other releases, and checkpoints beside the candidate.
        are_times_reset: Whether the candidate's file times are visibly those of a copy.
    """
    saves = [candidate, current, *others]
    keys = sort_keys(saves, [current.origin])
    if keys[0] == keys[1]:
        return "same"
    own, theirs = (
        [save.origin for save, key in zip(saves, keys, strict=True) if key == wanted]
        for wanted in keys[:2]
    )
    pairs = [(one, other) for one in own for other in theirs]
    in_one_training = [pair for pair in pairs if is_same_training(*pair)]
    if in_one_training and all(is_out_of_order(*pair) for pair in in_one_training):
        return "unknown"
    if keys[0] < keys[1]:
        return "older"
    if in_one_training:
        return "later step" if keys[0][1] > keys[1][1] else "newer"
    return "unknown" if are_times_reset and not any(e.witnessed_at for e in own) else "newer"


def is_same_training(one: Origin, other: Origin) -> bool:
    """Tells whether two checkpoints are, or may be, from the same training run.

    If both have entries in their Trainer's logs, those decide. Otherwise it goes by step numbers,
    the Trainer's arguments and the output folder.
    """
    return _same_training_certainty(one, other) != "none"


def is_out_of_order(one: Origin, other: Origin) -> bool:
    """Tells whether the lower of two steps was saved later, in what may or may not be one training.

    Copying a training's folder causes this, and so does a new training in that folder. Returns
    False if the checkpoints are known to be of one training, or of different ones.
    """
    return is_lower_step_later(one, other) and _same_training_certainty(one, other) == "possible"


def is_lower_step_later(one: Origin, other: Origin) -> bool:
    """Tells whether, of two checkpoints, the one with the lower step was saved later.

    Returns False if either has no step.
    """
    if one.step is None or other.step is None:
        return False
    return (one.step - other.step) * (one.saved_at - other.saved_at) < 0


def training_id(origin: Origin) -> str:
    """Returns an id for a checkpoint's training: a digest of the path of its output folder.

    That is `origin.training`. Where that is missing, as in a release of version 0.1, it is computed
    from `origin.location`.
    """
    return origin.training or folder_digest(training_folder(origin.location))


def folder_digest(folder: str) -> str:
    """Returns a short digest of a folder's path, which identifies the folder without naming it."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def training_folder(location: str) -> str:
    """Returns the parent folder of the checkpoint at `location`, with local links resolved."""
    folder = parent_of(location)
    # A trainer and a recipe may reach one folder through different links.
    return os.path.realpath(folder) if folder.startswith("/") else folder


def _same_training_certainty(one: Origin, other: Origin) -> Literal["proven", "possible", "none"]:
    """Says how sure it is that two checkpoints are of one training: "proven", "possible" or "none".

    If both Trainer logs have entries, it is "none" unless they begin with the same ones. It is then
    "proven", or "possible" if the Trainer's arguments differ.

    Otherwise it is "possible" if both have step numbers and share their arguments or their output
    folder, and else "none". Different arguments also give "none" if neither log has an entry.
    """
    by_log = have_common_log(one, other)
    has_arguments = one.arguments is not None and other.arguments is not None
    has_other_arguments = has_arguments and one.arguments != other.arguments
    if by_log is not None:
        # With one log but other arguments, the training was resumed, or a new one began alike.
        return "none" if not by_log else "possible" if has_other_arguments else "proven"
    if None in (one.step, other.step):
        return "none"
    if has_arguments and not (fingerprinted_length(one.log) or fingerprinted_length(other.log)):
        return "none" if has_other_arguments else "possible"  # Neither has logged anything yet.
    has_same_arguments = has_arguments and not has_other_arguments
    return "possible" if has_same_arguments or training_id(one) == training_id(other) else "none"


def _group_copies(saves: Sequence[Save]) -> list[list[int]]:
    """Groups the indices of `saves` by their `weights` digest, so that copies fall in one group.

    A save with no digest gets a group of its own.
    """
    groups = defaultdict(list)
    for index, save in enumerate(saves):
        groups[save.weights or index].append(index)
    return list(groups.values())


def _has_earlier_step(
    earlier: Sequence[Origin], later: Sequence[Origin], served: Sequence[Origin]
) -> bool:
    """Tells whether a checkpoint in `earlier` precedes one in `later` within the same training.

    `served` holds the checkpoints that are or were live, which can show that a new training began
    in an old folder.
    """
    return any(_is_earlier_step(one, other, served) for one in earlier for other in later)


def _is_earlier_step(one: Origin, other: Origin, served: Sequence[Origin]) -> bool:
    """Tells whether the checkpoint `one` is an earlier step of the training that saved `other`.

    It must have the lower step, and the two must be known or likely to share a training. Where the
    Trainer's logs prove that, its log must be no longer than the other's. Elsewhere it is False if
    one of `served`, the checkpoints that are or were live, marks a new training that began between
    the two saves.
    """
    if one.step is None or other.step is None or one.step >= other.step:
        return False
    certainty = _same_training_certainty(one, other)
    if certainty == "proven":
        return fingerprinted_length(one.log) <= fingerprinted_length(other.log)
    # No run promotes a lower step that was written later. So where one has been served, a person
    # has said that a new training began in this folder.
    return certainty == "possible" and not any(
        is_out_of_order(start, other) and other.saved_at < start.saved_at <= one.saved_at
        for start in served
    )
