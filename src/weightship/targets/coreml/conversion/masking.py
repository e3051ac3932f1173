"""Masks and lengths over the time axis of padded input, which every family of models uses."""

import torch

# Low enough for softmax to give exactly zero, and far from float16's limit of -65504. The lowest
# float32, which transformers uses, becomes minus infinity, and a row of those gives NaN.
MASKED_SCORE = -1e4


def valid_steps(length: torch.Tensor, size: int) -> torch.Tensor:
    """Returns a mask of shape (1, size) that is True for the first `length` steps."""
    return torch.arange(size, dtype=torch.int32)[None] < length[:, None]


def strided_length(length: torch.Tensor, kernel: int, stride: int) -> torch.Tensor:
    """Returns the output length of an unpadded convolution over an input of `length` steps."""
    return torch.div(length - kernel, stride, rounding_mode="floor").int() + 1


def subtract_valid_mean(
    x: torch.Tensor, valid: torch.Tensor, axis: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Centres `x` along `axis` on the mean of the steps where the mask `valid` is True.

    The other steps are padding, and become zero. Returns the result, and the number of valid steps,
    which is raised to 1 if there are none.
    """
    weights = valid.float()
    count = weights.sum(axis, keepdim=True).clamp(min=1)
    return (x - (x * weights).sum(axis, keepdim=True) / count) * weights, count
