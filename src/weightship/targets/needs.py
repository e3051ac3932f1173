"""Whether this machine has what a check of an export needs."""

import sys

import psutil

from weightship.release.manifest import Need
from weightship.targets.gguf.installation import find_ollama


def is_met(need: Need) -> bool:
    """Tells whether a check that lacked this could run here and now. Imports nothing heavy."""
    if need.runtime == "Ollama" and find_ollama() is None:
        return False
    if need.runtime == "Core ML" and sys.platform != "darwin":
        return False
    return need.memory < psutil.virtual_memory().available
