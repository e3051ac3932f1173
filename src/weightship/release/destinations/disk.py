"""The store for paths. File locks keep runs apart, and a release comes or goes by one rename."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError
from weightship.interrupts import pass_commit_point
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.disk_checks import check_disk, is_mount_point
from weightship.release.destinations.disk_link import (
    Link,
    check_link,
    history_of,
    holding,
    open_link,
    recorded_moves,
)
from weightship.release.destinations.links import (
    leading_to,
    links_around,
    links_in,
    links_note,
    recorded_links,
)
from weightship.release.destinations.published import not_its_own
from weightship.release.destinations.store import Dependents, Store
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import ID_PLACEHOLDER, fixed_root, output_pattern, root_of
from weightship.release.promotion.history import History
from weightship.release.scores import ScoreFolder
from weightship.storage.drafts import draft_of
from weightship.storage.files import LocalFile, open_descriptor
from weightship.storage.places import matching
from weightship.storage.release_files import MANIFEST
from weightship.storage.workspace import move_into_place, restore_replaced, workspace


@dataclass(frozen=True)
class DiskDestination:
    """A `Destination` that this run has locked. Its staging folder lies beside the output."""

    template: str
    staging: Path

    def path(self, release_id: str) -> Path:
        return Path(self.template.replace(ID_PLACEHOLDER, release_id))

    def existing(self, release_id: str) -> Manifest | None:
        return _existing_at(self.path(release_id))

    def holding(self, release_id: str) -> AbstractContextManager[object]:
        path = self.path(release_id)
        return holding(path) if path.exists() else contextlib.nullcontext()

    def dependents(self, release_id: str, existing: Manifest, recipe: Publishing) -> Dependents:
        path = self.path(release_id)
        added = added_by_a_person(path, existing)
        return Dependents(added, leading_to(path, links_around(recipe, {path: existing})))

    def commit(self, manifest: Manifest) -> Manifest:
        replacing = self.existing(manifest.id) is not None
        pass_commit_point()
        move_into_place(self.staging, self.path(manifest.id), replacing=replacing)
        return manifest


class DiskStore:
    """The `Store` of a local or shared file system. Its `latest` is a symbolic link."""

    needs_probe = False

    def put(self, place: str, content: bytes) -> None:
        path = Path(place)
        prefix = f".draft-{path.name}-"
        try:
            with draft_of(path, prefix=prefix) as draft:
                draft.write_bytes(content)
        except OSError as error:
            # A quicker run has removed the draft, and its own record is as good.
            if not (isinstance(error, FileNotFoundError) and path.exists()):
                raise InputError(f"Cannot write to {path.parent}: {error.strerror}.") from error
        # Any other draft is a killed run's, or a slower one's.
        for other in path.parent.glob(f"{glob.escape(prefix)}*"):
            with contextlib.suppress(OSError):  # Another user's, perhaps.
                other.unlink()

    def release_at(self, place: str) -> Manifest | None:
        try:
            return read_manifest(LocalFile(Path(place, MANIFEST)))
        except InputError:
            return None

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        found = {}
        for place in sorted(matching(output_pattern(output))):
            if not Path(place).is_symlink() and (manifest := self.release_at(place)):
                found[place] = manifest
            elif is_strict and "lost+found" not in Path(place).parts:
                _refuse_unreadable(place)
        return found

    def check_output(self, template: str) -> None:
        if ID_PLACEHOLDER not in template:
            if is_mount_point(template):
                raise InputError(
                    f"The output {template} is a mount point, and a release is renamed into "
                    f"place.\nChoose a folder inside it, such as {template.rstrip('/')}/{{id}}."
                )
            _existing_at(Path(template))
        check_disk(root_of(template), "output", needs_links=False)

    def probe(self, template: str) -> None:
        """Does nothing, since `check_output` has tried the disk out."""

    def recover(self, recipe: Publishing) -> None:
        """Puts back any release that a killed `overwrite` had moved aside."""
        for root in matching(output_pattern(str(root_of(recipe.output)))):
            restore_replaced(Path(root))

    @contextlib.contextmanager
    def open_destination(self, template: str, staging: str | None) -> Iterator[DiskDestination]:
        root = root_of(template)
        # Relative, because hosts may mount a shared disk at different paths.
        with workspace(root, os.path.relpath(template, root)) as folder:
            (folder / "release").mkdir()
            yield DiskDestination(template, folder / "release")

    def remove_release(self, recipe: Publishing, place: str, manifest: Manifest) -> str | None:
        path = Path(place)
        with holding(path) as scratch:
            if self.release_at(place) != manifest:
                return None
            # Looked for again under the lock, which a promotion takes too.
            if links := leading_to(path, _every_link(recipe, {path: manifest})):
                note = f"Kept `{path}`, because `{links[0]}` leads to it."
            elif added := added_by_a_person(path, manifest):
                note = f"Kept `{path}`, because `{added[0]}` was added to it."
            else:
                path.rename(scratch / "removed")  # In one step, so that half of it is never seen.
                links_note(path).unlink(missing_ok=True)
                scores = Path(ScoreFolder(path, manifest.id).folder)
                shutil.rmtree(scores, ignore_errors=True)
                with contextlib.suppress(OSError):  # It may hold other releases' scores.
                    scores.parent.rmdir()
                note = f"Removed the old release `{path}`."
        # With `{step}/{id}`, each release has a folder of its own above it.
        own_levels = len(path.parts) - len(fixed_root(recipe.output).parts) - 1
        with contextlib.suppress(OSError):
            for parent in path.parents[:own_levels]:
                parent.rmdir()
        return note

    def check_latest(self, link: str) -> None:
        check_link(Path(link))
        check_disk(Path(link).parent, "latest", needs_links=True)

    def open_latest(self, link: str) -> AbstractContextManager[Link]:
        return open_link(Path(link))

    def live_at(self, link: str) -> Manifest | None:
        return self.release_at(link)

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        return recorded_moves(Path(link)), self.release_at(link)

    def recorded_link(self, place: str, relative: str) -> str:
        readings = recorded_links(Path(place), relative)
        return str(next((link for link in readings if link.is_symlink()), readings[0]))

    def links_in(self, folder: str) -> list[str]:
        return [str(link) for link in links_in(Path(folder))]

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        paths = {Path(place): manifest for place, manifest in releases.items()}
        return [history_of(link) for link in _every_link(recipe, paths)]


STORE: Store = DiskStore()


def added_by_a_person(path: Path, manifest: Manifest) -> list[str]:
    """Lists the files and links in a release's folder that neither it nor a tool brought."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    inside = (
        os.path.relpath(Path(folder, name), path)
        for folder, folders, files in os.walk(path, onerror=refuse)
        for name in (*files, *(each for each in folders if Path(folder, each).is_symlink()))
    )
    return not_its_own(inside, manifest)


def _existing_at(path: Path) -> Manifest | None:
    """Returns the release at an output, or None if it is free. Raises if it holds anything else."""
    if not os.path.lexists(path):
        return None
    if path.is_dir() and not path.is_symlink():
        if not any(path.iterdir()):
            return None
        with contextlib.suppress(InputError):
            return read_manifest(LocalFile(path / MANIFEST))
    raise InputError(
        f"The output {path} exists and is not a release, so it is never replaced.\n"
        f"Choose another output, such as {path}/{{id}}, or remove it yourself."
    )


def _refuse_unreadable(place: str) -> None:
    """Raises if a folder may be a release that cannot be read. It may be built on one of ours."""
    try:
        os.close(open_descriptor(Path(place, MANIFEST)))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(
            f"`keep` removed nothing, since it cannot read {place}: {error.strerror}.\n"
            "Make that readable, or move it away."
        ) from error


def _every_link(recipe: Publishing, releases: Mapping[Path, Manifest]) -> set[Path]:
    """Finds the links around releases, and raises if the releases' own folder cannot be listed.

    A link beside its release has no note, so only that listing shows it.
    """
    folders = {path.parent for path in releases}
    return links_around(recipe, releases).union(*map(links_in, folders))
