"""The ONNX target: exports a float32 graph, and checks it in onnxruntime."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from weightship.changes import Change, remark
from weightship.checks.logits import Match, check_logits, not_run_if_too_large
from weightship.errors import InputError, require_extra
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check
from weightship.storage.files import File
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.onnx.runtime import GRAPH
from weightship.targets.target import (
    Reference,
    SavedModel,
    Target,
    Written,
    tokenizer_of,
    worker_threads,
)

if TYPE_CHECKING:
    from weightship.targets.onnx.encoders import Source

_INPUTS = ("input_ids", "input_values", "input_features", "pixel_values")
_DECODER = Match(
    "onnx in onnxruntime-genai",
    "In onnxruntime-genai, onnx/ does not answer like the saved model",
    "Its builder may lack a setting of config.json.",
)
_RUN_ENCODER = """import onnxruntime

session = onnxruntime.InferenceSession("{graph}")
outputs = session.run(None, inputs)  # NumPy arrays under the names {names}."""
_RUN_DECODER = """import onnxruntime_genai as genai

model = genai.Model(".")
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens(genai.Tokenizer(model).encode(prompt))
while not generator.is_done():
    generator.generate_next_token()"""


@dataclass(frozen=True)
class OnnxTarget(Target):
    """Exports `onnx/`: built by onnxruntime-genai for a text decoder, and traced for others."""

    settings: bool
    name: ClassVar[str] = "onnx"
    title: ClassVar[str] = "export-ONNX"
    libraries: ClassVar[tuple[str, ...]] = ("onnxscript", "onnxruntime", "onnxruntime-genai")

    def inputs(self) -> list[File]:
        """Raises InputError unless the `onnx` extra is installed, and returns an empty list.

        The export depends on no files other than the model's.
        """
        for module in ("onnxscript", "onnxruntime", "onnxruntime_genai", "sentence_transformers"):
            require_extra("onnx", module, "onnx: true")
        return []

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns a sentence on what `onnx/` will hold, before anything is written.

        Raises InputError if the planned model is unsupported, does not fit in memory or has an
        unmerged adapter, or if `plan` is None because the recipe has no checkpoint.
        """
        from weightship.model.architecture import architecture_of
        from weightship.targets.onnx import decoders

        model = (plan := require_merged(plan, "onnx")).release.model
        skeleton = architecture_of(model).skeleton
        if _is_decoder(model) and not decoders.is_supported(plan.architecture):
            raise InputError(
                f"onnxruntime-genai has no text-only {plan.architecture}.\nRemove onnx."
            )
        if skeleton.config.is_encoder_decoder or skeleton.main_input_name not in _INPUTS:
            raise InputError(
                f"onnx is for encoders, classifiers, CTC models and decoders, and a "
                f"{plan.architecture} is none.\nRemove onnx."
            )
        for too_large in not_run_if_too_large(model, "onnx"):
            raise InputError(f"Exporting to ONNX holds the whole model: {too_large.detail}.")
        return (_description(model),)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Exports the saved `model` to a float32 ONNX graph in `folder`, in a worker process.

        Adds a model card and files such as the tokenizer's, and returns the hashes of all files.
        `model` must not be None.
        """
        from weightship.inference.chat import stop_ids
        from weightship.targets.onnx import decoders, encoders
        from weightship.writer.saving import check_free_space

        assert model is not None
        check_free_space(folder.parent, sum(4 * each.numel for each in model.tensors.values()))
        planned, usage = model.planned, _RUN_DECODER
        if _is_decoder(planned):
            stops = stop_ids(planned, tokenizer_of(planned))
            run_isolated(decoders.build, model.folder, folder, stops)
        else:
            names = run_isolated(encoders.export, _encoder_source(planned, model.folder), folder)
            usage = _RUN_ENCODER.format(graph=GRAPH, names=", ".join(names))
        return finish_folder(model, folder, _description(planned), library="onnx", usage=usage)

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Runs the ONNX graph in `folder`, and compares its outputs with the saved model's.

        The graph runs in a worker process. A difference beyond the tolerance raises CheckFailed.
        """
        from weightship.targets.onnx import decoders, encoders

        assert reference is not None
        if not _is_decoder(model := reference.model):
            source = _encoder_source(model, folder.parent)
            return (run_isolated(encoders.check, source, folder, worker_threads()),)
        ids = reference.probe_ids()[0][:-1]  # The runtime wants room for one more token.
        found = run_isolated(decoders.compute_logits, folder, ids)
        return (check_logits(_DECODER, reference.logits_at(ids), found),)


@torch_lock()
def _is_decoder(model: Model) -> bool:
    """Tells whether the model is a decoder-only text generator, and not a sentence embedder.

    An embedder is recognised by the modules.json of sentence-transformers.
    """
    from weightship.model.architecture import is_text_generator

    return is_text_generator(model) and "modules.json" not in model.files


@torch_lock()
def _encoder_source(model: Model, folder: Path) -> "Source":
    """Returns the folder, class name and `trust_remote_code` with which a worker loads `model`."""
    from weightship.model.architecture import architecture_of
    from weightship.targets.onnx.encoders import Source

    return Source(folder, architecture_of(model).name, model.trust_remote_code)


def _description(model: Model) -> Change:
    """Returns a sentence on what `onnx/` holds, for its model card and the release's changes."""
    runtime = "onnxruntime-genai" if _is_decoder(model) else "onnxruntime"
    pooled = ", with its pooling" if "modules.json" in model.files else ""
    return remark(f"`onnx/{GRAPH}` has the model in float32{pooled}, for {runtime}.")
