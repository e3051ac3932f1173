"""Picks the checkpoint that a recipe means, from its `checkpoint`, `pick` and `average` settings.

`pick` is the entry point. It expands patterns, skips checkpoints that are not complete, and takes
the newest or the best-scoring ones. Its result also tells promotion how the choice was made: see
`PickReason` and `Ranking`.

The private functions share these arguments: `references` are paths or URLs of checkpoints, `served`
is the live release's checkpoint, and `notes` is a list to which they append remarks for the report.
"""

import contextlib
import glob
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from weightship.checkpoints.checkpoint import open_with_base_names
from weightship.checkpoints.files.integrity import HalfWritten, check_not_half_written
from weightship.checkpoints.trainers import hf_trainer
from weightship.checkpoints.trainers.hf_trainer import (
    Json,
    checkpoint_name,
    has_ended_on_its_best,
    log_of,
    read_trainer_state,
    recorded_best,
)
from weightship.checkpoints.trainers.trainer import Scores, all_trainers, read_scores
from weightship.checkpoints.training.order import Save, newest_first
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.run import (
    TrainingRun,
    are_of_one_training,
    find_later_copy,
    group_by_output_folder,
    list_sibling_steps,
    origin_at,
    output_folder,
    read_training_up_to,
    sorted_newest_first,
    step_at,
    with_training_evidence,
)
from weightship.checkpoints.training.steps import (
    glob_for_series,
    series_of,
    step_folder,
    step_of,
    trainer_of,
)
from weightship.errors import InputError, NotThere, first_line, listed
from weightship.opaque import Opaque
from weightship.recipe.fields import is_pattern
from weightship.recipe.settings import Loading, Metric
from weightship.references import parent_of
from weightship.storage.locate import suggest_paths
from weightship.storage.paths import (
    exists,
    glob_paths,
    is_path_or_url,
    last_write_time,
    list_folder,
)

_TEMPORARY = re.compile(r"te?mp[-_.].*|.*[-_.](te?mp|part|partial|incomplete)")
_QUIET_SECONDS = 1.0

_log = logging.getLogger(__name__)

# How the picked checkpoint scores against the live one. None leaves it to the order of checkpoints.
ScoreComparison = Literal["better", "worse"] | None


@dataclass(frozen=True)
class PickReason:
    """What put the picked checkpoint ahead of others, which tells promotion how far to trust it.

    Attributes:
        by: "name" where the recipe or the run named it, so that no other was considered. "step"
            where all matches are of one training, and "time" where some may be of another.
        reset_times: The evidence, in words, that the matches have the file times of a copy. None if
            there is no such evidence.
    """

    by: Literal["name", "step", "time"] = "step"
    reset_times: str | None = None


class Ranking(Opaque):
    """A training's scores, by which a picked checkpoint is compared with the live one.

    It holds what the training's folder shows now. A release cannot record that: it may have been
    made before the later checkpoints were, or by a recipe that chose in another way.

    Attributes:
        training: The training at its newest checkpoint, with the Trainer's log up to `last_step`.
        last_step: The step that the training had reached when the scores were read.
        scores: None where the recipe has no `pick`, and only `final_step` counts.
        final_step: The step of the checkpoint that the Trainer loaded as its result.
    """

    training: TrainingRun
    last_step: int
    scores: Scores | None = None
    final_step: int | None = None

    def compare(self, picked: Origin, live: Origin) -> ScoreComparison:
        """Says whether the picked checkpoint is "better" or "worse" than the live one.

        Returns None if `live` was not saved by this training, if both are the same checkpoint, or
        if there are no scores and neither is the one that the Trainer loaded as its best at the
        end. A tie counts as "better". So does a change in how many checkpoints are averaged, and
        any comparison without a Trainer's log, as for Lightning.
        """
        is_live_ranked = self.training.has_reached(live, self.last_step)
        if self.scores is None and picked.step != self.final_step:
            return "worse" if is_live_ranked and live.step == self.final_step else None
        if not is_live_ranked:
            return None
        is_same = picked.step == live.step and (self.training.log or picked.name == live.name)
        if is_same and (self.scores is None or picked.averaged == live.averaged):
            return None
        if len(picked.averaged) != len(live.averaged):
            return "better"  # The recipe has changed, and no score tells what an average is worth.
        # The live checkpoint can beat the best one in the folder if it has been rotated away.
        return "worse" if self._cost(live) < self._cost(picked) else "better"

    def _cost(self, origin: Origin) -> float:
        """Returns the mean score of a checkpoint and of those averaged with it.

        A metric to maximise is negated, so that lower is always better. A checkpoint with no score
        counts as infinity. Returns 0 if the training has no scores or no Trainer's log.
        """
        if self.scores is None or not self.training.log:
            return 0.0
        steps = (origin.step, *origin.averaged)
        return fmean(self.scores.cost(checkpoint_name(step)) for step in steps)


