"""Defines `File`, through which every input is read: held open, and read by offset.

The files on a disk and in memory are here. Those in object stores and on the Hub are in `objects`
and `hub`.
"""

import contextlib
import ctypes
import hashlib
import io
import os
import resource
import stat
import struct
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weightship.errors import InputError

CHUNK_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_limit_lock = threading.Lock()  # Guards the change of the limit on open files.

_AT_EMPTY_PATH = 0x1000
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI164x")  # Picks stx_mask and stx_btime out of `struct statx`.

_statx = getattr(ctypes.CDLL(None), "statx", None)


class File(ABC):
    """Bytes that can be read at any offset, from any thread. Files can be pickled.

    Attributes:
        label: The path or URL, for messages.
        size: The length in bytes.
        fingerprint: Text that changes whenever the content may have.
        written_at: The time of the last write, in seconds since the epoch.
        created_at: When the file was created. None if that is unknown, or if `written_at` was set
            explicitly, as `cp -p` does.
        is_local: Whether it lies on this machine, so that many small reads cost little.
    """

    label: str
    size: int
    fingerprint: str
    written_at: float
    created_at: float | None = None
    is_local = False

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer with the bytes from `offset` on. A short read raises an error."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raises InputError if the file was rewritten since it was opened, but not if deleted."""

    def uncache(self, start: int, stop: int) -> None:  # noqa: B027
        """Asks the system to drop a byte range from the page cache; does nothing by default."""

    @property
    def name(self) -> str:
        """The last part of the file's path or URL."""
        return self.label.rpartition("/")[2]

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Returns `size` bytes from `offset` on, or fewer at the end. None reads the rest."""
        left = max(self.size - offset, 0)
        buffer = bytearray(left if size is None else min(size, left))
        if buffer:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """Yields a byte range of the file, by default all, in chunks of at most `CHUNK_BYTES`.

        The chunks share one buffer, so use each before taking the next.
        """
        stop = self.size if stop is None else stop
        buffer = memoryview(bytearray(min(CHUNK_BYTES, stop - start)))
        for offset in range(start, stop, CHUNK_BYTES):
            chunk = buffer[: stop - offset]
            self.read_into(offset, chunk)
            yield chunk

    def sha256(self) -> str:
        """Reads the whole file, and returns its SHA-256 in hex."""
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def stream(self) -> io.BufferedReader:
        """Returns a seekable stream with a position of its own, for libraries that want one."""
        return _BoundedReader(self)


class LocalFile(File):
    """A file on disk, held open so that a trainer may delete it in the middle of a run.

    Unpickling opens the path again, and raises InputError if the file there is another version.

    Attributes:
        version: Text that changes when the file is written to, but not when it is renamed.
    """

    is_local = True

    def __init__(self, path: Path) -> None:
        """Opens the file at `path`. Raises InputError unless it is a readable, regular file."""
        self.label = str(path)
        try:
            self._descriptor = open_descriptor(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file.")
        self.size = status.st_size
        self.written_at = status.st_mtime
        born = birth_time(self._descriptor)
        self.created_at = born if born and born <= status.st_mtime <= status.st_ctime else None
        self.version = _version(status)
        self.fingerprint = f"{self.version}:{status.st_ctime_ns}"
        # Doubles Linux's read-ahead, which is otherwise used up before a tile is computed.
        self._advise("POSIX_FADV_SEQUENTIAL", 0, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from `offset` on. Raises InputError if the file fails or ends early."""
        while buffer.nbytes:
            try:
                count = os.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise InputError(f"Cannot read {self.label}: {error.strerror}.") from error
            if count == 0:
                self.check_unchanged()
                raise InputError(f"{self.label} is truncated: it ends at byte {self.size}.")
            offset += count
            buffer = buffer[count:]

    def check_unchanged(self) -> None:
        """Raises InputError if the open file was written to, or another file now has its path."""
        versions = {_version(os.fstat(self._descriptor))}
        with contextlib.suppress(OSError):  # Deleted; the descriptor still reads the same bytes.
            versions.add(_version(Path(self.label).stat()))
        if versions != {self.version}:
            raise _rewritten_error(self.label)

    def uncache(self, start: int, stop: int) -> None:
        """Asks the kernel to drop a byte range from the page cache, except for unwritten pages."""
        self._advise("POSIX_FADV_DONTNEED", start, stop)

    def _advise(self, advice: str, start: int, stop: int) -> None:
        """Gives `posix_fadvise` the named advice for a byte range, if the system supports that."""
        if stop > start and hasattr(os, advice):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, start, stop - start, getattr(os, advice))

    def __eq__(self, other: object) -> bool:
        """Tells whether both were opened by one path, on a file that was untouched in between."""
        if not isinstance(other, LocalFile):
            return NotImplemented
        return (self.label, self.fingerprint) == (other.label, other.fingerprint)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __getstate__(self) -> tuple[str, str]:
        """Returns what is pickled: the file's path, and its inode, size and mtime as one text."""
        return self.label, self.version

    def __setstate__(self, state: tuple[str, str]) -> None:
        """Reopens an unpickled file by its path. Raises InputError if it is gone or rewritten."""
        label, version = state
        LocalFile.__init__(self, Path(label))
        if self.version != version:
            raise _rewritten_error(label)


