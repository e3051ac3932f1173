"""Adapts Parakeet to padded audio, as a preprocessor and an encoder that can be traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.parakeet.feature_extraction_parakeet import EPSILON, LOG_ZERO_GUARD_VALUE

from weightship.targets.coreml.conversion.masking import (
    MASKED_SCORE,
    strided_length,
    subtract_valid_mean,
    valid_steps,
)

FEATURE_EXTRACTOR = "ParakeetFeatureExtractor"


class Preprocessor(nn.Module):
    """Computes normalised log-mel features, as Parakeet's feature extractor does.

    Core ML has no Fourier transform, so a convolution does it.
    """

    def __init__(self, extractor: Any) -> None:
        """Takes `extractor`'s settings and mel filters, and builds the Fourier convolution."""
        super().__init__()
        size = extractor.n_fft
        self.hop, self.margin, self.size = extractor.hop_length, size // 2, size
        self.preemphasis = extractor.preemphasis
        window = torch.hann_window(extractor.win_length, periodic=False, dtype=torch.float64)
        spare = size - len(window)
        window = nn.functional.pad(window, (spare // 2, spare - spare // 2))
        waves = torch.fft.rfft(torch.diag(window)).T
        self.waves = nn.Buffer(torch.cat([waves.real, waves.imag])[:, None].float().contiguous())
        self.mel_filters = nn.Buffer(extractor.mel_filters.float())

    def forward(self, audio: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Returns normalised log-mel features of padded `audio`, and how many frames are real.

        Only the first `length` samples are real audio.
        """
        if self.preemphasis is not None:
            audio = audio - self.preemphasis * nn.functional.pad(audio[:, :-1], (1, 0))
        audio = audio * valid_steps(length, audio.shape[1]).float()
        parts = nn.functional.conv1d(audio[:, None], self.waves, None, self.hop, self.margin)
        real, imaginary = (parts * parts).transpose(1, 2).chunk(2, dim=2)
        mel = nn.functional.linear(real + imaginary, self.mel_filters)
        mel = torch.log(mel + LOG_ZERO_GUARD_VALUE)
        # The feature extractor leaves out the last frame.
        frames = strided_length(length + 2 * self.margin, self.size, self.hop) - 1
        mel, count = subtract_valid_mean(mel, valid_steps(frames, mel.shape[1])[:, :, None], axis=1)
        variance = (mel * mel).sum(1, keepdim=True) / (count - 1).clamp(min=1)
        return mel / (torch.sqrt(variance) + EPSILON), frames


class Encoder(nn.Module):
    """Runs a ParakeetForCTC on padded features, with attention masks that float16 can hold."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the CTC logits of padded `features`, and how many of their frames are real.

        Only the first `length` frames of `features` are real.
        """
        with _FiniteMasks():
            mask = valid_steps(length, features.shape[1]).int()
            logits = self.model(input_features=features, attention_mask=mask).logits
        return logits, self.model._get_subsampling_output_length(length)


def min_samples(config: Any, extractor: Any) -> int:
    """Returns the number of audio samples in the shortest input that Parakeet is given.

    That is enough for one frame of logits, and for two frames of features to normalise over.
    """
    return extractor.hop_length * max(config.encoder_config.subsampling_factor, 2)


class _FiniteMasks(TorchFunctionMode):
    """While active, makes `masked_fill` use `MASKED_SCORE` in place of any lower value."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Runs a torch function, but clamps a `masked_fill` value at -1e4, which fits float16."""
        if func in (Tensor.masked_fill, Tensor.masked_fill_) and len(args) == 3:
            return Tensor.masked_fill(args[0], args[1], max(args[2], MASKED_SCORE))
        return func(*args, **(kwargs or {}))