@dataclass(frozen=True)
class Pick:
    """The checkpoint, or the checkpoints to average, that a recipe turned out to mean.

    Attributes:
        checkpoint: The picked checkpoint, or the newest of an average. None for a recipe that has
            only `coreml.source`.
        notes: Remarks for the report, such as which checkpoints were skipped and why.
        ranking: The training's scores, where they decide whether the release is promoted.
        averaged: The other checkpoints of an average, newest first.
        reason: What put `checkpoint` ahead of the other matches.
    """

    checkpoint: str | None
    notes: tuple[str, ...] = ()
    ranking: Ranking | None = None
    averaged: tuple[str, ...] = ()
    reason: PickReason = PickReason()


def pick(recipe: Loading, find_served: Callable[[], Save | None] = lambda: None) -> Pick:
    """Chooses the checkpoint to release, or several to average, as the recipe asks.

    With one path and neither `pick` nor `average`, that path is taken. Otherwise the newest or
    best-scoring matches of `checkpoint` are, skipping any that are not completely written.

    Args:
        find_served: Returns the checkpoint of the live release, if any. It is called only where
            there is a choice to make.

    Raises:
        NotThere: If nothing matches.
        InputError: If no match is complete, fewer are than `average` asks for, or the scores that
            `pick` needs are missing.
    """
    entries = recipe.checkpoint
    if not entries:
        return Pick(None)
    is_newest = recipe.pick in (None, "newest")
    if is_newest and recipe.average == 1 and _is_single_checkpoint(entries):
        ranking = _ranking_by_the_trainer(entries[0], recipe)
        return Pick(entries[0], ranking=ranking, reason=PickReason("name"))
    notes: list[str] = []
    served = find_served()
    matches = (
        _all_matches(entries) if is_newest and recipe.average == 1 else _list_candidates(entries)
    )
    if is_newest:
        picked = _pick_newest_few(matches, recipe, served, notes)
        ranking = _ranking_by_the_trainer(picked[0], recipe) if picked else None
    else:
        picked, ranking = _pick_best(matches, recipe, served, notes)
    if len(picked) < recipe.average:
        raise InputError(
            f"average is {recipe.average}, but the training has only {len(picked)} to take:"
            f"{listed([*picked, *notes])}\nKeep more checkpoints (save_total_limit), or wait for "
            "them. To average those of several trainings, list them one by one."
        )
    others = [each for each in matches if each not in picked]
    return Pick(
        checkpoint=picked[0],
        notes=tuple(notes),
        ranking=ranking,
        averaged=tuple(picked[1:]),
        reason=_explain_pick(picked[0], others, recipe, served),
    )


def list_step_folders(folder: str) -> list[str]:
    """Lists the Trainer's `checkpoint-N` folders in an output folder, newest first.

    Folders with other step names, such as `epoch_3`, are left out.
    """
    found = list_folder(folder) if is_path_or_url(folder) else []
    return sorted_newest_first([each for each in found if trainer_of(Path(each).name)])


def successor_of(reference: str) -> str | None:
    """Returns the path of the highest later step beside `reference`, a checkpoint that was deleted.

    Returns None if the checkpoint still exists, or no later step does.
    """
    step = step_at(reference)
    if step is None or not is_path_or_url(reference) or exists(reference):
        return None
    highest = list_sibling_steps(reference)[-1:]
    return next((each for each in highest if (step_at(each) or 0) > step), None)


