"""Makes the inputs that a model is probed with: token ids, and seeded noise for sound and images.

Inputs are first described as `Inputs`, which is small enough to store in a witness.
`build_arguments` turns a description into tensors.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .file import MAX_PROBE_TOKENS
from .seeds import noise, sample_indices

TEXTS = (
    "The ferry leaves at 7:45, so pack the blue umbrella tonight.",
    "def area(r):\n    return 3.14159 * r ** 2",
    "¿Dónde está la estación? 東京は雨です。",
)
_MIN_TOKENS = 64
_SEEDED_IDS = 16
BUILT_IN_TEXT_TOKENS = _MIN_TOKENS - _SEEDED_IDS
_AUDIO_SAMPLES = 16000
_AUDIO_FRAMES = 101

# By the argument's name: {"ids": rows of integers}, or {"noise": a shape}.
Inputs = dict[str, dict[str, Any]]


def max_tokens(model: Any) -> int:
    """Returns the most tokens that a test input may have: 256, or fewer if the context is short."""
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None) or MAX_PROBE_TOKENS
    # RoBERTa and its kin spend their first two positions on padding.
    return min(MAX_PROBE_TOKENS, positions - 2 if positions > 2 else MAX_PROBE_TOKENS)


def token_ids(model: Any, from_texts: Sequence[int], vocabulary: int) -> list[int]:
    """Returns a sequence of token ids to test a model on: `from_texts`, then seeded random ids.

    `from_texts` are the ids of encoded texts. Only ids below `vocabulary` are used. Special ids
    that the config names, such as an image's placeholder, are left out. The sequence has at most
    256 ids, or fewer if the model's context is shorter; `from_texts` is cut to leave room for
    random ones. For an encoder-decoder it ends in the config's EOS id, if there is one.
    """
    config, length = model.config.get_text_config(decoder=True), max_tokens(model)
    placeholders = {
        value
        for key, value in model.config.to_dict().items()
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
    }
    texts = [i for i in from_texts if i < vocabulary and i not in placeholders]
    texts = texts[: max(length - _SEEDED_IDS, length // 2)]
    count = max(_SEEDED_IDS, _MIN_TOKENS - len(texts))
    seeded = [
        index for index in sample_indices("ids", vocabulary, count) if index not in placeholders
    ]
    ids = [*texts, *(seeded * count)[:count]][:length]
    if model.config.is_encoder_decoder and isinstance(getattr(config, "eos_token_id", None), int):
        ids[-1] = min(config.eos_token_id, vocabulary - 1)  # Classifiers read the last EOS.
    return ids


def main_inputs(model: Any, ids: Sequence[int]) -> Inputs:
    """Describes a test input for the model's `forward`: `ids` for text, noise for sound or images.

    An example is `{"pixel_values": {"noise": [1, 3, 224, 224]}}`. `build_arguments` makes the
    tensors.
    """
    takes, main = inspect.signature(type(model).forward).parameters, model.main_input_name
    inputs: Inputs = {}
    if model.config.model_type == "audio-spectrogram-transformer":  # Its values are features.
        inputs[main] = {"noise": [1, model.config.max_length, model.config.num_mel_bins]}
    elif main == "input_values":
        channels = [1] if "padding_mask" in takes else []  # As audio codecs take their sound.
        inputs[main] = {"noise": [1, *channels, _AUDIO_SAMPLES]}
    elif main == "input_features":
        inputs[main] = _audio_features_input(_sub_config(model.config, "encoder_config", "encoder"))
    elif main == "pixel_values":
        inputs[main] = _image_input(_sub_config(model.config, "vision_config", "encoder"))
    else:
        inputs["input_ids"] = {"ids": [ids]}
        if "pixel_values" in takes and "return_loss" in takes:  # CLIP and its kin need both.
            inputs["pixel_values"] = _image_input(model.config.vision_config)
    # A diffusion model would draw its canvas at random.
    has_decoder = model.config.is_encoder_decoder or hasattr(model.config, "canvas_length")
    if has_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = {"ids": [ids]}
    return inputs


def tower_inputs(model: Any) -> Iterator[tuple[str, Inputs]]:
    """Yields a method name and a test input for each image or audio encoder of a multimodal model.

    An example is "get_image_features" with the shape of an image of noise. Text alone does not run
    those encoders.
    """
    vision = getattr(model.config, "vision_config", None)
    if vision and hasattr(model, "get_image_features"):
        takes = inspect.signature(model.get_image_features).parameters
        if "image_grid_thw" in takes:
            side = 2 * _first_of(vision, ("spatial_merge_size", "merge_size"), 1)
            frames = _first_of(vision, ("temporal_patch_size", "patch_temporal"), 1)
            width = 3 * frames * _first_of(vision, ("patch_size",), 1) ** 2
            inputs: Inputs = {
                "pixel_values": {"noise": [side * side, width]},
                "image_grid_thw": {"ids": [[1, side, side]]},
            }
        else:
            inputs = {"pixel_values": _image_input(vision)}
            if "image_sizes" in takes:
                inputs["image_sizes"] = {"ids": [inputs["pixel_values"]["noise"][2:]]}
        yield "get_image_features", inputs
    audio = getattr(model.config, "audio_config", None)
    if audio and hasattr(model, "get_audio_features"):
        yield "get_audio_features", {"input_features": _audio_features_input(audio)}


def build_arguments(
    model: Any, method: str, inputs: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Builds the keyword arguments for the model's `method`, from a description of test inputs.

    Each entry of `inputs` is `{"ids": rows}` for integers, or `{"noise": shape}` for seeded noise.
    The tensors are on the model's device. Noise has the dtype of the model's convolutions, or else
    of its first float weight. `use_cache=False` is added if the method takes it.
    """
    first = next(model.parameters())
    floats = [each for each in model.parameters() if each.is_floating_point()]
    dtype = next((each.dtype for each in floats if each.ndim > 2), floats[0].dtype)
    made: dict[str, Any] = {
        name: noise(name, given["noise"]).to(first.device, dtype)
        if given.get("noise")
        else torch.tensor(given["ids"], device=first.device)
        for name, given in inputs.items()
    }
    if "decoder_input_ids" in made:
        made["decoder_input_ids"] = _for_every_codebook(model, made["decoder_input_ids"])
    if "use_cache" in inspect.signature(getattr(type(model), method)).parameters:
        made["use_cache"] = False
    return made


