"""Converts the saved model with mlx-lm, and loads the result there to check it.

Call the public functions in a worker process, through `run_isolated`. That process is kept from
importing torch, so this module must not need it.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, InputError, first_line, listed
from weightship.model_tasks.chats import CHATS, Chat
from weightship.model_tasks.text_generation import Prompt, prompts_of

GROUP_SIZE = 64
_SHARD_BYTES = 512 << 20  # A shard is held whole while it is saved.


@dataclass(frozen=True)
class Reading:
    """What mlx-lm makes of an exported folder, short of running its model.

    Attributes:
        tensors: How many tensors were compared with the saved model's.
        windows: Each layer's attention window, or None for a layer that has none.
        prompts: What its tokenizer makes of each example, as the printed command serves it.
    """

    tensors: int
    windows: list[int | None]
    prompts: list[Prompt]


def windows_for_config(config: bytes) -> list[int | None]:
    """Returns each layer's attention window in the model that mlx-lm builds from a config.json.

    MLX is lazy, so no weight is made. Raises InputError if mlx-lm cannot build the model.
    """
    from mlx_lm.utils import _get_classes

    settings = json.loads(config)
    with _converting():
        model_class, arguments = _get_classes(settings)
        return _windows(model_class(arguments.from_dict(settings)))


def convert(source: Path, folder: Path, bits: int | None) -> None:
    """Converts the Hugging Face model in `source` to mlx-lm's format, in the new `folder`.

    The weights are quantised to `bits`, unless that is None. Only the shards, their index and
    config.json are written. Raises InputError if mlx-lm cannot convert the model.
    """
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.utils import load_config, load_model, quantize_model

    config = json.loads((source / "config.json").read_bytes())
    nested_stops = (config.get("text_config") or {}).get("eos_token_id")
    if nested_stops is not None and load_config(source).get("eos_token_id") is None:
        config["eos_token_id"] = nested_stops  # mlx-lm looks only at the top.
    with _converting():
        model = load_model(source, lazy=True)[0]
        if bits:
            model, quantised = quantize_model(model, config, GROUP_SIZE, bits)
            config |= {key: quantised[key] for key in ("quantization", "quantization_config")}
    shards = _split_into_shards(dict(tree_flatten(model.parameters())))
    del model
    folder.mkdir()
    weight_map: dict[str, str] = {}
    count = len(shards)
    for number in range(1, count + 1):
        name = (
            f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
        )
        weight_map |= dict.fromkeys(shards[0], name)
        mx.save_safetensors(str(folder / name), shards.pop(0), metadata={"format": "mlx"})
        mx.clear_cache()
    for name, content in (
        ("config", config),
        ("model.safetensors.index", {"weight_map": weight_map}),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


def template_arguments(
    source: Path, template: str | None, trust_remote_code: bool
) -> dict[str, bool]:
    """Returns what mlx-lm's server must give the chat template of the model in `source`.

    `template` takes the place of the tokenizer's own, unless it is None.
    """
    tokenizer = _load_tokenizer(source, trust_remote_code)
    tokenizer.chat_template = template or tokenizer.chat_template
    return _template_arguments(tokenizer)


def read_folder(
    source: Path, folder: Path, examples: Sequence[Chat | str], trust_remote_code: bool
) -> Reading:
    """Loads the MLX export in `folder` as mlx-lm's server does, and has it prompt `examples`.

    Raises CheckFailed if mlx-lm cannot load it, or its weights are not those of the model in
    `source`.
    """
    tensors, prompts = _compare_with_source(source, folder), []
    if examples:
        tokenizer = _load_tokenizer(folder, trust_remote_code)
        variables = _template_arguments(tokenizer)
        stops = tokenizer.eos_token_ids
        prompts = prompts_of(tokenizer, stops, examples, is_dated=False, **variables)
    return Reading(tensors, _windows(_load_model(folder)), prompts)


def _compare_with_source(source: Path, folder: Path) -> int:
    """Raises CheckFailed unless the MLX export in `folder` has the weights of the `source` model.

    mlx-lm loads both, so that their tensor names agree. A quantised tensor must be near the
    original, and also exactly what quantising the original gives, because MLX's rounding of scales
    is coarse enough to hide a missing LoRA update. Any other tensor must be equal.

    Returns the number of tensors compared.
    """
    import mlx.core as mx
    from mlx.utils import tree_flatten

    model = _load_model(folder)
    layers = {n: (m.group_size, m.bits) for n, m in model.named_modules() if "scales" in m}
    saved, found = (dict(tree_flatten(each.parameters())) for each in (_load_model(source), model))
    del model
    faults, count = [], len(saved)
    for name in list(saved):
        weight, module = saved.pop(name), name.removesuffix(".weight")
        if module in layers:
            parts = [found.pop(f"{module}.{leaf}") for leaf in ("weight", "scales", "biases")]
            is_same = all(map(mx.array_equal, parts, mx.quantize(weight, *layers[module])))
            is_same = is_same and _is_near_source(weight, parts, *layers[module])
        else:
            is_same = name in found and bool(mx.array_equal(weight, found.pop(name)))
        faults += [] if is_same else [f"values: {name}"]
        mx.clear_cache()
    if faults := faults + [f"extra: {name}" for name in found]:
        raise CheckFailed(f"mlx/ was not made from the saved model:{listed(faults)}")
    return count


def compute_logits(source: Path, folder: Path, ids: list[int]) -> list[np.ndarray]:
    """Runs the MLX export in `folder` on `ids` in float32, and returns 2 or 3 arrays of logits.

    For a quantised export they are those of the original weights in `source` under the export's
    config, of the export, and of the export dequantised. For an unquantised one, the export's
    logits are returned twice.
    """
    from mlx_lm.utils import dequantize_model

    config = json.loads((folder / "config.json").read_bytes())
    if not config.pop("quantization", None):
        return [_float32_logits(_load_model(folder), ids)] * 2
    del config["quantization_config"]
    # mlx-lm reads a config beside its weights, so the saved ones are linked to this config.
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        for path in source.glob("model*.safetensors"):
            Path(scratch, path.name).symlink_to(path)
        Path(scratch, "config.json").write_text(json.dumps(config))
        saved = _float32_logits(_load_model(Path(scratch)), ids)
    model = _load_model(folder)
    return [saved, _float32_logits(model, ids), _float32_logits(dequantize_model(model), ids)]


def find_overflow(folder: Path, ids: list[int]) -> str | None:
    """Runs the MLX export on `ids` in its stored dtype, and names the first module that overflows.

    Returns None if the largest logit at every position is finite, and "the model" if one is not but
    no module was seen to overflow.
    """
    model, running = _load_model(folder), ["the model"]
    overflows: list[str] = []
    for name, module in model.named_modules():
        if name and callable(module):
            _watch_for_overflow(module, name, running, overflows)
    if np.isfinite(_logits(model, ids).max(-1)).all():
        return None
    return next(iter(overflows), running[0])


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    """Turns a failure of mlx-lm to build or quantise a model, within the block, into InputError."""
    try:
        yield
    except SystemExit:  # mlx-lm's OLMo exits if a package that it needs is missing.
        raise InputError("mlx-lm needs a further package for this model.") from None
    except Exception as error:  # A model's own class may raise anything.
        raise InputError(f"mlx-lm cannot convert this model: {first_line(error)}") from None


def _windows(model: Any) -> list[int | None]:
    """Returns how many tokens each layer's cache keeps, or None for one that keeps them all."""
    from mlx_lm.models.cache import make_prompt_cache

    return [
        getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
        for cache in make_prompt_cache(model)
    ]


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Loads a folder's tokenizer and stop tokens as `mlx_lm.load` does, or raises CheckFailed."""
    from mlx_lm.utils import load_config, load_tokenizer

    try:
        stops = load_config(folder).get("eos_token_id")
        return load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, stops)
    except Exception as error:  # A tokenizer's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot load the tokenizer: {first_line(error)}") from None


