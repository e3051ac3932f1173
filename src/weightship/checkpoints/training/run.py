"""`TrainingRun`: a training as the folder of its checkpoints shows it, by logs, steps and times.

This module reads all the evidence for "is this the same training?" and "which is newer?", and
answers the first question. `order` answers the second from what is read here.
"""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, tensors_digest
from weightship.checkpoints.files.ignored import is_named_like_weights
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.trainers.hf_trainer import (
    TRAINER_STATE,
    TRAINING_ARGUMENTS,
    WRITTEN_BEFORE_THE_STATE,
    read_log,
)
from weightship.checkpoints.training.order import (
    Save,
    folder_digest,
    is_lower_step_later,
    is_out_of_order,
    newest_first,
    training_folder,
    training_id,
)
from weightship.checkpoints.training.origin import (
    Origin,
    TrainerLog,
    fingerprinted_length,
    has_log_prefix,
    have_common_log,
    log_fingerprint,
    prefix_fingerprints,
)
from weightship.checkpoints.training.steps import series_of, step_folder, step_of
from weightship.client.witness.file import RECORDED_AT, WITNESS
from weightship.errors import InputError
from weightship.opaque import Opaque
from weightship.references import is_url, parent_of
from weightship.storage.files import birth_time
from weightship.storage.folders import Folder
from weightship.storage.paths import (
    file_at,
    is_path_or_url,
    last_write_time,
    list_folder,
    local_path,
)


class TrainingRun(Opaque):
    """The training that a checkpoint belongs to, read once from that checkpoint's folder.

    Attributes:
        origin: The checkpoint itself.
        log: The Trainer's log, as far as the training has gone. None for other trainers.
        checkpoints: The checkpoints in the folder that bear on this one's position in the order:
            the furthest of its training, and all whose steps and times disagree. Their origins have
            log fingerprints.
        furthest: The folder of this training's highest step. None if no siblings were looked at.
        reset_times: The evidence, in words, that the files have the times of a copy. None if there
            is no such evidence.
    """

    origin: Origin
    log: TrainerLog | None = None
    checkpoints: tuple[Origin, ...] = ()
    furthest: str | None = None
    reset_times: str | None = None

    def contains(self, other: Origin) -> bool | None:
        """Tells whether the checkpoint `other` is of this training, going by the Trainer's logs.

        Returns None if the logs cannot be compared, as when one is missing or empty.
        """
        if self.log and fingerprinted_length(other.log) <= len(self.log):
            return has_log_prefix(self.log, other.log)
        return have_common_log(self.origin, other)

    def has_saved(self, reference: str) -> bool:
        """Tells whether this training can have saved the checkpoint at the path `reference`.

        The checkpoint must lie in this training's output folder, and have no log that contradicts
        this training's.
        """
        if output_folder(reference) != output_folder(self.origin.location):
            return False
        theirs = read_log(step_folder(reference)) if self.log else None
        return has_log_prefix(self.log, log_fingerprint(theirs)) is not False

    def has_reached(self, other: Origin, last_step: int) -> bool:
        """Tells whether `other` is a checkpoint that this training saved at or before `last_step`.

        The Trainer's logs decide, and `last_step` is the step at which `self.log` ends. If either
        log is missing or empty, `other` need only lie in this training's folder and be no newer
        than this training's checkpoint, `self.origin`.
        """
        is_in_log = has_log_prefix(self.log, other.log)  # This still works if the folder has moved.
        if is_in_log is not None:
            return is_in_log and other.step is not None and other.step <= last_step
        is_beside = training_id(other) == training_id(self.origin)
        return is_beside and other.written_at <= self.origin.written_at

    def is_at(self, other: Origin) -> bool:
        """Tells whether `other` is the checkpoint `self.origin`, by folder, step and file time."""
        own = self.origin
        is_same_position = training_id(other) == training_id(own) and other.step == own.step
        return is_same_position and other.written_at == own.written_at

    def follows(self, earlier: Origin) -> bool | None:
        """Tells whether the checkpoint `self.origin` is a later save of `earlier`'s training.

        It is False if `earlier` has no step, or one at least as high. Otherwise the Trainer's logs
        decide if both have entries. Failing that, it goes by whether `earlier` still lies unchanged
        in this training's folder, and returns None if that is inconclusive.
        """
        location, step = step_folder(self.origin.location), self.origin.step
        if earlier.step is None or (step is not None and step <= earlier.step):
            return False
        if (by_log := self.contains(earlier)) is not None:
            return by_log
        # The final save lies beside the numbered ones, or is the folder that holds them.
        folders = (training_folder(location), os.path.realpath(location))
        folder = next((f for f in folders if folder_digest(f) == training_id(earlier)), None)
        if folder is None:
            # A Trainer's final save may lie anywhere, and has no log.
            return None if earlier.log and (step is None or self.log is not None) else False
        if local_path(folder) is None:
            return None  # An object's time is that of its upload, which says nothing of the save.
        saves = [path for path in Path(folder).iterdir() if step_of(path.name) == earlier.step]
        writes = [file.stat().st_mtime for save in saves for file in (save, *save.rglob("*"))]
        if writes and earlier.written_at not in writes:
            return False  # A new training has saved over that step.
        # A Trainer that had started anew would have saved over that step by now.
        return True if writes and self.log is not None and earlier.log else None

    def start_times(self) -> tuple[float, float]:
        """Returns the earliest and the latest time at which the training can have begun.

        A trainer records no start time, but makes its output folder when it starts. So the bounds
        are that folder's creation, or 0 if that is unknown or a copy's, and the first save. Without
        a step, a log or a local folder, both are the checkpoint's own time.
        """
        folder = step_folder(self.origin.location)
        if self.origin.step is None or self.log is None or is_url(folder):
            return self.origin.written_at, self.origin.written_at
        earlier = (origin_at(each) for each in list_sibling_steps(folder))
        first = next(
            (each for each in earlier if self.contains(with_training_evidence(each))), self.origin
        )
        first_save = min(first.written_at or math.inf, self.origin.written_at)
        created = _folder_creation_time(parent_of(folder))
        is_original = created is not None and created <= first_save and not self.reset_times
        return created if created and is_original else 0.0, first_save


