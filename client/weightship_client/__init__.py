"""weightship's parts for a trainer's environment: the witness, the callbacks and `trigger`.

Everything beside this file is a link into `src/weightship`, which has the same names.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Error, InputError

if TYPE_CHECKING:
    from .client.trainer_callback import ReleaseCallback
    from .client.trigger import trigger
    from .client.witness.callback import WitnessCallback
    from .client.witness.recording import record_witness

__version__ = "0.4.0"
__all__ = ["Error", "InputError", "ReleaseCallback", "WitnessCallback", "record_witness", "trigger"]

# The module of each name that is imported on first use: `trigger` needs neither torch nor
# transformers.
_HOMES = {
    "ReleaseCallback": "trainer_callback",
    "WitnessCallback": "witness.callback",
    "record_witness": "witness.recording",
    "trigger": "trigger",
}


def __getattr__(name: str) -> Any:
    """Imports a public name from its module in `_HOMES`, when the name is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".client.{_HOMES[name]}", __name__), name)
