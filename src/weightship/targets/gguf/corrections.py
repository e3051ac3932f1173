"""Corrects llama.cpp's converter where its file would be wrong, or would run only in new builds.

This module runs in the converter's process. The converter's names for the tensors and for the
settings are those of config.json and the saved files.
"""

from collections.abc import Callable, Iterable
from typing import Any

Config = dict[str, Any]

# The published GPT-2 stores its causal masks, which are no weights. The converter fails on them.
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")
_NEMOTRON_LAYERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def correct_converter(conversion: Any) -> None:
    """Patches the converter's package `conversion`, before it opens a model."""
    base, load = conversion.ModelBase, conversion.ModelBase.load_hparams

    def load_corrected(*arguments: Any, **options: Any) -> Config:
        """Returns the config as the converter reads it, with its family's correction."""
        config = load(*arguments, **options)
        text = config.get("text_config") or config
        if correct := _BY_MODEL_TYPE.get(text.get("model_type")):
            correct(text)
        return config

    base.load_hparams = staticmethod(load_corrected)
    # To recognise folders that are not transformers', it would import all of its 150 modules.
    base.load_hparams_guess = staticmethod(lambda folder: None)
    # The layers for multi-token prediction only draft tokens, and transformers neither runs nor
    # trains them. Ollama takes one for a layer of the model itself, and then cannot load the file.
    base.no_mtp = True


def correct_model(model: Any, base: Any) -> None:
    """Patches the converter's object for one model. `base` is the converter's `ModelBase`."""
    model._SHARED_INPUT_MERGES = ()  # Build 9222 and Ollama do not know the joined matrices.
    for name in [name for name in model.model_tensors if name.endswith(_GPT2_MASKS)]:
        del model.model_tensors[name]
    # llama.cpp picks LongRoPE's factors by the size of its context, and transformers by the length
    # of the text. `context.py` caps the text at the length for which the short ones hold.
    if "short_factor" in model.rope_parameters:
        model.rope_parameters["long_factor"] = model.rope_parameters["short_factor"]
    if model.hparams.get("model_type") == "gemma3n_text":
        _cut_embeddings(model, base)


def _cut_embeddings(model: Any, base: Any) -> None:
    """Cuts Gemma 3n's embeddings to its text tokens. The converter would pad them, in memory."""
    modify, rows = model.modify_tensors, model.hparams["vocab_size"]

    def modify_tensors(tensor: Any, name: str, layer: int | None) -> Iterable[tuple[str, Any]]:
        """Returns the converter's output tensors for one of the model's."""
        if "embed_tokens" in name or "lm_head" in name:
            return base.modify_tensors(model, tensor[:rows], name, layer)
        return modify(tensor, name, layer)

    model.modify_tensors = modify_tensors


def _gpt2(config: Config) -> None:
    """Restores a key that the converter reads, and transformers has dropped."""
    config.setdefault("n_ctx", config["n_positions"])


def _deepseek_v3(config: Config) -> None:
    """Names the router's function, which transformers has built in. llama.cpp assumes softmax."""
    config["scoring_func"] = "sigmoid"


def _gemma3n(config: Config) -> None:
    """Leaves out the tokens that the towers embed."""
    config["vocab_size"] = min(config["vocab_size"], config["vocab_size_per_layer_input"])


def _gemma4(config: Config) -> None:
    """Drops a key by which the converter would cut added tokens from the embedding."""
    config.pop("vocab_size_per_layer_input", None)


def _nemotron_h(config: Config) -> None:
    """Restores the published keys. transformers gives a dense model the settings of experts too."""
    config["rms_norm_eps"] = config["layer_norm_epsilon"]
    if kinds := config.get("layers_block_type"):
        config["hybrid_override_pattern"] = "".join(_NEMOTRON_LAYERS[kind] for kind in kinds)
    if "E" not in config["hybrid_override_pattern"]:
        for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            config.pop(key, None)


_BY_MODEL_TYPE: dict[str | None, Callable[[Config], None]] = {
    "deepseek_v3": _deepseek_v3,
    "gemma3n_text": _gemma3n,
    "gemma4_text": _gemma4,
    "gpt2": _gpt2,
    "nemotron_h": _nemotron_h,
}
