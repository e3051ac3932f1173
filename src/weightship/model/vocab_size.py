"""The vocabulary size in a model's config, and the tensors whose shapes depend on it."""

from collections.abc import Mapping

from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import architecture_of, text_config, text_config_json
from weightship.model.model import Json, Model
from weightship.tensors.lazy import Shape


def vocab_size(model: Model) -> int | None:
    """Returns the language model's `vocab_size`, or None if its config has none."""
    size = getattr(text_config(model), "vocab_size", None)
    return size if isinstance(size, int) else None


def with_vocab_size(model: Model, size: int) -> Model:
    """Returns the model with another vocabulary size in its config. No tensor is resized."""
    old = vocab_size(model)

    def resize(config: Json) -> None:
        """Writes the new vocabulary size into a parsed config.json, in place."""
        text = text_config_json(model, config)
        for holder in (config, text):
            holder |= {
                k: size for k in ("vocab_size", "decoder_vocab_size") if holder.get(k) == old
            }
        text["vocab_size"] = size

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