def _pick_newest(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> Origin:
    """Returns the newest completely written checkpoint among the paths `references`.

    `served` is the live release's checkpoint. The reason for skipping a checkpoint is appended to
    `notes`. Raises NotThere if `references` is empty, and InputError if none is complete.
    """
    ordered = (sorted_newest_first(series, served) for series in group_by_output_folder(references))
    firsts = (next(_iter_complete(series, recipe, notes), None) for series in ordered)
    finalists = [with_training_evidence(origin) for origin in firsts if origin]
    if not finalists:
        patterns = ", ".join(recipe.checkpoint)
        if notes:
            raise InputError(f"No complete checkpoint matches {patterns}.{listed(notes)}")
        raise NotThere(f"Nothing matches {patterns}.{suggest_paths(recipe.checkpoint[0])}")
    newest = newest_first(finalists, served)[0]
    _log.info("The newest complete checkpoint is %s", newest.location)
    return newest


def _pick_best(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> tuple[list[str], Ranking | None]:
    """Picks up to `recipe.average` best-scoring complete checkpoints among the paths `references`.

    Returns their paths, highest step first, and the training's scores as a `Ranking`. Only the
    newest training is considered, since another's scores may be on other data. What was picked or
    skipped is appended to `notes`. Raises InputError if the trainer's recorded best is missing or
    incomplete, or no checkpoint has a score.
    """
    newest = _pick_newest(references, recipe, served, notes)
    wanted = recipe.pick if isinstance(recipe.pick, Metric) else None
    scores = read_scores(step_folder(newest.location), wanted)
    scored = [
        r for r in references if _step_name(r) in scores.values or _step_name(r) == scores.best
    ]
    # Of equal scores the earlier stays best, as in the trainers.
    scored.sort(
        key=lambda r: (_step_name(r) != scores.best, scores.cost(_step_name(r)), step_at(r) or 0)
    )
    found = _first_complete(filter(read_training_up_to(newest).has_saved, scored), recipe, notes)
    if scores.best and scores.best not in map(_step_name, found):
        raise InputError(
            f"The trainer recorded {scores.best} as its best, but that is not among the complete "
            f"checkpoints of {', '.join(recipe.checkpoint)}.{listed(notes)}\n"
            f"For the best of those that are, set pick: {{metric: {scores.metric or 'eval_loss'}, "
            f"direction: {scores.direction}}}."
        )
    if not found:
        raise InputError(
            f"No complete checkpoint beside {newest.location} was saved at a step that has "
            f"{scores.metric}.{listed(notes)}\nEvaluate at the steps at which you save."
        )
    names = ", ".join(
        f"`{name}`"
        + (f" ({scores.metric} {scores.values[name]:.4g})" if name in scores.values else "")
        for name in map(_step_name, found)
    )
    notes.append(f"Picked as best: {names}.")
    return _highest_step_first(found), _read_ranking(newest, scores)


def _pick_newest_few(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> list[str]:
    """Returns the paths of up to `recipe.average` of the newest complete checkpoints, newest first.

    Checkpoints that the recipe lists one by one may be of any training. Otherwise they are the
    newest of `references`, or the one that the recipe names, and earlier steps of its training. The
    reason for skipping a checkpoint is appended to `notes`.
    """
    entries = recipe.checkpoint
    if recipe.average == 1:
        return [_pick_newest(references, recipe, served, notes).location]
    if len(entries) > 1 and not any(map(_is_pattern, entries)):
        return _first_complete(sorted_newest_first(references), recipe, notes)
    is_named = _is_single_checkpoint(entries) and entries[0] in references
    newest = _pick_newest([entries[0]] if is_named else references, recipe, served, notes)
    last = step_at(newest.location)
    own = sorted_newest_first(
        [each for each in references if output_folder(each) == output_folder(newest.location)]
    )
    # Beside numbered checkpoints, one such as last.ckpt is a second copy.
    numbered = {step: each for each in reversed(own) if (step := step_at(each)) is not None}
    earlier = [each for step, each in numbered.items() if last is None or step <= last]
    saved = filter(read_training_up_to(newest).has_saved, _highest_step_first(earlier) or own)
    return _first_complete(saved, recipe, notes)


def _explain_pick(
    picked: str, others: list[str], recipe: Loading, served: Save | None
) -> PickReason:
    """Says whether step or file time put the checkpoint `picked` ahead of the `others` that match.

    It is by step if all are known to be of one training. The result also says if file times look
    reset by copying: one of `others` is the live checkpoint, `served`, with a later time than its
    release recorded.
    """
    by: Literal["step", "time"] = "step" if are_of_one_training(picked, others) else "time"
    if served is None:
        return PickReason(by)
    # If another training's folder has the served checkpoint, but only with a later time, then the
    # matches were copied together, and their times are those of the copy.
    namesakes = []
    for reference in others:
        is_beside = output_folder(reference) == output_folder(picked)
        has_its_name = served.origin.name in (Path(reference).name, Path(reference).stem)
        if has_its_name and (step_at(reference) is None or not is_beside):
            with contextlib.suppress(InputError):  # Half-written, so it shows nothing.
                namesakes.append(open_with_base_names(reference, recipe.state_key, recipe.base))
    if copy := find_later_copy(served, namesakes):
        return PickReason(by, f"`{copy.label}` has a later time than when it was released")
    return PickReason(by)


def _first_complete(references: Iterable[str], recipe: Loading, notes: list[str]) -> list[str]:
    """Returns the first `recipe.average` of `references` that are completely written checkpoints.

    It returns fewer if there are not enough. The reason for skipping a checkpoint is appended to
    `notes`.
    """
    found = itertools.islice(_iter_complete(references, recipe, notes), recipe.average)
    return [origin.location for origin in found]


def _highest_step_first(references: list[str]) -> list[str]:
    """Sorts the checkpoints of one training by step, highest first."""
    return sorted(sorted_newest_first(references), key=lambda each: -(step_at(each) or 0))


def _ranking_by_the_trainer(picked: str, recipe: Loading) -> Ranking | None:
    """Returns a `Ranking` that names the best step, if training ended by loading that checkpoint.

    The training is the one that saved the checkpoint at the path `picked`. Returns None unless it
    is a finished run of transformers' Trainer with `load_best_model_at_end`, and the recipe has no
    `pick` of its own.
    """
    if (
        recipe.pick
        or not is_path_or_url(picked)
        or trainer_of(_step_name(picked)) is not hf_trainer.TRAINER
    ):
        return None
    saves = list_step_folders(parent_of(step_folder(picked)))
    newest = next((each for each in saves if exists(f"{each}/{hf_trainer.TRAINER_STATE}")), None)
    return _read_ranking(origin_at(newest), None) if newest else None


def _list_candidates(entries: Sequence[str]) -> list[str]:
    """Lists the checkpoints to rank or to average, given the entries of the recipe's `checkpoint`.

    A single entry without wildcards stands for its whole training, whether it names a checkpoint or
    the output folder, so that a callback and a schedule choose alike. Raises InputError for a Hub
    id, and NotThere if that single entry does not exist.
    """
    if remote := [entry for entry in entries if not is_path_or_url(entry)]:
        raise InputError(
            f"pick and average need the checkpoints on a disk or in a store, and {remote[0]} "
            "is in neither."
            "\nRemove them to release it."
        )
    if not _is_single_checkpoint(entries):
        return _all_matches(entries)
    if not exists(entries[0]):
        raise NotThere(f"{entries[0]} does not exist.{suggest_paths(entries[0])}")
    folder = step_folder(entries[0])
    save, below = Path(folder), entries[0].removeprefix(folder)
    has_suffix = any(save.suffix == each.suffix for each in all_trainers())
    beside = [
        f"{each}{below}"
        for each in list_folder(parent_of(folder))
        if series_of(Path(each).name) == series_of(save.name)
        or (has_suffix and Path(each).suffix == save.suffix)
    ]
    return list_step_folders(entries[0]) or beside


def _iter_complete(
    references: Iterable[str], recipe: Loading, notes: list[str]
) -> Iterator[Origin]:
    """Yields the location, step and time of each completely written checkpoint in `references`.

    The reason for skipping any other is appended to `notes`. The checkpoints are opened one at a
    time, so a caller that stops early opens no more.
    """
    for reference in references:
        try:
            origin = _open_complete(reference, recipe)
        except InputError as error:
            # Keep the whole message, with its `known_whole` hint: the checkpoint may be whole.
            is_in_doubt = isinstance(error, HalfWritten)
            why = " ".join(str(error).split()) if is_in_doubt else first_line(error)
            if (note := f"Skipped `{reference}`: {why}") not in notes:
                notes.append(note)
        else:
            yield origin


def _all_matches(entries: Iterable[str]) -> list[str]:
    """Expands the paths and glob patterns in `entries` to a sorted list without repeats.

    Paths that do not exist are left out.
    """
    return sorted({match for entry in entries for match in _expand_entry(entry)})


def _step_name(reference: str) -> str:
    """Returns the name under which the trainer saved a checkpoint, such as `checkpoint-500`.

    For a model inside its step's folder, as in `global_step_5/actor`, that is the folder's name.
    """
    return Path(step_folder(reference)).name


def _is_single_checkpoint(entries: Sequence[str]) -> bool:
    """Tells whether the recipe's `checkpoint` is one entry, and that entry is no pattern."""
    return len(entries) == 1 and not _is_pattern(entries[0])


def _is_pattern(entry: str) -> bool:
    """Tells whether an entry is a path or URL with wildcards that does not exist as it is spelt."""
    return is_path_or_url(entry) and is_pattern(entry) and not exists(entry)


def _expand_entry(entry: str) -> list[str]:
    """Returns the paths that one entry of the recipe's `checkpoint` matches, expanding wildcards.

    A path that does not exist matches none. A Hub id is returned as it is.
    """
    if _is_pattern(entry):
        return glob_paths(entry)
    # In a list, `final_model.pt` need not exist yet.
    return [] if is_path_or_url(entry) and not exists(entry) else [entry]


def _open_complete(reference: str, recipe: Loading) -> Origin:
    """Opens a checkpoint, and returns its location, step and time if it is completely written.

    Raises InputError if it is not, or has a name such as `tmp-*` or `*.part`. A checkpoint that was
    written to just now is watched for `_QUIET_SECONDS`, to see whether its trainer is still
    writing.
    """
    if _TEMPORARY.fullmatch(Path(reference).name):
        raise InputError("its name marks it as still being written.")
    # A writer may size a file before it fills it, or add the tokenizer after the weights.
    written_at = last_write_time(reference)
    if abs(time.time() - written_at) < _QUIET_SECONDS:
        time.sleep(_QUIET_SECONDS)
        if last_write_time(reference) != written_at:
            raise InputError("it is still being written.")
    _check_has_last_file(reference)
    checkpoint = open_with_base_names(reference, recipe.state_key, recipe.base)
    if checkpoint.weights.faults:
        raise InputError(checkpoint.weights.faults[0])
    check_not_half_written(checkpoint, recipe.files)
    return replace(checkpoint.origin, location=reference)


def _check_has_last_file(reference: str) -> None:
    """Raises InputError if a checkpoint's folder lacks the file that its trainer writes last.

    For `checkpoint-N`, that is trainer_state.json. Other tools give their folders the same names,
    so this counts only if a sibling folder has the file.
    """
    name = Path(reference).name
    trainer = trainer_of(name)
    if trainer and trainer.last_file and not exists(f"{reference}/{trainer.last_file}"):
        siblings = glob_paths(f"{glob.escape(parent_of(reference))}/{glob_for_series(name)}")
        if any(exists(f"{each}/{trainer.last_file}") for each in siblings):
            raise InputError(f"it has no {trainer.last_file}, which {trainer.name} writes last.")


def _read_ranking(newest: Origin, scores: Scores | None) -> Ranking | None:
    """Builds the `Ranking` that compares a training's checkpoints, given its `newest` checkpoint.

    It holds `scores`, and the log and last step from trainer_state.json. If `scores` is None, it
    holds the step that the Trainer loaded as its best when training ended, or the result is None if
    the Trainer loaded no best checkpoint.
    """
    folder = step_folder(newest.location)
    state: Json = {}
    if is_path_or_url(folder):
        with contextlib.suppress(InputError):  # Absent, damaged, or rotated away just now.
            state = read_trainer_state(folder)
    if scores is None and not (state and has_ended_on_its_best(folder, state)):
        return None
    last_step = state.get("global_step")
    return Ranking(
        training=TrainingRun(origin=newest, log=log_of(state)),
        last_step=last_step if isinstance(last_step, int) else newest.step or 0,
        scores=scores,
        final_step=None if scores else step_of(recorded_best(state) or ""),
    )
