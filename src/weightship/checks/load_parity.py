"""Checks that the release has the settings and tensors that transformers and PEFT load.

This covers what no merge changes: every setting, and slices of the tensors. The end-to-end bounds
are too loose for that. GELU in place of SiLU passes them, and so may one transposed matrix among
hundreds.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightship.checks.loaded_models import SourceAndRelease, adapted_layers
from weightship.checks.reference_load import ReferenceLoad
from weightship.checks.rounding import coarsest, float_dtypes
from weightship.errors import CheckFailed, listed
from weightship.inference.on_disk import parts_of, read_values, source_of
from weightship.model.architecture import architecture_of
from weightship.model.lora.config import peft_config
from weightship.model.plan import Adapted
from weightship.model.runtime_tensors import TIE_FLAG
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.release.manifest import Check, passed, with_kind
from weightship.tensors.compare import names_to_sample, sample
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import contiguous_strides, window

NAME = "checkpoint reading"
AVERAGE_NAME = "behaviour of the average"

_SLICE_ELEMENTS = 512
# Whether two tensors are tied shows in their values, which are compared.
_NOT_COMPARED = ("_name_or_path", TIE_FLAG)


def check(loaded: ReferenceLoad, pair: SourceAndRelease) -> list[Check]:
    """Checks that weightship read the checkpoint just as transformers and PEFT read it.

    `loaded` is what those libraries read. It is compared with weightship's own reading of the
    config and adapter configs, and with slices of the release's tensors that no merge changes.
    Returns the passed check, or raises CheckFailed with the settings and tensors that differ.
    """
    expected, found = _flat_settings(loaded.given), _flat_settings(pair.planned)
    faults = [
        f"{key}: {expected.get(key)!r} in the checkpoint, but read as {found.get(key)!r}"
        for key in sorted(expected.keys() | found.keys())
        if repr(expected.get(key)) != repr(found.get(key))  # Under ==, a NaN differs from itself.
    ]
    verdicts = dict(_compare_unmerged_tensors(pair))
    faults += [f"{name}: other values" for name, is_same in verdicts.items() if not is_same]
    if faults:
        raise CheckFailed(
            f"The release is not the checkpoint as transformers and PEFT read it:{listed(faults)}"
        )
    readers = "transformers and PEFT" if loaded.given.adapters else "transformers"
    additions = f", with {', '.join(loaded.additions)} on top" if loaded.additions else ""
    detail = (
        f"the reference is the checkpoint as read by {readers}{additions}; all {len(expected)} "
        f"settings agree, and slices of {counted(len(verdicts), 'tensor')} that no merge changes"
    )
    return [*with_kind([passed(NAME, detail)], "reference load")]


def check_average(count: int, pair: SourceAndRelease) -> list[Check]:
    """Checks that the tensors which no adapter changes are the mean of the checkpoints' tensors.

    Slices of the release's tensors (at most 32 tensors if any file is remote) are compared with
    `pair.source`, which must already be the mean of all `count` checkpoints. Returns the passed
    check, or raises CheckFailed.
    """
    verdicts = dict(_compare_unmerged_tensors(pair))
    if faults := [name for name, is_same in verdicts.items() if not is_same]:
        raise CheckFailed(
            f"These released tensors are not the mean of the {count} checkpoints:{listed(faults)}"
        )
    detail = (
        f"the reference runs on the mean of {count} checkpoints, each loaded on its own; slices "
        f"of {counted(len(verdicts), 'tensor')} that no merge changes agree"
    )
    return [passed(AVERAGE_NAME, detail)]


def _flat_settings(adapted: Adapted) -> dict[str, Any]:
    """Returns the model's config and its adapters' configs as one mapping, by dotted key.

    `_name_or_path` and `tie_word_embeddings` are left out.
    """
    settings = dict(_flatten("config", architecture_of(adapted.model).config.to_dict()))
    for number, adapter in enumerate(adapted.adapters, 1):
        name = "adapter_config" if number == 1 else f"adapter_config {number}"
        settings.update(_flatten(name, peft_config(adapter).to_dict()))
    return settings


def _flatten(prefix: str, settings: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yields nested settings as pairs of a dotted key and a value, such as `("config.a.b", 1)`.

    `_name_or_path` and `tie_word_embeddings` are left out, and a set becomes a sorted list.
    """
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(f"{prefix}.{key}", value)
        elif key not in _NOT_COMPARED:
            yield f"{prefix}.{key}", sorted(value) if isinstance(value, set) else value


