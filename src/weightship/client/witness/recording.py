"""`record_witness`, which measures the model in memory and puts a witness's record together.

The keys of the dicts that are built here are the file's format. checkpoints/witness.py reads them.
"""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import file, probes
from .passes import run_probe, sample_small_modules
from .safeguards import preserve_tokenizer_limits, refuse_split_model, undisturbed
from .seeds import sample_indices
from .settings import config_text, generation_settings, processor_settings, text_record
from .sketch import Sketch, row_sums, sketch_of
from .weights import Weight, is_rescaled, lora_scale_of, quantisation_of, trained_tokens, weights_of
from .wrappers import defer_forward_errors, four_bit_state, is_fsdp1, is_sharded, reshard, unwrapped

# Each weight is sampled on a square grid, which shrinks where a model has thousands of them.
_MAX_SIDE = 16
_WEIGHT_SAMPLES = 1 << 18
# The sketches' groups of rows grow until a model has no more than this many of them.
_SKETCH_GROUPS = 1 << 16
_ANSWER_ROWS = 64
_ANSWER_COLUMNS = 32

_log = logging.getLogger(__name__)


def record_witness(
    model: nn.Module,
    tokenizer: Any,
    folder: str | os.PathLike[str],
    *,
    prompts: Sequence[str] = (),
    step: int | None = None,
) -> Path | None:
    """Writes `witness.safetensors` into the folder of a checkpoint that was just saved.

    Training goes on as it would have, and a failure is logged, never raised. Under FSDP, every
    rank must call this.

    Args:
        model: As it is trained: with PEFT, DDP, FSDP or a module of your own around it.
        tokenizer: The tokenizer or processor, or None for a model that has none.
        prompts: Texts to probe with, in place of the built-in ones. They are kept in the file.
        step: The training step, by which reports name the witness.

    Returns:
        The file. None after a failure, and on all ranks but the first.
    """
    try:
        is_writer = not torch.distributed.is_available() or not (
            torch.distributed.is_initialized() and torch.distributed.get_rank()
        )
        if not (is_writer or is_sharded(model)):
            return None
        record = _build_record(model, tokenizer, [prompts] if isinstance(prompts, str) else prompts)
        if not is_writer:
            return None
        saved = {"step": step, "saved": file.fingerprints_in(Path(folder))}
        return file.write(record | saved, Path(folder))
    except Exception as error:  # No fault of ours is worth a training run.
        _log.warning("No witness was recorded in %s: %s", folder, _reason(error))
        return None


def _build_record(model: nn.Module, processor: Any, prompts: Sequence[str]) -> dict[str, Any]:
    """Measures a model's weights, outputs, configs and tokenizer, and returns a witness's content.

    The caller adds the training step and the fingerprints of the saved files. Raises ValueError if
    the model cannot be recorded, or if there are too many prompts.
    """
    entry, hf_model = _entry_and_hf_model(model)
    refuse_split_model(hf_model)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer = tokenizer if hasattr(tokenizer, "get_vocab") else None
    if len(prompts) > file.MAX_PROMPTS or sum(map(len, prompts)) > file.MAX_TEXT_CHARACTERS // 2:
        raise ValueError(
            f"the limit for prompts is {file.MAX_PROMPTS}, "
            f"with {file.MAX_TEXT_CHARACTERS // 2:,} characters in all"
        )
    with preserve_tokenizer_limits(tokenizer):
        text = text_record(tokenizer, processor, prompts or probes.TEXTS) if tokenizer else None
        ids, tokens = _probe_ids(hf_model, tokenizer, prompts)
    with undisturbed(model):
        # Before the weights: FSDP finds out which module is its root in a forward pass.
        with _collect_dtypes(hf_model) as dtypes:
            passes, failures = _record_passes(entry, hf_model, ids, tokens)
        small = list(
            {_kind_and_values(each): each for each in sample_small_modules(hf_model)}.values()
        )
        reshard(model)
        weights, schemes = _record_weights(model, hf_model)
    return {
        "architecture": type(hf_model).__name__,
        "libraries": {
            name: sys.modules[name].__version__
            for name in ("torch", "transformers", "peft")
            if name in sys.modules
        },
        "config": config_text(hf_model.config),
        "generation": generation_settings(hf_model),
        "processor": processor_settings(processor),
        "attention": str(hf_model.config._attn_implementation),
        "precision": _dtype_name(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)),
        "weights": weights,
        "quantisations": schemes,
        "small_modules": small[: file.MAX_SMALL_MODULES],
        "passes": passes,
        "failures": failures,
        "text": text,
    }


def _entry_and_hf_model(model: nn.Module) -> tuple[Any, Any]:
    """Returns the module to call for a forward pass, and the transformers model inside `model`.

    The module to call is the outermost FSDP1 or PEFT wrapper, or else the transformers model
    itself.
    """
    from transformers import PreTrainedModel

    cores = [(n, each) for n, each in model.named_modules() if isinstance(each, PreTrainedModel)]
    if not cores:
        raise ValueError(f"a {type(model).__name__} holds no transformers model")
    path = cores[0][0].split(".")
    above = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    # Not DDP, which would wait for the other ranks, nor a module with inputs of its own.
    entries = [each for each in above if is_fsdp1(each) or _is_peft_model(each)]
    return (*entries, cores[0][1])[0], cores[0][1]


