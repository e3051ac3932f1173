"""A release while it is being built."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from weightship.release.manifest import Check, FileRecord, InputRecord, Manifest
from weightship.storage.files import File

if TYPE_CHECKING:
    from weightship.release.scan import ReadBack

ID_LENGTH = 16


@dataclass(frozen=True)
class Staged:
    """The staging folder, and what is known of it so far.

    Attributes:
        identity: One digest from each step that wrote files, covering its inputs and the
            settings that change bytes. The release's id is a digest of these.
        read_backs: Of the files that were read back while they were written.
    """

    folder: Path
    manifest: Manifest
    identity: tuple[str, ...] = ()
    read_backs: Mapping[str, "ReadBack"] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return digest_of(self.identity)[:ID_LENGTH]

    def adding(
        self,
        *,
        files: Mapping[str, FileRecord] | None = None,
        inputs: Iterable[InputRecord] = (),
        changes: Iterable[str] = (),
        checks: Iterable[Check] = (),
        identity: Iterable[str] = (),
    ) -> "Staged":
        known = self.manifest
        return replace(self, identity=(*self.identity, *identity)).recording(
            files=dict(sorted({**known.files, **(files or {})}.items())),
            inputs=(*known.inputs, *inputs),
            changes=(*known.changes, *changes),
            checks=(*known.checks, *checks),
        )

    def recording(self, **fields: object) -> "Staged":
        """Sets fields of the manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))


def digest_of(value: object) -> str:
    """SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_file(path: Path, content: File) -> FileRecord:
    """Copies a file into staging, hashed while written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as target:
        for chunk in content.chunks():
            digest.update(chunk)
            target.write(chunk)
        target.flush()
        os.fsync(target.fileno())
    content.check_unchanged()
    return FileRecord(size=content.size, sha256=digest.hexdigest())
