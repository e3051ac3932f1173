"""Compares and sorts releases by their checkpoints.

The order of checkpoints itself is in `checkpoints.training.order`. This module applies it to
releases, and words the doubts that stop a promotion.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.curve import is_curve_of
from weightship.checkpoints.training.order import Age, Save, compare_age, is_out_of_order, sort_keys
from weightship.checkpoints.training.origin import Origin, fingerprinted_length, prefix_fingerprints
from weightship.checkpoints.training.picking import PickReason, ScoreComparison
from weightship.checkpoints.training.run import TrainingRun
from weightship.release.manifest import Manifest


@dataclass(frozen=True)
class CheckpointComparison:
    """How a candidate's checkpoint compares with that of the release that it would replace.

    Attributes:
        current: The release that would be replaced, or None if there is none.
        age: Whether the candidate's checkpoint is newer or older than the current one's.
        merit: Whether the candidate's checkpoint is "better" or "worse", by the training's own
            records. None leaves the decision to `age`.
        is_ranked_by_scores: Whether `merit` comes from the scores that `pick` names, rather than
            from the checkpoint on which the Trainer ended.
        doubt: Why nothing tells whether the candidate's checkpoint is the newer, as a clause. None
            if there is no doubt.
    """

    candidate: Manifest
    current: Manifest | None
    age: Age = "newer"
    merit: ScoreComparison = None
    is_ranked_by_scores: bool = False
    doubt: str | None = None

    @property
    def is_later(self) -> bool:
        """Whether the candidate release has a newer checkpoint than the release it would replace.

        If both have the same checkpoint, it tells whether the candidate was published later.
        """
        if self.current and self.age == "same":
            return self.candidate.created_at > self.current.created_at
        return self.age in ("newer", "later step")


def compare_checkpoints(
    candidate: Manifest,
    current: Manifest | None,
    inputs: Inputs | None,
    releases: Iterable[Manifest] = (),
) -> CheckpointComparison:
    """Compares the checkpoints of two releases: which is newer, and which training ranks higher.

    Where file times and logs leave their order in doubt, the result says why.

    Args:
        current: The release that the candidate would replace, if there is one.
        inputs: The run's inputs, which show the training's folder and how the checkpoint was
            picked. With None, only the releases' own records count.
        releases: Other releases. They record their checkpoints' original file times, which copying
            may since have reset.
    """
    training = inputs.training if inputs else None
    reason = inputs.pick_reason if inputs else PickReason()
    reset = training and (training.reset_times or reason.reset_times)
    copied = f"the checkpoints have the file times of a copy ({reset}), so nothing tells whether"
    if current is None:
        is_in_doubt = reset and inputs and reason.by == "time" and not inputs.origin.witnessed_at
        doubt = (
            f"{copied} this is the newest" if is_in_doubt else _doubt_from_higher_step(inputs, None)
        )
        return CheckpointComparison(candidate, None, doubt=doubt)
    own, theirs = (_save_within_training(each, training) for each in (candidate, current))
    others = [_save_within_training(each, training) for each in releases]
    if training:
        # An up-to-date release records its checkpoint as it was then, so add it as it is now.
        others += [Save(training.origin, own.weights), *map(Save, training.checkpoints)]
    age = compare_age(own, theirs, others, are_times_reset=bool(reset))
    doubt = (
        _doubt_from_higher_step(inputs, theirs.origin) if age in ("newer", "later step") else None
    )
    if age == "unknown" and (is_out_of_order(own.origin, theirs.origin) or not reset):
        doubt = _out_of_order_clause(candidate.origin, current.origin)
    elif age == "unknown":
        doubt = f"{copied} this one is newer than `{current.origin.location}`"
    ranking = inputs.ranking if inputs else None
    merit = ranking.compare(candidate.origin, current.origin) if ranking else None
    return CheckpointComparison(
        candidate, current, age, merit, bool(ranking and ranking.scores), doubt
    )


def newest_first(releases: Sequence[Manifest], served_ids: Collection[str]) -> list[Manifest]:
    """Sorts releases with the newest checkpoint first, and then with the last published first.

    Args:
        served_ids: The ids of the releases that are or were live, which help to order the
            checkpoints of different trainings.
    """
    served = [each.origin for each in releases if each.id in served_ids]
    keys = sort_keys([save_of(each) for each in releases], served)
    ranked = sorted(
        zip(keys, releases, strict=True), key=lambda r: (r[0], r[1].created_at, r[1].id)
    )
    return [release for _, release in reversed(ranked)]


def save_of(release: Manifest) -> Save:
    """Returns a release's checkpoint as a `Save`, the record by which checkpoints are sorted.

    It holds the checkpoint's origin, the digest of its weights, and the time of the release.
    """
    weights = next((each.weights for each in release.inputs if each.role == "checkpoint"), None)
    return Save(release.origin, weights, release.created_at)


def _doubt_from_higher_step(inputs: Inputs | None, served: Origin | None) -> str | None:
    """Says why the run's checkpoint may not be the newest, if a higher step was saved before it.

    An example is a `checkpoint-100` that was written after the `checkpoint-500` beside it, which
    may be a new training or a copy. The result is a clause for a message, or None if there is no
    doubt.

    Only a checkpoint that the recipe names exactly is doubted, not one picked by a pattern or a
    score. Nor is there a doubt if `served`, the live release's checkpoint, is also a lower step
    that was saved after that higher one: a person has then shown that the step is an earlier
    training's.
    """
    if not (inputs and inputs.training) or inputs.ranking or inputs.pick_reason.by != "name":
        return None
    own = inputs.training.origin
    for other in inputs.training.checkpoints:
        is_ahead = other.saved_at < own.saved_at and is_out_of_order(own, other)
        is_settled = served and other.saved_at < served.saved_at and is_out_of_order(served, other)
        if is_ahead and not is_settled:
            return _out_of_order_clause(own, other)
    return None


def _out_of_order_clause(one: Origin, other: Origin) -> str:
    """Returns a clause for a message: of two checkpoints, the lower step was saved later."""
    return (
        f"of `{one.name}` and `{other.name}`, the lower step was written later, and no log tells a "
        "new training from a copy of the old one"
    )


def _save_within_training(release: Manifest, training: TrainingRun | None) -> Save:
    """Returns a release's checkpoint as a `Save`, the record by which checkpoints are sorted.

    Version 0.2.0 recorded too little to match the checkpoints of one training. For such a release,
    its log's digest or its loss curve is compared with the trainer log of `training`. If that shows
    whether the checkpoint belongs to `training`, the result is marked accordingly.
    """
    save, origin = save_of(release), release.origin
    if origin.log_starts or not (training and training.log and fingerprinted_length(origin.log)):
        return save
    is_inside = training.contains(origin)
    if is_inside is None:
        is_inside = is_curve_of(release.curve, training.log)
    if is_inside:
        origin = replace(
            origin, log_starts=prefix_fingerprints(training.log[: fingerprinted_length(origin.log)])
        )
    elif is_inside is False:
        origin = replace(origin, training=f"before {origin.training}")
    return replace(save, origin=origin)
