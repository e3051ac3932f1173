"""Checks that every value of an FP8 or int8 folder is the saved one, rounded to 8 bits."""

from collections.abc import Mapping

import torch

from weightship.errors import CheckFailed, listed
from weightship.inference.pieces import finite_codes_as_float32
from weightship.progress import Progress
from weightship.release.manifest import Check, passed
from weightship.storage.parallel import map_in_threads
from weightship.targets.compressed.quantising import SCALE_SUFFIX, Scheme
from weightship.tensors.arithmetic import one_torch_thread
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Tensor, tile_bounds

_SCALE_ROUNDING = 2.0**-8  # A scale may be stored in bfloat16.
_FLOAT32_NOISE = 1 + 2.0**-14
_FLOAT32_EXPONENT = 0x7F800000
_MAX_THREADS = 8


def check_matches_source(
    label: str, saved: Mapping[str, Tensor], found: Mapping[str, Tensor], scheme: Scheme
) -> Check:
    """Checks that an FP8 or int8 export's tensors, `found`, are the `saved` ones rounded to 8 bits.

    A quantised value must be within half a quantisation step of the saved one. The bound has almost
    no slack, so that it catches weights that lack a LoRA update: the update is smaller than a step,
    but it makes some values round the other way. A tensor that is not quantised must be equal.

    `label` is the export's folder name. Raises CheckFailed with the names of the tensors that
    differ.
    """
    scaled = {name for name in saved if name + SCALE_SUFFIX in found}
    expected = {*saved, *(name + SCALE_SUFFIX for name in scaled)}
    faults = [f"missing or extra: {name}" for name in sorted(expected ^ found.keys())]
    total = sum(tensor.nbytes for tensor in saved.values())
    progress = Progress(f"Checking the weights of {label}/", total)

    def is_from_source(name: str) -> bool:
        """Tells whether the export's tensor `name` is the saved one, or its nearest codes."""
        torch.set_num_threads(1)  # Each thread has a count of its own.
        weight, other = saved[name], found[name]
        is_same = weight.shape == other.shape and (
            _has_nearest_codes(weight, other, found[name + SCALE_SUFFIX], scheme)
            if name in scaled
            else weight.dtype == other.dtype and same_values(weight, other)
        )
        progress(weight.nbytes)
        return is_same

    if not faults:
        threads = min(torch.get_num_threads(), _MAX_THREADS)
        with one_torch_thread():
            verdicts = zip(saved, map_in_threads(is_from_source, saved, threads), strict=True)
        faults = [f"values: {name}" for name, is_same in verdicts if not is_same]
    if faults:
        raise CheckFailed(f"{label}/ was not made from the saved model:{listed(faults)}")
    detail = f"every value of {len(scaled)} matrices is the nearest code, and the rest is equal"
    return passed(f"{label} tied to the saved model", detail)


def _has_nearest_codes(weight: Tensor, codes: Tensor, scale: Tensor, scheme: Scheme) -> bool:
    """Tells whether the 8-bit values `codes` and row scales `scale` quantise `weight` correctly.

    Unless a row is all zeros, its scale must be its largest magnitude over 448 (FP8) or 127.5
    (int8), within bfloat16's rounding. Each code must be the 8-bit value nearest to the weight
    divided by that scale.
    """
    height, width = weight.shape
    if codes.dtype != scheme.dtype or scale.shape != (height, 1):
        return False
    scales, read, read_codes = scale.load().float(), weight.reader(), codes.reader()
    largest = torch.empty_like(scales)
    for start, stop in tile_bounds(weight.shape):
        rows = slice(start // width, stop // width)
        exact = read(start, stop).view(-1, width).to(torch.float32, copy=True).div_(scales[rows])
        sizes = exact.abs()
        torch.amax(sizes, 1, keepdim=True, out=largest[rows])
        error = finite_codes_as_float32(read_codes(start, stop)).view(-1, width)
        error.sub_(exact.clamp_(scheme.low, scheme.high)).abs_()
        if not _largest_in_steps(error, sizes, scheme) <= _FLOAT32_NOISE / 2:
            return False
    return bool((((largest / scheme.divisor - 1).abs() <= _SCALE_ROUNDING) | (largest == 0)).all())


def _largest_in_steps(errors: torch.Tensor, sizes: torch.Tensor, scheme: Scheme) -> float:
    """Returns the largest error, in units of the distance between two codes at its value's size.

    Both tensors are float32, and are overwritten. A NaN among the errors gives NaN.
    """
    if scheme.kind == "int":
        return float(errors.amax())
    limits = torch.finfo(torch_dtype(scheme.dtype))
    # With its exponent's bits alone, a float32 is the power of two below it.
    sizes.clamp_(min=limits.smallest_normal).view(torch.int32).bitwise_and_(_FLOAT32_EXPONENT)
    return float(errors.div_(sizes).amax()) / limits.eps
