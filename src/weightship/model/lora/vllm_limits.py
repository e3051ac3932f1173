"""Finds what would keep vLLM from running an unmerged adapter as it was trained.

vLLM refuses some adapters. Of others it skips a part, or all, and still reports success. Which it
does depends on its own code for each class of model, so only what has run in it is taken to work.
Start at `obstacles`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.keys import plain_name
from weightship.model.architecture import Architecture, architecture_of, text_config
from weightship.model.assembly import base_model
from weightship.model.compat.head import runtimes_without_head
from weightship.model.libraries import quietly
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.config import base_rewriting_init, unknown_settings, unmerged_variants
from weightship.model.lora.fitting import outside_language_model
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.runtime_tensors import runtime_tensors
from weightship.references import is_url
from weightship.tensors.compare import same_values

# The classes whose linear layers vLLM 0.32 adapts under transformers' names, and for each whether
# it adapts the embeddings and the head too. The tests serve every one.
CLASSES = {
    "Gemma2ForCausalLM": False,
    "Gemma3ForCausalLM": False,
    "Gemma3ForConditionalGeneration": False,
    "Gemma4ForConditionalGeneration": False,
    "Glm4MoeForCausalLM": False,
    "GptOssForCausalLM": False,
    "GraniteForCausalLM": True,
    "LlamaForCausalLM": True,
    "Mistral3ForConditionalGeneration": False,
    "MistralForCausalLM": False,
    "MixtralForCausalLM": True,
    "Phi3ForCausalLM": True,
    "Qwen2ForCausalLM": False,
    "Qwen2_5_VLForConditionalGeneration": False,
    "Qwen3ForCausalLM": True,
    "Qwen3MoeForCausalLM": True,
    "Qwen3VLForConditionalGeneration": True,
    "Qwen3_5ForConditionalGeneration": True,
    "SmolLM3ForCausalLM": False,
}
# What `--max-lora-rank` accepts.
_MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# PEFT saves the embeddings and the head beside their factors, and vLLM passes over those copies.
_SKIPPED = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
# Keys of a config that change no logits, or whose change shows in the adapter's tensors.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_token_id|.*dropout|.*dtype|use_cache|transformers_version|quantization_config"
    r"|vocab_size|tie_word_embeddings"
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def obstacles(plan: Plan) -> list[str]:
    """Returns a phrase for each thing that vLLM would refuse or skip, or has not been seen to run.

    The plan's release must be an unmerged adapter.
    """
    (adapter,), model, stored = plan.release.adapters, plan.release.model, plan.inputs.base
    assert stored is not None
    if not adapter.is_lora:
        return [f"the method {adapter.method}"]
    if not _is_loadable(stored):
        return ["a base that is no transformers folder on a disk or on the Hub"]
    base, _ = base_model(replace(model, files=stored.files, class_name=None), plan.inputs)
    of_model = list(_in_base(model, base)) or _in_modules(adapter, architecture_of(model))
    return [*_in_settings(adapter), *_in_other_tensors(adapter, base), *of_model]


def max_rank(adapter: Adapter) -> int | None:
    """Returns the least `--max-lora-rank` that admits a LoRA, or None if there is none."""
    return next((rank for rank in _MAX_RANKS if rank >= _highest_rank(adapter)), None)


def _is_loadable(base: Checkpoint) -> bool:
    """Tells whether `vllm serve` can be given the base: a folder that transformers saved."""
    is_folder = base.location.file is None and not is_url(base.label)
    has_weights = any(
        file.name.startswith(("model", "pytorch_model")) for file in base.weights.files
    )
    return is_folder and has_weights and CONFIG in base.files


def _highest_rank(adapter: Adapter) -> int:
    """Returns the highest rank in the config. vLLM counts it even if no module has it."""
    return max([adapter.config["r"], *(adapter.config.get("rank_pattern") or {}).values()])


def _in_settings(adapter: Adapter) -> Iterator[str]:
    """Yields the settings that make a LoRA compute something else than vLLM's layers do."""
    if adapter.config.get("use_dora"):
        yield "DoRA"
    if adapter.config.get("lora_bias"):
        yield "`lora_bias`"
    yield from (f"`{field}`" for field in (*unmerged_variants(adapter), *unknown_settings(adapter)))
    if method := base_rewriting_init(adapter):
        yield f"a base that {method} rewrites"
    if max_rank(adapter) is None:
        yield f"the rank {_highest_rank(adapter)}, which is above {_MAX_RANKS[-1]}"


