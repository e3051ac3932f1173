"""`Checkpoint`, one model's weights and auxiliary files, and the functions that open one.

Opening works for every format, and reads only headers. Where a checkpoint holds several sets of
weights, such as a model and its EMA, a `state_key` selects one.
"""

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
    """A model's weights and the auxiliary files that a loader reads, all held open.

    `take_inventory` fills `card`, `arguments`, `ignored` and `extra_weights`, which start empty.

    Attributes:
        origin: Where the checkpoint lies, and its position in its training.
        weights: The lazy tensors, and the files that hold them.
        files: The auxiliary files (configs, tokenizer, licences, custom code), by relative path.
        location: The folder, or the file in a folder, that was opened.
        card: The README.md, which is read for the licence and not copied into the release.
        arguments: The trainer's argument files that may set config keys. Only a checkpoint with no
            config.json of its own has any.
        ignored: The files and folders that stay out of the release: the reason, by path.
        extra_weights: Other weights found in the folder, by path. Planning keeps those that go into
            the model, and ignores or refuses the rest.
        reward_bias: For a reward model whose value head has become `score.weight`: the head's bias,
            or an empty tuple if it has none. None for any other model.
    """

    origin: Origin
    weights: Weights
    files: Mapping[str, File]
    location: Location
    card: File | None = None
    arguments: tuple[File, ...] = ()
    ignored: Mapping[str, str] = field(default_factory=dict)
    extra_weights: Mapping[str, "Checkpoint"] = field(default_factory=dict)
    reward_bias: tuple[Tensor, ...] | None = None

    @property
    def commit(self) -> str | None:
        """The Hub commit that the checkpoint is read from, or None if it is not on the Hub."""
        return self.location.folder.commit

    @property
    def label(self) -> str:
        """The path, URL or Hub id by which messages name the checkpoint."""
        return self.origin.location

    @property
    def weight_files(self) -> tuple[File, ...]:
        """The files that hold the model's weights, then those of other weights found beside it."""
        extra = (file for found in self.extra_weights.values() for file in found.weights.files)
        return (*self.weights.files, *extra)

    @property
    def is_adapter_alone(self) -> bool:
        """Whether the checkpoint holds only an adapter, and so needs a base model's weights."""
        if any(file.name.startswith("adapter_model") for file in self.weights.files):
            return True
        return has_lora(self.weights.tensors) and not is_whole_peft_model(self.weights.tensors)

    def json(self, name: str) -> dict[str, Any] | None:
        """Parses the checkpoint's file `name`, such as config.json, or returns None if absent."""
        return read_json_object(self.files[name]) if name in self.files else None


def open_checkpoint(reference: str, hints: Hints = Hints()) -> Checkpoint:  # noqa: B008
    """Opens the checkpoint at a path, URL or Hub id. Raises InputError if no model is there."""
    location = locate(reference)
    return build_checkpoint(location, read_weights(location, hints))


def build_checkpoint(location: Location, weights: Weights) -> Checkpoint:
    """Builds a `Checkpoint` from opened weights, and opens the configs and tokenizer beside them.

    Its `origin` gets the training step that the location's name shows, and the time of the newest
    weight file. The trainer's log is not read: `training.run.read_training` does that.
    """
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
        origin,
        weights,
        {**open_auxiliary_files(location.folder), **weights.auxiliary_files},
        location,
    )


def tensors_digest(checkpoint: Checkpoint) -> str:
    """Reads a checkpoint's tensors from their files, and returns one digest of their bytes.

    Their names and order do not count, and any copy of the checkpoint has the same digest.
    """
    parts = stored_parts(*checkpoint.weights.tensors.values())
    return digest_of(sorted(range_digest(p.file, p.offset, p.nbytes).hex() for p in parts))


def open_with_state_key(reference: str, hints: Hints) -> Checkpoint:
    """Opens a checkpoint, and keeps only the tensors that `hints.state_key` selects.

    The key names an entry of the saved file, a prefix of the tensors' names, or an entry followed
    by a prefix, as in `state_dict.ema`. With no key, this is the same as `open_checkpoint`.
    """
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
    """Opens the checkpoint at `reference`, naming its tensors after `base` if it stores no names.

    `base` is the base model, and is opened only for HCT files, the one format without names.
    `state_key` chooses one state dict, or a prefix of the tensor names, where the checkpoint holds
    several models. Wrapper prefixes such as `module.` are kept, unless `state_key` selects a
    prefix.
    """
    names = functools.cache(lambda: open_checkpoint(base).weights.tensors if base else ())
    return open_with_state_key(reference, Hints(state_key, names))


def without_wrapper_names(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint without what torch's wrappers add to names, such as DDP's `module.`.

    It also drops `AveragedModel`'s counter, `n_averaged`. Raises InputError if two tensors would
    then have one name.
    """
    return _with_tensors(checkpoint, strip_wrappers(checkpoint.weights.tensors, checkpoint.label))


def _select_prefix(checkpoint: Checkpoint, key: str) -> Checkpoint:
    """Keeps only the checkpoint's tensors under the prefix `key`, and removes it from their names.

    If the checkpoint was read from a file's `state_dict` entry, the keys `state_dict.ema` and `ema`
    both select `ema.*`. The result's origin records `key`. Raises InputError, listing the prefixes
    that exist, if no tensor matches.
    """
    tensors = without_wrapper_names(checkpoint).weights.tensors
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
    """Returns a copy of the checkpoint that holds these tensors in place of its own."""
    return replace(checkpoint, weights=replace(checkpoint.weights, tensors=tensors))
