"""Defines `Kind`: the part of a GGUF export that depends on what the model is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from weightship.changes import Change
from weightship.model.model import Model
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.target import Reference


@dataclass(frozen=True)
class GgufFiles:
    """The written GGUF files, as a kind gets them to check.

    Attributes:
        llama_cpp: The installation that runs them.
        folder: The folder that holds them, and any Modelfile.
        paths: Their paths by file type. F16 comes first, and is there even if it is not released.
        settings: The recipe's `gguf` section, which lists the released types.
    """

    llama_cpp: LlamaCpp
    folder: Path
    paths: Mapping[str, Path]
    settings: Gguf


class OllamaCannotServe(Exception):
    """Ollama fails on a file that llama.cpp runs. The text says how, as a clause."""


class Kind(Protocol):
    """A module or object that says how the models of some tasks are converted, served and proven.

    Like a target, it imports heavy libraries only inside its functions.
    """

    @property
    def TASKS(self) -> tuple[str, ...]:
        """The names of the model tasks that the kind is for."""

    def describe(
        self, model: Model, settings: Gguf, ollama_fault: str | None = None
    ) -> tuple[Change, ...]:
        """Returns what users must know to serve the model, or raises InputError if they cannot.

        `ollama_fault` is the text of any OllamaCannotServe that `try_modelfile` has raised.
        """

    def metadata(self, model: Model, tokenizer: Any, name: str) -> Mapping[str, Any]:
        """Returns the GGUF entries that replace the converter's, for the release called `name`."""

    def converter_settings(self, model: Model) -> Mapping[str, Any]:
        """Returns the attributes to set on the converter's object, before it writes the model."""

    def check_dry_run(self, llama_cpp: LlamaCpp, path: Path, model: Model, tokenizer: Any) -> None:
        """Raises CheckFailed if a file without weights already shows that `check` would fail."""

    def modelfile(self, model: Model, tokenizer: Any, gguf_name: str) -> str | None:
        """Returns the Modelfile for the file `gguf_name`, or None if Ollama cannot serve it."""

    def try_modelfile(self, files: GgufFiles, modelfile: str, tokenizer: Any) -> Sequence[Check]:
        """Makes the checks that decide whether a Modelfile with this text is written.

        Raises OllamaCannotServe if it must not be.
        """

    def server_options(self, model: Model, tokenizer: Any) -> tuple[str, ...]:
        """Returns the options that llama-server needs for the model, beside its file and name."""

    def check(self, files: GgufFiles, reference: Reference) -> Sequence[Check]:
        """Checks the files against the saved model in their runtimes, or raises CheckFailed."""
