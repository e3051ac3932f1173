"""What a further output of a release, such as a Core ML bundle, has to provide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol, runtime_checkable

from weightship.changes import Change
from weightship.inference.decoding import Replies
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.storage.files import File
from weightship.tensors.lazy import Tensor

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class SavedModel:
    """The staged Hugging Face model: its folder for converters, its tensors for streaming.

    Attributes:
        planned: The same model, for its config and tokenizer.
        name: The release's.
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
        checks: Those that can only be made while writing.
        scaffolding: Further files, which only its check needs. They are removed after that.
    """

    files: Mapping[str, FileRecord]
    identity: str
    inputs: tuple[InputRecord, ...] = ()
    changes: tuple[Change, ...] = ()
    checks: tuple[Check, ...] = ()
    scaffolding: tuple[str, ...] = ()


class Reference(Protocol):
    """A model that an output must answer like."""

    @property
    def label(self) -> str:
        """Such as "the saved model"."""

    @property
    def model(self) -> Model:
        """For its config and tokenizer."""

    def logits(self, sequences: Sequence[Sequence[int]], places: Sequence[int]) -> "np.ndarray":
        """A text decoder's, by sequence, place and token."""


class Target(Protocol):
    """An output that is derived from the saved model. It is made from its section of the recipe.

    Attributes:
        libraries: Their versions are recorded, and a new one makes the release out of date.
    """

    libraries: ClassVar[tuple[str, ...]]

    @property
    def name(self) -> str:
        """Its folder in a release."""

    @property
    def title(self) -> str:
        """Its task's name in the Prefect UI."""

    def inputs(self) -> Sequence[File]:
        """Opens the files that its settings name. Imports nothing heavy."""

    def required_checks(self) -> tuple[str, ...]:
        """Names the optional checks that its settings ask for. Imports nothing heavy."""

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Says what it will write, and refuses bad input or a missing extra. Writes nothing."""

    def write(self, model: SavedModel | None, folder: Path) -> Written: ...

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Loads the folder in the target's own runtime, in a process of its own.

        Raises CheckFailed on a difference. Without the runtime, the result is "not run".
        """


@runtime_checkable
class Served(Protocol):
    """A target whose files a chat server runs. `verify --server` then knows how they answer."""

    def replies(self, folder: Path, prompts: Sequence[list[int]], stops: list[int]) -> Replies: ...
