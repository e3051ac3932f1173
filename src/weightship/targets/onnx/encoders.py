"""Exports and checks a model that answers in one pass. Each is for a process of its own."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from weightship.checks.measures import relative_error
from weightship.errors import CheckFailed, InputError, first_line
from weightship.release.manifest import Check, passed
from weightship.targets.onnx.runtime import GRAPH, onnxruntime

MAX_ERROR = 1e-4  # Of an output's largest value.
_LARGEST_SINGLE_FILE = 2**31 - (64 << 20)
_OUTPUTS = ("logits", "start_logits", "end_logits")
# The batch, and the length in tokens or frames. The export sees only the first.
_SHAPES = ((2, 16), (3, 29), (1, 7), (4, 50))
_SAMPLES_PER_FRAME = 320


@dataclass(frozen=True)
class Source:
    folder: Path
    class_name: str
    trust_remote_code: bool


class _Graph(torch.nn.Module):
    """The saved model in float32, with named inputs and outputs."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.is_pooled = (source.folder / "modules.json").exists()
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        if self.is_pooled:
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(
                str(source.folder),
                device="cpu",
                trust_remote_code=source.trust_remote_code,
                model_kwargs=options,
            )
            inner: Any = self.model.transformers_model
        else:
            kind = getattr(transformers, source.class_name)
            inner = self.model = kind.from_pretrained(source.folder, **options)
        self.config, self.main_input = inner.config, inner.main_input_name
        self.config.use_cache = False
        takes = inspect.signature(inner.forward).parameters
        # The first wav2vec2 models were trained on zeros as padding, and do worse with a mask.
        has_mask = getattr(self.config, "feat_extract_norm", None) != "group"
        self.inputs = [self.main_input]
        self.inputs += ["attention_mask"] * ("attention_mask" in takes and has_mask)
        has_types = "token_type_ids" in takes and getattr(self.config, "type_vocab_size", 0) > 1
        self.inputs += ["token_type_ids"] * has_types
        self.eval().requires_grad_(False)

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.is_pooled:
            found = self.model(dict(inputs))
            pooled = {"sentence_embedding": found["sentence_embedding"]}
            return {"last_hidden_state": found["token_embeddings"], **pooled}
        found = self.model(**inputs)
        names = [name for name in _OUTPUTS if name in found] or ["last_hidden_state"]
        return {name: found[name] for name in names}

    def example(self, batch: int, length: int) -> dict[str, torch.Tensor]:
        """Seeded noise. Each row is padded more than the one before it."""
        draw, config = torch.Generator().manual_seed(length), self.config
        if self.main_input == "pixel_values":
            side = getattr(config, "image_size", 224)
            shape = (batch, getattr(config, "num_channels", 3), side, side)
            return {"pixel_values": torch.randn(shape, generator=draw)}
        length *= {"input_values": _SAMPLES_PER_FRAME, "input_features": 8}.get(self.main_input, 1)
        mask = (
            torch.arange(length) < (length - torch.arange(batch) * (length // 7))[:, None]
        ).long()
        if self.main_input == "input_ids":
            ids = torch.randint(4, config.vocab_size, (batch, length), generator=draw)
            main = ids.where(mask > 0, getattr(config, "pad_token_id", None) or 0)
        elif self.main_input == "input_values":
            main = torch.randn(batch, length, generator=draw) * mask
        else:
            encoder = getattr(config, "encoder_config", config)
            width = getattr(encoder, "num_mel_bins", None) or config.feature_projection_input_dim
            main = torch.randn(batch, length, width, generator=draw) * mask[..., None]
        types = (torch.arange(length) > length // 2) * mask
        known = {self.main_input: main, "attention_mask": mask, "token_type_ids": types}
        return {name: known[name] for name in self.inputs}


def export(source: Source, folder: Path) -> list[str]:
    """Returns the names of the graph's inputs."""
    try:
        graph = _Graph(source)
        example = graph.example(*_SHAPES[0])
        free = {0: "batch"} | ({} if graph.main_input == "pixel_values" else {1: "length"})
        program = torch.onnx.export(
            graph,
            kwargs={"inputs": example},
            input_names=list(example),
            output_names=list(graph(example)),
            dynamic_shapes={"inputs": dict.fromkeys(example, free)},
            verbose=False,
        )
    except Exception as error:  # Tracing runs a model's own code.
        reason = first_line(error.__cause__ or error)
        raise InputError(f"A {source.class_name} cannot be exported to ONNX: {reason}") from None
    assert program is not None
    _without_traces(program.model)
    folder.mkdir()
    size = sum(each.nbytes for each in graph.parameters())
    program.save(folder / GRAPH, external_data=size > _LARGEST_SINGLE_FILE)
    return graph.inputs


def _without_traces(model: Any) -> None:
    """The exporter notes where each node came from, with the paths of this machine."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)


def check(source: Source, folder: Path, threads: int) -> Check:
    torch.set_num_threads(threads)
    graph = _Graph(source)
    errors: list[float] = []
    # A decoder with no padding token scores one text at a time.
    is_single = hasattr(graph.model, "score") and graph.config.pad_token_id is None
    try:
        session = onnxruntime().InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])
        for batch, length in _SHAPES[1:]:
            inputs = graph.example(1 if is_single else batch, length)
            expected = graph(inputs)
            found = session.run(list(expected), {name: t.numpy() for name, t in inputs.items()})
            errors += map(_error, (each.numpy() for each in expected.values()), found)
    except Exception as error:  # onnxruntime's errors share no class.
        raise CheckFailed(f"onnxruntime cannot run onnx/{GRAPH}: {first_line(error)}") from None
    detail = (
        f"off by {np.max(errors):.1e} of the largest output (bound {MAX_ERROR:g}), on "
        f"{len(_SHAPES) - 1} padded shapes that the export never saw"
    )
    if not np.max(errors) <= MAX_ERROR:
        raise CheckFailed(f"In onnxruntime, onnx/ does not answer like the saved model: {detail}.")
    return passed("onnx in onnxruntime", detail)


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    if expected.shape != found.shape:
        return np.inf
    return float(relative_error(expected, found, order=np.inf))
