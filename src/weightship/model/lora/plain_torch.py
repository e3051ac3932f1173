"""Keeps PEFT from fetching or compiling kernels, which weightship's layers never run.

PEFT imports bitsandbytes, if that is installed, whenever it wraps a layer. On some processors the
import asks the Hub for a kernel, and then runs that foreign code or logs a failure. BOFT compiles a
CUDA kernel where it can, and then uses it for layers on the CPU too.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_BITSANDBYTES = "bitsandbytes"


@contextlib.contextmanager
def in_plain_torch() -> Iterator[None]:
    """Makes PEFT wrap layers, within the block, as if only torch's own operations existed."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available
    from peft.tuners.boft import layer as boft

    def forget() -> None:
        """Clears PEFT's cached answers, since a training in this process may need bitsandbytes."""
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    modules: dict[str, Any] = sys.modules
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, boft, "get_fbd_cuda", boft.get_fbd_cuda)
        boft.get_fbd_cuda = lambda: None
        if _BITSANDBYTES not in modules:
            modules[_BITSANDBYTES] = None  # Python's own mark for a module that cannot be imported.
            stack.callback(forget)
            stack.callback(modules.pop, _BITSANDBYTES)
            forget()
        yield
