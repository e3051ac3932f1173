"""Runs llama.cpp's converter, patched to write our metadata and to hold less in memory.

The converter brings a `gguf` package of its own, so call `convert` in a worker process, and import
neither `gguf` nor transformers at the top of this module.
"""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightship.errors import Error, InputError, first_line
from weightship.targets.gguf.converter_folder import lay_out
from weightship.targets.gguf.corrections import correct_converter, correct_model
from weightship.targets.gguf.installation import UPGRADE_HINT
from weightship.targets.gguf.metadata import ADDS_BOS, ALL_STOPS, STOP_KEYS, Value
from weightship.targets.gguf.newer_builds import add_guard
from weightship.targets.gguf.streaming import write_hollow, write_streamed
from weightship.targets.gguf.vocabulary import patch_vocabulary, stop_forcing_bos

# The converter knows towers by their published names, which differ so from transformers 5's.
_MODEL_PREFIX = re.compile(r"^model\.(?=vision_tower|multi_modal_projector|visual)")
_SIGLIP = re.compile(r"^vision_tower\.(?=embeddings|encoder|post_layernorm|head)")
_PROJECTOR_LAYERS = 8


@dataclass(frozen=True)
class ProjectorJob:
    """What the converter needs in order to write a projector file.

    Attributes:
        path: The file to write.
        name: The release's name.
        settings: The image processor's settings, in place of those in the model's files.
        is_guarded: Whether older builds of llama.cpp must refuse the file.
    """

    path: Path
    name: str
    settings: Mapping[str, Any]
    is_guarded: bool


@dataclass(frozen=True)
class ConversionJob:
    """What the worker process needs in order to convert one model.

    Attributes:
        converter: The folder of llama.cpp's converter.
        model: The saved model's folder.
        outputs: The path to write, by file type: F16 or BF16.
        metadata: GGUF entries that replace the converter's own.
        settings: Attributes to set on the converter's object, such as `is_rerank`.
        rows: The size of the file's vocabulary, or None if the model has no embedding of tokens.
        trust_remote_code: Whether the converter may see the model's Python files.
        scratch: An empty folder.
        projector: The projector file to write too, for a vision model.
        is_dry_run: Whether the files get a hole in place of their weights, which are not read.
    """

    converter: Path
    model: Path
    outputs: Mapping[str, Path]
    metadata: Mapping[str, Value]
    settings: Mapping[str, Any]
    rows: int | None
    trust_remote_code: bool
    scratch: Path
    projector: ProjectorJob | None = None
    is_dry_run: bool = False


def convert(job: ConversionJob) -> None:
    """Runs llama.cpp's converter on the folder `job.model`, to write the GGUF files `job.outputs`.

    This changes the environment and `sys.path` for good, so call it in a worker process. Raises
    InputError if the converter fails, and CheckFailed if float16 cannot hold a weight. An error of
    the operating system, such as a full disk, is raised as it is.
    """
    # For some tokenizers the converter trusts remote code unasked. It is left none to find.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(job.scratch / "hub"))
    os.environ.update(HF_MODULES_CACHE=str(job.scratch / "modules"))
    # It also writes the folder's name into the file, so that must always be the same.
    folder = job.scratch / "model"
    lay_out(job.model, folder, job.rows, trust_remote_code=job.trust_remote_code)
    sys.path[:0] = [str(job.converter), str(job.converter / "gguf-py")]
    try:
        correct_converter(importlib.import_module("conversion"))
        for file_type, path in job.outputs.items():
            _convert_file(folder, file_type, path, job)
        if job.projector:
            _convert_projector(folder, job.projector, job.is_dry_run)
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        reason = _explain(error, job.converter).replace(f"{folder}/", "")
        raise InputError(
            f"llama.cpp's converter cannot convert this model: {reason}\n{UPGRADE_HINT}"
        ) from None


def _explain(error: Exception, converter: Path) -> str:
    """Says what went wrong in the converter, with its last line of code that was run.

    Many of its limits are assertions without a message, so only that line names the cause.
    """
    match error:
        case AssertionError():
            what = first_line(error) if str(error) else "it does not meet a requirement"
        case KeyError():
            what = f"a setting or tensor is missing ({first_line(error)})"
        case _:
            what = first_line(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent == converter / "conversion"]
    if not own:
        return what
    return f"{what}\n  {Path(own[-1].filename).name}, line {own[-1].lineno}: {own[-1].line}"


