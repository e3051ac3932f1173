"""What transformers expects of a model: its class, its config, its tensors and their ties.

All of it is learnt by building the model on the meta device, which allocates no weights. No table
of model families is needed, and custom code works too. Start at `architecture_of`.
"""

import functools
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.errors import InputError
from weightship.model.libraries import explained, isolated
from weightship.model.model import Json, Model
from weightship.tensors.lazy import Shape

# Buffers and extra state that older checkpoints store, and that no model loads today.
_OLD_BUFFERS = (r"inv_freq$", r"(attn|attention)\.bias$", r"_extra_state$")
# The largest count that a config may give under a key that matches the pattern.
_COUNT_LIMITS = {r"(layers|^n_layer|^num_blocks|^depth)$": 2_000, r"(experts|labels)$": 1_000_000}
# The config key with the size of each kind of layer's window.
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_TEXT_CONFIG_KEYS = ("text_config", "decoder", "llm_config", "language_config")


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model as transformers builds it, with no weights. All names here are run-time names.

    Attributes:
        skeleton: The transformers model itself, on the meta device.
        shapes: The shape of every tensor in its state dict.
        parameters: The names of its parameters, as opposed to its buffers.
        ties: Groups of names that share one tensor. The name that is saved comes first.
    """

    skeleton: Any
    shapes: dict[str, Shape]
    parameters: frozenset[str]
    ties: tuple[tuple[str, ...], ...]

    @property
    def name(self) -> str:
        """The name of the model's class, such as `LlamaForCausalLM`."""
        return type(self.skeleton).__name__

    @property
    def config(self) -> Any:
        """The config object, in which transformers has filled in its defaults."""
        return self.skeleton.config

    @functools.cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        """Every module by its name. A shared module appears under each of its names."""
        return dict(self.skeleton.named_modules(remove_duplicate=False))

    def may_be_missing(self, name: str) -> bool:
        """Tells whether the tensor `name` is optional in this model's checkpoints.

        That holds for the names that the model's class lists as safe to lack, and for
        `masked_spec_embed`. Ties are not considered: callers excuse a tied copy themselves.
        """
        patterns = self.skeleton._keys_to_ignore_on_load_missing or ()
        # A mask token's embedding is used in training only, and some public models lack it.
        return name.endswith("masked_spec_embed") or any(re.search(p, name) for p in patterns)

    def may_be_surplus(self, name: str) -> bool:
        """Tells whether `name` is known to be harmless as an extra tensor in a checkpoint.

        That holds for the names that the model's class lists as ignorable, and for old buffers such
        as `inv_freq`.
        """
        patterns = self.skeleton._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, name) for pattern in (*patterns, *_OLD_BUFFERS))

    def is_exempt_from_casting(self, name: str) -> bool:
        """Tells whether a tensor keeps its dtype when the model is cast to another.

        Buffers do, and so do the parameters that the model's class requires in float32.
        """
        patterns = self.skeleton._keep_in_fp32_modules_strict or ()
        return name not in self.parameters or any(re.search(p, name) for p in patterns)


def architecture_of(model: Model) -> Architecture:
    """Returns the model's architecture, built on the meta device or taken from a small cache.

    The cache goes by the config's bytes, the class and any custom code, so repeated calls are
    cheap.

    Raises:
        InputError: transformers cannot read the config, or cannot build a model from it.
    """
    code = [file.fingerprint for name, file in model.files.items() if name.endswith(".py")]
    key = (model.files[CONFIG].read(), model.class_name, model.trust_remote_code, *code)
    slot = _cache_slot(key)
    if not slot:
        slot.append(_build_architecture(model))
    return slot[0]


def load_config(model: Model) -> Any:
    """Returns the model's config.json as transformers' config object, without building the model.

    Raises:
        InputError: The model type is unknown, the number of layers, experts or labels is absurd, or
            transformers cannot read the file.
    """
    label = model.files[CONFIG].label
    _check_counts(model.json(), label)
    model_type = model.json().get("model_type")
    runs_code = model.trust_remote_code and model.json().get("auto_map")
    if not runs_code and str(model_type) not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{label}: transformers {transformers.__version__} does not know the model_type "
            f"{model_type!r}.\n{_hint_for_unknown(model, 'model_type')}"
        )
    with (
        explained(f"transformers cannot read {label}", _hint_for_failed_code(model)),
        model.unpacked(CONFIG.__eq__) as folder,
    ):
        # Eager kernels: a config may name others, which would be fetched from the Hub and run.
        return transformers.AutoConfig.from_pretrained(
            folder,
            trust_remote_code=model.trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
        )


