"""What every checkpoint format is given, and what it returns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from weightship.storage.files import File
from weightship.tensors.lazy import Tensor


@dataclass(frozen=True)
class Hints:
    """What the user said that helps to read a checkpoint.

    Attributes:
        state_key: Which set of weights to take, where a file holds several.
        known_names: Gives the tensor names of the base or of the other model, for formats
            that do not store names. Calling it may start a download.
    """

    state_key: str | None = None
    known_names: Callable[[], Collection[str]] = tuple


@dataclass(frozen=True)
class Weights:
    """The tensors of a checkpoint, under the names that it stores.

    Attributes:
        format: The format's name, for reports.
        files: Every file that was opened to read them.
        faults: Disagreements between an index and its shards. A release refuses them;
            `inspect` lists them.
        naming_faults: Those of the `faults` that only say that a tensor's name is unknown.
        state_key: The set of weights that was taken, where a file can hold several.
        companions: The config, tokenizer and the like, by the names that a loader knows, where
            a trainer keeps them elsewhere or in words of its own.
        left: The trainer's other files and folders, by path, each with the reason to leave it.
        is_partial: Only what was trained is there, and the rest is the base's.
    """

    format: str
    tensors: Mapping[str, Tensor]
    files: tuple[File, ...]
    faults: tuple[str, ...] = ()
    state_key: str | None = None
    companions: Mapping[str, File] = field(default_factory=dict)
    left: Mapping[str, str] = field(default_factory=dict)
    is_partial: bool = False
    naming_faults: tuple[str, ...] = ()
