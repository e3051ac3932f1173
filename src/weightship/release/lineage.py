"""Finds the release that an adapter was trained on, after `latest` has moved away from it.

An adapter records its base by path. If that path is a `latest` link, the link may lead to another
release by the time of the merge, even to one that already contains this adapter.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, tensors_digest
from weightship.checkpoints.training.run import TrainingRun, read_training
from weightship.errors import InputError
from weightship.release.destinations.disk_links import history_of
from weightship.release.destinations.lookup import release_at, releases_around
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.promotion.history import History, Move, ids_in
from weightship.release.promotion.rules import base_release_id
from weightship.storage.release_files import MANIFEST

_NAME_THE_BASE = "Set base: to the folder of the release that it was trained on."


@dataclass(frozen=True)
class EarlierReleases:
    """Answers a run's questions about a base that is itself a release. It implements `Lineage`.

    Attributes:
        output: The `output` of the run's recipe, if it has one. Releases are looked for there too.
    """

    output: str | None = None

    def has_merged(self, model: Checkpoint, adapter: Checkpoint) -> bool:
        """Tells whether `model` is a release into which the adapter has been merged."""
        release = _manifest_of(model)
        return release is not None and _has_merged(release, adapter_digest(adapter))

    def base_at_training(
        self, reference: str, adapter: Checkpoint, training: TrainingRun | None, is_witnessed: bool
    ) -> str:
        """Returns the release folder that the link `reference` led to when `adapter` was trained.

        The best evidence is the base that an earlier release of the same training records. Failing
        that, the link's history is compared with the time at which the training began. If
        `reference` is not a symlink to a release, it is returned as it is.

        Args:
            training: The adapter's training run, if that has been read already.
            is_witnessed: Whether a witness will be checked, so that a wrong guess would show.

        Raises:
            InputError: If nothing tells which release it was, or that release is gone.
        """
        link = Path(reference)
        current = release_at(link) if link.is_absolute() and link.is_symlink() else None
        if current is None:
            return reference
        training = training or read_training(adapter.origin)
        history, target = history_of(link), link.resolve()
        beside = {
            str(path): found for path in target.parent.iterdir() if (found := release_at(path))
        }
        around = releases_around(self.output) if self.output else {}
        paths = {**around, **beside, str(target): current}
        folders = {release.id: Path(path).resolve() for path, release in paths.items()}
        releases = {release.id: release for release in paths.values()}

        wanted = next(_recorded_bases(adapter, training, releases, history), None)
        if wanted is None:
            wanted = _live_id_at_training_start(training, link, releases, history, is_witnessed)
            live = releases.get(wanted)
            before = base_release_id(live, history) if live else None
            if live and before and training.follows(live.origin) is None:
                raise InputError(
                    f"{adapter.label} names the base {link}, which was moved to a release of "
                    f"{live.origin.name}. Nothing says whether this is a later save of that "
                    f"training, on {before}, or of a new one, on {live.id}.\n{_NAME_THE_BASE}"
                )
        if wanted not in folders:
            raise InputError(
                f"{adapter.label} was trained on {link} when that led to the release {wanted}, "
                f"which is no longer beside {target}.\n{_NAME_THE_BASE}"
            )
        return str(folders[wanted])


def release_id_of(checkpoint: Checkpoint) -> str | None:
    """Returns the checkpoint's release id, or None if the checkpoint is not a release."""
    release = _manifest_of(checkpoint)
    return release.id if release else None


def adapter_digest(checkpoint: Checkpoint) -> str | None:
    """Returns a digest of the checkpoint's tensors if it is only an adapter, and None otherwise."""
    return tensors_digest(checkpoint) if checkpoint.is_adapter_alone else None


def _manifest_of(checkpoint: Checkpoint) -> Manifest | None:
    """Returns the manifest in the checkpoint's folder, or None if no readable one is there."""
    found = checkpoint.location.folder.find(MANIFEST)
    try:
        return read_manifest(found.open()) if found else None
    except InputError:  # Another tool's file of that name.
        return None


def _has_merged(release: Manifest, digest: str | None) -> bool:
    """Tells whether the adapter with this digest went into the release."""
    return digest is not None and any(record.weights == digest for record in release.inputs)


def _recorded_bases(
    adapter: Checkpoint, training: TrainingRun, releases: Mapping[str, Manifest], history: History
) -> Iterator[str]:
    """Yields the ids of the releases that `adapter` was likely trained on, best evidence first.

    Each is the base model of one of `releases` that came from the adapter's `training`, and that
    `latest` has pointed at in its `history`. Releases of this very adapter are used first. Then
    come those of earlier steps, starting with the one that went live last.
    """
    digest = adapter_digest(adapter)
    served = [releases[each] for each in dict.fromkeys(ids_in(history)) if each in releases]
    on_releases = [
        (release, base) for release in served if (base := base_release_id(release, history))
    ]
    for release, base in on_releases:
        if _has_merged(release, digest) or training.is_at(release.origin):
            yield base
    for release, base in reversed(on_releases):
        if training.follows(release.origin):
            yield base


def _live_id_at_training_start(
    training: TrainingRun,
    link: Path,
    releases: Mapping[str, Manifest],
    history: History,
    is_witnessed: bool,
) -> str:
    """Returns the id of the release that the `latest` `link` led to when `training` began.

    Only a range of time is known for that start, and the release that was live at the end of the
    range is the likeliest. Raises InputError if the link's target changed within the range, unless
    `is_witnessed` says that a witness will expose a wrong guess.
    """
    earliest, latest = training.start_times()
    before, live = (_live_id_at(time, releases, history) for time in (earliest, latest))
    has_moved = any(earliest < _time_of(move, releases) <= latest for move in history[1:])
    # The check against a witness shows whether the likeliest base is the true one.
    if has_moved and not is_witnessed:
        raise InputError(
            f"{training.origin.location} names the base {link}, which has led to the release "
            f"{before} and to {live}. No earlier release, and no witness that this run checks, "
            f"says on which this training began.\n{_NAME_THE_BASE}"
        )
    return live


def _live_id_at(time: float, releases: Mapping[str, Manifest], history: History) -> str:
    """Returns the id of the release that was live at `time`, in seconds since the epoch.

    `history` holds `latest`'s changes of target. For a time before all of them, the result is the
    first release that went live.
    """
    made = (move for move in reversed(history[1:]) if _time_of(move, releases) <= time)
    return next(made, history[0]).id


def _time_of(move: Move, releases: Mapping[str, Manifest]) -> float:
    """Returns when `move`, a change of `latest`'s target, happened, in seconds since the epoch.

    If it has no recorded time, as when the link was set with `ln`, this is the earliest that it can
    have been: when its release was made, or zero if that release is gone.
    """
    if move.at:
        return datetime.fromisoformat(move.at).timestamp()
    return releases[move.id].created_at if move.id in releases else 0.0
