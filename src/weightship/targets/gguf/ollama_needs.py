"""Says what a machine lacks to run Ollama, in a way that holds the release until a run has it."""

from pathlib import Path

from weightship.progress import format_size
from weightship.release.manifest import Check, Need, not_run
from weightship.resources import available_memory
from weightship.targets.gguf.installation import SET_UP_HINT

OLLAMA = "Ollama"
_MEMORY_PER_BYTE = 1.25  # Of a file. Ollama's own engine reads it whole.


def not_run_without_ollama(name: str) -> Check:
    """Returns the check `name` as "not run", for a machine on which Ollama is not installed."""
    return not_run(name, f"Ollama is not installed. {SET_UP_HINT}", Need(runtime=OLLAMA))


def not_run_without_memory(name: str, label: str, *paths: Path) -> Check | None:
    """Returns the check `name` as "not run" if Ollama cannot hold these files, and else None.

    `label` is what the check's detail calls them.
    """
    memory = int(_MEMORY_PER_BYTE * sum(path.stat().st_size for path in paths))
    if memory < available_memory():
        return None
    why = f"Ollama needs {format_size(memory)} of free memory to load {label}"
    return not_run(name, why, Need(memory=memory))
