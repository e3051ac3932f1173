"""Runs a quantised folder in transformers with compressed-tensors, with its weights on disk.

Those libraries read the folder's config, match its tensors to the layers and dequantise them. Call
`run_folder` in a worker process, through `run_isolated`: importing compressed-tensors replaces the
process's loguru settings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checks.independent_reader import read_stored_tensors
from weightship.checks.server.probes import sentence_examples
from weightship.checks.task_answers import ask
from weightship.errors import CheckFailed, first_line, listed
from weightship.inference.building import instantiate
from weightship.inference.clients import Runnable
from weightship.inference.layers import first_layers_only, layers_of
from weightship.inference.overflow import run_watching_overflow
from weightship.inference.pieces import times_row_scales
from weightship.inference.predictions import Predictions, predict
from weightship.model.layout import Split
from weightship.model.model import Model
from weightship.model.plan import Adapted
from weightship.model_tasks.registry import task_named
from weightship.release.evidence import Probes
from weightship.targets.compressed.experts import with_stacks
from weightship.targets.compressed.quantising import SCALE_SUFFIX
from weightship.tensors.lazy import Tensor


@dataclass(frozen=True)
class Probe:
    """What an export is asked in one pass.

    Attributes:
        ids: The token ids whose logits are wanted, if any.
        task: The name of the task whose call is made, if there are `examples`.
    """

    ids: Sequence[int] = ()
    task: str = ""
    examples: Sequence[Any] = ()


@dataclass(frozen=True)
class Outputs:
    """What a model gives for a `Probe`: logits for each id, and an answer for each example."""

    logits: Sequence[np.ndarray]
    answers: Sequence[Any]


@dataclass(frozen=True)
class Job:
    """An FP8 or int8 folder, and what to run it on.

    Attributes:
        class_name: The class of transformers that loads it.
        unread: The stacks of experts that transformers cannot load, and is handed whole.
        plain: Is put to the first layers, with only the weights quantised.
        served: Is put to all layers, with the activations quantised too, as a server runs them.
        float16_ids: The token ids to run in float16, or none if the model does not load so.
        probes: What `verify --server` will ask, to be answered as a server does.
    """

    folder: Path
    class_name: str
    trust_remote_code: bool
    unread: tuple[Split, ...]
    plain: Probe
    served: Probe
    float16_ids: Sequence[int]
    threads: int
    probes: Probes | None


@dataclass(frozen=True)
class Run:
    """What the folder gave for a `Job`.

    Attributes:
        depth: How many layers ran for `plain`. They include one of each kind.
        overflow: The first module that overflowed in float16, if the output was not finite.
        predictions: A text generator's, in the passages of `probes`.
        answers: An embedder's or a reranker's, to the texts of `probes`.
    """

    depth: int
    plain: Outputs
    served: Outputs
    overflow: str | None
    predictions: Predictions | None
    answers: Sequence[Any]


def run_folder(job: Job) -> Run:
    """Runs an FP8 or int8 export in float32, with its own tokenizer or processor.

    torch is set to the job's threads for good. A missing tensor, and any failure while loading or
    running, raises CheckFailed.
    """
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    torch.set_num_threads(job.threads)
    written, label = open_checkpoint(str(job.folder)), f"{job.folder.name}/"
    tensors = _with_experts_dequantised(stored := read_stored_tensors(written), job.unread)
    model = Model(label, tensors, written.files, job.trust_remote_code, job.class_name)
    try:
        if unseen := sorted(stored.keys() ^ _names_that_transformers_finds(job.folder)):
            raise CheckFailed(f"transformers does not find the tensors of {label}:{listed(unseen)}")
        module = _load(model)
        runnable, depth = Runnable(model, job.folder, lambda: module), _depth_with_each_kind(module)
        module.apply(disable_quantization)
        plain = run_probe(runnable, job.plain, depth)
        module.apply(enable_quantization)
        served = run_probe(runnable, job.served)
        predictions, answers = _answer_probes(runnable, job.probes, job.served.task)
        overflow = _find_float16_overflow(model, job.float16_ids) if job.float16_ids else None
    except CheckFailed:
        raise
    except Exception as error:  # Whatever the libraries raise about a folder that they dislike.
        raise CheckFailed(f"transformers cannot run {label}: {first_line(error)}") from None
    return Run(depth, plain, served, overflow, predictions, answers)


@torch.no_grad()
def run_probe(runnable: Runnable, probe: Probe, depth: int | None = None) -> Outputs:
    """Puts a probe to the loaded `runnable.module`, or only to its first `depth` layers."""
    assert runnable.module is not None
    module = runnable.module()
    with first_layers_only(module.get_decoder(), depth):
        ids = torch.tensor([probe.ids])
        return Outputs(
            module(input_ids=ids, use_cache=False).logits[0].numpy() if probe.ids else (),
            ask(task_named(probe.task), runnable, probe.examples) if probe.examples else (),
        )


@torch.no_grad()
def _answer_probes(
    runnable: Runnable, probes: Probes | None, task: str
) -> tuple[Predictions | None, Sequence[Any]]:
    """Returns a text generator's predictions for `verify --server`, or another task's answers."""
    assert runnable.module is not None
    if probes is None:
        return None, ()
    if probes.texts:
        return None, ask(task_named(task), runnable, sentence_examples(probes))
    return predict(runnable.module(), probes.passages, with_noise=True), ()


def _names_that_transformers_finds(folder: Path) -> set[str]:
    """Opens the folder's index and shards as transformers does, and returns the tensors' names.

    The model is handed its tensors, so nothing else would show that those files can be opened.
    """
    files = [str(folder / SAFE_WEIGHTS_NAME)]
    if not (folder / SAFE_WEIGHTS_NAME).exists():
        files = get_checkpoint_shard_files(str(folder), str(folder / SAFE_WEIGHTS_INDEX_NAME))[0]
    names = set()
    for file in files:
        with safe_open(file, "pt") as opened:
            names |= {*opened.keys()}
    return names


def _with_experts_dequantised(
    stored: Mapping[str, Tensor], stacks: Sequence[Split]
) -> dict[str, Tensor]:
    """Returns the `stored` tensors, with lazy float32 `stacks` in place of their 8-bit parts."""
    tensors = dict(stored)
    for part in (part.name for stack in stacks for part in stack.parts):
        weight = times_row_scales(tensors[part], tensors.pop(part + SCALE_SUFFIX))
        assert weight  # The comparison of tensors has seen the shapes.
        tensors[part] = weight
    return with_stacks(tensors, stacks)


@torch.no_grad()
def _load(model: Model, *, in_float16: bool = False) -> Any:
    """Loads the quantised `model` with its weights on disk, ready to run."""
    module = instantiate(Adapted(model), streamed=True, in_float16=in_float16)
    with first_layers_only(module.get_decoder(), 1):  # The first pass unpacks all the weights.
        module(input_ids=torch.tensor([[0]]), use_cache=False)
    return module


def _depth_with_each_kind(module: Any) -> int:
    """Returns how many of the decoder's first layers it takes to have one of each kind.

    Layers are of one kind if the config gives them the same attention, and they have the same
    modules, quantised in the same way.
    """
    decoder = module.get_decoder()
    attention = getattr(module.config.get_text_config(), "layer_types", None) or ()
    kinds = [
        (
            attention[number : number + 1],
            [
                (n, type(m), getattr(m, "quantization_scheme", None))
                for n, m in layer.named_modules()
            ],
        )
        for number, layer in enumerate(layers_of(decoder))
    ]
    return max(map(kinds.index, kinds), default=0) + 1


@torch.no_grad()
def _find_float16_overflow(model: Model, ids: Sequence[int]) -> str | None:
    """Runs the quantised `model` on the token `ids` with float16 arithmetic.

    Returns None if the final output is finite, or else the name of the first module that overflows.
    """
    arguments = {"input_ids": torch.tensor([ids])}
    return run_watching_overflow(_load(model, in_float16=True), "forward", arguments).overflow