def _template_arguments(tokenizer: Any) -> dict[str, bool]:
    """Returns what mlx-lm must be told, to render a chat as its template does by default.

    If a request does not set `enable_thinking`, mlx-lm sets it by whether the vocabulary has a
    token such as `<think>`. The result is empty if that does no harm, or no value helps.
    """
    plain = [chat for chat in CHATS if not chat.variables]
    trained = [chat.rendered(tokenizer._tokenizer) for chat in plain]
    for variables in ({}, {"enable_thinking": not tokenizer.has_thinking}):
        if [chat.rendered(tokenizer, None, **variables) for chat in plain] == trained:
            return variables
    return {}


def _split_into_shards(weights: dict[str, Any]) -> list[dict[str, Any]]:
    """Groups the weights, in order, into safetensors shards of about 512 MiB.

    A new shard starts only at a `.weight`, which keeps it with the scales and biases that follow
    it.
    """
    shards: list[dict[str, Any]] = [{}]
    for name, weight in weights.items():
        # A shard ends only before a weight, whose scales and biases are computed with it.
        is_full = sum(each.nbytes for each in shards[-1].values()) > _SHARD_BYTES
        if is_full and name.endswith(".weight"):
            shards.append({})
        shards[-1][name] = weight
    return shards


def _is_near_source(weight: Any, parts: list[Any], group_size: int, bits: int) -> bool:
    """Tells whether an MLX-quantised tensor is as near to the original, `weight`, as it should be.

    `parts` is the quantised tensor: its packed integers, its scales and its biases. A value may be
    off by one quantisation step, plus 1% of its group's range.
    """
    import mlx.core as mx

    rows = [each.reshape(-1, each.shape[-1]) for each in (weight, *parts)]
    for first in range(0, len(rows[0]), 4096):
        exact, codes, scales, biases = (each[first : first + 4096] for each in rows)
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        error = mx.abs(mx.dequantize(codes, scales, biases, group_size, bits) - exact)
        # The end of a group's range may be cut by a step, and bfloat16 adds 1% of that range.
        allowed = mx.abs(scales) * (1 + 2**bits / 100)
        if not mx.all(error.reshape(*scales.shape, -1).max(-1) <= allowed + 1e-6):
            return False
    return True


