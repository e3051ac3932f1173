"""What a target provides, and what it is given. A target is a further output, such as GGUF files.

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
    """The staged Hugging Face model: its folder for converters, its tensors for streaming.

    Attributes:
        planned: The same model, for its config and tokenizer.
        name: The release's name.
    """

    folder: Path
    tensors: Mapping[str, Tensor]
    planned: Model
    name: str


@dataclass(frozen=True)
class Written:
    """What a target wrote.

    Attributes:
        files: Every file, by its path in the target's folder.
        identity: A digest of the target's own inputs, and of its settings that change bytes.
        checks: The checks that can only be made while writing.
        scaffolding: Further files, which only its check needs. They are removed after that.
    """

    files: Mapping[str, FileRecord]
    identity: str
    inputs: tuple[InputRecord, ...] = ()
    changes: tuple[Change, ...] = ()
    checks: tuple[Check, ...] = ()
    scaffolding: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reference:
    """The saved model, which an export must answer like. It runs in float32, streamed from disk.

    Attributes:
        plan: Gives only the model's class, and an adapter's base. The rest is read from `folder`.
    """

    plan: Plan
    folder: Path
    label: ClassVar[str] = "the saved model"

    @property
    def model(self) -> Model:
        return self.saved().model

    @torch_lock()
    def saved(self) -> Adapted:
        """Reads the model back from its files, with its adapter if it was released unmerged."""
        from weightship.checks.reference_files import read_back

        return read_back(self.plan, self.folder)

    def probe_ids(self) -> tuple[list[int], int]:
        """Returns the ids on which to compare a text decoder, and how many are real text."""
        from weightship.inference.probe_text import probe_ids

        model = self.model
        return probe_ids(model, tokenizer_of(model))

    @torch_lock()
    def logits(self, sequences: Sequence[Sequence[int]], places: Sequence[int]) -> "np.ndarray":
        """Returns a text decoder's logits, by sequence, position and token."""
        return decoder_logits(self.saved(), sequences, places)

    def logits_at(self, ids: Sequence[int]) -> "np.ndarray":
        """Returns a text decoder's logits at each of these ids."""
        return self.logits([ids], range(len(ids)))[0]


class Target(Protocol):
    """An output that is derived from the saved model. Subclass it for the default methods.

    A run that is up to date imports every target and calls `inputs` and `required_checks`, so a
    target imports torch and other heavy libraries only in `describe`, `write` and `check`.

    Attributes:
        libraries: Their versions are recorded, and a new one makes the release out of date.
    """

    libraries: ClassVar[tuple[str, ...]]

    @classmethod
    def from_settings(cls, settings: Any) -> Sequence["Target"]:
        """Returns the targets that this class's section of a recipe asks for: by default, one."""
        return [cls(settings)]  # type: ignore[call-arg]

    @classmethod
    def missing_runtimes(cls) -> Collection[str]:
        """Names the runtimes that this machine lacks, of those that its checks give in a `Need`."""
        return ()

    @property
    def name(self) -> str:
        """The name of its folder in a release."""

    @property
    def title(self) -> str:
        """The name of its task run in the Prefect UI."""

    def inputs(self) -> Sequence[File]:
        """Opens the files that its settings name, and refuses a missing extra."""

    def required_checks(self) -> tuple[str, ...]:
        """Names the optional checks that its settings ask for."""
        return ()

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Says what it will write, and refuses bad input. The caller holds the torch lock."""

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes its files into `folder`. `model` is None in a release that has no checkpoint."""

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Runs the folder in the target's own runtime, in a process of its own.

        Raises CheckFailed on a difference. A check that this machine cannot run is "not run", and
        holds the release if it has a `Need`.
        """

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns the command lines that serve its `files` in `folder`, as the model `name`."""
        return []


@runtime_checkable
class Served(Protocol):
    """A target whose files a chat server runs. `verify --server` then knows how they answer."""

    def replies(self, folder: Path, prompts: Sequence[list[int]], stops: list[int]) -> Replies: ...


@torch_lock()
def tokenizer_of(model: Model) -> Any:
    """Loads the model's tokenizer. Using it afterwards needs no lock."""
    from weightship.model.vocabulary.tokenizer import load_tokenizer

    return load_tokenizer(model)


@torch_lock()
def worker_threads() -> int:
    """Returns torch's thread count, for a worker. Without the lock it may be lowered just then."""
    import torch

    return torch.get_num_threads()