def _in_other_tensors(adapter: Adapter, base: Model) -> Iterator[str]:
    """Yields phrases for the adapter's tensors that are not factors, which vLLM cannot use."""
    weights, resized, changed = runtime_tensors(base), [], []
    for key, tensor in adapter.saved().items():
        own = weights.get(plain_name(key))
        if own is not None and own.shape != tensor.shape:
            resized.append(plain_name(key))
        elif own is None or not (f".{key}".endswith(_SKIPPED) and same_values(own, tensor)):
            changed.append(plain_name(key))
    if resized:
        yield f"new tokens or labels, which resize `{min(resized)}`"
    if changed:
        yield f"weights that are saved whole, such as `{min(changed)}`"
    if adapter.config.get("trainable_token_indices"):
        yield "trainable tokens"
    elif not any(map(adapter.config.get, ("use_dora", "lora_bias"))):
        own_keys = (key for keys in adapter.keys_by_module().values() for key in keys)
        if others := [key for key in own_keys if not key.endswith(FACTORS)]:
            yield f"tensors beside the factors, such as `{min(others)}`"


def _in_base(model: Model, base: Model) -> Iterator[str]:
    """Yields the reason, if any, why vLLM would not build the adapted `model` from `base`."""
    architecture = architecture_of(model)
    is_own_class = type(architecture.skeleton).__module__.startswith("transformers.")
    if base.json().get("architectures") != [architecture.name]:
        yield f"the class `{architecture.name}`, which is not the base's"
    elif architecture.name not in CLASSES or not is_own_class:
        yield f"the class `{architecture.name}`"
    elif "modules.json" in model.files:
        yield "a model of sentence-transformers"
    elif "vLLM" in runtimes_without_head(base):
        yield "a head that differs from the embeddings"
    elif keys := _differing_settings(model, base):
        yield f"a config that differs from the base's in `{min(keys)}`"
    elif _prepares_images_otherwise(model, base):
        yield "image settings that differ from the base's"


def _in_modules(adapter: Adapter, architecture: Architecture) -> Iterator[str]:
    """Yields phrases for the adapted modules that vLLM does not adapt in a model of `CLASSES`."""
    adapted = set(adapter.adapted())
    ends = _embeddings_and_head(architecture) & adapted
    outside = outside_language_model(adapter, architecture)
    others = {
        name
        for name in adapted - ends - outside
        if not isinstance(architecture.modules.get(name), torch.nn.Linear) or ".router." in name
    }
    if ends and not CLASSES[architecture.name]:
        yield f"factors on `{min(ends)}` in this family"
    if outside:
        yield f"factors outside the language model, such as on `{min(outside)}`"
    if others:
        yield f"factors on experts or other layers that are not linear, such as `{min(others)}`"
    # vLLM joins each of these pairs into one layer, and then cannot adapt its parts as PEFT did.
    for name in sorted(adapted):
        owner, _, leaf = name.rpartition(".")
        if leaf == "in_proj_z" and f"{owner}.in_proj_qkv" not in adapted:
            yield "factors on `in_proj_z` without any on `in_proj_qkv`"
            return
        if leaf == "k_proj" and f"{owner}.v_proj" not in architecture.modules:
            yield "factors on a `k_proj` that also gives the values"
            return


def _embeddings_and_head(architecture: Architecture) -> set[str]:
    """Returns the names of the modules that take the tokens in and give the logits."""
    layers = (
        architecture.skeleton.get_input_embeddings(),
        architecture.skeleton.get_output_embeddings(),
    )
    return {name for name, layer in architecture.modules.items() if layer in layers}


def _differing_settings(model: Model, base: Model) -> list[str]:
    """Returns the settings of the base's language model that a config saved in training changes."""
    trained, own = (text_config(each).to_dict() for each in (model, base))
    return [k for k in own if trained.get(k) != own[k] and not _WITHOUT_EFFECT.fullmatch(k)]


def _prepares_images_otherwise(model: Model, base: Model) -> bool:
    """Tells whether the release's image processor differs from the base's, which vLLM uses."""
    if all(model.json(name) == base.json(name) for name in _PROCESSOR_FILES):
        return False
    return _image_settings(model) != _image_settings(base)


def _image_settings(model: Model) -> dict[str, Any] | None:
    """Returns all the settings of the model's image processor, or None if it has none."""
    from transformers import AutoImageProcessor

    with quietly(), model.unpacked(lambda name: name.endswith("config.json")) as folder:
        try:
            return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()
        except (OSError, ValueError):
            return None
