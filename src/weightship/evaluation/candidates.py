"""The models that the gate scores: a release, and as its baseline the live release or the base."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.errors import TransientError
from weightship.recipe.settings import Recipe
from weightship.release.destinations.lookup import open_latest, release_at
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.scores import ScoreFolder
from weightship.release.writing import write_file
from weightship.storage.cache_folder import cache_folder
from weightship.storage.locate import locate
from weightship.storage.workspace import workspace


@dataclass(frozen=True)
class Candidate:
    """A model that the gate can score, on either side of the comparison.

    Attributes:
        label: Names the model in logs and errors, such as "the live release 4f1c0a9b".
        name: Its checkpoint's name, or the base's location, in a form that may be published.
        location: Its folder, Hub id or URL.
        manifest: The release's manifest. None for the base.
        score_folder: Where the release's scores are kept. None for the base.
        base: The base as it was opened, which may be without its weights. None for a release.
        task: The name of the task on which a base is scored, which is the release's.
        is_from_card: Only the checkpoint's card names this base. None of its code may run, and
            nothing that is wrong with it may fail the run.
    """

    label: str
    name: str
    location: str
    manifest: Manifest | None = None
    score_folder: ScoreFolder | None = None
    base: Checkpoint | None = None
    task: str | None = None
    is_from_card: bool = False

    @property
    def id(self) -> str | None:
        """The release's id, or None if this candidate is the base model."""
        return self.score_folder.id if self.score_folder else None

    def open(self) -> Checkpoint:
        """Returns the model as a checkpoint, with its weights."""
        if self.base and self.base.weights.tensors:
            return self.base
        return open_checkpoint(self.location)

    def check_not_replaced(self) -> None:
        """Raises TransientError if this is a published release that was since removed or replaced.

        Scores are filed under a release's id, so they must not be those of another release that
        `overwrite` put there in the meantime.
        """
        if self.manifest and self.manifest.created:
            found = release_at(self.location)
            if found is None or found.id != self.id:
                raise TransientError(f"{self.location} was replaced while it was being scored.")

    @contextlib.contextmanager
    def as_local_folder(self) -> Iterator[Path]:
        """Yields a local folder that holds the model, for the recipe's `evaluate.command` to read.

        A model in a store or on the Hub is copied to the cache, and removed when the block ends.
        """
        if self.location.startswith("/"):
            yield Path(self.location)
            return
        if self.manifest:
            found = locate(self.location).folder.walk()
            files = {name: entry.open() for name, entry in found.items()}
        else:
            base = self.open()
            files = {**base.files, **{file.name: file for file in base.weights.files}}
        # Not a temporary folder, in which a killed run's copy would stay for good.
        with workspace(cache_folder() / "staging", f"score {uuid.uuid4()}") as scratch:
            for name, file in files.items():
                write_file(scratch / "model" / name, file)
            yield scratch / "model"


def published_candidate(
    location: Path | str, manifest: Manifest, role: str = "the release"
) -> Candidate:
    """Wraps a published release as a `Candidate`, a model that the gate can score.

    Logs and errors call it by `role` and its id, such as "the live release 4f1c0a9b".
    """
    score_folder = ScoreFolder(location, manifest.id)
    return Candidate(
        f"{role} {manifest.id}", manifest.origin.name, str(location), manifest, score_folder
    )


def live_release(recipe: Recipe) -> Candidate | None:
    """Returns the release that the recipe's `latest` points at, or None if there is none."""
    if link := latest_link(recipe):
        with open_latest(link) as latest:
            if latest.target and latest.current:
                return published_candidate(latest.target, latest.current, "the live release")
    return None