def read_training(origin: Origin) -> TrainingRun:
    """Reads the Trainer's log, steps and file times of a checkpoint and of those beside it.

    The resulting `TrainingRun` tells which checkpoints share its training, and whether its file
    times look reset by copying. For a model on the Hub, it holds only `origin`.
    """
    if not is_path_or_url(origin.location):
        return TrainingRun(origin=origin)
    origin, folder = with_training_evidence(origin), step_folder(origin.location)
    beside = (
        [origin_at(each) for each in list_sibling_steps(folder)] if origin.step is not None else []
    )
    later = (each for each in reversed(beside) if (each.step or 0) > (origin.step or 0))
    furthest = next(
        (each for each in map(with_training_evidence, later) if have_common_log(origin, each)), None
    )
    disordered = [with_training_evidence(each) for each in _out_of_step_order([origin, *beside])]
    return TrainingRun(
        origin=origin,
        log=read_log(furthest.location if furthest else folder),
        checkpoints=tuple(each for each in (furthest, *disordered) if each),
        furthest=furthest.location if furthest else folder,
        # In a store every time is that of an upload, and uploads finish in any order.
        reset_times=None if is_url(folder) else next(_signs_of_a_copy(origin, disordered), None),
    )


def read_training_up_to(newest: Origin) -> TrainingRun:
    """Returns a `TrainingRun` with the Trainer's log of `newest`, reading no other checkpoint."""
    return TrainingRun(origin=newest, log=read_log(step_folder(newest.location)))