class MemoryFile(File):
    """A small file that a step made, such as a patched config.json."""

    def __init__(self, label: str, content: bytes) -> None:
        self.label = label
        self.size = len(content)
        self.written_at = 0.0
        self.fingerprint = hashlib.sha256(content).hexdigest()
        self._content = content

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Copies the content from `offset` on into the buffer."""
        buffer[:] = memoryview(self._content)[offset : offset + buffer.nbytes]

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Returns `size` bytes of the content from `offset` on, or all the rest, by slicing it."""
        return self._content[offset : offset + (self.size if size is None else size)]

    def sha256(self) -> str:
        """Returns the content's SHA-256 in hex, which was computed when the file was made."""
        return self.fingerprint

    def check_unchanged(self) -> None:
        """Does nothing, since the content cannot be rewritten."""


def open_descriptor(path: Path) -> int:
    """Opens a file for reading, and returns its descriptor.

    If half of the process's limit on open files is used, the limit is raised, and stays so. A
    checkpoint may have a file for each tensor, and the usual soft limit is 1,024.
    """
    # O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with _limit_lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptor > soft // 2 > 0:
            # Not straight to the hard limit, which may be infinite or more than the system grants.
            wanted = 4 * soft if hard == resource.RLIM_INFINITY else min(4 * soft, hard)
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return descriptor


def birth_time(descriptor: int) -> float | None:
    """Returns when an open file was created, in seconds since the epoch.

    `os.stat` does not report that time on Linux, so this calls `statx`. Returns None if the time is
    not available, as on a file system that does not keep it.
    """
    if _statx is None:
        return getattr(os.fstat(descriptor), "st_birthtime", None)
    status = ctypes.create_string_buffer(_STATX.size)
    if _statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, status) != 0:
        return None
    mask, seconds, nanoseconds = _STATX.unpack(status.raw)
    return seconds + nanoseconds * 1e-9 if mask & _STATX_BTIME else None


def refuse_lfs_pointer(file: File) -> None:
    """Raises InputError if the file is the placeholder that a clone without Git LFS leaves."""
    if file.size < 1024 and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise InputError(
            f"{file.label} is a Git LFS pointer, not the file itself.\n"
            "Run `git lfs pull` in that repository."
        )


def _version(status: os.stat_result) -> str:
    """Returns text that changes when a file is written to or replaced: inode, size and mtime."""
    # Not ctime: unlinking a file changes it.
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _rewritten_error(label: str) -> InputError:
    """Returns the error for a file that was written to or replaced while the run had it open."""
    return InputError(
        f"{label} was rewritten during the run.\nRun again once its writer has finished."
    )


class _BoundedReader(io.BufferedReader):
    """A buffered stream over a `File` that never asks for more bytes than the file has.

    `io.BufferedReader` allocates all that it is asked for, and a damaged file may claim any length.
    """

    def __init__(self, file: File) -> None:
        super().__init__(_RawStream(file))
        self._size = file.size

    def read(self, size: int | None = -1) -> bytes:
        """Reads up to `size` bytes, after capping that number at the file's size."""
        return super().read(None if size is None else min(size, self._size))


class _RawStream(io.RawIOBase):
    """Adapts a `File` to Python's raw stream interface, by keeping a position in it."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        """Returns True, since every `File` can be read."""
        return True

    def seekable(self) -> bool:
        """Returns True, since a `File` can be read at any offset."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Moves the position, counted from the start, the present position or the end."""
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Reads into the buffer from the position on, and returns the number of bytes read."""
        view = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        if view.nbytes:
            self._file.read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
