"""Arithmetic on one thread: how a library splits a sum between threads changes its last bits."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

_lock = threading.Lock()
_holders: set[object] = set()
_limits = contextlib.ExitStack()


@contextlib.contextmanager
def repeatable_arithmetic() -> Iterator[None]:
    """NumPy's warnings are off too: whoever meets a NaN or an overflow reports it by name."""
    with one_torch_thread(), _one_blas_thread(), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it stays until the last thread has left."""
    holder = object()
    with _lock:
        if not _holders:
            _limits.enter_context(threadpool_limits(1, "blas"))
        _holders.add(holder)
    try:
        yield
    finally:
        with _lock:
            _holders.remove(holder)
            if not _holders:
                _limits.close()