def _convert_file(folder: Path, file_type: str, path: Path, job: ConversionJob) -> None:
    """Converts the model in `folder` to one GGUF file at `path`, with llama.cpp's converter.

    `file_type` is F16 or BF16. The converter is patched to follow the job's settings and metadata,
    to recognise more tokenizers, and to stream the tensors that it only rearranges.
    """
    import gguf
    import torch

    conversion = importlib.import_module("conversion")
    settings = conversion.ModelBase.load_hparams(folder, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    if architecture not in conversion.TEXT_MODEL_MAP:
        raise InputError(f"llama.cpp's converter does not know {architecture}.\n{UPGRADE_HINT}")
    with torch.inference_mode():
        # The converter would take braces in the file's name for a template.
        draft = path.with_name("draft.gguf")
        model_class = conversion.get_model_class(architecture)
        model = model_class(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], draft)
        model = getattr(model, "impl", model)  # Mistral 3's class hands its work to another.
        vars(model).update(job.settings)
        correct_model(model, conversion.ModelBase)
        patch_vocabulary(model, folder)
        prepare_metadata = model.prepare_metadata

        def prepare_with_our_metadata(vocab_only: bool) -> None:
            """Lets llama.cpp's converter prepare its GGUF metadata, and then adds ours."""
            prepare_metadata(vocab_only=vocab_only)
            _override_metadata(model.gguf_writer, job.metadata)

        model.prepare_metadata = prepare_with_our_metadata
        _write(model, f"Converting to {file_type}", job.is_dry_run)
    draft.rename(path)


def _convert_projector(folder: Path, job: ProjectorJob, is_dry_run: bool) -> None:
    """Converts the vision tower and projector of the model in `folder` to an F16 file."""
    import gguf
    import torch

    conversion = importlib.import_module("conversion")
    settings = conversion.ModelBase.load_hparams(folder, False)
    original: Any = conversion.get_model_class(settings["architectures"][0], mmproj=True)

    class Projector(original):
        """The converter's class for the model, with another choice of tensors."""

        @classmethod
        def filter_tensors(cls, item: tuple[str, Any]) -> Any:
            """Gives a tensor its published name, and keeps the embedding of Pixtral's row break."""
            name, load = item
            if name.startswith("lm_head."):  # A family that is published tied does not expect it.
                return None
            if hasattr(cls, "img_break_tok_id") and name.endswith("embed_tokens.weight"):
                return "model.embed_tokens.weight", load
            if settings["model_type"] != "gemma4":  # It was published with transformers 5's names.
                name = _SIGLIP.sub(r"\g<0>vision_model.", _MODEL_PREFIX.sub("", name))
            return super().filter_tensors((name, load))

    with torch.inference_mode():
        draft = job.path.with_name("draft.gguf")
        model = Projector(folder, gguf.LlamaFileType.MOSTLY_F16, draft, model_name=job.name)
        model.preprocessor_config = job.settings
        # The projector's own layers are numbered too, and may be more than a small tower has.
        layers = max(model.block_count or 0, _PROJECTOR_LAYERS)
        model.tensor_map = gguf.get_tensor_name_map(model.model_arch, layers)
        if job.is_guarded:
            add_guard(model.gguf_writer)
        _write(model, "Converting the projector", is_dry_run)
    draft.rename(job.path)


def _write(model: Any, doing: str, is_dry_run: bool) -> None:
    """Has the converter's object `model` write its file, which in a dry run gets no weights."""
    if is_dry_run:
        write_hollow(model)
    else:
        write_streamed(model, doing)


def _override_metadata(writer: Any, metadata: Mapping[str, Value]) -> None:
    """Adds the GGUF entries in `metadata` to `writer`, and drops the converter's sampling defaults.

    llama.cpp stops only at tokens that a key such as `tokenizer.ggml.eot_token_id` names. So stop
    tokens in `metadata` that have no such key are given unused keys of that kind, of which there
    are at most six.
    """
    import gguf

    written, types = writer.kv_data[0], gguf.GGUFValueType
    for key in [key for key in written if key.startswith("general.sampling.")]:
        del written[key]
    for key, value in metadata.items():
        # llama.cpp reads every integer as unsigned, except for a sampling default.
        is_unsigned = type(value) is int and not key.startswith("general.sampling.")
        value_type = types.UINT32 if is_unsigned else types.get_type(value)
        writer.add_key_value(key.format(arch=writer.arch), value, value_type)
    if metadata.get(ADDS_BOS) is False:
        stop_forcing_bos(writer)
    stops = metadata.get(ALL_STOPS, [])
    assert isinstance(stops, list)
    taken = {key: written[key].value for key in STOP_KEYS if key in written}
    free = [key for key in STOP_KEYS if key not in taken]
    for key, stop in zip(free, [s for s in stops if s not in taken.values()], strict=False):
        writer.add_uint32(key, stop)
