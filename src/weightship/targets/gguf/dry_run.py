"""Refuses a model that the installed llama.cpp cannot convert or load, before anything is written.

No list says which models those are. The converter runs on the planned files, names and shapes, and
llama.cpp then loads what it wrote. Each file has a hole in place of its weights, which takes no
disk space and is never read, so the cost does not grow with the model.

What is checked here only refuses early. The release's proof comes from the written files.
"""

import logging
import tempfile
from pathlib import Path

from weightship.checkpoints.formats.hugging_face import MODEL_FILES
from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import Error, InputError, first_line
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.processes.isolated import run_isolated
from weightship.storage.text import digest_of
from weightship.targets.gguf.converter import ConversionJob, ProjectorJob, convert
from weightship.targets.gguf.installation import (
    OWN_LLAMA_CPP,
    SET_UP_HINT,
    UPGRADE_HINT,
    require_llama_cpp,
)
from weightship.targets.gguf.kind import Kind
from weightship.targets.gguf.libllama import load_header
from weightship.targets.gguf.newer_builds import passes_guard
from weightship.targets.gguf.vision_families import Family
from weightship.targets.gguf.vocabulary import text_rows
from weightship.targets.target import tokenizer_of

_NAME = "model"
# The digests of what has passed. A run asks twice: as it plans, and before it writes the export.
_passed: set[str] = set()

_log = logging.getLogger(__name__)


def require_convertible(plan: Plan, kind: Kind, family: Family | None) -> None:
    """Raises InputError unless the planned model can become a GGUF file that llama.cpp loads.

    `family` is that of a model which also gets a projector file. The checks of the model's `kind`
    that need no weights may also raise CheckFailed.
    """
    model, (converter, llama_cpp) = plan.release.model, require_llama_cpp()
    if not has_tokenizer(model):
        raise InputError(f"gguf needs a tokenizer, and {model.label} has none.\nSet base.")
    if family and family.needs_newer_build and not passes_guard(llama_cpp):
        raise InputError(
            f"The llama.cpp in {llama_cpp.programs} is too old for the pictures of "
            f"{plan.architecture}, and would misread them.\n"
            f"{SET_UP_HINT}, and unset any {OWN_LLAMA_CPP}."
        )
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    files = {name: file.sha256() for name, file in model.files.items()}
    tools = (str(converter), str(llama_cpp.programs))
    digest = digest_of([shapes, files, tools, kind.TASKS, model.trust_remote_code, bool(family)])
    if digest in _passed:
        return
    _log.info("Trying llama.cpp on the model's names and shapes")
    tokenizer = tokenizer_of(model)
    with tempfile.TemporaryDirectory(prefix="weightship-") as name:
        scratch, projector = Path(name), None
        if family:
            path, settings = scratch / "mmproj.gguf", family.converter_settings()
            projector = ProjectorJob(path, _NAME, settings, family.needs_newer_build)
        job = ConversionJob(
            converter=converter,
            model=_write_hollow_model(model, scratch / "planned"),
            outputs={"F16": scratch / "model.gguf"},
            metadata=kind.metadata(model, tokenizer, _NAME),
            settings=kind.converter_settings(model),
            rows=text_rows(model),
            trust_remote_code=model.trust_remote_code,
            scratch=scratch,
            projector=projector,
            is_dry_run=True,
        )
        run_isolated(convert, job)
        try:
            run_isolated(load_header, llama_cpp, job.outputs["F16"])
        except Error as error:  # llama.cpp may also abort, and so end the worker.
            raise InputError(
                f"The llama.cpp in {llama_cpp.programs} cannot run {plan.architecture} as its "
                f"converter writes it.\n  {first_line(error)}\n{UPGRADE_HINT}"
            ) from None
        kind.check_dry_run(llama_cpp, job.outputs["F16"], model, tokenizer)
    _passed.add(digest)


def _write_hollow_model(model: Model, folder: Path) -> Path:
    """Writes the model's files into `folder`, with a hole for the weights. Returns `folder`."""
    for name, file in model.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file.read())
    with (folder / MODEL_FILES[0]).open("wb") as shard:
        size = shard.write(encode_header(model.tensors))
        shard.truncate(size + sum(tensor.nbytes for tensor in model.tensors.values()))
    return folder
