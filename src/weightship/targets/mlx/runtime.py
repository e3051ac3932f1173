"""The jobs that need MLX: converting the saved model, and examining the export in mlx-lm.

Call the public functions in a worker process, through `run_isolated`. That process is kept from
importing torch, so nothing here may need it. The caller imports this module too, and importing
mlx-lm changes settings of transformers, so each job imports MLX only once it runs.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from weightship.errors import CheckFailed, InputError, first_line
from weightship.inference.predictions import Predictions
from weightship.model_tasks.chats import Chat
from weightship.model_tasks.text_generation import Prompt
from weightship.release.evidence import Passage
from weightship.tensors.lazy import Shape

if TYPE_CHECKING:
    from weightship.targets.mlx.loading import Loaded


@dataclass(frozen=True)
class Examination:
    """What to try on an MLX export.

    Attributes:
        source: The folder of the saved model.
        folder: The folder of the export.
        examples: The chats or texts for its tokenizer to prompt.
        ids: The tokens to run it on.
        in_float16: Whether to run it in its stored dtype as well.
        passage: The passage in which `verify --server` will compare a server with it, if any.
    """

    source: Path
    folder: Path
    examples: Sequence[Chat | str]
    ids: Sequence[int]
    in_float16: bool
    trust_remote_code: bool
    threads: int
    passage: Passage | None


@dataclass(frozen=True)
class Findings:
    """What mlx-lm makes of an export.

    Attributes:
        tensors: How many tensors were compared with the saved model's.
        windows: Each layer's attention window, or None for a layer that has none.
        prompts: What its tokenizer makes of each example, as the printed command serves it.
        logits: The export's logits, in float32.
        saved_logits: Those of the saved weights, under the export's config and with no rounding.
        layer_errors: The relative error of each quantised layer against its dequantised weights.
        overflow: The module in which the float16 run first overflowed, if it did.
        predictions: What the export predicts in the passage.
    """

    tensors: int
    windows: list[int | None]
    prompts: list[Prompt]
    logits: np.ndarray
    saved_logits: np.ndarray
    layer_errors: dict[str, float]
    overflow: str | None
    predictions: Predictions | None


def rehearse(config: bytes, shapes: Sequence[tuple[str, Shape]]) -> list[int | None]:
    """Has mlx-lm load a model of this config.json and these tensors, and returns its windows.

    MLX is lazy, so no weight is made. Raises InputError if mlx-lm cannot load such a model.
    """
    import mlx.core as mx

    from weightship.targets.mlx.loading import load_lazily

    arrays = {name: mx.zeros(shape, mx.bfloat16) for name, shape in shapes}
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch, _converting():
        Path(scratch, "config.json").write_bytes(config)
        Path(scratch, "model.safetensors").touch()
        return _windows(load_lazily(Path(scratch), lambda _: arrays, is_saved=True))


def convert(source: Path, folder: Path, bits: int | None, threads: int) -> None:
    """Converts the Hugging Face model in `source` to mlx-lm's format, in the new `folder`.

    The weights are quantised to `bits`, unless that is None. Only the shards, their index and
    config.json are written. Raises InputError if mlx-lm cannot convert the model.
    """
    from weightship.targets.mlx.converting import plan_export, write_export

    with _converting():
        config, conversions = plan_export(source, bits)
    write_export(folder, config, conversions, threads)


def template_arguments(
    source: Path, template: str | None, trust_remote_code: bool
) -> dict[str, bool]:
    """Returns what mlx-lm's server must give the chat template of the model in `source`.

    `template` takes the place of the tokenizer's own, unless it is None.
    """
    from weightship.targets.mlx.prompting import needed_variables, tokenizer_in

    tokenizer = tokenizer_in(source, trust_remote_code)
    tokenizer.chat_template = template or tokenizer.chat_template
    return needed_variables(tokenizer)


def examine(job: Examination) -> Findings:
    """Loads an export as mlx-lm's server does, compares its weights, prompts with it and runs it.

    Raises CheckFailed if mlx-lm cannot load or run it, or its weights are not the saved model's.
    """
    from weightship.targets.mlx.comparing import has_same_vectors, require_made_from
    from weightship.targets.mlx.prompting import served_prompts, tokenizer_in
    from weightship.targets.mlx.running import find_overflow, predict, run_in_float32
    from weightship.targets.mlx.slabs import slab_threads

    with slab_threads(job.threads) as pool:
        export, saved, prompts = _load(job.folder), _load(job.source, is_saved=True), []
        require_made_from(saved, export, pool)
        if job.examples:
            prompts = served_prompts(tokenizer_in(job.folder, job.trust_remote_code), job.examples)
        windows = _windows(export.model)
        logits, layer_errors = run_in_float32(export, job.ids, "Running mlx/ in mlx-lm", pool)
        saved_logits, config = logits, json.loads((job.folder / "config.json").read_bytes())
        if is_quantised := config.pop("quantization", None):
            del config["quantization_config"]
        with _with_config(job.source, config) as linked:
            exact = _load(linked, is_saved=True, is_reference=True)
            if is_quantised or not has_same_vectors(exact, saved):
                doing = "Running the saved weights in mlx-lm"
                saved_logits, _ = run_in_float32(exact, job.ids, doing, pool)
        overflow = find_overflow(_load(job.folder), job.ids, pool) if job.in_float16 else None
        predictions = predict(_load(job.folder), job.passage, pool) if job.passage else None
    count = len(saved.tensors)
    return Findings(
        count, windows, prompts, logits, saved_logits, layer_errors, overflow, predictions
    )


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    """Turns a failure of mlx-lm to build or quantise a model, within the block, into InputError."""
    try:
        yield
    except SystemExit:  # mlx-lm's OLMo exits if a package that it needs is missing.
        raise InputError("mlx-lm needs a further package for this model.") from None
    except Exception as error:  # A model's own class may raise anything.
        cause = first_line(error)
        raise InputError(f"mlx-lm cannot convert this model: {cause}\nRemove mlx.") from None


@contextlib.contextmanager
def _with_config(source: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder with `config`, and links to the weights in `source`.

    mlx-lm reads a config only from beside its weights.
    """
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        for path in source.glob("model*.safetensors"):
            Path(scratch, path.name).symlink_to(path)
        Path(scratch, "config.json").write_text(json.dumps(config))
        yield Path(scratch)


def _load(folder: Path, *, is_saved: bool = False, is_reference: bool = False) -> "Loaded":
    """Loads a folder lazily with mlx-lm, or raises CheckFailed."""
    from weightship.targets.mlx.loading import load

    try:
        return load(folder, is_saved=is_saved, is_reference=is_reference)
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot load mlx/: {first_line(error)}") from None


def _windows(model: Any) -> list[int | None]:
    """Returns how many tokens each layer's cache keeps, or None for one that keeps them all."""
    from mlx_lm.models.cache import make_prompt_cache

    return [
        getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
        for cache in make_prompt_cache(model)
    ]
