"""What transformers expects of a model, learnt by building it on the meta device."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.errors import InputError
from weightship.model.isolation import isolated
from weightship.model.libraries import explained
from weightship.model.model import Json, Model
from weightship.tensors.lazy import Shape

_OLD_BUFFERS = (r"inv_freq$", r"(attn|attention)\.bias$", r"_extra_state$")
_COUNT_LIMITS = {r"(layers|^n_layer|^num_blocks|^depth)$": 2_000, r"(experts|labels)$": 1_000_000}
_CUSTOM_CODE = (
    "If its own code defines the model and you trust that code, set trust_remote_code: true."
)


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model with no weights. All names are those at run time.

    Attributes:
        shapes: Every tensor of its state dict.
        ties: Groups of names that share one tensor, each led by the one that is saved.
    """

    skeleton: Any
    shapes: dict[str, Shape]
    parameters: frozenset[str]
    ties: tuple[tuple[str, ...], ...]

    @property
    def name(self) -> str:
        return type(self.skeleton).__name__

    @property
    def config(self) -> Any:
        return self.skeleton.config

    @functools.cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        return dict(self.skeleton.named_modules(remove_duplicate=False))

    def may_be_missing(self, name: str) -> bool:
        patterns = self.skeleton._keys_to_ignore_on_load_missing or ()
        # A mask token's embedding is used in training only, and some public models lack it.
        return name.endswith("masked_spec_embed") or any(re.search(p, name) for p in patterns)

    def may_be_surplus(self, name: str) -> bool:
        patterns = self.skeleton._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, name) for pattern in (*patterns, *_OLD_BUFFERS))

    def stays_float32(self, name: str) -> bool:
        patterns = self.skeleton._keep_in_fp32_modules_strict or ()
        return name not in self.parameters or any(re.search(p, name) for p in patterns)


def architecture_of(model: Model) -> Architecture:
    code = [file.fingerprint for name, file in model.files.items() if name.endswith(".py")]
    key = (model.files[CONFIG].read(), model.class_name, model.trust_remote_code, *code)
    slot = _slot(key)
    if not slot:
        slot.append(_build(model))
    return slot[0]


def is_text_generator(model: Model) -> bool:
    """Whether it is a decoder that continues text."""
    skeleton = architecture_of(model).skeleton
    takes_text = skeleton.main_input_name == "input_ids"
    return skeleton.can_generate() and takes_text and not skeleton.config.is_encoder_decoder


def without_fsdp_prefix(model: Model) -> tuple[Model, list[Change]]:
    """Gives the config its model's true class name.

    FSDP2 gives a model a subclass of its own, whose name `save_pretrained` then records.
    """
    match model.json().get("architectures"):
        case [str(name)] if name.startswith("FSDP"):
            plain = name.removeprefix("FSDP")
            change = action("Set", "set", f"the architecture to {plain}, which FSDP had renamed.")
            model = model.patched(CONFIG, lambda config: config.update(architectures=[plain]))
            return model, [change]
    return model, []


def load_config(model: Model) -> Any:
    label = model.files[CONFIG].label
    _check_counts(model.json(), label)
    model_type = model.json().get("model_type")
    if not model.trust_remote_code and str(model_type) not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{label}: transformers {transformers.__version__} does not know the model_type "
            f"{model_type!r}.\n{_CUSTOM_CODE}"
        )
    with explained(f"transformers cannot read {label}"), model.unpacked(CONFIG.__eq__) as folder:
        # Eager kernels: a config may name others, which would be fetched from the Hub and run.
        return transformers.AutoConfig.from_pretrained(
            folder,
            trust_remote_code=model.trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
        )


def check_generation_config(model: Model) -> None:
    """It is carried over as it is, and `from_pretrained` fails on one that it cannot read."""
    if GENERATION_CONFIG in model.files and architecture_of(model).skeleton.can_generate():
        label = model.files[GENERATION_CONFIG].label
        with explained(f"transformers cannot read {label}", "Is a number written as text?"):
            transformers.GenerationConfig.from_dict(model.json(GENERATION_CONFIG))


def _check_counts(config: Json, label: str) -> None:
    """transformers makes an object for each of these, even on the meta device."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(value, label)
        for pattern, limit in _COUNT_LIMITS.items():
            if isinstance(value, int) and value > limit and re.search(pattern, key):
                raise InputError(f"{label}: {key} is {value:,}; the limit is {limit:,}.")


@functools.lru_cache(maxsize=8)
def _slot(key: tuple[object, ...]) -> list[Architecture]:
    """Caches by key alone: a cached model would hold its files open after the run."""
    return []


def _build(model: Model) -> Architecture:
    config = load_config(model)
    with explained(f"transformers cannot build the model of {model.files[CONFIG].label}"):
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


def _model_class(model: Model, config: Any) -> Any:
    name = model.class_name or next(iter(config.architectures or ()), None)
    for reference in getattr(config, "auto_map", {}).values() if model.trust_remote_code else ():
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            with model.unpacked(CONFIG.__eq__) as folder:
                return transformers.dynamic_module_utils.get_class_from_dynamic_module(
                    reference, str(folder)
                )
    found = getattr(transformers, name, None) if name else None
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
        f"Correct `architectures`. {_CUSTOM_CODE}"
    )
