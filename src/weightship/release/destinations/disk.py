"""The store for paths on a local or shared disk.

File locks keep runs apart, and a release comes or goes by one rename. `latest` is a symbolic link,
which `disk_links` handles.
"""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import psutil

from weightship.errors import InputError
from weightship.interrupts import pass_commit_point
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.disk_links import (
    LockedLink,
    check_link,
    history_of,
    links_around,
    links_in,
    links_leading_to,
    links_note_path,
    lock_release,
    open_link,
    read_history,
    recorded_links,
)
from weightship.release.destinations.lookup import files_added_to_release
from weightship.release.destinations.store import Dependents, Store
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import (
    ID_PLACEHOLDER,
    folder_above_id,
    folder_above_placeholders,
    output_pattern,
)
from weightship.release.promotion.history import History
from weightship.release.scores import ScoreFolder
from weightship.storage.disk_writes import draft_of
from weightship.storage.files import LocalFile, open_descriptor
from weightship.storage.paths import glob_paths
from weightship.storage.release_files import MANIFEST
from weightship.storage.workspace import move_into_place, restore_replaced, workspace

_PROBE = ".weightship-probe-"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EIO)


@dataclass(frozen=True)
class DiskDestination:
    """A `Destination` on a disk, which this run has locked.

    Attributes:
        template: The output with all but `{id}` filled in.
        staging: The staging folder. It lies beside the output, so that one rename publishes it.
    """

    template: str
    staging: Path

    def path(self, release_id: str) -> Path:
        """Returns the release's folder: the path template with `{id}` replaced by `release_id`."""
        return Path(self.template.replace(ID_PLACEHOLDER, release_id))

    def existing(self, release_id: str) -> Manifest | None:
        """Returns the manifest in the folder where `release_id` would be published, or None.

        None means that the folder is missing or empty. Raises InputError if anything but a release
        is there.
        """
        return _existing_at(self.path(release_id))

    def lock_existing(self, release_id: str) -> AbstractContextManager[object]:
        """Returns a context that locks the folder where `release_id` would be published.

        Meanwhile no other run can replace that folder, remove it or point a link at it. If the
        folder does not exist, nothing is locked.
        """
        path = self.path(release_id)
        return lock_release(path) if path.exists() else contextlib.nullcontext()

    def dependents(self, release_id: str, existing: Manifest, recipe: Publishing) -> Dependents:
        """Returns the symlinks to the `existing` release, and the files a person added to it."""
        path = self.path(release_id)
        added = _added_by_a_person(path, existing)
        return Dependents(added, links_leading_to(path, links_around(recipe, {path: existing})))

    def commit(self, manifest: Manifest) -> Manifest:
        """Publishes the staging folder by renaming it to the output, and returns `manifest`.

        Any release that is at the output is replaced.
        """
        replacing = self.existing(manifest.id) is not None
        pass_commit_point()
        move_into_place(self.staging, self.path(manifest.id), replacing=replacing)
        return manifest


