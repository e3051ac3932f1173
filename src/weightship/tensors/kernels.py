"""The loops of _kernels.c, or None in an installation that had no C compiler.

They change the speed alone: each caller gets the same bits from NumPy without them.
"""

import importlib
from types import ModuleType

try:
    compiled: ModuleType | None = importlib.import_module(f"{__package__}._kernels")
except ImportError:
    compiled = None
