"""`Staged`, the release while it is being built, which each task takes and returns."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, InputError, listed
from weightship.model.plan import Plan
from weightship.opaque import Opaque
from weightship.recipe.publishing import Publishing
from weightship.recipe.settings import Verify
from weightship.release.destinations.preflight import check_inputs
from weightship.release.destinations.store import Destination
from weightship.release.evidence import Evidence
from weightship.release.manifest import Check, FileRecord, InputRecord, Manifest
from weightship.release.stopwatch import Stopwatch
from weightship.storage.files import File
from weightship.storage.folders import LocalFolder
from weightship.storage.text import digest_of

if TYPE_CHECKING:
    import numpy as np

    from weightship.release.verify import ReadBack

ID_LENGTH = 16
_FOLDER_IS_GONE = "The staging folder is gone: it was published, or its `with` block has ended."


@dataclass(frozen=True)
class BehaviourResult:
    """What a behaviour check that passed has to record in the manifest.

    Attributes:
        witness: The witness that the release was compared with, if any.
        evidence: For `verify --server`. None if none were recorded.
    """

    checks: tuple[Check, ...]
    witness: File | None
    evidence: Evidence | None


@dataclass(frozen=True)
class CheckedWhileWriting:
    """A behaviour check that passed during save-serving, for verify-behaviour to take over.

    Attributes:
        verify: The settings that the check ran with.
        files: The files that it judged.
        seconds: From loading its models to its verdict.
        seconds_beside_writer: The part of that time in which the shards were being written.
    """

    result: BehaviourResult
    verify: Verify
    files: Mapping[str, FileRecord]
    seconds: float
    seconds_beside_writer: float

    def is_valid_for(self, verify: Verify, files: Mapping[str, FileRecord]) -> bool:
        """Tells whether this early behaviour check still holds, so that it need not run again.

        It does if `verify` equals the settings that it ran with, and each file that it checked is
        unchanged in `files`. Further files, such as exports, do not matter.
        """
        return verify == self.verify and self.files.items() <= files.items()


@dataclass
class SharedByExports:
    """What the exports of one saved model have in common. Hold the torch lock to fill it in.

    Attributes:
        held_out: The recipe's held-out chats or texts, if the model generates text.
        has_one_export: Whether it is known that no second export will ask for logits.
        probe: The token ids on which exports are compared with the model, once one has asked.
        text_length: How many of those, from the start, are real text.
        is_probe_held_out: Whether that text is a sample of `held_out`.
        logits: The saved model's logits for `probe`, once an export has asked for them. For a
            lone export, only as many as that has asked for.
    """

    held_out: Iterable[Any] = ()
    has_one_export: bool = False
    probe: list[int] = field(default_factory=list)
    text_length: int = 0
    is_probe_held_out: bool = False
    logits: "np.ndarray | None" = None


class RunningExports:
    """Counts the exports that are writing into one staging folder, each on a thread of its own.

    Ctrl-C reaches only the main thread. If the folder's lock were given up while an export went on,
    that export would write into the next run's folder, which has the same path.
    """

    def __init__(self) -> None:
        self._count, self._is_closed, self._changed = 0, False, threading.Condition()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Makes a pickled copy start afresh, with no running exports."""
        return type(self), ()  # A copy in another process has none of this one's threads.

    @contextlib.contextmanager
    def counting_one(self) -> Iterator[None]:
        """Counts the block as an export that is writing into the staging folder.

        Raises InputError if the folder has been closed to further exports.
        """
        with self._changed:
            if self._is_closed:
                raise InputError(_FOLDER_IS_GONE)
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Lets no further export start, and waits until the running ones have ended."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: self._count == 0)