class DiskStore:
    """The `Store` of a local or shared file system. Its `latest` is a symbolic link."""

    needs_probe = False

    def put(self, location: str, content: bytes) -> None:
        """Writes a small file atomically, by renaming a temporary file to `location`.

        It then deletes the temporary files that killed or slower runs have left for that location.
        """
        path = Path(location)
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

    def release_at(self, location: str) -> Manifest | None:
        """Returns the manifest in a folder, or None if it is missing or cannot be read."""
        try:
            return read_manifest(LocalFile(Path(location, MANIFEST)))
        except InputError:
            return None

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Returns the readable manifests of the releases that match a recipe's `output`, by folder.

        Placeholders such as `{id}` match anything, and symlinks such as `latest` are skipped. With
        `is_strict`, it raises InputError if a folder's manifest may exist but cannot be opened.
        """
        found = {}
        for location in sorted(glob_paths(output_pattern(output))):
            if not Path(location).is_symlink() and (manifest := self.release_at(location)):
                found[location] = manifest
            elif is_strict and "lost+found" not in Path(location).parts:
                _refuse_unreadable(location)
        return found

    def check_output(self, template: str) -> None:
        """Raises InputError if no release can be published at the output path `template`.

        Examples are a mount point, a folder that holds something other than a release, and a disk
        that is read-only or has no file locks.
        """
        if ID_PLACEHOLDER not in template:
            if _is_mount_point(template):
                raise InputError(
                    f"The output {template} is a mount point, and a release is renamed into "
                    f"place.\nChoose a folder inside it, such as {template.rstrip('/')}/{{id}}."
                )
            _existing_at(Path(template))
        check_disk(folder_above_id(template), "output", needs_links=False)

    def probe(self, template: str) -> None:
        """Does nothing: a disk needs no test write here, since `check_output` has made one."""

    def recover(self, recipe: Publishing) -> None:
        """Restores any release that a run had moved aside to overwrite it, before being killed."""
        for root in glob_paths(output_pattern(str(folder_above_id(recipe.output)))):
            restore_replaced(Path(root))

    @contextlib.contextmanager
    def open_destination(self, template: str, staging: str | None) -> Iterator[DiskDestination]:
        """Locks the output path `template`, and yields a destination with an empty staging folder.

        The folder lies beside the output, so the `staging` argument is ignored.
        """
        root = folder_above_id(template)
        # Relative, because hosts may mount a shared disk at different paths.
        with workspace(root, os.path.relpath(template, root)) as folder:
            (folder / "release").mkdir()
            yield DiskDestination(template, folder / "release")

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Deletes a release and its gate scores, unless it is linked to or a person added a file.

        Parent folders that the output's placeholders made go too, if empty. Returns a sentence for
        the user that says whether it was removed or kept, or None if another run has removed or
        replaced the release meanwhile.
        """
        path = Path(location)
        with lock_release(path) as scratch:
            if self.release_at(location) != manifest:
                return None
            # Looked for again under the lock, which a promotion takes too.
            if links := links_leading_to(path, _every_link_around(recipe, {path: manifest})):
                note = f"Kept `{path}`, because `{links[0]}` leads to it."
            elif added := _added_by_a_person(path, manifest):
                note = f"Kept `{path}`, because `{added[0]}` was added to it."
            else:
                path.rename(scratch / "removed")  # In one step, so that half of it is never seen.
                links_note_path(path).unlink(missing_ok=True)
                scores = Path(ScoreFolder(path, manifest.id).folder)
                shutil.rmtree(scores, ignore_errors=True)
                with contextlib.suppress(OSError):  # It may hold other releases' scores.
                    scores.parent.rmdir()
                note = f"Removed the old release `{path}`."
        # With `{step}/{id}`, each release has a folder of its own above it.
        own_levels = len(path.parts) - len(folder_above_placeholders(recipe.output).parts) - 1
        with contextlib.suppress(OSError):
            for parent in path.parents[:own_levels]:
                parent.rmdir()
        return note

    def check_latest(self, link: str) -> None:
        """Raises InputError if the path `link` cannot be used as a `latest` symlink.

        That is so if something other than a symlink is there, if its history file is damaged, or if
        its disk is read-only or lacks file locks or symlinks.
        """
        check_link(Path(link))
        check_disk(Path(link).parent, "latest", needs_links=True)

    def open_latest(self, link: str) -> AbstractContextManager[LockedLink]:
        """Returns a context that locks a `latest` symlink for repointing, waiting if need be."""
        return open_link(Path(link))

    def live_at(self, link: str) -> Manifest | None:
        """Returns the manifest of the release that `link` leads to, or None. It takes no lock."""
        return self.release_at(link)

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        """Returns the recorded targets of a `latest` symlink, and its release's manifest or None.

        The targets come oldest first. The present one may be unrecorded, as when the link was set
        with `ln`. No lock is taken.
        """
        return read_history(Path(link)), self.release_at(link)

    def recorded_link(self, location: str, relative: str) -> str:
        """Returns the path of a release's `latest`, which its manifest stores as `relative`.

        `relative` is joined to the release's folder, `location`. The folder's real path is used
        instead if only that gives an existing symlink.
        """
        readings = recorded_links(Path(location), relative)
        return str(next((link for link in readings if link.is_symlink()), readings[0]))

    def links_in(self, folder: str) -> list[str]:
        """Lists the symlinks directly in a folder. Raises InputError if it may not be listed."""
        return [str(link) for link in links_in(Path(folder))]

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Returns the past and present targets of each symlink that may lead to `releases`.

        The symlinks are the recipe's `latest`, the links that weightship has set to the releases,
        and any symlink in the folders nearby.
        """
        paths = {Path(location): manifest for location, manifest in releases.items()}
        return [history_of(link) for link in _every_link_around(recipe, paths)]


STORE: Store = DiskStore()


def check_disk(folder: Path, key: str, *, needs_links: bool) -> None:
    """Raises InputError if a folder is read-only, or its disk lacks file locks or needed symlinks.

    It tries them out in the nearest folder that exists, and leaves nothing there.

    Args:
        key: The recipe's key that names the folder, for the message.
    """
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    lacking = ""
    try:
        with tempfile.TemporaryFile(prefix=_PROBE, dir=nearest) as file:
            lacking = "file locks"
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if needs_links:
            lacking = "links"
            (nearest / f"{_PROBE}{uuid.uuid4().hex}").symlink_to("nothing")
    except FileNotFoundError:
        if os.path.lexists(nearest) and not nearest.exists():
            raise InputError(f"Cannot write to {folder}: {nearest} is a broken link.") from None
        # Otherwise a run that failed has just removed the folders that it made.
    except OSError as error:
        if lacking and error.errno in _UNSUPPORTED:
            raise InputError(
                f"The disk that holds {nearest} has no {lacking}, which {key} needs.\n"
                "Choose another disk. For a mounted bucket, name its s3:// URL."
            ) from error
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    finally:
        _remove_probes(nearest)


def _remove_probes(folder: Path) -> None:
    """Deletes the `.weightship-probe-*` files in `folder`, with which any run tests a disk.

    That cannot disturb a concurrent run, which only has to succeed in creating its own.
    """
    with contextlib.suppress(OSError):
        for probe in folder.glob(f"{_PROBE}*"):
            with contextlib.suppress(OSError):  # Another user's, perhaps.
                probe.unlink()


def _is_mount_point(path: str) -> bool:
    """Tells whether a disk is mounted at the path. `os.path.ismount` misses Docker's binds."""
    mounts = (partition.mountpoint for partition in psutil.disk_partitions(all=True))
    return os.path.ismount(path) or os.path.realpath(path) in mounts


