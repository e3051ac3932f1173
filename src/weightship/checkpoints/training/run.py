"""A training, as the folder of its checkpoints shows it: their logs, steps and file times."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from weightship.checkpoints.checkpoint import step_of
from weightship.checkpoints.files.ignored import is_named_like_weights
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.files.rotation import TRAINER_STATE, TRAINING_ARGUMENTS
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.trainers import nemo, verl
from weightship.checkpoints.training.order import (
    folder_digest,
    is_out_of_order,
    steps_and_times_disagree,
    training_folder,
)
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.trainer_log import (
    Log,
    continues,
    log_mark,
    marked_length,
    read_log,
    share_a_log,
    start_marks,
)
from weightship.client.witness.file import RECORDED_AT, WITNESS
from weightship.errors import InputError
from weightship.opaque import Opaque
from weightship.references import is_url, parent_of
from weightship.storage.birth import birth_time
from weightship.storage.places import exists, file_at, inside, is_place, last_write

# A Trainer writes these into a checkpoint before its trainer_state.json.
_WRITTEN_BEFORE_THE_STATE = (TRAINING_ARGUMENTS, "adapter_model.safetensors", "model.safetensors")


class TrainingRun(Opaque):
    """The training that a checkpoint is of, read once from that checkpoint's folder.

    Attributes:
        origin: The checkpoint itself.
        log: The Trainer's, as far as the training has gone. None for other trainers.
        checkpoints: Others in the folder that bear on its place in the order: the furthest of its
            training, and all whose steps and times disagree. Their logs were read.
        furthest: The folder of the highest step that is of this training.
        reset_times: What shows that the files have the times of a copy, if anything does.
    """

    origin: Origin
    log: Log | None = None
    checkpoints: tuple[Origin, ...] = ()
    furthest: str | None = None
    reset_times: str | None = None

    def contains(self, other: Origin) -> bool | None:
        """Tells whether a checkpoint is of this training. Returns None if no log can tell."""
        if self.log and marked_length(other.log) <= len(self.log):
            return continues(self.log, other.log)
        return share_a_log(self.origin, other)

    def start_times(self) -> tuple[float, float]:
        """Returns two times between which the training began.

        A trainer makes its output folder when it starts, and records no start time of its own.
        """
        folder = step_folder(self.origin.location)
        if self.origin.step is None or self.log is None or is_url(folder):
            return self.origin.written_at, self.origin.written_at
        earlier = (origin_at(each) for each in saves_beside(folder))
        first = next((each for each in earlier if self.contains(with_training(each))), self.origin)
        first_save = min(first.written_at or math.inf, self.origin.written_at)
        created = _birth_time(parent_of(folder))
        is_original = created is not None and created <= first_save and not self.reset_times
        return created if created and is_original else 0.0, first_save


def read_training(origin: Origin) -> TrainingRun:
    """Reads what a checkpoint's folder shows of its training. The Hub shows nothing."""
    if not is_place(origin.location):
        return TrainingRun(origin=origin)
    origin, folder = with_training(origin), step_folder(origin.location)
    beside = [origin_at(each) for each in saves_beside(folder)] if origin.step is not None else []
    later = (each for each in reversed(beside) if (each.step or 0) > (origin.step or 0))
    furthest = next((each for each in map(with_training, later) if share_a_log(origin, each)), None)
    disordered = [with_training(each) for each in in_disorder([origin, *beside])]
    return TrainingRun(
        origin=origin,
        log=read_log(furthest.location if furthest else folder),
        checkpoints=tuple(each for each in (furthest, *disordered) if each),
        furthest=furthest.location if furthest else folder,
        # In a store every time is that of an upload, and uploads finish in any order.
        reset_times=None if is_url(folder) else next(_signs_of_a_copy(origin, disordered), None),
    )