def _compare_unmerged_tensors(pair: SourceAndRelease) -> Iterator[tuple[str, bool]]:
    """Compares the tensors that no LoRA merge changes, and yields each name with True if it agrees.

    Only names that the loaded source and release both have are compared. That leaves out the merged
    layers, because PEFT renames the tensors of the layers that it wraps. Optional tensors and an
    adapter's own per-token tensors are left out too. If any file is remote, at most 32 tensors are
    compared.
    """
    expected, found = pair.source.state_dict(), pair.release.state_dict()
    architecture, axes = architecture_of(pair.planned.model), vocabulary_axes(pair.planned.model)
    # An unmerged adapter's tensors in these layers grow with the vocabulary, each in its own way.
    growing = tuple(f"{name}." for name in adapted_layers(pair.source) if f"{name}.weight" in axes)
    parts = {
        name: (*parts_of(tensor), *parts_of(found[name]))
        for name, tensor in expected.items()
        if name in found and torch.is_tensor(tensor)
        if not (name.startswith(growing) or architecture.may_be_missing(name))
    }
    written = (pair.written.model.tensors, *(each.tensors for each in pair.written.adapters))
    rounding = torch.finfo(coarsest({"float32", *float_dtypes(*written)}))
    for name in names_to_sample(parts):
        source_rows = (axes[name], pair.source_vocab_size) if name in axes else None
        yield name, _agree_within_rounding(expected[name], found[name], source_rows, rounding)


def _agree_within_rounding(
    expected: torch.Tensor,
    found: torch.Tensor,
    source_rows: tuple[int, int] | None,
    rounding: torch.finfo,
) -> bool:
    """Tells whether two tensors are equal, apart from the error of rounding once.

    Tensors on disk are compared on a few slices where possible. The comparisons in
    tensors/compare.py are not used, since the code under test relies on them.

    Args:
        source_rows: For a tensor with an entry for each token: that axis, and how many of the
            entries the source knows. Later entries are not compared.
        rounding: The limits of the coarsest float type in the release.
    """

    def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
        """Tells whether two tensors have the same shape, and values within one rounding."""
        # The absolute part is for values too small for float16.
        return one.shape == other.shape and torch.allclose(
            other, one, rtol=rounding.eps, atol=2.0**-24, equal_nan=True
        )

    def is_alike(one: Tensor, other: Tensor) -> bool:
        """Tells whether two lazy tensors have the same shape, and close values in a few slices."""
        slices = (sample(each, _SLICE_ELEMENTS) for each in (one, other))
        return one.shape == other.shape and is_close(*slices)

    if (one := source_of(expected)) and (other := source_of(found)):
        return is_alike(_without_new_rows(one, source_rows), _without_new_rows(other, source_rows))
    # What transformers fuses or splits can only be read whole, unless its parts settle the matter.
    first, second = parts_of(expected), parts_of(found)
    if first and len(first) == len(second) and all(map(is_alike, first, second)):
        return True
    wholes = [read_values(expected), read_values(found)]
    if source_rows:
        wholes = [each.narrow(source_rows[0], 0, source_rows[1]) for each in wholes]
    return is_close(*wholes)


def _without_new_rows(tensor: Tensor, source_rows: tuple[int, int] | None) -> Tensor:
    """Returns a view of the tensor without the entries of tokens that the release adds.

    `source_rows` is the token axis, and how many entries to keep along it. With None, the tensor is
    returned as it is.
    """
    if source_rows is None:
        return tensor
    axis, count = source_rows
    shape = (*tensor.shape[:axis], min(count, tensor.shape[axis]), *tensor.shape[axis + 1 :])
    return window(tensor, shape, 0, contiguous_strides(tensor.shape))
