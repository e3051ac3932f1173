"""Turns a training checkpoint into a verified serving release.

The names in `__all__`, here and in `weightship.tasks`, are the stable Python interface. Everything
else may change.

To read the source, start at `make_release` in flows/pipeline.py, which calls the steps of a release
in order. docs/architecture.md says what each package holds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightship.errors import CannotTell, CheckFailed, Error, Held, InputError

if TYPE_CHECKING:
    from weightship.client.trainer_callback import ReleaseCallback
    from weightship.client.trigger import trigger
    from weightship.client.witness.callback import WitnessCallback
    from weightship.client.witness.recording import record_witness
    from weightship.flows.api import promote, rollback, run, verify
    from weightship.inspection.dataframes import diff, stats
    from weightship.release.manifest import Release
    from weightship.tasks.publishing import push

__version__ = "0.4.0"
__all__ = [
    "CannotTell",
    "CheckFailed",
    "Error",
    "Held",
    "InputError",
    "Release",
    "ReleaseCallback",
    "WitnessCallback",
    "diff",
    "promote",
    "push",
    "record_witness",
    "rollback",
    "run",
    "stats",
    "trigger",
    "verify",
]

# The module of each name that is imported on first use: a trainer that only triggers a run should
# not pay for the engine.
_HOMES = {
    "Release": "release.manifest",
    "ReleaseCallback": "client.trainer_callback",
    "WitnessCallback": "client.witness.callback",
    "diff": "inspection.dataframes",
    "promote": "flows.api",
    "push": "tasks.publishing",
    "rollback": "flows.api",
    "record_witness": "client.witness.recording",
    "run": "flows.api",
    "stats": "inspection.dataframes",
    "trigger": "client.trigger",
    "verify": "flows.api",
}


def __getattr__(name: str) -> Any:
    """Imports and returns a public name of the package, such as `run`, when it is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module 'weightship' has no attribute {name!r}")
    return getattr(importlib.import_module(f"weightship.{_HOMES[name]}"), name)
