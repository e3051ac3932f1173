"""Adapts wav2vec2 and HuBERT to padded audio, as a preprocessor and an encoder that can be traced.

Under transformers, padding changes these models' answers: the first layer normalises over the
whole window. Here every layer that looks across time sees the valid steps only, so a padded clip
gives what the same clip gives unpadded.
"""

from typing import Any

import torch
from torch import Tensor, nn

from weightship.targets.coreml.conversion.masking import (
    MASKED_SCORE,
    strided_length,
    subtract_valid_mean,
    valid_steps,
)

FEATURE_EXTRACTOR = "Wav2Vec2FeatureExtractor"
_VARIANCE_FLOOR = 1e-7  # The feature extractor's.


class Preprocessor(nn.Module):
    """Zeroes the padding of audio, and normalises the rest if the feature extractor does."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.normalise = extractor.do_normalize

    def forward(self, audio: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Zeroes `audio` past `length`, and normalises the rest if the feature extractor does.

        Returns that audio, and `length` capped at the number of samples in `audio`.
        """
        valid = valid_steps(length, audio.shape[1])
        length = valid.int().sum(1).int()
        if not self.normalise:
            return audio * valid.float(), length
        audio, count = subtract_valid_mean(audio, valid, axis=1)
        variance = (audio * audio).sum(1, keepdim=True) / count
        return audio / torch.sqrt(variance + _VARIANCE_FLOOR), length


class Float32Norm(nn.Module):
    """A group norm with one group per channel, over the valid steps only.

    It stays in float32, because its sums over time would overflow float16.
    """

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, hidden: Tensor, length: Tensor) -> Tensor:
        """Group-normalises each channel of `hidden`, (batch, channel, time), over `length` steps.

        The later steps are padding, and do not count towards the mean and variance.
        """
        hidden, count = subtract_valid_mean(
            hidden, valid_steps(length, hidden.shape[2])[:, None], axis=2
        )
        variance = (hidden * hidden).sum(2, keepdim=True) / count
        scale = self.norm.weight[:, None] / torch.sqrt(variance + self.norm.eps)
        return hidden * scale + self.norm.bias[:, None]


class Encoder(nn.Module):
    """Runs the layers of a wav2vec2 or HuBERT CTC model so that padding changes no valid frame."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.base = model.base_model
        self.head = model.lm_head
        self.norm_comes_last = model.config.do_stable_layer_norm
        first_norm = self.base.feature_extractor.conv_layers[0].layer_norm
        is_group_norm = isinstance(first_norm, nn.GroupNorm)
        self.float32_norm = Float32Norm(first_norm) if is_group_norm else None

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the CTC logits of padded audio, and how many frames of logits are not padding.

        `features` is the normalised waveform, of which only the first `length` samples are real.
        """
        hidden = features[:, None]
        for position, layer in enumerate(self.base.feature_extractor.conv_layers):
            length = strided_length(length, layer.conv.kernel_size[0], layer.conv.stride[0])
            if position == 0 and self.float32_norm is not None:
                hidden = layer.activation(self.float32_norm(layer.conv(hidden), length))
            else:
                hidden = layer(hidden)
        projected = self.base.feature_projection(hidden.transpose(1, 2))
        hidden = projected[0] if isinstance(projected, tuple) else projected
        hidden = self._transformer(hidden, valid_steps(length, hidden.shape[1]))
        if getattr(self.base, "adapter", None) is not None:
            hidden, length = self._adapter(hidden, length)
        return self.head(hidden), length

    def _transformer(self, hidden: Tensor, valid: Tensor) -> Tensor:
        """Runs wav2vec2's positional convolution and transformer layers on `hidden`.

        Steps where the mask `valid` is False are padding, and do not affect the other steps.
        """
        encoder = self.base.encoder
        embedding = encoder.pos_conv_embed
        channels = hidden.transpose(1, 2)
        if getattr(embedding, "batch_norm", None) is not None:
            channels = embedding.batch_norm(channels)
        positions = embedding.padding(embedding.conv(channels * valid[:, None].float()))
        hidden = hidden * valid[:, :, None].float() + embedding.activation(positions).transpose(
            1, 2
        )
        if not self.norm_comes_last:
            hidden = encoder.layer_norm(hidden)
            for layer in encoder.layers:
                hidden = layer.layer_norm(hidden + _attend(layer.attention, hidden, valid))
                hidden = layer.final_layer_norm(hidden + layer.feed_forward(hidden))
            return hidden
        for layer in encoder.layers:
            hidden = hidden + _attend(layer.attention, layer.layer_norm(hidden), valid)
            hidden = hidden + layer.feed_forward(layer.final_layer_norm(hidden))
            if layer.adapter_layer is not None:
                hidden = hidden + layer.adapter_layer(hidden)
        return encoder.layer_norm(hidden)

    def _adapter(self, hidden: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Runs wav2vec2's downsampling adapter on `hidden`, of which `length` steps are real.

        Returns the shortened sequence, and how many of its steps are not padding.
        """
        adapter = self.base.adapter
        if adapter.proj is not None:
            hidden = adapter.proj_layer_norm(adapter.proj(hidden))
        hidden = hidden.transpose(1, 2)
        for layer in adapter.layers:
            hidden = layer(hidden * valid_steps(length, hidden.shape[2])[:, None].float())
            padded = length + 2 * layer.conv.padding[0]
            length = strided_length(padded, layer.conv.kernel_size[0], layer.conv.stride[0])
        return hidden.transpose(1, 2), length


def min_samples(config: Any, extractor: Any) -> int:
    """Returns the fewest audio samples that give one frame: the convolutions' receptive field."""
    samples = 1
    for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
        samples = (samples - 1) * stride + kernel
    return samples


def _attend(attention: Any, hidden: Tensor, valid: Tensor) -> Tensor:
    """Computes wav2vec2's self-attention so that its scores fit float16, ignoring padded keys.

    `valid` is False at the padding. In the last layer of wav2vec2-base-960h, the usual scores pass
    65,504. So the first key is subtracted from all keys, which does not change the softmax. The
    first key then scores zero, far above any masked key.
    """

    def by_head(x: Tensor) -> Tensor:
        """Reshapes (1, time, features) to (1, head, time, features per head)."""
        return x.reshape(1, -1, attention.num_heads, attention.head_dim).transpose(1, 2)

    queries = by_head(attention.q_proj(hidden) * attention.scaling)
    keys = by_head(nn.functional.linear(hidden - hidden[:, :1], attention.k_proj.weight))
    scores = (queries @ keys.transpose(2, 3)).masked_fill(~valid[:, None, None], MASKED_SCORE)
    mixed = scores.softmax(-1) @ by_head(attention.v_proj(hidden))
    return attention.out_proj(mixed.transpose(1, 2).reshape(1, -1, attention.embed_dim))
