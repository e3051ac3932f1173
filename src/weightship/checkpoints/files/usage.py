"""Settles which inventoried files a release uses, and says so in its record and in the report.

The inventory goes by names and headers. `drop_duplicate_weights` then compares values, to find
extra weights that only repeat the model's own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from weightship.changes import Change, action
from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import (
    COPY,
    IGNORED_BY_RECIPE,
    UNREAD,
    is_named_like_weights,
)
from weightship.checkpoints.files.inventory import NOT_LOADED, extra_weights_error
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CARD
from weightship.checkpoints.inputs import Inputs
from weightship.storage.files import File
from weightship.tensors.compare import differing_samples, same_samples
from weightship.tensors.lazy import Tensor

_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "position_ids", "inv_freq", "mask")

_NAMES_SHOWN = 40


def drop_duplicate_weights(inputs: Inputs) -> Inputs:
    """Returns `inputs` with the weight files that only repeat a model's own marked as ignored.

    An example is a pytorch_model.bin beside model.safetensors; sampled values decide. Raises
    InputError if the base's folder has any other further weights, since nothing could put them into
    the model.
    """
    checkpoint, base = (
        found and _drop_duplicates_of(found) for found in (inputs.checkpoint, inputs.base)
    )
    if base and base.extra_weights:
        raise extra_weights_error(base, dict.fromkeys(base.extra_weights, NOT_LOADED))
    adapters = tuple(map(_drop_duplicates_of, inputs.adapters))
    return inputs.replace(checkpoint=checkpoint, base=base, adapters=adapters)


def describe_file_usage(inputs: Inputs, released: Mapping[str, File]) -> Iterator[Change]:
    """Yields report entries that say which files the release took from each input, and left.

    The files left come with reasons, and each list is cut after 40 names. The entries are published
    in the release, so they name no unrecognised file, whose name may be private.

    Args:
        released: The release's configs, tokenizer files and the like. An input's file that is not
            among them is reported as replaced.
    """
    labels = {file.label for file in released.values()}
    for role, found in inputs.by_role().items():
        carried = [n for n, f in found.files.items() if f.label in labels or n == ADAPTER_CONFIG]
        weights = [file.name for file in found.weights.files]
        if taken := [*weights, *found.extra_weights, *carried]:
            yield action("Took", "take", f"from the {role}: {_format_paths(taken)}.", "input files")
        ignored = defaultdict(list)
        for path, why in found.ignored.items():
            if not _may_be_private(path, why):
                ignored[why].append(path)
        offered = dict.fromkeys([*found.files, *([CARD] if found.card else [])])
        if replaced := [name for name in offered if name not in carried]:
            ignored["replaced"] = replaced
        if ignored:
            reasons = "; ".join(f"{_format_paths(paths)} ({why})" for why, paths in ignored.items())
            yield action("Left", "leave", f"in the {role}: {reasons}.", "input files")


def describe_unread_files(inputs: Inputs) -> Iterator[str]:
    """Yields a note for each input that has ignored files whose names may be private, listing them.

    Those are files that no loader reads, and files other than weights that `files.ignore` names. At
    most 40 are named. The notes go into the run's report and not into the release, since a file's
    name can give away as much as its content.
    """
    for role, found in inputs.by_role().items():
        if paths := [path for path, why in found.ignored.items() if _may_be_private(path, why)]:
            yield f"Left in the {role}, as no loader reads them: {_format_paths(paths)}."


def _drop_duplicates_of(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the files that only repeat its main weights marked as ignored.

    They move from `extra_weights`, the other weights found in its folder, to `ignored`.
    """
    own = _by_plain_name(checkpoint) if checkpoint.extra_weights else {}
    copies = {
        p: COPY
        for p, found in checkpoint.extra_weights.items()
        if _is_duplicate(_by_plain_name(found), own)
    }
    extra = {path: found for path, found in checkpoint.extra_weights.items() if path not in copies}
    return replace(checkpoint, extra_weights=extra, ignored={**checkpoint.ignored, **copies})


def _is_duplicate(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    """Tells whether `tensors` repeat some or all of a model's `own`, judged by sampled values.

    A name that `own` lacks must be a known buffer, or hold the same values as a shared tensor: a
    `.bin` stores buffers, and tied tensors twice, where safetensors leave both out.
    """
    shared = [tensors[name] for name in tensors if name in own]
    return (
        bool(shared)
        and not any(differing_samples(tensors, own))
        and all(
            name in own
            or name.endswith(_BUFFERS)
            or any(same_samples(tensor, twin) for twin in shared)
            for name, tensor in tensors.items()
        )
    )


def _by_plain_name(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors, renamed without parts such as `module.` and `base_layer.`.

    That removes what DDP, FSDP, torch.compile and PEFT add, so two saves can be compared by name.
    """
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    return {
        keys.plain_name(n): t for n, t in keys.as_saved_by_peft(tensors, checkpoint.label).items()
    }


def _may_be_private(path: str, why: str) -> bool:
    """Tells whether an ignored path may be the user's own file, whose name must not be published.

    `why` is the reason that it is ignored. True for any path that no loader reads. Also true for a
    file that `files.ignore` names, unless it is named like a weight file.
    """
    return why == UNREAD or (
        why == IGNORED_BY_RECIPE and not is_named_like_weights(path) and path[-1] != "/"
    )


def _format_paths(paths: Iterable[str]) -> str:
    """Joins paths in backticks with commas, cut short by "and N more" after `_NAMES_SHOWN`."""
    names = [f"`{path.encode(errors='replace').decode()}`" for path in paths]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
