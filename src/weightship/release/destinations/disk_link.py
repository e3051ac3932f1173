"""The `latest` link on a disk, with the record of where it has pointed."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError
from weightship.release.destinations.links import note_link
from weightship.release.destinations.published import holding, release_at
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import (
    History,
    Move,
    as_json,
    having_served,
    parse_history,
)
from weightship.release.writing import write_file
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

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Readers see the old release or the new one, never neither."""
        folder = Path(release).resolve()
        with holding(folder):
            found = release_at(folder)
            if found is None or found.id != move.id:
                raise InputError(f"{release} was removed or replaced just now.")
            note_link(folder, found, self.path)
            self._save(history)  # First, so that a rollback is remembered whenever it took effect.
            draft = self.scratch / "link"
            # Relative, because hosts may mount a shared disk at different paths.
            draft.symlink_to(os.path.relpath(folder, self.path.parent.resolve()))
            draft.replace(self.path)
            self._save((*history, move))
        return True

    def _save(self, history: History) -> None:
        draft = self.scratch / "history"
        write_file(draft, json_file(draft.name, as_json(history)))
        draft.replace(_record_of(self.path))
        sync(self.path.parent)


@contextlib.contextmanager
def open_link(link: Path) -> Iterator[Link]:
    check_link(link)
    with workspace(link.parent, f"link {link.name}") as scratch:
        target = str(link.resolve()) if link.exists() else None
        yield Link(link, scratch, target, release_at(link), _recorded(link))


def history_of(link: Path) -> History:
    """Read without the lock. It ends with the current release."""
    return having_served(_recorded(link), release_at(link))


def check_link(link: Path) -> None:
    if os.path.lexists(link) and not link.is_symlink():
        raise InputError(
            f"latest names {link}, which is not a link, so it is never replaced.\n"
            "Choose another path, or move it away yourself."
        )
    _recorded(link)


def _recorded(link: Path) -> History:
    record = _record_of(link)
    return parse_history(read_json(LocalFile(record)), str(record)) if record.exists() else ()


def _record_of(link: Path) -> Path:
    return link.with_name(f".{link.name}.history.json")
