"""The models that are scored: the release, and the one in service or else the base."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.errors import TransientError
from weightship.recipe.model import Recipe
from weightship.recipe.privacy import public_location
from weightship.release.destinations.latest import open_latest
from weightship.release.destinations.published import release_at
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.scores import ScoreFolder
from weightship.release.writing import write_file
from weightship.storage.cache_folder import cache_folder
from weightship.storage.locate import locate
from weightship.storage.text import digest_of
from weightship.storage.workspace import workspace


@dataclass(frozen=True)
class Candidate:
    """A model's folder, Hub id or URL.

    Attributes:
        name: Its checkpoint's name, or the base's location, as others may see it.
        manifest: None for the base.
        records: Where its scores are kept. None for the base.
        opened: The base, where the run has its weights open already.
    """

    label: str
    name: str
    location: str
    manifest: Manifest | None = None
    records: ScoreFolder | None = None
    opened: Checkpoint | None = None

    @property
    def id(self) -> str | None:
        return self.records.id if self.records else None

    def open(self) -> Checkpoint:
        return self.opened or open_checkpoint(self.location)

    def check_in_place(self) -> None:
        """Scores are filed under an id, so they must be of the release that has it."""
        if self.manifest and self.manifest.created:
            found = release_at(self.location)
            if found is None or found.id != self.id:
                raise TransientError(f"{self.location} was replaced while it was being scored.")

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For a command. A model in a store or on the Hub is copied to the cache for that time."""
        if self.location.startswith("/"):
            yield Path(self.location)
            return
        if self.manifest:
            found = locate(self.location).folder.walk()
            files = {name: location.open() for name, location in found.items()}
        else:
            base = self.open()
            files = {**base.files, **{file.name: file for file in base.weights.files}}
        # Not a temporary folder, in which a killed run's copy would stay for good.
        with workspace(cache_folder() / "staging", f"score {uuid.uuid4()}") as scratch:
            for name, file in files.items():
                write_file(scratch / "model" / name, file)
            yield scratch / "model"


def published(place: Path | str, manifest: Manifest, role: str = "the release") -> Candidate:
    records = ScoreFolder(place, manifest.id)
    return Candidate(f"{role} {manifest.id}", manifest.origin.name, str(place), manifest, records)


def live_release(recipe: Recipe) -> Candidate | None:
    if link := latest_link(recipe):
        with open_latest(link) as latest:
            if latest.target and latest.current:
                return published(latest.target, latest.current, "the live release")
    return None


def base_of(recipe: Recipe, inputs: Inputs, release: Manifest) -> Candidate | None:
    """None unless it is a model of the release's class: a classifier's base has no head."""
    base = inputs.base
    if base is None or release.model is None or not (base.commit or base.weights.tensors):
        return None
    classes = (base.json(CONFIG) or {}).get("architectures") or [release.model.architecture]
    if str(classes[0]).lower() != release.model.architecture.lower():
        return None
    name, opened = public_location(base.label, recipe), base if base.weights.tensors else None
    location = recipe.base if recipe.base and base.commit else base.label  # With its revision.
    return Candidate(f"the base {base.label}", name, location, opened=opened)


def base_digest(inputs: Inputs) -> str:
    assert inputs.base is not None
    files = (*inputs.base.weights.files, *inputs.base.files.values())
    return digest_of(inputs.base.commit or [file.fingerprint for file in files])[:16]
