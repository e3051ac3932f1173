"""Runs onnxruntime-genai's builder: on a saved model, or as a rehearsal on one with no weights.

Call `run` and `rehearse` in a worker process, through `run_isolated`, since they patch the builder.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from weightship.errors import Error, InputError, first_line
from weightship.model.model import Model
from weightship.storage.files import MemoryFile
from weightship.targets.onnx.runtime import import_builder, import_onnxruntime

_OPTIONS = (
    "hf_token=false",
    # A cache of the window's size fails for any `max_length` that is below the window.
    "windowed_kv_cache=false",
    "exclude_mtp=true",  # A draft layer would be a second graph, which no check runs.
)
# The builder knows these text models only under the name of the multimodal model that holds them.
_PUBLISHED_AS = {
    "Gemma4ForCausalLM": "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForCausalLM": "Gemma4UnifiedForConditionalGeneration",
    "Ministral3ForCausalLM": "Mistral3ForConditionalGeneration",
    "Qwen3_5ForCausalLM": "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM": "Qwen3_5MoeForConditionalGeneration",
}


def is_supported(class_name: str) -> bool:
    """Tells whether the builder knows this transformers class, without importing it.

    It has no list of architectures, so its script's text is searched for the name.
    """
    spec = find_spec("onnxruntime_genai")
    assert spec and spec.origin
    script = Path(spec.origin).with_name("models") / "builder.py"
    name = _PUBLISHED_AS.get(class_name, class_name)
    return f'architectures[0] == "{name}"' in script.read_text("utf-8")


def run(model: Model, source: Path, folder: Path) -> None:
    """Builds the text decoder in `source` as float32 ONNX in `folder`, or raises InputError.

    `model` has the small files of `source`.
    """
    from weightship.model.architecture import architecture_of

    weights = type(architecture_of(model).skeleton).from_pretrained(source)
    # The builder computes with vectors in their own dtype, as when it adds 1 to a norm's weights.
    for parameter in weights.parameters():
        if parameter.ndim == 1:
            parameter.data = parameter.data.float()
    _build(weights, source, folder, model.trust_remote_code)


def rehearse(files: Sequence[tuple[str, bytes]], trusted: bool) -> None:
    """Builds the graph of the model with these small `files`, and has onnxruntime run it.

    The model is on the meta device, so no weight is made. Raises InputError if either step fails.
    `trusted` says whether the model's own code may run.
    """
    from weightship.model.architecture import architecture_of

    model = Model("the model", {}, {name: MemoryFile(name, data) for name, data in files}, trusted)
    skeleton = architecture_of(model).skeleton
    import_builder("builders.base").Model.save_model = _run_on_zeros
    with model.unpacked(lambda _: True) as source, _ones_for_missing_values():
        _build(skeleton, source, source / "onnx", trusted)


def _build(weights: Any, source: Path, folder: Path, trusted: bool) -> None:
    """Runs the mended builder on the transformers model `weights`, or raises InputError."""
    from weightship.targets.onnx.mending import mend_builder

    os.environ["HF_HUB_OFFLINE"] = "1"
    script, base = import_builder("builder"), import_builder("builders.base").Model
    make_graph, name = base.make_model, type(weights).__name__

    def make_model(self: Any, path: str) -> None:
        """Makes the graph from `weights`. Families have loaders of their own, hence this place."""
        self.load_weights = lambda _: weights
        make_graph(self, path)

    base.make_model = make_model
    mend_builder()
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        arguments = (None, str(source), str(folder), "fp32", "cpu", f"{scratch}/cache")
        try:
            options = script.parse_extra_options(*arguments, [*_OPTIONS, f"hf_remote={trusted}"])
            options["hf_details"]["hf_config"].architectures = [_PUBLISHED_AS.get(name, name)]
            script.create_model(*arguments, **options)
        except Error:
            raise
        except Exception as error:  # The builder raises anything for a setting that it lacks.
            cause = f"{type(error).__name__}: {first_line(error).replace(str(source), name)}"
            raise InputError(
                f"onnxruntime-genai's builder has {name}, but not with the layers or settings of "
                f"this config.json. It fails with {cause}\nRemove onnx."
            ) from None


@contextlib.contextmanager
def _ones_for_missing_values() -> Iterator[None]:
    """Makes a meta tensor give 1 when asked for its value, as for whether a bias is all zeros."""
    import torch

    class Ones(torch.overrides.TorchFunctionMode):
        """Answers the calls that read a meta tensor's value."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            """Runs a torch call, on a 1 in place of a meta tensor whose value it reads."""
            if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
                return func(torch.ones((), dtype=args[0].dtype))
            return func(*args, **(kwargs or {}))

    with Ones():
        yield


def _run_on_zeros(builder: Any, _folder: str) -> None:
    """Runs the builder's graph on one token, in place of saving it, or raises InputError.

    The weights become inputs, and all are views of one array of zeros.
    """
    import numpy as np
    import onnx_ir

    graph = builder.model.graph
    for name in list(graph.initializers):
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    graph.sort()
    sizes = {"past_sequence_length": 0, "kv_cache_dim": builder.head_size}
    shapes = {
        value: [size if isinstance(size, int) else sizes.get(size.value, 1) for size in value.shape]
        for value in graph.inputs
    }
    zeros = np.zeros(max(map(math.prod, shapes.values())), np.int64)  # No dtype is wider.
    inputs = {
        value.name: np.ndarray(shape, value.dtype.numpy(), zeros) for value, shape in shapes.items()
    }
    inputs["attention_mask"] = np.ones_like(inputs["attention_mask"])
    content, runtime = onnx_ir.to_proto(builder.model).SerializeToString(), import_onnxruntime()
    try:
        runtime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, inputs)
    except Exception as error:  # onnxruntime's errors share no class.
        raise InputError(
            f"onnxruntime cannot run this model's graph on a CPU: {first_line(error)}\nRemove onnx."
        ) from None