def is_text_generator(model: Model) -> bool:
    """Tells whether the model can generate, takes token ids, and is not an encoder-decoder."""
    skeleton = architecture_of(model).skeleton
    takes_text = skeleton.main_input_name == "input_ids"
    return skeleton.can_generate() and takes_text and not skeleton.config.is_encoder_decoder


def text_config_key(model: Model) -> str | None:
    """Returns the key, such as `text_config`, under which the language model's config is nested.

    Returns None if the model's config has no such nested config.
    """
    config = architecture_of(model).config
    # Custom code nests a config without declaring it in `sub_configs`.
    nested = (key for key in _TEXT_CONFIG_KEYS if hasattr(vars(config).get(key), "model_type"))
    return next((key for key in _TEXT_CONFIG_KEYS if key in config.sub_configs), next(nested, None))


def text_config(model: Model) -> Any:
    """Returns the language model's config object: a nested `text_config`, or else the top one."""
    config, section = architecture_of(model).config, text_config_key(model)
    return (section and getattr(config, section)) or config


def attention_window(model: Model) -> int | None:
    """Returns how many tokens a layer with a sliding window or chunks attends to, at the least.

    The result is None if every layer attends to the model's whole context.
    """
    config = text_config(model)
    # A config keeps keys that its class does not declare, and that its model never reads.
    declared = inspect.signature(type(config).__init__).parameters
    kinds = getattr(config, "layer_types", None) or [
        kind for kind, key in _WINDOW_KEYS.items() if key in declared or hasattr(type(config), key)
    ]
    sizes = (getattr(config, key, None) for kind, key in _WINDOW_KEYS.items() if kind in kinds)
    context = getattr(config, "max_position_embeddings", None) or math.inf
    return min((n for n in sizes if isinstance(n, int) and 0 < n < context), default=None)


def long_rope_start(model: Model) -> int | None:
    """Returns the length beyond which the model changes to other LongRoPE factors, if it does."""
    config = text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("long_factor") == rope.get("short_factor"):
        return None
    length = rope.get("original_max_position_embeddings")
    return length if length and length < config.max_position_embeddings else None


def text_config_json(model: Model, config: Json) -> Json:
    """Returns the language model's part of `config`, a parsed config.json: often `text_config`.

    It is no copy, so editing it edits `config`. If nothing is nested, `config` itself is returned.
    That includes older multimodal configs, which hold the language model's keys at the top.
    """
    nested = config.get(text_config_key(model) or "")
    return nested if isinstance(nested, dict) else config


def without_fsdp_prefix(model: Model) -> tuple[Model, list[Change]]:
    """Removes the `FSDP` prefix from the class name in the config's `architectures`.

    FSDP2 gives a model a subclass of its own, whose name `save_pretrained` then records.

    Returns:
        The model, and a change to report if the name had that prefix.
    """
    match model.json().get("architectures"):
        case [str(name)] if name.startswith("FSDP"):
            plain = name.removeprefix("FSDP")
            change = action("Set", "set", f"the architecture to {plain}, which FSDP had renamed.")
            model = model.patched(CONFIG, lambda config: config.update(architectures=[plain]))
            return model, [change]
    return model, []


def check_generation_config(model: Model) -> None:
    """Raises InputError unless transformers can read the model's generation_config.json.

    The file is carried over as it is, and `from_pretrained` fails on one that it cannot read. A
    model that lacks the file, or does not generate, passes.
    """
    if GENERATION_CONFIG in model.files and architecture_of(model).skeleton.can_generate():
        label = model.files[GENERATION_CONFIG].label
        with explained(f"transformers cannot read {label}", "Is a number written as text?"):
            transformers.GenerationConfig.from_dict(model.json(GENERATION_CONFIG))


