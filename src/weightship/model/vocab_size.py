"""The config's vocabulary size, and the tensors that depend on it."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import architecture_of
from weightship.model.model import Json, Model
from weightship.tensors.lazy import Shape

_TEXT_SECTIONS = ("text_config", "decoder", "llm_config", "language_config")


def text_section(model: Model) -> str | None:
    """The key of the nested config that describes the language model, if there is one."""
    config = architecture_of(model).config
    return next((key for key in _TEXT_SECTIONS if key in config.sub_configs), None)


def text_config(model: Model) -> Any:
    config, section = architecture_of(model).config, text_section(model)
    return (section and getattr(config, section)) or config


def text_settings(model: Model, config: Json) -> Json:
    """Returns the part of a config's JSON that describes the language model, not a copy of it.

    Older multimodal configs hold the language model's keys at the top, as other models' do.
    """
    nested = config.get(text_section(model) or "")
    return nested if isinstance(nested, dict) else config


def vocab_size(model: Model) -> int | None:
    size = getattr(text_config(model), "vocab_size", None)
    return size if isinstance(size, int) else None


def with_vocab_size(model: Model, size: int) -> Model:
    """Patches the config; the tensors are the caller's to resize."""
    old = vocab_size(model)

    def resize(config: Json) -> None:
        text = text_settings(model, config)
        for holder in (config, text):
            holder |= {
                k: size for k in ("vocab_size", "decoder_vocab_size") if holder.get(k) == old
            }
        text["vocab_size"] = size

    return model if size == old else model.patched(CONFIG, resize)


def vocabulary_axes(model: Model) -> dict[str, int]:
    """The run-time tensors that have one entry for each token, and along which axis."""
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


def fitted_to(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """Sets the vocabulary size to that of these run-time tensors, which training resized."""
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
