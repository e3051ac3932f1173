"""Finds the release that an adapter was trained on, after `latest` has moved away from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, tensors_digest
from weightship.checkpoints.training.run import TrainingRun, read_training
from weightship.errors import InputError
from weightship.release.destinations.disk_link import history_of
from weightship.release.destinations.published import release_at, releases_around
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.promotion.history import History, Move, ids_in
from weightship.release.promotion.rules import base_id
from weightship.storage.release_files import MANIFEST

_NAME_THE_BASE = "Set base: to the folder of the release that it was trained on."


def release_of(checkpoint: Checkpoint) -> Manifest | None:
    found = checkpoint.location.folder.find(MANIFEST)
    try:
        return read_manifest(found.open()) if found else None
    except InputError:  # Another tool's file of that name.
        return None


def release_id_of(checkpoint: Checkpoint) -> str | None:
    release = release_of(checkpoint)
    return release.id if release else None


def adapter_digest(checkpoint: Checkpoint) -> str | None:
    return tensors_digest(checkpoint) if checkpoint.is_adapter_alone else None


def _has_merged(release: Manifest, digest: str | None) -> bool:
    """Whether the adapter with this digest went into the release."""
    return digest is not None and any(record.weights == digest for record in release.inputs)


@dataclass(frozen=True)
class EarlierReleases:
    """The `Lineage` of a run. `output` is its recipe's, where it has one."""

    output: str | None = None

    def has_merged(self, model: Checkpoint, adapter: Checkpoint) -> bool:
        release = release_of(model)
        return release is not None and _has_merged(release, adapter_digest(adapter))

    def base_at_training(
        self, reference: str, adapter: Checkpoint, training: TrainingRun | None, is_witnessed: bool
    ) -> str:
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
            wanted = _live_in_training(training, link, releases, history, is_witnessed)
            live = releases.get(wanted)
            before = base_id(live, history) if live else None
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


def _recorded_bases(
    adapter: Checkpoint, training: TrainingRun, releases: Mapping[str, Manifest], history: History
) -> Iterator[str]:
    """Yields the base of served releases of this adapter, then of its training's earlier steps."""
    digest = adapter_digest(adapter)
    served = [releases[each] for each in dict.fromkeys(ids_in(history)) if each in releases]
    on_releases = [(release, base) for release in served if (base := base_id(release, history))]
    for release, base in on_releases:
        if _has_merged(release, digest) or training.is_at(release.origin):
            yield base
    for release, base in reversed(on_releases):
        if training.follows(release.origin):
            yield base


def _live_in_training(
    training: TrainingRun,
    link: Path,
    releases: Mapping[str, Manifest],
    history: History,
    is_witnessed: bool,
) -> str:
    """Returns the id that the link led to when the trainer read it, before the first save."""
    earliest, latest = training.start_times()
    before, live = (_live_at(time, releases, history) for time in (earliest, latest))
    has_moved = any(earliest < _time_of(move, releases) <= latest for move in history[1:])
    # The check against a witness shows whether the likeliest base is the true one.
    if has_moved and not is_witnessed:
        raise InputError(
            f"{training.origin.location} names the base {link}, which has led to the release "
            f"{before} and to {live}. No earlier release, and no witness that this run checks, "
            f"says on which this training began.\n{_NAME_THE_BASE}"
        )
    return live


def _live_at(time: float, releases: Mapping[str, Manifest], history: History) -> str:
    made = (move for move in reversed(history[1:]) if _time_of(move, releases) <= time)
    return next(made, history[0]).id


def _time_of(move: Move, releases: Mapping[str, Manifest]) -> float:
    """Returns when a move was made. One with no record came no earlier than its release."""
    if move.at:
        return datetime.fromisoformat(move.at).timestamp()
    return releases[move.id].created_at if move.id in releases else 0.0
