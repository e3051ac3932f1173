"""Ships a traced model's tokenizer, and runs a tokenizer or a processor on built-in samples.

The module imports no torch, and imports transformers only to load a preprocessor.
"""

from pathlib import Path
from typing import Any

import numpy as np

from weightship.model.files import TOKENIZER_CONFIG
from weightship.model_tasks.examples import TEXTS, picture, voice
from weightship.targets.model_folder import edit_json

Batch = dict[str, np.ndarray]

TOKENIZER = "tokenizer.json"
# The class of transformers that loads what prepares each main input.
LOADERS = {
    "input_ids": "AutoTokenizer",
    "pixel_values": "AutoImageProcessor",
    "input_values": "AutoFeatureExtractor",
    "input_features": "AutoFeatureExtractor",
}
_NO_LIMIT = 10**7  # transformers writes 1e30 for none.
# The batch size, and the pictures' size or the longest sound's seconds.
_PICTURES = ((2, (112, 84)), (3, (96, 160)), (1, (200, 200)), (4, (130, 98)))
_SOUNDS = ((2, 0.4), (3, 0.6), (1, 0.3), (4, 1.0))


def load_preprocessor(folder: Path, main_input: str, trusted: bool) -> Any:
    """Loads the folder's tokenizer, image processor or feature extractor, as its users do."""
    import transformers

    loader = getattr(transformers, LOADERS[main_input])
    return loader.from_pretrained(folder, trust_remote_code=trusted)


def length_limit(tokenizer: Any) -> int | None:
    """Returns the number of tokens to which `truncation=True` cuts, or None if it cuts nothing."""
    return int(tokenizer.model_max_length) if tokenizer.model_max_length < _NO_LIMIT else None


def sample_texts(limit: int | None) -> list[list[Any]]:
    """Returns two batches, of texts and of pairs. Each has a member with over `limit` tokens."""
    words = " ".join(TEXTS)
    long = " ".join([words] * ((limit or 0) // len(words.split()) + 1))
    return [[*TEXTS, long], [TEXTS[:2], (TEXTS[0], long)]]


def sample_batches(preprocessor: Any, main_input: str, limit: int | None = None) -> list[Batch]:
    """Returns what a preprocessor makes of batches of texts, pictures or sounds of several sizes.

    `limit` is the number of tokens that the longest texts exceed.
    """
    if main_input == "input_ids":
        found = [
            preprocessor(batch, padding=True, truncation=True, return_tensors="np")
            for batch in sample_texts(limit)
        ]
    elif main_input == "pixel_values":
        found = [
            preprocessor(
                [picture(*size).rotate(50 * row) for row in range(count)], return_tensors="np"
            )
            for count, size in _PICTURES
        ]
    else:
        rate = preprocessor.sampling_rate
        found = [
            preprocessor(
                [_sound(seconds * (1 - row / 7), rate) for row in range(count)],
                sampling_rate=rate,
                padding=True,
                return_tensors="np",
            )
            for count, seconds in _SOUNDS
        ]
    return [dict(batch) for batch in found]


def ship_tokenizer(tokenizer: Any, folder: Path, *, is_modified: bool) -> None:
    """Makes the tokenizer files in `folder` cut and pad as the loaded `tokenizer` does.

    That holds for `AutoTokenizer`, and for the `tokenizers` library alone. `is_modified` says that
    the tokenizer's steps are no longer those that its class would build.
    """
    limit = length_limit(tokenizer)
    settings = {
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "pad_token": tokenizer.pad_token,
        **({"model_max_length": limit} if limit else {}),
    }
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        if limit:
            backend.enable_truncation(limit, direction=tokenizer.truncation_side)
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_token=tokenizer.pad_token,
            pad_type_id=tokenizer.pad_token_type_id,
        )
        backend.save(str(folder / TOKENIZER))
    if is_modified and tokenizer.is_fast:  # Only this class takes tokenizer.json as it is.
        settings |= tokenizer.special_tokens_map | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": list(tokenizer.model_input_names),
        }
    elif is_modified:
        settings["do_lower_case"] = True
    edit_json(folder / TOKENIZER_CONFIG, lambda config: config.update(settings))


def _sound(seconds: float, sampling_rate: int) -> np.ndarray:
    """Returns the built-in voice over seeded noise, since silence would magnify rounding errors."""
    clean = voice(seconds, sampling_rate)
    return clean + 0.02 * np.random.default_rng(0).standard_normal(len(clean), np.float32)
