"""Opens a checkpoint of any format, reading headers only."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.keys import has_lora, is_whole_peft_model, strip_wrappers, under_prefix
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.steps import step_of
from weightship.errors import InputError, listed
from weightship.storage.files import File
from weightship.storage.folders import Location
from weightship.storage.locate import locate
from weightship.storage.text import digest_of, read_json_object
from weightship.tensors.digests import range_digest
from weightship.tensors.lazy import Tensor, stored_parts

NO_WEIGHTS = Weights("none", {}, ())


@dataclass(frozen=True)
class Checkpoint:
    """Weights, and the files beside them that a loader reads, all held open.

    Attributes:
        card: Its README.md, which is read for the licence and not carried.
        arguments: The trainer's, where they may set what a config would, had it one.
        left: The files and folders that stay behind, by path, each with the reason.
        loose: Further weights in its folder, by path. Planning keeps those that go into
            the model, and leaves or refuses the others.
        reward_bias: For a reward model whose head has become `score.weight`: what is left of
            that head. Otherwise None.
    """

    origin: Origin
    weights: Weights
    files: Mapping[str, File]
    location: Location
    card: File | None = None
    arguments: tuple[File, ...] = ()
    left: Mapping[str, str] = field(default_factory=dict)
    loose: Mapping[str, "Checkpoint"] = field(default_factory=dict)
    reward_bias: tuple[Tensor, ...] | None = None

    @property
    def commit(self) -> str | None:
        return self.location.folder.commit

    @property
    def label(self) -> str:
        return self.origin.location

    @property
    def weight_files(self) -> tuple[File, ...]:
        extra = (file for found in self.loose.values() for file in found.weights.files)
        return (*self.weights.files, *extra)

    @property
    def is_adapter_alone(self) -> bool:
        """Whether it needs a base's weights."""
        if any(file.name.startswith("adapter_model") for file in self.weights.files):
            return True
        return has_lora(self.weights.tensors) and not is_whole_peft_model(self.weights.tensors)

    def json(self, name: str) -> dict[str, Any] | None:
        return read_json_object(self.files[name]) if name in self.files else None


def open_checkpoint(reference: str, hints: Hints = Hints()) -> Checkpoint:  # noqa: B008
    location = locate(reference)
    return build_checkpoint(location, read_weights(location, hints))


def build_checkpoint(location: Location, weights: Weights) -> Checkpoint:
    name = location.label.rpartition("/")[2]
    if location.file is not None:
        name = name.rpartition(".")[0] or name
    origin = Origin(
        location=location.label,
        name=name,
        # Digits in a Hub id are a size or a version.
        step=None if location.folder.commit else step_of(name),
        written_at=max((file.written_at for file in weights.files), default=0.0),
        state_key=weights.state_key,
    )
    return Checkpoint(
        origin, weights, {**open_auxiliary_files(location.folder), **weights.companions}, location
    )


def tensors_digest(checkpoint: Checkpoint) -> str:
    """Reads every tensor, and returns a digest that any copy of the checkpoint shares."""
    parts = stored_parts(*checkpoint.weights.tensors.values())
    return digest_of(sorted(range_digest(p.file, p.offset, p.nbytes).hex() for p in parts))


def open_with_state_key(reference: str, hints: Hints) -> Checkpoint:
    """`hints.state_key` names an entry of the file, a prefix of the tensors' names, or both."""
    key = hints.state_key
    try:
        checkpoint = open_checkpoint(reference, hints)
    except InputError:
        if key is not None:
            entry = replace(hints, state_key=key.rpartition(".")[0] or None)
            with contextlib.suppress(InputError):
                return _select_prefix(open_checkpoint(reference, entry), key)
        raise
    return (
        checkpoint
        if key in (None, checkpoint.weights.state_key)
        else _select_prefix(checkpoint, str(key))
    )


def open_with_base_names(reference: str, state_key: str | None, base: str | None) -> Checkpoint:
    """Under the names that it stores. `base` lends its own to a format that stores none."""
    names = functools.cache(lambda: open_checkpoint(base).weights.tensors if base else ())
    return open_with_state_key(reference, Hints(state_key, names))


def without_wrapper_prefixes(checkpoint: Checkpoint) -> Checkpoint:
    return _with_tensors(checkpoint, strip_wrappers(checkpoint.weights.tensors, checkpoint.label))


def _select_prefix(checkpoint: Checkpoint, key: str) -> Checkpoint:
    tensors = without_wrapper_prefixes(checkpoint).weights.tensors
    chosen = under_prefix(f"{key}.".removeprefix(f"{checkpoint.weights.state_key}."), tensors)
    if not chosen:
        starts = sorted({name.partition(".")[0] for name in tensors})
        raise InputError(
            f"{checkpoint.label} has no weights under state_key {key!r}. "
            f"Its names start with:{listed(starts)}"
        )
    return replace(
        _with_tensors(checkpoint, chosen), origin=replace(checkpoint.origin, state_key=key)
    )


def _with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Checkpoint:
    return replace(checkpoint, weights=replace(checkpoint.weights, tensors=tensors))
