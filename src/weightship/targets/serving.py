"""Tells the user how to serve a release's exports."""

import os
import shlex
from collections.abc import Iterator, Sequence

from weightship.release.manifest import Release
from weightship.storage.places import local_path
from weightship.targets.target import Target


def serving_notes(release: Release, targets: Sequence[Target], latest: str | None) -> Iterator[str]:
    """Yields a note for each command line that serves one of the release's targets.

    The paths go through `latest` if that leads to this release. For a release in a store, they
    start at a downloaded copy.
    """
    folder, manifest, where = str(release.path), release.manifest, ""
    if local_path(folder) is None:
        folder, where = ".", " from a copy"
    elif latest and os.path.realpath(latest) == os.path.realpath(folder):
        folder = latest
    for target in targets:
        prefix = f"{target.name}/"
        files = [name.removeprefix(prefix) for name in manifest.files if name.startswith(prefix)]
        for command in target.serve_commands(f"{folder}/{target.name}", manifest.name, files):
            yield f"To serve it{where}: `{shlex.join(command)}`"
