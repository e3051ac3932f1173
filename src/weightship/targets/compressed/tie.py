"""Ties each tensor of a quantised folder to the saved model's, within one rounding.

A lost adapter moves the weights less than rounding does, but it pushes some of them over the
midpoint between two codes. So the bound is half a step, with no slack.
"""

from collections.abc import Mapping

from weightship.checks.rounding import step_at
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.targets.compressed.quantising import SCALE, Scheme
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Tensor, tile_bounds

_SCALE_ROUNDING = 2.0**-8
_FLOAT32_NOISE = 1 + 2.0**-14


def tie(
    label: str, saved: Mapping[str, Tensor], found: Mapping[str, Tensor], scheme: Scheme
) -> Check:
    scaled = {name for name in saved if name + SCALE in found}
    expected = {*saved, *(name + SCALE for name in scaled)}
    faults = [f"missing or extra: {name}" for name in sorted(expected ^ found.keys())]
    for name, weight in saved.items() if not faults else ():
        other = found[name]
        if weight.shape != other.shape or not (
            _is_rounded(weight, other, found[name + SCALE], scheme)
            if name in scaled
            else weight.dtype == other.dtype and same_values(weight, other)
        ):
            faults.append(f"values: {name}")
    if faults:
        raise CheckFailed(f"{label}/ was not made from the saved model:{listed(faults)}")
    detail = f"every value of {len(scaled)} matrices is the nearest code, and the rest is equal"
    return passed(f"{label} tied to the saved model", detail)


def _is_rounded(weight: Tensor, codes: Tensor, scale: Tensor, scheme: Scheme) -> bool:
    height, width = weight.shape
    if codes.dtype != scheme.dtype or scale.shape != (height, 1):
        return False
    scales, read, read_codes = scale.load().float(), weight.reader(), codes.reader()
    for start, stop in tile_bounds(weight.shape):
        exact = read(start, stop).float().view(-1, width) / scales[start // width : stop // width]
        largest = exact.abs().amax(1)
        is_scaled = ((largest / scheme.top - 1).abs() <= _SCALE_ROUNDING) | (largest == 0)
        exact = exact.clamp_(scheme.low, scheme.high)
        step = step_at(exact, torch_dtype(scheme.dtype)) if scheme.kind == "float" else 1.0
        error = (read_codes(start, stop).float().view(-1, width) - exact).abs_()
        if not (is_scaled.all() and (error <= step * (_FLOAT32_NOISE / 2)).all()):
            return False
    return True