def with_training_evidence(origin: Origin) -> Origin:
    """Returns `origin` with the facts added that identify its training, read from its folder.

    These are digests of the Trainer's log and of training_args.bin, and the witness's time. A model
    inside its step's folder, as in `global_step_5/actor`, also gets its step and output folder from
    that path. A Hub model's origin is unchanged.
    """
    if not is_path_or_url(origin.location):
        return origin
    folder = step_folder(origin.location)
    if folder != origin.location:
        step, training = step_of(Path(folder).name), folder_digest(training_folder(folder))
        origin = replace(origin, step=step, training=training)
    log = read_log(folder)
    arguments = file_at(f"{folder}/{TRAINING_ARGUMENTS}") if log is not None else None
    return replace(
        origin,
        witnessed_at=_read_witness_time(folder),
        log=log_fingerprint(log),
        log_starts=prefix_fingerprints(log or []),
        arguments=arguments.sha256()[:16] if arguments else None,
    )


def origin_at(location: str) -> Origin:
    """Describes a checkpoint from names and file times alone, without opening it."""
    folder = step_folder(location)
    return Origin(
        location=location,
        name=Path(location).name,
        step=step_of(Path(folder).name),
        # Only weight files count: a person may add an evaluation's results long afterwards.
        written_at=last_write_time(
            location, lambda n: is_named_like_weights(n) or n.endswith(".distcp")
        ),
        training=folder_digest(training_folder(folder)),
    )


def list_sibling_steps(folder: str) -> list[str]:
    """Lists the checkpoints beside `folder` with its name but other numbers, lowest step first."""
    series = series_of(Path(folder).name)
    found = [
        each for each in list_folder(parent_of(folder)) if series_of(Path(each).name) == series
    ]
    steps = {each: step_of(Path(each).name) for each in found if each != folder}
    return sorted((each for each in steps if steps[each] is not None), key=lambda e: steps[e] or 0)


def step_at(reference: str) -> int | None:
    """Returns the step number in a checkpoint's path or URL, or None if it shows none.

    Both `run/checkpoint-5` and `run/global_step_5/actor` give 5.
    """
    return step_of(Path(step_folder(reference)).name)


def output_folder(reference: str) -> str:
    """Returns the output folder of a checkpoint's training: `/run` for `/run/checkpoint-5`."""
    return training_folder(step_folder(reference))


def group_by_output_folder(references: Iterable[str]) -> list[list[str]]:
    """Groups checkpoints' paths by their training's output folder.

    A checkpoint with no step number gets a group of its own.
    """
    groups = defaultdict(list)
    for reference in references:
        has_step = step_at(reference) is not None
        groups[has_step, output_folder(reference) if has_step else reference].append(reference)
    return list(groups.values())


def sorted_newest_first(references: Iterable[str], served: Save | None = None) -> list[str]:
    """Sorts checkpoints' paths newest first, by step and file time, without opening their weights.

    The Trainer's log is read only where a lower step has a later time. `served` is the live
    release's checkpoint, which helps to recognise a new training in an old folder.
    """
    unread = [origin_at(each) for each in references]
    disordered = set(_out_of_step_order(unread))
    origins = [with_training_evidence(each) if each in disordered else each for each in unread]
    return [origin.location for origin in newest_first(origins, served)]


def are_of_one_training(picked: str, others: Sequence[str]) -> bool:
    """Tells whether the checkpoints `others` are known to be from the same training as `picked`.

    All must be numbered steps in one output folder. The Trainer's log of the highest of `others`
    then decides. Without logs, the steps must agree with the file times. True if `others` is empty.
    """
    if not others or len(group_by_output_folder([picked, *others])) > 1:
        return not others
    own = with_training_evidence(origin_at(picked))
    furthest = with_training_evidence(origin_at(max(others, key=lambda each: step_at(each) or 0)))
    if (by_log := have_common_log(own, furthest)) is not None:
        return by_log
    return not any(is_lower_step_later(own, origin_at(each)) for each in others)


