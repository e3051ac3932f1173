"""The size of the vocabulary that a model's tokenizer speaks, and the tensors that depend on it.

A model that turns text into audio codes has a second vocabulary, of those codes, which its config
may call `vocab_size`. No token belongs to that one, and nothing here touches it.
"""

from collections.abc import Mapping

from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import architecture_of, text_config, text_config_json
from weightship.model.model import Json, Model, config_sections
from weightship.tensors.lazy import Shape

# The size of Gemma 3n's and Gemma 4's second table of tokens, which feeds every layer.
PER_LAYER_SIZE = "vocab_size_per_layer_input"


def vocab_size(model: Model) -> int | None:
    """Returns how many of the tokenizer's ids have a row, or None if the config gives no number."""
    if place := _text_size_beside_audio(model):
        config, (section, key) = architecture_of(model).config, place
        return getattr(getattr(config, section) if section else config, key)
    size = getattr(text_config(model), "vocab_size", None)
    return size if isinstance(size, int) else None


def has_audio_vocabulary(model: Model) -> bool:
    """Tells whether the model's logits and stop ids are audio codes, and not the tokenizer's ids.

    That holds for CSM, Dia and MusicGen, but not for Orpheus, whose audio codes are tokens.
    """
    return _text_size_beside_audio(model) is not None


def with_vocab_size(model: Model, size: int) -> Model:
    """Returns the model with another vocabulary size in its config. No tensor is resized."""
    old = vocab_size(model)

    def resize(config: Json) -> None:
        """Writes the new vocabulary size into a parsed config.json, in place."""
        if place := _text_size_beside_audio(model):
            section, key = place
            (config.setdefault(section, {}) if section else config)[key] = size
            return
        text, keys = text_config_json(model, config), ("vocab_size", "decoder_vocab_size")
        # Canary and T5Gemma 2 state the size in several nested configs, which must agree.
        for holder in (*config_sections(config), text):
            holder |= {key: size for key in keys if holder.get(key) == old}
        text["vocab_size"] = size
        if getattr(text_config(model), PER_LAYER_SIZE, None) == old:
            text[PER_LAYER_SIZE] = size

    return model if size == old else model.patched(CONFIG, resize)


def vocabulary_axes(model: Model) -> dict[str, int]:
    """Maps the name of each tensor that has an entry per token to the axis of those entries.

    For example, `lm_head.weight` maps to 0. The tensors are found by building the model with one
    more token, and seeing which shapes change.
    """
    size = vocab_size(model)
    if size is None:
        return {}
    grown = architecture_of(with_vocab_size(model, size + 1)).shapes
    return {
        name: axis
        for name, shape in architecture_of(model).shapes.items()
        for axis, length in enumerate(shape)
        if grown[name][axis] != length
    }


def with_trained_vocab_size(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """Sets the config's `vocab_size` to fit embeddings that training resized.

    The model is returned unchanged if `shapes` fit already, or do not agree on one new size.

    Args:
        shapes: The shapes of the trained tensors, by their names in the loaded model.
    """
    expected = architecture_of(model).shapes
    if all(expected.get(name, shape) == shape for name, shape in shapes.items()):
        return model
    growth = {
        shapes[name][axis] - expected[name][axis]
        for name, axis in vocabulary_axes(model).items()
        if len(shapes.get(name, ())) == len(expected[name])
    }
    if len(growth) != 1:
        return model  # The structure check names what does not fit.
    return with_vocab_size(model, (vocab_size(model) or 0) + growth.pop())


def _text_size_beside_audio(model: Model) -> tuple[str | None, str] | None:
    """Returns where the config has the text vocabulary's size, if the model also has one of audio.

    The result is the name of a nested config, or None for the top one, and the key in it.
    """
    architecture = architecture_of(model)
    config = architecture.config
    if isinstance(getattr(config, "text_vocab_size", None), int):
        return None, "text_vocab_size"
    outputs = getattr(architecture.skeleton, "output_modalities", ())  # Only generators have it.
    if config.is_encoder_decoder and "audio" in outputs:
        for section in ("encoder_config", "text_encoder"):
            if isinstance(getattr(getattr(config, section, None), "vocab_size", None), int):
                return section, "vocab_size"
    return None
