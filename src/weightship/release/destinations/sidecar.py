"""Small records that lie beside releases or beside `latest`, on a disk or in a store."""

import contextlib
import glob
import uuid
from pathlib import Path

from weightship.errors import InputError
from weightship.references import is_url


def write_sidecar(place: str, content: bytes) -> None:
    """In one step. If a run beside this one is quicker, its record is as good."""
    if is_url(place):
        from weightship.storage.objects import find_object
        from weightship.storage.upload import put

        put(place, content, replacing=found.etag if (found := find_object(place)) else None)
        return
    folder, prefix = Path(place).parent, f".draft-{Path(place).name}-"
    draft = folder / f"{prefix}{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        with contextlib.suppress(FileNotFoundError):  # A quicker run has removed the draft.
            draft.replace(place)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    # Any other draft is a killed run's, or a slower one's.
    for other in folder.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):  # Another user's, perhaps.
            other.unlink()