def _is_peft_model(module: Any) -> bool:
    """Tells whether a module is a PeftModel that takes a transformers model's inputs.

    One around a pipeline of sentence-transformers does not. PEFT is not imported for this.
    """
    from transformers import PreTrainedModel

    if not ("peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)):
        return False
    inner = module.get_base_model()
    return isinstance(inner._modules.get("_orig_mod", inner), PreTrainedModel) or is_fsdp1(inner)


def _probe_ids(hf_model: Any, tokenizer: Any, prompts: Sequence[str]) -> tuple[list[int], int]:
    """Returns the token ids to test `hf_model` on, at most 256, and the size of its vocabulary.

    The ids encode the start of `prompts` or of built-in texts, if there is a tokenizer, followed by
    seeded random ids. The size leaves out embedding rows past the tokenizer's last id. A model with
    no vocabulary gives `([], 0)`.
    """
    rows = getattr(hf_model.config.get_text_config(decoder=True), "vocab_size", None)
    if not isinstance(rows, int):
        return [], 0
    if not tokenizer:
        # The last rows may be spare ones, which a recipe is free to give to new tokens.
        return probes.token_ids(hf_model, [], rows // 2), rows
    texts = prompts or probes.TEXTS
    ids = [index for text in texts for index in tokenizer.encode(text, add_special_tokens=False)]
    token_count = min(rows, len(tokenizer))
    ids = ids if prompts else ids[: probes.BUILT_IN_TEXT_TOKENS]
    return probes.token_ids(hf_model, ids, token_count), token_count


@contextlib.contextmanager
def _collect_dtypes(hf_model: nn.Module) -> Iterator[set[torch.dtype]]:
    """Yields a set that collects the float types that the model computes in, in the `with` block.

    It starts with float32, and on CUDA with float16 too, which is as precise as TF32.
    """
    dtypes = {torch.float32}
    if any(parameter.is_cuda for parameter in hf_model.parameters()):
        dtypes.add(torch.float16)  # TF32 has as many digits, and is on for convolutions.

    def note(module: nn.Module, _: Any, output: Any) -> None:
        """Adds bfloat16 or float16 to `dtypes`, if the module returned it or computes in it."""
        for dtype in (getattr(output, "dtype", None), vars(module).get("compute_dtype")):
            if dtype in (torch.bfloat16, torch.float16):
                dtypes.add(dtype)

    with contextlib.ExitStack() as stack:
        for module in hf_model.modules():
            if not module._modules:
                stack.callback(module.register_forward_hook(note).remove)
        yield dtypes


def _record_passes(
    entry: Any, hf_model: Any, ids: list[int], token_count: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """Runs a model on a witness's test inputs, and returns a record of each run and any error text.

    There is an ordinary forward pass, one that feeds each transformer block noise, and one for each
    image or audio encoder. `hf_model` is the transformers model, and `entry` the wrapper to call it
    through. A failure ends the runs but is not raised, because the weights still identify the
    model.
    """

    def forward(**arguments: Any) -> Any:
        """Runs the model's forward pass, and raises any error only once FSDP has cleaned up."""
        with defer_forward_errors(entry):
            return entry(**arguments)

    passes, failures = [], []
    try:
        inputs = probes.main_inputs(hf_model, ids)
        for is_isolating in (False, True):
            passes.append(
                _record_pass(
                    forward, hf_model, "forward", inputs, token_count, is_isolating=is_isolating
                )
            )
        for method, inputs in probes.tower_inputs(hf_model):
            if is_sharded(entry):  # FSDP gathers the weights only for a call of the whole model.
                raise ValueError(f"{method} cannot be called under FSDP")
            passes.append(
                _record_pass(
                    getattr(hf_model, method), hf_model, method, inputs, 0, is_isolating=True
                )
            )
    except Exception as error:
        failures.append(_reason(error))
    return passes, failures


def _record_pass(
    call: Any,
    hf_model: Any,
    method: str,
    inputs: probes.Inputs,
    token_count: int,
    *,
    is_isolating: bool,
) -> dict[str, Any]:
    """Runs `hf_model` on one test input, and returns a witness's record of that run.

    The record has the inputs, and up to 64 rows of the output with up to 32 values from each. With
    `is_isolating`, each transformer block is fed noise and is sampled too. If that is off and the
    output is logits over tokens, the values are the largest among the first `token_count` ids;
    otherwise they are picked by a seed.
    """
    answer, blocks = run_probe(call, hf_model, method, inputs, is_isolating=is_isolating)
    rows = sample_indices("answer", len(answer), _ANSWER_ROWS)
    is_over_tokens = (
        hf_model.get_output_embeddings() is not None and answer.shape[1] >= token_count > 0
    )
    picked = answer[rows, : token_count if is_over_tokens else None].to("cpu", torch.float32)
    if is_over_tokens and not is_isolating:
        columns = picked.topk(min(_ANSWER_COLUMNS, token_count)).indices
    else:
        columns = torch.tensor(
            [sample_indices(f"row {n}", picked.shape[1], _ANSWER_COLUMNS) for n in rows]
        )
    return {
        "method": method,
        "inputs": inputs,
        "is_isolating": is_isolating,
        "blocks": blocks,
        "height": len(answer),
        "is_over_tokens": is_over_tokens,
        "rows": rows,
        "columns": columns.tolist(),
        "values": picked.gather(1, columns),
    }


def _record_weights(
    model: nn.Module, hf_model: Any
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Samples and sums up each non-empty weight of `hf_model`, the transformers model in `model`.

    Returns a witness's record of each, and the list of quantisation schemes that those records
    refer to. If a weight cannot be read, ValueError is raised only after the last one, so that
    other ranks are not left waiting.
    """
    count = sum(len(module._parameters) for module in hf_model.modules())
    side = max(2, min(_MAX_SIDE, math.isqrt(_WEIGHT_SAMPLES // max(count, 1))))
    schemes: list[dict[str, Any]] = []
    records, sketches, failure = [], _Sketches(), None
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if is_fsdp1(module) and any(each is hf_model for each in module.modules()):
                stack.enter_context(unwrapped(module))
        for kind in {"cpu", *(parameter.device.type for parameter in hf_model.parameters())} - {
            "meta"
        }:
            stack.enter_context(torch.autocast(kind, enabled=False))
        for weight in weights_of(hf_model):
            try:
                if failure is None and 0 not in weight.shape:
                    records.append(_weight_record(weight, side, schemes))
                    sketches.add(weight)
            except Exception as error:  # Not raised yet: the other ranks wait at the next weight.
                failure = ValueError(f"{weight.name}: {_reason(error)}")
    if failure:
        raise failure
    for record, sketch in zip(records, sketches.all, strict=True):
        record["sketch"] = vars(sketch) | {"precision": _dtype_name(sketch.precision)}
    return records, schemes


class _Sketches:
    """Sketches one weight after another, all with groups of one size.

    Under FSDP, a weight's shape is known only while it is gathered. So the size cannot be chosen
    beforehand, and is doubled whenever there are too many groups.
    """

    def __init__(self) -> None:
        self.all: list[Sketch] = []
        self._group, self._count = 1, 0

    def add(self, weight: Weight) -> None:
        """Appends to `self.all` the sketch of `weight`: a few weighted sums for each group of rows.

        The sums include any LoRA update. If the sketches together grow too large, they are all
        shrunk by doubling the number of rows in a group.
        """
        sums = row_sums(weight.matrix())
        self.all.append(sketch_of(weight.with_update(sums), self._group))
        self._count += len(self.all[-1].sums)
        # Each weight takes room of its own in the file, and needs at least one group.
        while self._count > max(_SKETCH_GROUPS - len(self.all), len(self.all)):
            self._group *= 2
            self.all = [sketch.in_groups_of(self._group) for sketch in self.all]
            self._count = sum(len(sketch.sums) for sketch in self.all)


def _weight_record(weight: Weight, side: int, schemes: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns a witness's record of one weight, with fields such as its shape and a grid of values.

    The base values and any LoRA update are stored separately. The grid's rows and columns are
    seeded, and there are about `side` of each, with more rows for a narrow weight or an embedding.
    A quantised weight's record holds the index of its quantisation scheme in `schemes`, to which a
    new scheme is appended.
    """
    height = weight.shape[0] if weight.shape else 1
    columns = sample_indices(f"columns of {weight.name}", weight.width, side)
    rows = sample_indices(f"rows of {weight.name}", height, side * min(side // len(columns), 4))
    # Training often changes just a few tokens' rows: the last ones, or those that PEFT was given.
    trained = trained_tokens(weight.layer)
    if isinstance(weight.module, nn.Embedding) or trained:
        rows = sorted(
            {*rows, height - 1, *(trained[n] for n in sample_indices("", len(trained), side))}
        )
    grid = torch.cartesian_prod(torch.tensor(rows), torch.tensor(columns)).unbind(1)
    record = {
        "name": weight.name,
        "shape": weight.shape,
        "rows": rows,
        "columns": columns,
        "base": weight.base(*grid),
        "is_trained": weight.is_trained,
    }
    if weight.update:
        record["update"] = weight.update.at(*grid)
        record["scale"] = lora_scale_of(weight)
        record["is_rescaled"] = is_rescaled(weight)
    if scheme := quantisation_of(weight):
        if scheme not in schemes:
            schemes.append(scheme)
        record["quantisation"] = schemes.index(scheme)
        if scheme.get("scale_block"):
            record["mean_scale"] = float(four_bit_state(weight.module).offset)
    return record


def _kind_and_values(sample: dict[str, Any]) -> object:
    """Returns a hashable key for a sampled RoPE table or activation function, to drop duplicates.

    The key is its kind and its values, without its name.
    """
    return sample["kind"], *sample["values"].tolist()


def _dtype_name(dtype: torch.dtype) -> str:
    """Returns a dtype's name as a witness stores it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def _reason(error: Exception) -> str:
    """Returns an error's first line, cut at 300 characters, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