@functools.lru_cache(maxsize=8)
def _cache_slot(key: tuple[object, ...]) -> list[Architecture]:
    """Returns the list that caches the architecture for a key; it is empty until one is built.

    The key is not the `Model` itself, whose files would then stay open after the run.
    """
    return []


def _build_architecture(model: Model) -> Architecture:
    """Builds the model on the meta device, and records its shapes, parameters and tied weights."""
    config, label = load_config(model), model.files[CONFIG].label
    with explained(f"transformers cannot build the model of {label}", _hint_for_failed_code(model)):
        model_class = _model_class(model, config)
        with isolated(), torch.device("meta"):
            skeleton = model_class._from_config(config, dtype=torch.float32)
    groups: dict[str, list[str]] = {}
    for alias, source in skeleton.get_expanded_tied_weights_keys(all_submodels=True).items():
        group = next((group for group in groups.values() if source in group), None)
        group = group or groups.setdefault(source, [source])
        group += [name for name in groups.pop(alias, [alias]) if name not in group]
    return Architecture(
        skeleton,
        {
            name: tuple(tensor.shape)
            for name, tensor in skeleton.state_dict().items()
            if isinstance(tensor, torch.Tensor)
        },
        frozenset(name for name, _ in skeleton.named_parameters(remove_duplicate=False)),
        tuple(map(tuple, groups.values())),
    )


def _hint_for_unknown(model: Model, key: str) -> str:
    """Returns advice for a model whose config names under `key` what transformers does not have."""
    if model.json().get("auto_map") and not model.trust_remote_code:
        return "Its own code defines the model. If you trust that, set trust_remote_code: true."
    return f"Correct `{key}` or, if the family is new, upgrade transformers."


def _hint_for_failed_code(model: Model) -> str:
    """Returns advice for a failure of trusted custom code, or "" if the model runs none."""
    config = model.json()
    if not (model.trust_remote_code and config.get("auto_map")):
        return ""
    if str(config.get("model_type")) in transformers.CONFIG_MAPPING:
        return f"transformers has {config['model_type']} built in: remove trust_remote_code."
    return (
        f"The model's own code must run with transformers {transformers.__version__}, and with the "
        "packages that are installed beside weightship."
    )


def _model_class(model: Model, config: Any) -> Any:
    """Returns the class to build: `model.class_name`, or else the first in `architectures`.

    Trusted custom code takes precedence over transformers' class of the same name. Where neither
    has that name, as with ChatGLM, the class is the one that the `auto_map` gives its users. If no
    class is named, the family's causal language model is used, or else its class with no head, such
    as `BertModel`.

    Raises:
        InputError: Neither transformers nor trusted custom code has a class of that name.
    """
    name = model.class_name or next(iter(config.architectures or ()), None)
    found = getattr(transformers, name, None) if name else None
    auto_map = getattr(config, "auto_map", {}) if model.trust_remote_code else {}
    custom = [each for each in auto_map.values() if str(each).endswith(f".{name}")]
    if not found:
        custom += [
            auto_map[key] for key in ("AutoModelForCausalLM", "AutoModel") if key in auto_map
        ]
    if custom:
        with model.unpacked(CONFIG.__eq__) as folder:
            return transformers.dynamic_module_utils.get_class_from_dynamic_module(
                custom[0], str(folder)
            )
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # Early Llama configs say LLaMAForCausalLM.
    if causal and (name is None or name.lower() == causal.__name__.lower()):
        return causal
    if name is None:
        return transformers.MODEL_MAPPING[type(config)]
    raise InputError(
        f"{model.files[CONFIG].label}: transformers has no model class {name!r}.\n"
        f"{_hint_for_unknown(model, 'architectures')}"
    )


def _check_counts(config: Json, label: str) -> None:
    """Raises InputError if the config asks for over 2,000 layers, or a million experts or labels.

    transformers makes a Python object for each, even on the meta device.
    """
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(value, label)
        for pattern, limit in _COUNT_LIMITS.items():
            if isinstance(value, int) and value > limit and re.search(pattern, key):
                raise InputError(f"{label}: {key} is {value:,}; the limit is {limit:,}.")
