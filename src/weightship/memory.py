"""The process's own memory."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


def return_freed_memory() -> None:
    """glibc keeps what a large tokenizer has freed, some 80 MB, until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Spares the collector from walking, again and again, what large libraries define."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
