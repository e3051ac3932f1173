"""The store for s3:// URLs.

S3 has no rename and no lock, so conditional writes keep runs apart. `s3_upload` has the protocol
for publishing a release, and `s3_promotion` that for moving `latest` and removing releases.
"""

import contextlib
from collections.abc import Iterator, Mapping

from weightship.recipe.publishing import Publishing
from weightship.release.destinations import s3_promotion
from weightship.release.destinations.object_store import ObjectStore, local_staging
from weightship.release.destinations.s3_promotion import S3Pointer
from weightship.release.destinations.s3_upload import (
    S3Destination,
    claim_url,
    prefix_above_id,
    sweep_uploads,
)
from weightship.release.destinations.store import Store
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import History
from weightship.storage.objects import ObjectFolder, find_object
from weightship.storage.release_files import MANIFEST
from weightship.storage.upload import check_conditional_writes, new_writer_id, put


class S3Store(ObjectStore):
    """The `Store` of S3, and of every server that honours its conditional writes."""

    needs_probe = True
    pointer = S3Pointer

    def put(self, location: str, content: bytes) -> None:
        """Creates or replaces a small object. If two runs write it at once, either may win."""
        put(location, content, replacing=found.etag if (found := find_object(location)) else None)

    def probe(self, template: str) -> None:
        """Tests conditional writes on a scratch object, and raises InputError unless they work.

        The test is skipped if the output URL `template` already holds a release.
        """
        # A listing first: a write to a missing bucket makes some stores create it, and others fail.
        if MANIFEST in ObjectFolder(template).files:
            return  # The store has taken this release already, and nothing will replace it.
        # Named as a claim, it needs no other permission, and is swept if this run is killed.
        check_conditional_writes(claim_url(f"{prefix_above_id(template)}/probe-{new_writer_id()}"))

    def recover(self, recipe: Publishing) -> None:
        """Finishes deleting the releases that killed runs half deleted, if `recipe.keep` is set."""
        if recipe.keep:
            s3_promotion.finish_removals(recipe.output)

    @contextlib.contextmanager
    def open_destination(self, template: str, staging: str | None) -> Iterator[S3Destination]:
        """Yields a destination that builds a release in a local folder, to upload to `template`.

        `staging` is where that folder is made. If the block ends normally, the leftovers of
        finished and dead uploads are then removed from the bucket.
        """
        with local_staging(template, staging) as folder:
            yield S3Destination(template, folder)
        sweep_uploads(template)

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Deletes a release and its gate scores, unless it is linked to or a person added a file.

        Returns a sentence for the user that says whether it was removed or kept, or None if another
        run has removed it meanwhile.
        """
        return s3_promotion.remove_release(location)

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Returns the recorded targets of each `latest` beside `releases`, or ever set to one."""
        return [S3Pointer.read(link).history for link in s3_promotion.pointers_around(releases)]


STORE: Store = S3Store()