def _for_every_codebook(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Turns a row of ids into audio codes, if the model's decoder reads several at each step."""
    config = _sub_config(model.config, "decoder_config", "decoder")
    is_dia = config.model_type == "dia_decoder"
    count = config.num_channels if is_dia else getattr(config, "num_codebooks", None)
    if not count:
        return ids
    codes = (ids + torch.arange(count, device=ids.device)[:, None]) % config.vocab_size
    return codes.T.contiguous()[None] if is_dia else codes


def _sub_config(config: Any, *names: str) -> Any:
    """Returns the first of the named sub-configs that a config has, or else the config itself."""
    return next((getattr(config, name) for name in names if name in config.sub_configs), config)


def _image_input(config: Any) -> dict[str, Any]:
    """Returns `{"noise": shape}` for one test image, in the size that the config expects."""
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return {"noise": [1, getattr(config, "num_channels", 3), height, width]}


def _audio_features_input(config: Any) -> dict[str, Any]:
    """Returns `{"noise": shape}` for one test clip of audio features, laid out for `config`."""
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper's encoder takes exactly one full window, channels first.
        return {"noise": [1, config.num_mel_bins, 2 * config.max_source_positions]}
    keys = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    # Granite Speech 5 takes two frames at a time, each with its deltas, and no key says so.
    stacked = 4 if config.model_type.startswith("granite_speech5") else 1
    return {"noise": [1, _AUDIO_FRAMES, stacked * _first_of(config, keys, 80)]}


def _first_of(config: Any, keys: Sequence[str], default: int) -> int:
    """Returns the first integer that a config has under one of `keys`, or else `default`."""
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int)), default)
