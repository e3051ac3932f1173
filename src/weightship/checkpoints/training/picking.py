"""Which checkpoint a recipe means."""

import contextlib
import glob
import itertools
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from weightship.checkpoints.checkpoint import step_of, tensors_digest
from weightship.checkpoints.files.integrity import HalfWritten, check_not_half_written
from weightship.checkpoints.files.rotation import TRAINER_STATE
from weightship.checkpoints.selection import open_beside_base
from weightship.checkpoints.training.order import (
    Save,
    is_out_of_order,
    sort_keys,
    steps_and_times_disagree,
    training_folder,
)
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.ranking import Ranking, ranking_of
from weightship.checkpoints.training.run import (
    in_disorder,
    kind_of,
    origin_at,
    saves_beside,
    step_folder,
    with_training,
)
from weightship.checkpoints.training.scores import read_scores
from weightship.checkpoints.training.trainer_log import continues, log_mark, read_log, share_a_log
from weightship.errors import InputError, NotThere, first_line, listed
from weightship.recipe.fields import is_pattern
from weightship.recipe.model import Loading, Metric
from weightship.references import parent_of
from weightship.storage.nearest import nearest_names
from weightship.storage.places import exists, inside, is_place, last_write, matching

_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
_TEMPORARY = re.compile(r"te?mp[-_.].*|.*[-_.](te?mp|part|partial|incomplete)")
_QUIET_SECONDS = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    """What a recipe's `checkpoint` turned out to mean.

    Attributes:
        checkpoint: None for a recipe that has only `coreml.source`. Of those that go into an
            average it is the newest, and `averaged` has the others.
        is_named: Whether the recipe or the run named it, so that no other was considered.
        had_rivals: Whether file times put it ahead of a match that may be of another training.
        reset_times: What shows that the matches have the times of a copy, if anything does.
    """

    checkpoint: str | None
    notes: tuple[str, ...] = ()
    ranking: Ranking | None = None
    averaged: tuple[str, ...] = ()
    is_named: bool = False
    had_rivals: bool = False
    reset_times: str | None = None


def pick(recipe: Loading, find_served: Callable[[], Save | None] = lambda: None) -> Pick:
    """Finds the one checkpoint that is named, or the newest or best complete ones that match.

    Args:
        find_served: Returns the checkpoint of the release that is in service.
    """
    entries = recipe.checkpoint
    if not entries:
        return Pick(None)
    is_newest = recipe.pick in (None, "newest")
    if is_newest and recipe.average == 1 and _is_one(entries):
        return Pick(entries[0], ranking=_ranking_by_the_trainer(entries[0], recipe), is_named=True)
    notes: list[str] = []
    served = find_served()
    matches = _all_matches(entries) if is_newest and recipe.average == 1 else _candidates(entries)
    if is_newest:
        picked = _newest_few(matches, recipe, served, notes)
        ranking = _ranking_by_the_trainer(picked[0], recipe) if picked else None
    else:
        picked, ranking = _best(matches, recipe, served, notes)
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
        had_rivals=_has_rivals(picked[0], others),
        reset_times=_copy_of_served(picked[0], others, recipe, served) if served else None,
    )


def saves_in(folder: str) -> list[str]:
    """The checkpoints in a Trainer's output folder, newest first."""
    found = inside(folder) if is_place(folder) else []
    return _newest_first([each for each in found if _TRAINER_FOLDER.fullmatch(Path(each).name)])


def successor_of(reference: str) -> str | None:
    """For a checkpoint that its trainer has removed: a later one beside it, if there is any."""
    step = _step(reference)
    if step is None or not is_place(reference) or exists(reference):
        return None
    return next((each for each in saves_beside(reference)[-1:] if (_step(each) or 0) > step), None)


