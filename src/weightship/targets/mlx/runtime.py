"""Loads a folder in mlx-lm, to tie it and to run it. For a process of its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, first_line, listed


def tie(source: Path, folder: Path) -> int:
    """Returns how many tensors there are. Both sides are named as mlx-lm names them.

    MLX rounds scales after it has chosen the codes, which hides a light adapter. So beside being
    near its source, each tensor must be exactly what quantising that gives.
    """
    import mlx.core as mx
    from mlx.utils import tree_flatten

    model = _load(folder)
    layers = {n: (m.group_size, m.bits) for n, m in model.named_modules() if "scales" in m}
    saved, found = (dict(tree_flatten(each.parameters())) for each in (_load(source), model))
    del model
    faults, count = [], len(saved)
    for name in list(saved):
        weight, module = saved.pop(name), name.removesuffix(".weight")
        if module in layers:
            parts = [found.pop(f"{module}.{leaf}") for leaf in ("weight", "scales", "biases")]
            is_same = all(map(mx.array_equal, parts, mx.quantize(weight, *layers[module])))
            is_same = is_same and _is_near(weight, parts, *layers[module])
        else:
            is_same = name in found and bool(mx.array_equal(weight, found.pop(name)))
        faults += [] if is_same else [f"values: {name}"]
        mx.clear_cache()
    if faults := faults + [f"extra: {name}" for name in found]:
        raise CheckFailed(f"mlx/ was not made from the saved model:{listed(faults)}")
    return count


def _is_near(weight: Any, parts: list[Any], group_size: int, bits: int) -> bool:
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


def logits_of(source: Path, folder: Path, ids: list[int]) -> list[np.ndarray]:
    """In float32: of the saved weights under the folder's config, then of the folder.

    If it is quantised, those of its dequantised weights come last.
    """
    from mlx_lm.utils import dequantize_model

    config = json.loads((folder / "config.json").read_bytes())
    if not config.pop("quantization", None):
        return [_run(_load(folder), ids)] * 2
    del config["quantization_config"]
    # mlx-lm reads a config beside its weights, so the saved ones are linked to this config.
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        for path in source.glob("model*.safetensors"):
            Path(scratch, path.name).symlink_to(path)
        Path(scratch, "config.json").write_text(json.dumps(config))
        saved = _run(_load(Path(scratch)), ids)
    model = _load(folder)
    return [saved, _run(model, ids), _run(dequantize_model(model), ids)]


def overflow_in(folder: Path, ids: list[int]) -> str | None:
    """Runs the folder in its own dtype. Returns where it first overflows, or None if finite."""
    model, running = _load(folder), ["the model"]
    overflows: list[str] = []
    for name, module in model.named_modules():
        if name and callable(module):
            _watch(module, name, running, overflows)
    if np.isfinite(_logits(model, ids).max(-1)).all():
        return None
    return next(iter(overflows), running[0])


def _watch(module: Any, name: str, running: list[str], overflows: list[str]) -> None:
    """Has a module note the overflows that it sees. MLX has no hooks, so it gets a subclass."""
    import mlx.core as mx

    plain = type(module)

    def note(values: Any) -> None:
        if isinstance(values, mx.array) and not mx.isfinite(values).all():
            overflows.append(running[-1])

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        note(next(iter(arguments), None))  # The module around this one computed its input.
        running.append(name)
        note(output := plain.__call__(self, *arguments, **options))
        running.pop()
        return output

    module.__class__ = type(plain.__name__, (plain,), {"__call__": call})


def _load(folder: Path) -> Any:
    from mlx_lm.utils import load_model

    try:
        return load_model(folder, lazy=True)[0]
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot load mlx/: {first_line(error)}") from None


def _run(model: Any, ids: list[int]) -> np.ndarray:
    import mlx.core as mx

    mx.clear_cache()
    model.set_dtype(mx.float32)
    return _logits(model, ids)


def _logits(model: Any, ids: list[int]) -> np.ndarray:
    import mlx.core as mx

    try:
        return np.array(model(mx.array([ids]))[0].astype(mx.float32))
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot run mlx/: {first_line(error)}") from None