def _watch_for_overflow(module: Any, name: str, running: list[str], overflows: list[str]) -> None:
    """Patches the MLX `module`, called `name`, to report NaN or infinity in its input or output.

    `running` is the shared stack of the names of the modules being called. A bad output appends
    `name` to `overflows`, and a bad input appends the calling module's name. MLX has no hooks, so
    the module's class is replaced by a subclass.
    """
    import mlx.core as mx

    plain = type(module)

    def note(values: Any) -> None:
        """Records the name of the running module if `values` is an array with NaN or infinity."""
        if isinstance(values, mx.array) and not mx.isfinite(values).all():
            overflows.append(running[-1])

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        """Calls the MLX module, and records NaN or infinity in its first argument or its output."""
        note(next(iter(arguments), None))  # The module around this one computed its input.
        running.append(name)
        note(output := plain.__call__(self, *arguments, **options))
        running.pop()
        return output

    module.__class__ = type(plain.__name__, (plain,), {"__call__": call})


def _load_model(folder: Path) -> Any:
    """Loads a folder lazily with mlx-lm, or raises CheckFailed."""
    from mlx_lm.utils import load_model

    try:
        return load_model(folder, lazy=True)[0]
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot load mlx/: {first_line(error)}") from None


def _float32_logits(model: Any, ids: list[int]) -> np.ndarray:
    """Casts the model to float32 in place, and returns its logits for the token ids."""
    import mlx.core as mx

    mx.clear_cache()
    model.set_dtype(mx.float32)
    return _logits(model, ids)


def _logits(model: Any, ids: list[int]) -> np.ndarray:
    """Runs the model in its present dtype, and returns a row of float32 logits for each id.

    Raises CheckFailed if mlx-lm cannot run it.
    """
    import mlx.core as mx

    try:
        return np.array(model(mx.array([ids]))[0].astype(mx.float32))
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot run mlx/: {first_line(error)}") from None
