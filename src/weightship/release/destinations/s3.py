"""The store for s3:// URLs. S3 has no rename and no lock.

The release is built and checked on a disk. A run then claims the prefix with an object beside it
that holds the release's records, uploads the files, reads them back, and writes release.json
last. A run that finds a claim for the same files goes on with that claim's records. So a run
that resumes and a run that races write the very bytes of the first, and none replaces an object.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from weightship.checkpoints.files.known_names import CARD
from weightship.errors import CheckFailed, InputError, listed
from weightship.interrupts import pass_commit_point
from weightship.progress import Progress
from weightship.recipe.publishing import Publishing
from weightship.release.destinations import s3_removal
from weightship.release.destinations.object_store import (
    ObjectDestination,
    ObjectStore,
    local_staging,
)
from weightship.release.destinations.s3_claims import (
    claim_of,
    claim_text,
    records_in,
    renew,
    root_in_store,
    sweep,
)
from weightship.release.destinations.s3_pointer import S3Pointer
from weightship.release.destinations.store import Store
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.promotion.history import History
from weightship.storage.files import File, LocalFile
from weightship.storage.objects import StoreFile, StoreFolder, find_object
from weightship.storage.parallel import map_in_threads
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE
from weightship.storage.store import Outdated
from weightship.storage.upload import (
    check_conditional_writes,
    new_writer,
    put,
    put_as,
    upload,
    writer_of,
)

_FILES_READ_AT_ONCE = 3


@dataclass(frozen=True)
class S3Destination(ObjectDestination):
    """A `Destination` in S3, where a claim beside the output keeps runs apart.

    Attributes:
        writer: Marks the release.json that this run writes. A publish that is tried again,
            after the store's replies were lost, knows by it that the release is its own.
    """

    writer: str = field(default_factory=new_writer)

    def existing(self, release_id: str) -> Manifest | None:
        """None as well for the release that this run wrote, which `commit` then returns."""
        url = self.path(release_id)
        if StoreFolder(url).is_empty and not find_object(url):
            return None
        # In this order, because a run that finishes writes the one and then removes the other.
        is_claimed = find_object(claim_of(url)) is not None
        if record := find_object(f"{url}/{MANIFEST}"):
            if writer_of(record.label) == self.writer:
                return None
            with contextlib.suppress(InputError):
                return read_manifest(record)
        elif is_claimed:
            return None
        raise InputError(
            f"The output {url} exists and is not a release, so it is never replaced.\n"
            "Choose another output, or remove it yourself."
        )

    def commit(self, manifest: Manifest) -> Manifest | None:
        """Returns the manifest that was written; None if another run finished first."""
        url = self.path(manifest.id)
        records = self._claim(url)
        if records is None:
            is_ours = writer_of(f"{url}/{MANIFEST}") == self.writer
            return read_manifest(StoreFile(f"{url}/{MANIFEST}")) if is_ours else None
        claimed = read_manifest(records[MANIFEST])
        is_same = claimed.id == manifest.id and all(
            claimed.files.get(name) == manifest.files.get(name)
            for name in {*claimed.files, *manifest.files} - set(records)
        )
        if not is_same or not set(manifest.assurances) <= set(claimed.assurances):
            raise InputError(
                f"The output {url} holds the unfinished upload of a release ({claimed.id}) with "
                "other files, fewer checks or another signature.\nLet that run finish, choose "
                f"another output, or remove that prefix and {claim_of(url)}."
            )
        record = records.pop(MANIFEST)
        files = {name: LocalFile(self.staging / name) for name in manifest.files} | records
        progress = Progress("Uploading", sum(file.size for file in files.values()))
        for name, file in files.items():
            upload(f"{url}/{name}", file, progress)
        digests = {name: file.sha256 for name, file in manifest.files.items()}
        _read_back(url, digests | {name: file.sha256() for name, file in records.items()})
        pass_commit_point()
        return claimed if put_as(self.writer, f"{url}/{MANIFEST}", record.read()) else None

    def _claim(self, url: str) -> dict[str, File] | None:
        """The records to upload: this run's, or those of the run that came first.

        None if the release is there already, or the claim has just gone.
        """
        ours: dict[str, File] = {
            name: LocalFile(self.staging / name)
            # The card too, which tells of the checks and the checkpoint's name.
            for name in (CARD, CHECKSUMS, SIGNATURE, MANIFEST)
            if (self.staging / name).exists()
        }
        records = ours if put(claim_of(url), claim_text(ours)) else _adopt(url)
        return None if find_object(f"{url}/{MANIFEST}") else records


class S3Store(ObjectStore):
    """The `Store` of S3, and of every server that honours its conditional writes."""

    needs_probe = True
    pointer = S3Pointer

    def put(self, place: str, content: bytes) -> None:
        put(place, content, replacing=found.etag if (found := find_object(place)) else None)

    def probe(self, template: str) -> None:
        """Tries conditional writes on a scratch object beside the output."""
        # A listing first: a write to a missing bucket makes some stores create it, and others fail.
        if MANIFEST in StoreFolder(template).files:
            return  # It took this one, and nothing will be written over it.
        # Named as a claim, it needs no other permission, and is swept if this run is killed.
        check_conditional_writes(claim_of(f"{root_in_store(template)}/probe-{new_writer()}"))

    def recover(self, recipe: Publishing) -> None:
        if recipe.keep:
            s3_removal.finish_removals(recipe.output)

    @contextlib.contextmanager
    def open_destination(self, template: str, staging: str | None) -> Iterator[S3Destination]:
        with local_staging(template, staging) as folder:
            yield S3Destination(template, folder)
        sweep(template)

    def remove_release(self, recipe: Publishing, place: str, manifest: Manifest) -> str | None:
        return s3_removal.remove_release(place)

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        return [S3Pointer.read(link).history for link in s3_removal.pointers_around(releases)]


STORE: Store = S3Store()


def _adopt(url: str) -> dict[str, File] | None:
    with contextlib.suppress(Outdated):
        if claim := find_object(claim_of(url)):
            records = records_in(claim)
            if set(records) - {CARD, SIGNATURE} != {MANIFEST, CHECKSUMS}:
                raise InputError(f"{claim.label} is damaged.\nRemove it, and {url}.")
            renew(claim)
            return records
    return None


def _read_back(url: str, digests: Mapping[str, str]) -> None:
    found = {name: at.open() for name, at in StoreFolder(url).walk().items() if name != MANIFEST}
    progress = Progress("Reading the upload back", sum(file.size for file in found.values()))

    def is_right(name: str) -> bool:
        if name not in found or name not in digests:
            return False
        digest = found[name].sha256()
        progress(found[name].size)
        return digest == digests[name]

    names = sorted({*found, *digests})
    verdicts = map_in_threads(is_right, names, _FILES_READ_AT_ONCE)
    if wrong := [name for name, verdict in zip(names, verdicts, strict=True) if not verdict]:
        raise CheckFailed(
            f"{url} was not marked as a release, because these objects are not what was "
            f"uploaded:{listed(wrong)}\nRemove them, and run again."
        )
