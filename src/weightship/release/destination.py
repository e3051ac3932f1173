"""Where a release goes: its output template, what is there already, and the final rename."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from weightship.checkpoints.origin import Origin
from weightship.errors import InputError
from weightship.recipe.model import Recipe
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.names import MANIFEST
from weightship.release.workspace import move_into_place, workspace
from weightship.storage.files import LocalFile

ID_PLACEHOLDER = "{id}"


@dataclass(frozen=True)
class Destination:
    """An output that this run has locked.

    Attributes:
        template: The output's path, in which only `{id}` is still to be filled in.
        staging: An empty folder on the same disk.
    """

    template: str
    staging: Path
    can_replace: ClassVar[bool] = True

    def path(self, release_id: str) -> Path:
        return Path(self.template.replace(ID_PLACEHOLDER, release_id))

    def occupant(self, release_id: str) -> Manifest | None:
        """The release that stands where this one would go. Raises if anything else does."""
        path = self.path(release_id)
        if not os.path.lexists(path):
            return None
        if path.is_dir() and not path.is_symlink():
            if not any(path.iterdir()):
                return None
            with contextlib.suppress(InputError):
                return read_manifest(LocalFile(path / MANIFEST))
        raise InputError(
            f"The output {path} exists and is not a release, so it is never replaced.\n"
            "Choose another output, or remove it yourself."
        )

    def commit(self, manifest: Manifest) -> Manifest:
        replacing = self.occupant(manifest.id) is not None
        move_into_place(self.staging, self.path(manifest.id), replacing=replacing)
        return manifest


@contextlib.contextmanager
def open_destination(template: str) -> Iterator[Destination]:
    root = root_of(template)
    # Relative, because hosts may mount a shared disk at different paths.
    with workspace(root, os.path.relpath(template, root)) as folder:
        staging = folder / "release"
        staging.mkdir()
        yield Destination(template, staging)


def root_of(template: str) -> Path:
    """The innermost folder above the output that does not depend on the id."""
    return Path(template.partition(ID_PLACEHOLDER)[0] + "_").parent


def output_template(recipe: Recipe, origin: Origin) -> str:
    """The recipe's output with all but `{id}` filled in."""
    if "{step}" in recipe.output and origin.step is None:
        raise InputError(
            f"output uses {{step}}, but {origin.location} has no step number.\n"
            "Use {checkpoint} or {id}."
        )
    values = {"name": recipe.name, "checkpoint": origin.name, "step": str(origin.step)}
    return re.sub(r"\{(name|checkpoint|step)\}", lambda m: _one_name(values[m[1]]), recipe.output)


def latest_link(recipe: Recipe) -> str | None:
    return recipe.latest and recipe.latest.replace("{name}", _one_name(recipe.name))


def _one_name(text: str) -> str:
    """Keeps a value from adding a level to the path, leaving one, or naming a placeholder."""
    return re.sub(r"^\.|[/\\{}\x00-\x1f]", "_", text) or "_"