def _newest(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> Origin:
    ordered = (_newest_first(series, served) for series in _series(references))
    firsts = (next(_complete(series, recipe, notes), None) for series in ordered)
    finalists = [with_training(origin) for origin in firsts if origin]
    if not finalists:
        patterns = ", ".join(recipe.checkpoint)
        if notes:
            raise InputError(f"No complete checkpoint matches {patterns}.{listed(notes)}")
        raise NotThere(f"Nothing matches {patterns}.{nearest_names(recipe.checkpoint[0])}")
    newest = _sorted_newest_first(finalists, served)[0]
    _log.info("The newest complete checkpoint is %s", newest.location)
    return newest


def _best(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> tuple[list[str], Ranking | None]:
    """Picks from the newest training alone, since another's scores may be on other data."""
    newest = _newest(references, recipe, served, notes)
    wanted = recipe.pick if isinstance(recipe.pick, Metric) else None
    scores = read_scores(step_folder(newest.location), wanted)
    scored = [r for r in references if _name(r) in scores.values or _name(r) == scores.best]
    # Of equal scores the earlier stays best, as in the trainers.
    scored.sort(key=lambda r: (_name(r) != scores.best, scores.cost(_name(r)), _step(r) or 0))
    found = _first_complete(_of_one_training(scored, newest), recipe, notes)
    if scores.best and scores.best not in map(_name, found):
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
        for name in map(_name, found)
    )
    notes.append(f"Picked as best: {names}.")
    return _by_step(found), ranking_of(newest, scores)


def _newest_few(
    references: list[str], recipe: Loading, served: Save | None, notes: list[str]
) -> list[str]:
    entries = recipe.checkpoint
    if recipe.average == 1:
        return [_newest(references, recipe, served, notes).location]
    if len(entries) > 1 and not any(map(_is_pattern, entries)):
        return _first_complete(_newest_first(references), recipe, notes)
    is_named = _is_one(entries) and entries[0] in references
    newest = _newest([entries[0]] if is_named else references, recipe, served, notes)
    last = _step(newest.location)
    own = _newest_first([each for each in references if _folder(each) == _folder(newest.location)])
    # Beside numbered checkpoints, one such as last.ckpt is a second copy.
    numbered = {step: each for each in reversed(own) if (step := _step(each)) is not None}
    earlier = [each for step, each in numbered.items() if last is None or step <= last]
    return _first_complete(_of_one_training(_by_step(earlier) or own, newest), recipe, notes)


def _has_rivals(picked: str, others: list[str]) -> bool:
    """Tells whether any match is not known to be of the picked checkpoint's training."""
    if not others or len(_series([picked, *others])) > 1:
        return bool(others)
    own = with_training(origin_at(picked))
    furthest = with_training(origin_at(max(others, key=lambda each: _step(each) or 0)))
    if (by_log := share_a_log(own, furthest)) is not None:
        return not by_log
    return any(steps_and_times_disagree(own, origin_at(each)) for each in others)


def _copy_of_served(picked: str, others: list[str], recipe: Loading, served: Save) -> str | None:
    """Says so if another training's folder has the served checkpoint, but only with a later time.

    The matches were then copied together, and their times are those of the copy.
    """
    released, copies = served.origin, []
    for reference in others:
        is_elsewhere = _step(reference) is None or _folder(reference) != _folder(picked)
        if is_elsewhere and released.name in (Path(reference).name, Path(reference).stem):
            with contextlib.suppress(InputError):  # Half-written, so it shows nothing.
                copies.append(open_beside_base(reference, recipe.state_key, recipe.base))
    if any(copy.origin.written_at == released.written_at for copy in copies):
        return None
    for copy in (each for each in copies if each.origin.written_at > released.written_at):
        by_log = share_a_log(with_training(copy.origin), released)
        if by_log or (by_log is None and tensors_digest(copy) == served.weights):
            return f"`{copy.label}` has a later time than when it was released"
    return None


def _first_complete(references: Iterable[str], recipe: Loading, notes: list[str]) -> list[str]:
    found = itertools.islice(_complete(references, recipe, notes), recipe.average)
    return [origin.location for origin in found]


def _by_step(references: list[str]) -> list[str]:
    """Those of one training, newest first."""
    return sorted(_newest_first(references), key=lambda each: -(_step(each) or 0))


def _ranking_by_the_trainer(picked: str, recipe: Loading) -> Ranking | None:
    """Returns the ranking of a Trainer that ended on its best, unless the recipe has a `pick`."""
    if recipe.pick or not is_place(picked) or not _TRAINER_FOLDER.fullmatch(_name(picked)):
        return None
    saves = (each for each in saves_in(parent_of(step_folder(picked))) if _has_state(each))
    newest = next(saves, None)
    return ranking_of(origin_at(newest), None) if newest else None


def _candidates(entries: Sequence[str]) -> list[str]:
    """One checkpoint stands for its training, so that a callback and a schedule choose alike."""
    if remote := [entry for entry in entries if not is_place(entry)]:
        raise InputError(
            f"pick and average need the checkpoints on a disk or in a store, and {remote[0]} "
            "is in neither."
            "\nRemove them to release it."
        )
    if not _is_one(entries):
        return _all_matches(entries)
    if not exists(entries[0]):
        raise NotThere(f"{entries[0]} does not exist.{nearest_names(entries[0])}")
    folder = step_folder(entries[0])
    save, below = Path(folder), entries[0].removeprefix(folder)
    beside = [
        f"{each}{below}"
        for each in inside(parent_of(folder))
        if kind_of(Path(each).name) == kind_of(save.name)
        or Path(each).suffix == save.suffix == ".ckpt"
    ]
    return saves_in(entries[0]) or beside


def _of_one_training(references: Iterable[str], newest: Origin) -> Iterator[str]:
    """Leaves out other folders, and what an earlier training left in this one."""
    log = read_log(step_folder(newest.location))
    for reference in references:
        if _folder(reference) == _folder(newest.location):
            own = read_log(step_folder(reference)) if log else None
            if continues(log, log_mark(own)) is not False:
                yield reference


def _complete(references: Iterable[str], recipe: Loading, notes: list[str]) -> Iterator[Origin]:
    """Opens them one by one, and notes why any is skipped."""
    for reference in references:
        try:
            origin = _open_complete(reference, recipe)
        except InputError as error:
            # A half-written one comes with its way through, since it may be whole after all.
            is_in_doubt = isinstance(error, HalfWritten)
            why = " ".join(str(error).split()) if is_in_doubt else first_line(error)
            if (note := f"Skipped `{reference}`: {why}") not in notes:
                notes.append(note)
        else:
            yield origin


def _all_matches(entries: Iterable[str]) -> list[str]:
    return sorted({match for entry in entries for match in _matches(entry)})


def _name(reference: str) -> str:
    """The one by which its trainer knows it."""
    return Path(step_folder(reference)).name


def _folder(reference: str) -> str:
    return training_folder(step_folder(reference))


def _is_one(entries: Sequence[str]) -> bool:
    return len(entries) == 1 and not _is_pattern(entries[0])


def _is_pattern(entry: str) -> bool:
    return is_place(entry) and is_pattern(entry) and not exists(entry)


def _matches(entry: str) -> list[str]:
    if _is_pattern(entry):
        return matching(entry)
    # In a list, `final_model.pt` need not exist yet.
    return [] if is_place(entry) and not exists(entry) else [entry]


def _series(references: Iterable[str]) -> list[list[str]]:
    """Groups checkpoints by training folder. One with no step stands alone."""
    series = defaultdict(list)
    for reference in references:
        has_step = _step(reference) is not None
        series[has_step, _folder(reference) if has_step else reference].append(reference)
    return list(series.values())


def _newest_first(references: list[str], served: Save | None = None) -> list[str]:
    unread = [origin_at(each) for each in references]
    disordered = set(in_disorder(unread))
    origins = [with_training(each) if each in disordered else each for each in unread]
    return [origin.location for origin in _sorted_newest_first(origins, served)]


def _sorted_newest_first(origins: list[Origin], served: Save | None) -> list[Origin]:
    keys = sort_keys([Save(origin) for origin in origins], [served.origin] if served else [])
    ranked = sorted(zip(keys, origins, strict=True), key=lambda pair: (pair[0], pair[1].location))
    ordered = [origin for _, origin in reversed(ranked)]
    if ordered and served and served.released_at is not None:
        # Lower steps that came after the highest was released may be a new training's. They come
        # first, so that a person is asked, and the schedule does not pass them over for ever.
        top, released_at = ordered[0], served.released_at
        if top.step == served.origin.step and top.saved_at <= released_at:
            ordered.sort(key=lambda e: not (e.saved_at > released_at and is_out_of_order(e, top)))
    return ordered


def _open_complete(reference: str, recipe: Loading) -> Origin:
    if _TEMPORARY.fullmatch(Path(reference).name):
        raise InputError("its name marks it as still being written.")
    # A writer may size a file before it fills it, or add the tokenizer after the weights.
    written_at = last_write(reference)
    if abs(time.time() - written_at) < _QUIET_SECONDS:
        time.sleep(_QUIET_SECONDS)
        if last_write(reference) != written_at:
            raise InputError("it is still being written.")
    if _lacks_trainer_state(reference):
        raise InputError(f"it has no {TRAINER_STATE}, which a Trainer writes last.")
    checkpoint = open_beside_base(reference, recipe.state_key, recipe.base)
    if checkpoint.weights.faults:
        raise InputError(checkpoint.weights.faults[0])
    check_not_half_written(checkpoint, recipe.files)
    return replace(checkpoint.origin, location=reference)


def _lacks_trainer_state(reference: str) -> bool:
    """Other tools write `checkpoint-N` folders too, so it counts only if a sibling has one."""
    return bool(
        _TRAINER_FOLDER.fullmatch(Path(reference).name)
        and not _has_state(reference)
        and any(map(_has_state, matching(f"{glob.escape(parent_of(reference))}/checkpoint-*")))
    )


def _has_state(save: str) -> bool:
    return exists(f"{save}/{TRAINER_STATE}")


def _step(reference: str) -> int | None:
    return step_of(_name(reference))