def with_training(origin: Origin) -> Origin:
    """Adds the step, the training folder and the log that a checkpoint's own folder shows."""
    if not is_place(origin.location):
        return origin
    folder = step_folder(origin.location)
    if folder != origin.location:
        step, training = step_of(Path(folder).name), folder_digest(training_folder(folder))
        origin = replace(origin, step=step, training=training)
    log = read_log(folder)
    arguments = file_at(f"{folder}/{TRAINING_ARGUMENTS}") if log is not None else None
    return replace(
        origin,
        witnessed_at=_witnessed_at(folder),
        log=log_mark(log),
        log_starts=start_marks(log or []),
        arguments=arguments.sha256()[:16] if arguments else None,
    )


def origin_at(location: str) -> Origin:
    """Describes a checkpoint from names and file times alone, without opening it."""
    folder = step_folder(location)
    return Origin(
        location=location,
        name=Path(location).name,
        step=step_of(Path(folder).name),
        # Not the time of any file: a person may add an evaluation's results long afterwards.
        written_at=last_write(
            location, lambda n: is_named_like_weights(n) or n.endswith(".distcp")
        ),
        training=folder_digest(training_folder(folder)),
    )


def in_disorder(origins: Sequence[Origin]) -> list[Origin]:
    """Returns those whose step and time disagree with another's. Only their logs need reading."""
    return [one for one in origins if any(steps_and_times_disagree(one, each) for each in origins)]


def saves_beside(folder: str) -> list[str]:
    """Lists the same trainer's other numbered checkpoints beside this one, by step."""
    kind = kind_of(Path(folder).name)
    found = [each for each in inside(parent_of(folder)) if kind_of(Path(each).name) == kind]
    steps = {each: step_of(Path(each).name) for each in found if each != folder}
    return sorted((each for each in steps if steps[each] is not None), key=lambda e: steps[e] or 0)


def step_folder(location: str) -> str:
    """Returns the folder of a step, for a model that its trainer saved into a folder below that."""
    is_below = re.search(r"/checkpoint-\d+/[^/]+$", location)
    if is_below and exists(f"{location}/{ADAPTER_CONFIG}"):
        return parent_of(location)  # PEFT saves an adapter under its name.
    inner = f"{verl.ACTOR}|{nemo.MODEL}(/{nemo.CONSOLIDATED})?"
    found = re.fullmatch(rf"(.*step_\d+)/({inner})", location)
    return found[1] if found else location


def kind_of(name: str) -> str:
    """Returns a name without its numbers, which is the same for all checkpoints of one trainer."""
    return re.sub(r"\d+", "", name)


def _signs_of_a_copy(origin: Origin, disordered: Sequence[Origin]) -> Iterator[str]:
    """Yields, in words, each order of file times that no trainer would have left."""
    folder = step_folder(origin.location)
    if state := file_at(f"{folder}/{TRAINER_STATE}"):
        for file in filter(None, (file_at(f"{folder}/{n}") for n in _WRITTEN_BEFORE_THE_STATE)):
            # A file without a creation time may have been given its time, as by `cp -p`.
            if file.created_at and file.written_at > state.written_at:
                yield f"`{file.name}` was written after `{TRAINER_STATE}`"
    own = [_by_its_state(each) for each in disordered if share_a_log(origin, each) is not False]
    for lower in own:
        for higher in (each for each in own if (each.step or 0) > (lower.step or 0)):
            is_one_training = share_a_log(lower, higher) or is_out_of_order(lower, higher)
            if is_one_training and steps_and_times_disagree(lower, higher):
                yield f"`{lower.name}` was written after `{higher.name}`"


def _witnessed_at(folder: str) -> float | None:
    with contextlib.suppress(InputError, KeyError, TypeError, ValueError):  # Damaged, or older.
        if witness := file_at(f"{folder}/{WITNESS}"):
            time = float(read_header(witness)[1][RECORDED_AT])
            return time if 0 < time < math.inf else None
    return None


def _birth_time(folder: str) -> float | None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return birth_time(descriptor)
    finally:
        os.close(descriptor)


def _by_its_state(origin: Origin) -> Origin:
    """Takes the time of the Trainer's state, since people add merged weights to old checkpoints."""
    state = file_at(f"{step_folder(origin.location)}/{TRAINER_STATE}")
    return replace(origin, written_at=state.written_at) if state else origin