class Staged(Opaque):
    """A release under construction: its staging folder, and what is known of it so far.

    It is immutable, so a task that adds to the release returns a copy. Of its fields and
    properties, only `folder` is public API.

    Attributes:
        destination: The opened output, which owns the staging folder.
        running_exports: The exports under way. Whoever made the folder waits for them to end.
        stopwatch: Times the run's steps. Every copy shares it.
        manifest: The manifest as far as it is filled in.
        inputs: The run's inputs. In a flow that has no recipe, None until the first task writes.
        plan: The plan that was saved, or None before save-serving.
        usage: The card's code for the call that users of the model's task make, if it has a task.
        changes: What the steps did. The manifest has the same as sentences.
        identity: One digest from each step that wrote files, covering its inputs and the settings
            that change bytes. The release's id is a digest of these.
        cache_key: The key under which the id is remembered, so that the recipe's next run can find
            the release up to date.
        shared_by_exports: Set by save-serving.
        read_backs: The files that were read back while they were written, by name.
        checked_while_writing: Set if save-serving also ran the behaviour check, and it passed.
        verified: The fingerprint of each file, as it was when verify-hashes passed.
    """

    recipe: Publishing
    destination: Destination
    manifest: Manifest
    running_exports: RunningExports
    stopwatch: Stopwatch
    inputs: Inputs | None = None
    plan: Plan | None = None
    usage: str = ""
    changes: tuple[Change, ...] = ()
    identity: tuple[str, ...] = ()
    cache_key: str | None = None
    shared_by_exports: SharedByExports | None = None
    read_backs: Mapping[str, "ReadBack"] = {}
    checked_while_writing: CheckedWhileWriting | None = None
    verified: Mapping[str, str] | None = None

    @property
    def folder(self) -> Path:
        """The staging folder, in which the tasks write the release's files."""
        return self.destination.staging

    @property
    def id(self) -> str:
        """The release's id so far, a digest of the inputs and settings that made its files.

        Each further step that writes files changes it.
        """
        return digest_of(self.identity)[:ID_LENGTH]

    def with_added(
        self,
        *,
        files: Mapping[str, FileRecord] | None = None,
        inputs: Iterable[InputRecord] = (),
        changes: Iterable[Change] = (),
        checks: Iterable[Check] = (),
        required_checks: Iterable[str] = (),
        identity: Iterable[str] = (),
    ) -> "Staged":
        """Returns a copy with these files, inputs, changes and checks added to those recorded.

        Args:
            required_checks: Names of optional checks, to record in the manifest as asked for.
            identity: Digests to add to those from which the release's id is made.
        """
        checks = tuple(checks)
        assert all(check.kind for check in checks), "reports find a check by its kind"
        known, changes = self.manifest, (*self.changes, *changes)
        return self.replace(
            identity=(*self.identity, *identity), changes=changes
        ).with_manifest_fields(
            files=dict(sorted({**known.files, **(files or {})}.items())),
            inputs=(*known.inputs, *inputs),
            changes=tuple(change.done for change in changes),
            checks=(*known.checks, *checks),
            assurances=(*known.assurances, *required_checks),
        )

    def with_manifest_fields(self, **fields: object) -> "Staged":
        """Returns a copy whose manifest has these values in these fields."""
        return self.replace(manifest=self.manifest.model_copy(update=fields))

    def with_inputs(self, inputs: Inputs) -> "Staged":
        """Returns a copy with `inputs` and their checkpoint recorded, unless it already has inputs.

        In that case it returns itself. Otherwise it raises InputError if `inputs` overlap the
        output, or have names that are not UTF-8.
        """
        if self.inputs:
            return self
        check_inputs(self.recipe, inputs)
        return self.replace(inputs=inputs).with_manifest_fields(origin=inputs.origin)

    def open_files(self) -> dict[str, File]:
        """Opens every staged file, by relative path. Raises InputError if the folder is gone."""
        if not self.folder.is_dir():
            raise InputError(_FOLDER_IS_GONE)
        return {name: found.open() for name, found in LocalFolder(self.folder).walk().items()}

    def require_verified(self, by: str) -> None:
        """Raises unless the verify-hashes task has passed, and no staged file has changed since.

        A file that was added or removed counts as a change.

        Args:
            by: The name of the task that requires this, for the message.
        """
        now = {name: file.fingerprint for name, file in self.open_files().items()}
        if self.verified is None:
            raise InputError(f"{by} takes what verify_hashes returned, after the last export.")
        if changed := sorted({name for name, _ in now.items() ^ self.verified.items()}):
            raise CheckFailed(
                f"These staged files were added, changed or removed after verify_hashes:"
                f"{listed(changed)}\nOnly weightship's tasks may write to the staging folder."
            )
