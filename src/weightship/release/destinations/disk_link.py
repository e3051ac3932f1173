"""The `latest` link on a disk, with the record of where it has pointed."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError
from weightship.release.destinations.links import note_link
from weightship.release.destinations.published import release_at
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import (
    History,
    Move,
    as_json,
    having_served,
    parse_history,
)
from weightship.release.writing import write_file
from weightship.storage.drafts import draft_of
from weightship.storage.files import LocalFile
from weightship.storage.text import json_file, read_json
from weightship.storage.workspace import sync, workspace


@dataclass(frozen=True)
class Link:
    """A `Latest` that this process has locked."""

    path: Path
    scratch: Path
    target: str | None
    current: Manifest | None
    history: History

    @property
    def is_foreign(self) -> bool:
        return self.target is not None and self.current is None

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Readers see the old release or the new one, never neither."""
        folder = Path(release).resolve()
        with holding(folder):
            found = release_at(folder)
            if found is None or found.id != move.id:
                raise InputError(f"{release} was removed or replaced just now.")
            note_link(folder, found, self.path)
            self._save(history)  # First, so that a rollback is remembered whenever it took effect.
            with draft_of(self.path, folder=self.scratch) as draft:
                # Relative, because hosts may mount a shared disk at different paths.
                draft.symlink_to(os.path.relpath(folder, self.path.parent.resolve()))
            self._save((*history, move))
        return True

    def _save(self, history: History) -> None:
        with draft_of(_record_of(self.path), folder=self.scratch) as draft:
            write_file(draft, json_file("history", as_json(history)))
        sync(self.path.parent)


@contextlib.contextmanager
def open_link(link: Path) -> Iterator[Link]:
    check_link(link)
    with workspace(link.parent, f"link {link.name}") as scratch:
        target = str(link.resolve()) if link.exists() else None
        yield Link(link, scratch, target, release_at(link), recorded_moves(link))


@contextlib.contextmanager
def holding(release: Path) -> Iterator[Path]:
    """Locks a release against being replaced, removed or linked to. Yields a scratch folder."""
    with workspace(release.parent, f"release {release.name}") as scratch:
        yield scratch


def history_of(link: Path) -> History:
    """Read without the lock. It ends with the current release."""
    return having_served(recorded_moves(link), release_at(link))


def check_link(link: Path) -> None:
    if os.path.lexists(link) and not link.is_symlink():
        raise InputError(
            f"latest names {link}, which is not a link, so it is never replaced.\n"
            "Choose another path, or move it away yourself."
        )
    recorded_moves(link)


def recorded_moves(link: Path) -> History:
    """Reads the history beside a link, which may lack the move to the current release."""
    record = _record_of(link)
    return parse_history(read_json(LocalFile(record)), str(record)) if record.exists() else ()


def _record_of(link: Path) -> Path:
    return link.with_name(f".{link.name}.history.json")
