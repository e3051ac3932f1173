"""Compares what no adapter changes with the stock reading: every setting, and every tensor.

The end-to-end bounds are too loose for this. GELU in place of SiLU passes them, and so may one
transposed matrix among hundreds.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightship.checks.per_module import adapted_layers
from weightship.checks.reference_load import ReferenceLoad
from weightship.errors import CheckFailed, listed
from weightship.inference.building import Pair
from weightship.inference.on_disk import OnDisk, parts_of, source_of
from weightship.model.architecture import architecture_of
from weightship.model.lora.accounting import peft_config
from weightship.model.plan import Adapted
from weightship.model.runtime import TIE_FLAG
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.release.manifest import Check, of_kind, passed
from weightship.tensors.compare import names_to_sample, sample
from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import contiguous_strides, window

READING_CHECK = "checkpoint reading"

_SLICE_ELEMENTS = 512
# Whether two tensors are tied shows in their values, which are compared.
_NOT_COMPARED = ("_name_or_path", TIE_FLAG)


def check(reading: ReferenceLoad, pair: Pair) -> list[Check]:
    theirs, ours = _settings(reading.given), _settings(pair.planned)
    faults = [
        f"{key}: {theirs.get(key)!r} in the checkpoint, but read as {ours.get(key)!r}"
        for key in sorted(theirs.keys() | ours.keys())
        if repr(theirs.get(key)) != repr(ours.get(key))  # Under ==, a NaN differs from itself.
    ]
    verdicts = dict(tensor_verdicts(pair))
    faults += [f"{name}: other values" for name, is_same in verdicts.items() if not is_same]
    if faults:
        raise CheckFailed(
            f"The release is not the checkpoint as transformers and PEFT read it:{listed(faults)}"
        )
    readers = "transformers and PEFT" if reading.given.adapters else "transformers"
    additions = f", with {', '.join(reading.additions)} on top" if reading.additions else ""
    detail = (
        f"the reference is the checkpoint as read by {readers}{additions}; all {len(theirs)} "
        f"settings agree, and slices of {counted(len(verdicts), 'tensor')} that no merge changes"
    )
    return [*of_kind([passed(READING_CHECK, detail)], "reference load")]


def _settings(adapted: Adapted) -> dict[str, Any]:
    settings = dict(_flat("config", architecture_of(adapted.model).config.to_dict()))
    for number, adapter in enumerate(adapted.adapters, 1):
        name = "adapter_config" if number == 1 else f"adapter_config {number}"
        settings.update(_flat(name, peft_config(adapter).to_dict()))
    return settings


def _flat(prefix: str, settings: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(f"{prefix}.{key}", value)
        elif key not in _NOT_COMPARED:
            yield f"{prefix}.{key}", sorted(value) if isinstance(value, set) else value


def tensor_verdicts(pair: Pair) -> Iterator[tuple[str, bool]]:
    """For each name that both models have. PEFT renames what a merge would change."""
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
    rounding = _coarsest_dtype(pair.written)
    for name in names_to_sample(parts):
        old_rows = (axes[name], pair.tokens) if name in axes else None
        yield name, _is_same(expected[name], found[name], old_rows, rounding)


def _coarsest_dtype(written: Adapted) -> torch.finfo:
    holders: tuple[Any, ...] = (written.model, *written.adapters)
    dtypes = {"float32", *(tensor.dtype for each in holders for tensor in each.tensors.values())}
    limits = (torch.finfo(torch_dtype(dtype)) for dtype in dtypes & {*PLAIN_FLOATS})
    return max(limits, key=lambda each: each.eps)


def _is_same(
    expected: torch.Tensor,
    found: torch.Tensor,
    old_rows: tuple[int, int] | None,
    rounding: torch.finfo,
) -> bool:
    """Says whether the reference's tensor and the release's agree within one rounding.

    The verdicts of tensors/compare.py are not used here, since the plan under test relies on them.

    Args:
        old_rows: The axis with an entry for each token, and how many of those the source knows.
    """

    def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
        # The absolute part is for values too small for float16.
        return one.shape == other.shape and torch.allclose(
            other, one, rtol=rounding.eps, atol=2.0**-24, equal_nan=True
        )

    def is_alike(one: Tensor, other: Tensor) -> bool:
        slices = (sample(each, _SLICE_ELEMENTS) for each in (one, other))
        return one.shape == other.shape and is_close(*slices)

    if (one := source_of(expected)) and (other := source_of(found)):
        return is_alike(_cut(one, old_rows), _cut(other, old_rows))
    # What transformers fuses or splits can only be read whole, unless its parts settle the matter.
    first, second = parts_of(expected), parts_of(found)
    if first and len(first) == len(second) and all(map(is_alike, first, second)):
        return True
    wholes = [each.read() if isinstance(each, OnDisk) else each for each in (expected, found)]
    if old_rows:
        wholes = [each.narrow(old_rows[0], 0, old_rows[1]) for each in wholes]
    return is_close(*wholes)


def _cut(tensor: Tensor, old_rows: tuple[int, int] | None) -> Tensor:
    if old_rows is None:
        return tensor
    axis, count = old_rows
    shape = (*tensor.shape[:axis], min(count, tensor.shape[axis]), *tensor.shape[axis + 1 :])
    return window(tensor, shape, 0, contiguous_strides(tensor.shape))
