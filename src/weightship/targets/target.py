"""Defines `Target`, a further output such as GGUF files, and what one is given and returns.

A run calls `describe` before it writes anything, `write` once the Hugging Face model is saved, and
then `check`.

Several targets may write and check at once, each on a thread. So a target does its heavy work in
a process of its own (`run_isolated`), and holds the torch lock (`torch_lock`) wherever it uses
torch or transformers in this process. The functions here take that lock themselves.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from weightship.changes import Change
from weightship.inference.decoding import Replies, decoder_logits
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.storage.files import File
from weightship.tensors.lazy import Tensor

if TYPE_CHECKING:
    import numpy as np

Command = list[str]


@dataclass(frozen=True)
class SavedModel:
    """The Hugging Face model in the staging folder, from which a target makes its files.

    Attributes:
        folder: Where its files are, for a converter that reads a folder.
        tensors: Its saved tensors, read lazily, for a target that streams them.
        planned: The same model as it was planned, which gives its config and tokenizer.
        name: The release's name.
    """

    folder: Path
    tensors: Mapping[str, Tensor]
    planned: Model
    name: str


@dataclass(frozen=True)
class Written:
    """What a target wrote, for the release's manifest.

    Attributes:
        files: Every file that is released, by its path in the target's folder.
        identity: A digest of the target's own inputs, and of its settings that change bytes. It
            becomes part of the release's id.
        inputs: The files that the target read beside the saved model.
        changes: What the target did, in words for the user.
        checks: The checks that can only be made while writing.
        temporary_files: The names of temporary files in the target's folder, which only its check
            needs. They are removed after the check.
    """

    files: Mapping[str, FileRecord]
    identity: str
    inputs: tuple[InputRecord, ...] = ()
    changes: tuple[Change, ...] = ()
    checks: tuple[Check, ...] = ()
    temporary_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reference:
    """The saved model, run in float32 and streamed from disk, with which an export is compared.

    Attributes:
        plan: Gives only the model's class, and an adapter's base. The rest is read from `folder`.
        folder: The staging folder, which holds the saved model.
    """

    plan: Plan
    folder: Path
    label: ClassVar[str] = "the saved model"

    @property
    def model(self) -> Model:
        """Reads the saved model back from its files, without an adapter that is unmerged."""
        return self.saved().model

    @torch_lock()
    def saved(self) -> Adapted:
        """Reads the model back from its files, with its adapter if it was released unmerged."""
        from weightship.checks.independent_reader import read_release

        return read_release(self.plan, self.folder)

    def probe_ids(self) -> tuple[list[int], int]:
        """Returns token ids on which to compare a text decoder, and how many are real text.

        The real text comes first. Added tokens and seeded random ids follow it.
        """
        from weightship.inference.chat import probe_ids

        model = self.model
        return probe_ids(model, tokenizer_of(model))

    @torch_lock()
    def logits_at(self, ids: Sequence[int]) -> "np.ndarray":
        """Runs a text decoder on the token ids, and returns a row of logits for each position."""
        return decoder_logits(self.saved(), [ids], range(len(ids)))[0]


class Target(Protocol):
    """An output that is derived from the saved model. Subclass it for the default methods.

    A run that is up to date imports every target and calls `inputs` and `required_checks`, so a
    target imports torch and other heavy libraries only in `describe`, `write` and `check`.

    Attributes:
        libraries: The packages whose versions the release records. A new version of one makes the
            release out of date.
    """

    libraries: ClassVar[tuple[str, ...]]

    @classmethod
    def from_settings(cls, settings: Any) -> Sequence["Target"]:
        """Returns the targets that this class's section of a recipe asks for: by default, one."""
        return [cls(settings)]  # type: ignore[call-arg]

    @classmethod
    def missing_runtimes(cls) -> Collection[str]:
        """Returns the runtimes that the target's checks may need and this machine lacks.

        The names are those that a check which could not run gives in its `Need`.
        """
        return ()

    @property
    def name(self) -> str:
        """The name of the target's folder in a release."""

    @property
    def title(self) -> str:
        """The name of the target's task run in the Prefect UI."""

    def inputs(self) -> Sequence[File]:
        """Opens the files, other than the model's, on which the export depends.

        Raises InputError if a library or a program that the target needs is not installed.
        """

    def required_checks(self) -> tuple[str, ...]:
        """Returns the names of the optional checks that the target's settings ask for.

        An existing release that lacks one of them is not up to date.
        """
        return ()

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns the changes that `write` will make, or raises InputError if it cannot.

        `plan` is None in a release that has no checkpoint. The caller holds the torch lock.
        """

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes the target's files into `folder`, and returns their records.

        `model` is None in a release that has no checkpoint.
        """

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Runs the written folder in the target's own runtime, and compares it with `reference`.

        The runtime gets a process of its own. A difference raises CheckFailed. A check that this
        machine cannot run is returned as "not run", and holds the release if it has a `Need`.
        """

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns the command lines that serve the `files` in `folder` as the model `name`."""
        return []


@runtime_checkable
class Served(Protocol):
    """A target whose files a chat server runs.

    Their replies are recorded in the release, so that `verify --server` can recognise them.
    """

    def replies(self, folder: Path, prompts: Sequence[list[int]], stops: list[int]) -> Replies:
        """Runs each file in `folder` on the prompts' token ids, and returns how it continues.

        A reply ends at any of the token ids in `stops`.
        """


@torch_lock()
def tokenizer_of(model: Model) -> Any:
    """Loads the model's tokenizer. Using it afterwards needs no lock."""
    from weightship.model.vocabulary.tokenizer import load_tokenizer

    return load_tokenizer(model)


@torch_lock()
def worker_threads() -> int:
    """Returns how many threads a worker process should use: as many as torch does here.

    It takes the torch lock, because another thread may have lowered the count for a moment.
    """
    import torch

    return torch.get_num_threads()
