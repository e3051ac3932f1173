"""Writing back spares an fsync where it can, and hides no failure."""

import ctypes
import errno
import os
import sys
from unittest.mock import Mock

import pytest

from weightship.storage.disk_writes import write_back

SYSTEM_CALL = "weightship.storage.disk_writes._sync_file_range"


@pytest.fixture
def descriptor(tmp_path):
    with (tmp_path / "file").open("wb", buffering=0) as file:
        file.write(bytes(10_000))
        yield file.fileno()


@pytest.fixture
def fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock())
    return os.fsync


def failing_with(code):
    def call(*_):
        ctypes.set_errno(code)
        return -1

    return call


def test_linux_needs_no_fsync(descriptor, fsync):
    write_back(descriptor)
    assert fsync.called == (sys.platform != "linux")


def test_the_systems_own_error_comes_through():
    with pytest.raises(OSError, match="Bad file descriptor"):
        write_back(2**30)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EDQUOT])
def test_a_failed_write_is_raised(descriptor, monkeypatch, code):
    monkeypatch.setattr(SYSTEM_CALL, failing_with(code))
    with pytest.raises(OSError, match=os.strerror(code)):
        write_back(descriptor)


@pytest.mark.parametrize(
    "call",
    [None, failing_with(errno.ENOSYS), failing_with(errno.EPERM)],
    ids=["another system", "another kernel", "a sandbox"],
)
def test_fsync_stands_in_where_the_call_is_missing(descriptor, fsync, monkeypatch, call):
    monkeypatch.setattr(SYSTEM_CALL, call)
    write_back(descriptor)
    fsync.assert_called_once_with(descriptor)
