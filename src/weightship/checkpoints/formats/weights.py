"""What every checkpoint format is given, and what it returns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from weightship.storage.files import File
from weightship.tensors.lazy import Tensor


@dataclass(frozen=True)
class Hints:
    """What the user said that helps to read a checkpoint.

    Attributes:
        state_key: The dotted key of the set of weights to take, where a file holds several.
        known_names: Returns the tensor names of the base, or of the other model in a comparison,
            for formats that do not store names. Calling it may start a download.
    """

    state_key: str | None = None
    known_names: Callable[[], Collection[str]] = tuple


@dataclass(frozen=True)
class Weights:
    """The lazy tensors of a checkpoint, under the names that it stores, and how they were found.

    Attributes:
        format: The format's name, for reports.
        files: Every file that was opened to read the tensors.
        faults: Disagreements between an index and its shards. A release refuses them; `inspect`
            lists them.
        state_key: The key of the set of weights that was taken, where a file can hold several. None
            for the top level.
        auxiliary_files: The config, the tokenizer and the like, where a trainer keeps them
            elsewhere or in a form of its own, by the names that a loader knows.
        ignored: The trainer's files and folders that a release ignores: the reason, by path.
        is_partial: Whether only the trained tensors are there, so that the rest are the base's.
        naming_faults: Those of the `faults` that only say that a tensor's name is unknown.
    """

    format: str
    tensors: Mapping[str, Tensor]
    files: tuple[File, ...]
    faults: tuple[str, ...] = ()
    state_key: str | None = None
    auxiliary_files: Mapping[str, File] = field(default_factory=dict)
    ignored: Mapping[str, str] = field(default_factory=dict)
    is_partial: bool = False
    naming_faults: tuple[str, ...] = ()
