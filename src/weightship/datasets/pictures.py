"""Decodes a picture within a limit on its size, and reads a folder of pictures as a dataset."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from weightship.datasets.opening import HELD_OUT_SPLITS
from weightship.errors import InputError
from weightship.storage.files import File, MemoryFile, refuse_lfs_pointer
from weightship.storage.folders import Folder

MAX_PIXELS = 80_000_000

# Pillow knows more, but opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_SUFFIXES = tuple(".jpg .jpeg .png .webp .avif .gif .bmp .tif .tiff .ppm .pgm".split())
_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def check_picture(file: File) -> None:
    """Raises InputError unless a file's header is that of a picture of at most `MAX_PIXELS`."""
    with _opened(file):
        pass


def decode_picture(file: File) -> Any:
    """Returns a file as a PIL image, or raises InputError if it is damaged or too large."""
    with _opened(file) as picture:
        picture.load()
    file.check_unchanged()
    return picture


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Yields a picture of which only the header is read, and words Pillow's errors in the block."""
    from PIL import Image

    refuse_lfs_pointer(file)
    too_large = InputError(f"{file.label} has more than {MAX_PIXELS:,} pixels.\nScale it down.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            picture = Image.open(file.stream(), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        yield picture
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(
            f"{file.label} is damaged, or is no picture.\nUse one of {', '.join(_FORMATS)}."
        ) from error


def open_picture_folder(folder: Folder) -> File | None:
    """Opens a folder in the `imagefolder` layout of the `datasets` library, as a table of records.

    The table is the folder's metadata file. Without one, each picture in a subfolder is a record,
    whose `label` is that subfolder's name. Beside a `train` folder, the held-out split's folder is
    read in this way. Returns None if there is no table and no such picture.
    """
    splits = [name for name in (*HELD_OUT_SPLITS, "val", "valid") if name in folder.folders]
    if splits and "train" in folder.folders:
        folder = folder.subfolder(splits[0])
    if name := next((name for name in _TABLES if name in folder.files), None):
        return folder.open(name)
    records = [
        {"file_name": f"{label}/{name}", "label": label}
        for label in sorted(folder.folders)
        if not label.startswith(".")
        for name in sorted(folder.subfolder(label).files)
        if name.lower().endswith(_SUFFIXES) and not name.startswith(".")
    ]
    return MemoryFile(f"{folder.label}/*", json.dumps(records).encode()) if records else None
