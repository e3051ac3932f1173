"""Exports and checks a model that answers in one pass: an encoder, a classifier or a CTC model.

Call `export` and `check` in a worker process, through `run_isolated`.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from weightship.errors import CheckFailed, InputError, first_line
from weightship.inference.measures import relative_error
from weightship.release.manifest import Check, passed
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime

MAX_ERROR = 1e-4  # As a share of an output's largest magnitude.
_LARGEST_SINGLE_FILE = 2**31 - (64 << 20)  # Protobuf holds 2 GiB, less room for the graph.
_OUTPUTS = ("logits", "start_logits", "end_logits")
# The batch, and the length in tokens or frames. The export sees only the first.
_SHAPES = ((2, 16), (3, 29), (1, 7), (4, 50))
_SAMPLES_PER_FRAME = 320


@dataclass(frozen=True)
class Source:
    """What a worker process needs in order to load the saved model.

    Attributes:
        folder: The saved model's folder.
        class_name: Its class in transformers.
        trust_remote_code: Whether sentence-transformers may run code that comes with the model.
    """

    folder: Path
    class_name: str
    trust_remote_code: bool


def export(source: Source, folder: Path) -> list[str]:
    """Traces the model `source` to model.onnx in the new `folder`, and returns its input names.

    The batch size stays variable, and so does the sequence length of text or audio. Raises
    InputError if the model cannot be traced.
    """
    try:
        graph = _ExportableModel(source)
        example_inputs = graph.example_inputs(*_SHAPES[0])
        dynamic_axes = {0: "batch"} | ({} if graph.main_input == "pixel_values" else {1: "length"})
        program = torch.onnx.export(
            graph,
            kwargs={"inputs": example_inputs},
            input_names=list(example_inputs),
            output_names=list(graph(example_inputs)),
            dynamic_shapes={"inputs": dict.fromkeys(example_inputs, dynamic_axes)},
            verbose=False,
        )
    except Exception as error:  # Tracing runs a model's own code.
        reason = first_line(error.__cause__ or error)
        raise InputError(f"A {source.class_name} cannot be exported to ONNX: {reason}") from None
    assert program is not None
    _strip_node_metadata(program.model)
    folder.mkdir()
    size = sum(each.nbytes for each in graph.parameters())
    program.save(folder / GRAPH, external_data=size > _LARGEST_SINGLE_FILE)
    return graph.inputs


def check(source: Source, folder: Path, threads: int) -> Check:
    """Checks in onnxruntime that `folder`'s graph gives the outputs of the saved model `source`.

    The inputs are random, in shapes other than the one that was traced. Raises CheckFailed if the
    graph does not run, or is off by more than 1e-4 of an output's largest magnitude.
    """
    torch.set_num_threads(threads)
    graph = _ExportableModel(source)
    errors: list[float] = []
    # A decoder with no padding token scores one text at a time.
    is_single = hasattr(graph.model, "score") and graph.config.pad_token_id is None
    try:
        session = import_onnxruntime().InferenceSession(
            folder / GRAPH, providers=["CPUExecutionProvider"]
        )
        for batch, length in _SHAPES[1:]:
            inputs = graph.example_inputs(1 if is_single else batch, length)
            expected = graph(inputs)
            found = session.run(list(expected), {name: t.numpy() for name, t in inputs.items()})
            errors += map(_largest_error, (each.numpy() for each in expected.values()), found)
    except Exception as error:  # onnxruntime's errors share no class.
        raise CheckFailed(f"onnxruntime cannot run onnx/{GRAPH}: {first_line(error)}") from None
    detail = (
        f"off by {np.max(errors):.1e} of the largest output (bound {MAX_ERROR:g}), on "
        f"{len(_SHAPES) - 1} padded shapes that the export never saw"
    )
    if not np.max(errors) <= MAX_ERROR:
        raise CheckFailed(f"In onnxruntime, onnx/ does not answer like the saved model: {detail}.")
    return passed("onnx in onnxruntime", detail)


class _ExportableModel(torch.nn.Module):
    """The saved model in float32, wrapped to take and return tensors by name.

    A sentence-transformers folder is loaded with its pooling.

    Attributes:
        inputs: The names of the graph's inputs, with the model's main input first.
    """

    def __init__(self, source: Source) -> None:
        """Loads the saved model in float32 for inference, and chooses the ONNX graph's inputs."""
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
        parameters = inspect.signature(inner.forward).parameters
        # The first wav2vec2 models were trained on zeros as padding, and do worse with a mask.
        has_mask = getattr(self.config, "feat_extract_norm", None) != "group"
        self.inputs = [self.main_input]
        self.inputs += ["attention_mask"] * ("attention_mask" in parameters and has_mask)
        has_types = (
            "token_type_ids" in parameters and getattr(self.config, "type_vocab_size", 0) > 1
        )
        self.inputs += ["token_type_ids"] * has_types
        self.eval().requires_grad_(False)

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs the wrapped model, and returns the outputs that the ONNX graph should have, by name.

        A sentence-transformers model gives its token and sentence embeddings. Any other gives its
        logits, or its last hidden state if it has no logits.
        """
        if self.is_pooled:
            found = self.model(dict(inputs))
            pooled = {"sentence_embedding": found["sentence_embedding"]}
            return {"last_hidden_state": found["token_embeddings"], **pooled}
        found = self.model(**inputs)
        names = [name for name in _OUTPUTS if name in found] or ["last_hidden_state"]
        return {name: found[name] for name in names}

    def example_inputs(self, batch: int, length: int) -> dict[str, torch.Tensor]:
        """Returns a batch of seeded random inputs, with more padding in each later row.

        `length` counts tokens, or frames of sound. Images take their size from the config, and have
        no padding.
        """
        generator, config = torch.Generator().manual_seed(length), self.config
        if self.main_input == "pixel_values":
            side = getattr(config, "image_size", 224)
            shape = (batch, getattr(config, "num_channels", 3), side, side)
            return {"pixel_values": torch.randn(shape, generator=generator)}
        length *= {"input_values": _SAMPLES_PER_FRAME, "input_features": 8}.get(self.main_input, 1)
        mask = (
            torch.arange(length) < (length - torch.arange(batch) * (length // 7))[:, None]
        ).long()
        if self.main_input == "input_ids":
            ids = torch.randint(4, config.vocab_size, (batch, length), generator=generator)
            main = ids.where(mask > 0, getattr(config, "pad_token_id", None) or 0)
        elif self.main_input == "input_values":
            main = torch.randn(batch, length, generator=generator) * mask
        else:
            encoder = getattr(config, "encoder_config", config)
            width = getattr(encoder, "num_mel_bins", None) or config.feature_projection_input_dim
            main = torch.randn(batch, length, width, generator=generator) * mask[..., None]
        types = (torch.arange(length) > length // 2) * mask
        known = {self.main_input: main, "attention_mask": mask, "token_type_ids": types}
        return {name: known[name] for name in self.inputs}


def _strip_node_metadata(model: Any) -> None:
    """Removes an ONNX graph's metadata and docstrings in place, since they hold local paths."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)


def _largest_error(expected: np.ndarray, found: np.ndarray) -> float:
    """Returns the largest difference as a share of the largest expected magnitude.

    Arrays of different shapes give infinity.
    """
    if expected.shape != found.shape:
        return np.inf
    return float(relative_error(expected, found, order=np.inf))
