"""Releases in the order of their checkpoints, and a run's candidate beside the one in service."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.curve import is_curve_of
from weightship.checkpoints.training.order import Age, Save, age_beside, is_out_of_order, sort_keys
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.picking import PickReason
from weightship.checkpoints.training.ranking import Standing
from weightship.checkpoints.training.run import TrainingRun
from weightship.checkpoints.training.trainer_log import marked_length, start_marks
from weightship.release.manifest import Manifest


@dataclass(frozen=True)
class Contest:
    """How a run's candidate stands to the release that it would replace, if there is one.

    Attributes:
        age: Of the candidate's checkpoint, beside the current one's.
        standing: Which is better, where scores decide between the two.
        doubt: Why nothing tells whether the candidate's checkpoint is the newer, in words.
    """

    candidate: Manifest
    current: Manifest | None
    age: Age = "newer"
    standing: Standing = None
    is_ranked_by_scores: bool = False
    doubt: str | None = None

    @property
    def is_later(self) -> bool:
        """Whether the candidate is of a newer checkpoint, or a later release of the same one."""
        if self.current and self.age == "same":
            return self.candidate.created_at > self.current.created_at
        return self.age in ("newer", "later step")


def contest(
    candidate: Manifest,
    current: Manifest | None,
    inputs: Inputs | None,
    releases: Iterable[Manifest] = (),
) -> Contest:
    """Compares a candidate with the current release, by all that the run has seen.

    Args:
        releases: Others, which know when their checkpoints were written before any copy.
    """
    training = inputs.training if inputs else None
    reason = inputs.pick_reason if inputs else PickReason()
    reset = training and (training.reset_times or reason.reset_times)
    copied = f"the checkpoints have the file times of a copy ({reset}), so nothing tells whether"
    if current is None:
        is_in_doubt = reset and inputs and reason.by == "time" and not inputs.origin.witnessed_at
        doubt = f"{copied} this is the newest" if is_in_doubt else _passed_over(inputs, None)
        return Contest(candidate, None, doubt=doubt)
    own, theirs = (_placed(each, training) for each in (candidate, current))
    others = [_placed(each, training) for each in releases]
    if training:
        # A release that is up to date records where its checkpoint was then, and this is now.
        others += [Save(training.origin, own.weights), *map(Save, training.checkpoints)]
    age = age_beside(own, theirs, others, are_times_reset=bool(reset))
    doubt = _passed_over(inputs, theirs.origin) if age in ("newer", "later step") else None
    if age == "unknown" and (is_out_of_order(own.origin, theirs.origin) or not reset):
        doubt = _out_of_order(candidate.origin, current.origin)
    elif age == "unknown":
        doubt = f"{copied} this one is newer than `{current.origin.location}`"
    ranking = inputs.ranking if inputs else None
    standing = ranking.standing(candidate.origin, current.origin) if ranking else None
    return Contest(candidate, current, age, standing, bool(ranking and ranking.scores), doubt)


def newest_first(releases: Sequence[Manifest], served_ids: Collection[str]) -> list[Manifest]:
    """Sorts releases by checkpoint, and those of one checkpoint by when they were made."""
    served = [each.origin for each in releases if each.id in served_ids]
    keys = sort_keys([save_of(each) for each in releases], served)
    ranked = sorted(
        zip(keys, releases, strict=True), key=lambda r: (r[0], r[1].created_at, r[1].id)
    )
    return [release for _, release in reversed(ranked)]


def save_of(release: Manifest) -> Save:
    """Returns what a release knows of its checkpoint."""
    weights = next((each.weights for each in release.inputs if each.role == "checkpoint"), None)
    return Save(release.origin, weights, release.created_at)


def _passed_over(inputs: Inputs | None, served: Origin | None) -> str | None:
    """Says so if a higher step lies beside a named checkpoint and was written before it.

    A pattern has already passed over such a step for a reason, as when it is half-written.
    Once a person has served one such checkpoint, the higher step is an earlier training's.
    """
    if not (inputs and inputs.training) or inputs.ranking or inputs.pick_reason.by != "name":
        return None
    own = inputs.training.origin
    for other in inputs.training.checkpoints:
        is_ahead = other.saved_at < own.saved_at and is_out_of_order(own, other)
        is_settled = served and other.saved_at < served.saved_at and is_out_of_order(served, other)
        if is_ahead and not is_settled:
            return _out_of_order(own, other)
    return None


def _out_of_order(one: Origin, other: Origin) -> str:
    return (
        f"of `{one.name}` and `{other.name}`, the lower step was written later, and no log tells a "
        "new training from a copy of the old one"
    )


def _placed(release: Manifest, training: TrainingRun | None) -> Save:
    """Places a release in or outside the run's training, if it has only its whole log's mark.

    Releases of version 0.2.0 are so. The training's own log, or else their curve, tells.
    """
    save, origin = save_of(release), release.origin
    if origin.log_starts or not (training and training.log and marked_length(origin.log)):
        return save
    is_inside = training.contains(origin)
    if is_inside is None:
        is_inside = is_curve_of(release.curve, training.log)
    if is_inside:
        origin = replace(origin, log_starts=start_marks(training.log[: marked_length(origin.log)]))
    elif is_inside is False:
        origin = replace(origin, training=f"before {origin.training}")
    return replace(save, origin=origin)