def find_later_copy(served: Save, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Finds among `checkpoints` a copy of `served`, the live checkpoint, with a later file time.

    A copy is recognised by its log, or else by reading all its tensors. Returns None if there is no
    copy, or if one of the checkpoints still has the time that the release recorded.
    """
    released = served.origin
    if any(each.origin.written_at == released.written_at for each in checkpoints):
        return None
    for copy in (each for each in checkpoints if each.origin.written_at > released.written_at):
        by_log = have_common_log(with_training_evidence(copy.origin), released)
        if by_log or (by_log is None and tensors_digest(copy) == served.weights):
            return copy
    return None


def is_of_another_training(folder: Folder, sibling: Folder) -> bool:
    """Tells whether two checkpoint folders have different training_args.bin files.

    Returns False if either lacks that file, or if `folder` has no trainer_state.json.
    """
    if TRAINER_STATE in folder.files:
        with contextlib.suppress(InputError):  # One of them has none.
            own, other = (found.open(TRAINING_ARGUMENTS).sha256() for found in (folder, sibling))
            return own != other
    return False


def was_added_later(name: str, sibling: Folder, folder: Folder) -> bool:
    """Tells whether the file `name` in `sibling` is newer than both folders' trainer_state.json.

    If so, a person added it after `sibling` and `folder` were saved, and `folder` has lost nothing
    by lacking it. Returns False if one of those files is missing.
    """
    with contextlib.suppress(InputError):  # A folder, or no Trainer's checkpoint.
        saved = max(each.open(TRAINER_STATE).written_at for each in (sibling, folder))
        return sibling.open(name).written_at > saved
    return False


def _out_of_step_order(origins: Sequence[Origin]) -> list[Origin]:
    """Returns the checkpoints that belong to a pair in which the lower step was saved later.

    Only these need their logs read in order to be sorted.
    """
    return [one for one in origins if any(is_lower_step_later(one, each) for each in origins)]


def _signs_of_a_copy(origin: Origin, disordered: Sequence[Origin]) -> Iterator[str]:
    """Yields phrases that show a checkpoint's file times to come from copying, not from training.

    An example is "`checkpoint-10` was written after `checkpoint-20`".

    Args:
        disordered: The checkpoints in the output folder of `origin` whose steps and times disagree.
    """
    folder = step_folder(origin.location)
    if state := file_at(f"{folder}/{TRAINER_STATE}"):
        for file in filter(None, (file_at(f"{folder}/{n}") for n in WRITTEN_BEFORE_THE_STATE)):
            # A file without a creation time may have been given its time, as by `cp -p`.
            if file.created_at and file.written_at > state.written_at:
                yield f"`{file.name}` was written after `{TRAINER_STATE}`"
    own = [
        _with_time_of_state(each)
        for each in disordered
        if have_common_log(origin, each) is not False
    ]
    for lower in own:
        for higher in (each for each in own if (each.step or 0) > (lower.step or 0)):
            is_one_training = have_common_log(lower, higher) or is_out_of_order(lower, higher)
            if is_one_training and is_lower_step_later(lower, higher):
                yield f"`{lower.name}` was written after `{higher.name}`"


def _read_witness_time(folder: str) -> float | None:
    """Returns when the witness in a folder was recorded, or None if no witness there says so."""
    with contextlib.suppress(InputError, KeyError, TypeError, ValueError):  # Damaged, or too old.
        if witness := file_at(f"{folder}/{WITNESS}"):
            time = float(read_header(witness)[1][RECORDED_AT])
            return time if 0 < time < math.inf else None
    return None


def _folder_creation_time(folder: str) -> float | None:
    """Returns when a local folder was created, or None if the file system does not record that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return birth_time(descriptor)
    finally:
        os.close(descriptor)


def _with_time_of_state(origin: Origin) -> Origin:
    """Returns the origin with the time of its trainer_state.json as `written_at`, if it has one.

    The weights' time can mislead, since people add merged weights to old checkpoints.
    """
    state = file_at(f"{step_folder(origin.location)}/{TRAINER_STATE}")
    return replace(origin, written_at=state.written_at) if state else origin