def _added_by_a_person(path: Path, manifest: Manifest) -> list[str]:
    """Lists the files and symlinks in the release folder `path` that a person may have added.

    Those are the ones that are not part of the release, and are not clutter such as `.DS_Store`.
    """

    def refuse(error: OSError) -> None:
        """Raises InputError for a folder that `os.walk` cannot list."""
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    inside = (
        os.path.relpath(Path(folder, name), path)
        for folder, folders, files in os.walk(path, onerror=refuse)
        for name in (*files, *(each for each in folders if Path(folder, each).is_symlink()))
    )
    return files_added_to_release(inside, manifest)


def _existing_at(path: Path) -> Manifest | None:
    """Returns the manifest of the release at `path`, or None for a missing or empty folder.

    Raises InputError if anything else is there.
    """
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


def _refuse_unreadable(location: str) -> None:
    """Raises InputError if opening release.json in `location` fails, other than by its absence.

    No old release may then be deleted, since it may be the base model of the unreadable one.
    """
    try:
        os.close(open_descriptor(Path(location, MANIFEST)))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(
            f"`keep` removed nothing, since it cannot read {location}: {error.strerror}.\n"
            "Make that readable, or move it away."
        ) from error


def _every_link_around(recipe: Publishing, releases: Mapping[Path, Manifest]) -> set[Path]:
    """Returns the symlinks that may lead to `releases`, making sure to miss none beside them.

    It raises InputError if a release's parent folder cannot be listed. A link that lies beside its
    release is recorded nowhere, so only that listing shows it.
    """
    folders = {path.parent for path in releases}
    return links_around(recipe, releases).union(*map(links_in, folders))
