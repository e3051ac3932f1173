"""Tells whether this machine has what a check of an export needs."""

import psutil

from weightship.release.manifest import Need
from weightship.targets.registry import TARGETS, target_class


def is_met(need: Need) -> bool:
    """Tells whether a check that lacked this could run here and now. Imports nothing heavy."""
    if any(need.runtime in target_class(key).missing_runtimes() for key in TARGETS):
        return False
    return need.memory < psutil.virtual_memory().available
