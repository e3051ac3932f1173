"""The `Kind` for a model that generates text: its metadata, its Modelfile and its checks."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightship.changes import Change
from weightship.checks.logits import MAX_KL, Match, Quality
from weightship.errors import InputError
from weightship.model.model import Model
from weightship.processes.isolated import run_isolated
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.target import Reference, tokenizer_of, worker_threads

TASKS = ("text-generation", "image-text-to-text")

# The largest mean KL from the saved model that each type may have, unless the recipe sets another.
DEFAULT_MAX_KL = {
    "F16": MAX_KL,
    "BF16": 0.03,
    "Q8_0": 0.05,
    "Q6_K": 0.2,
    "Q5_K_M": 0.3,
    "Q5_K_S": 0.3,
    "Q4_K_M": 0.6,
    "Q4_K_S": 0.6,
    "Q3_K_L": 1.0,
    "Q3_K_M": 1.0,
    "Q3_K_S": 1.5,
    "Q2_K": 3.0,
}

_log = logging.getLogger(__name__)


def describe(model: Model, settings: Gguf) -> tuple[Change, ...]:
    """Raises InputError unless the model generates text. It has nothing to tell users."""
    from weightship.model.architecture import architecture_of, is_text_generator

    if not is_text_generator(model):  # A model of no known task comes here too.
        name = architecture_of(model).name
        raise InputError(
            f"gguf takes a decoder that generates text, which {name} is not.\n"
            "Remove gguf from the recipe."
        )
    return ()


def metadata(model: Model, tokenizer: Any, name: str) -> Mapping[str, Any]:
    """Returns the GGUF entries that make llama.cpp tokenize, sample and stop as trained."""
    from weightship.targets.gguf.metadata import gguf_metadata

    return gguf_metadata(model, tokenizer, name)


def modelfile(model: Model, tokenizer: Any, gguf_name: str) -> str | None:
    """Returns the Modelfile for the file `gguf_name`, or None if Ollama cannot match the template.

    The Modelfile's check later reports why.
    """
    from weightship.targets.gguf.modelfile import NoEqualTemplate, render_modelfile

    try:
        return render_modelfile(model, tokenizer, gguf_name)
    except NoEqualTemplate:
        return None


def server_options(model: Model, tokenizer: Any) -> tuple[str, ...]:
    """Returns no options, since llama-server finds all that it needs in the file."""
    return ()


def check(files: GgufFiles, reference: Reference) -> Sequence[Check]:
    """Checks the GGUF files against the saved model, or raises CheckFailed.

    llama-server and Ollama must build the same prompts as transformers. Then llama.cpp runs the
    files, to check their logits and stop tokens, and that they do not overflow.
    """
    import numpy as np

    from weightship.inference.chat import probe_ids, stop_ids
    from weightship.targets.gguf.file_checks import CheckJob, OverflowsWithoutBlas, check_files
    from weightship.targets.gguf.modelfile import MODELFILE
    from weightship.targets.gguf.ollama import check_modelfile
    from weightship.targets.gguf.prompts import check_prompts

    model = reference.model
    tokenizer = tokenizer_of(model)
    ids, text_length = probe_ids(model, tokenizer)
    # The quick checks first. One file will do: the others are shown to have the same metadata.
    prompts = check_prompts(files.llama_cpp, files.paths["F16"], model, tokenizer)
    prompts += check_modelfile(files.folder / MODELFILE, model, tokenizer)
    _log.info("Running %s in float32", reference.label)
    with tempfile.NamedTemporaryFile(dir=files.folder, suffix=".npy") as logits:
        np.save(logits.name, reference.logits_at(ids))
        check_job = CheckJob(
            llama_cpp=files.llama_cpp,
            files=files.paths,
            released=files.settings.types,
            ids=ids,
            text_length=text_length,
            logits=Path(logits.name),
            stops={index: tokenizer.decode([index]) for index in stop_ids(model, tokenizer)},
            criteria={each: _criterion(each, files.settings) for each in files.paths},
            threads=worker_threads(),
        )
        try:
            file_checks = run_isolated(check_files, check_job)
        except OverflowsWithoutBlas:
            # The F16 file may serve only to check other files, which do not overflow.
            file_checks = run_isolated(check_files, replace(check_job, needs_blas=True))
    return (*file_checks, *prompts)


def _criterion(file_type: str, settings: Gguf) -> Match | Quality:
    """Returns the criterion by which a GGUF file's logits are compared with the saved model's.

    The F16 file must match closely. Any other type only has a limit on the mean KL, from
    `gguf.max_kl` or the default for that type.
    """
    limits = DEFAULT_MAX_KL | settings.max_kl
    if file_type == "F16":
        fault = "In llama.cpp, the F16 file does not answer like the saved model"
        hint = "llama.cpp may lack a setting of config.json, such as another hidden_act."
        return Match("gguf F16 in llama.cpp", fault, hint, limits[file_type])
    hint = "Choose a larger type, or raise gguf.max_kl."
    return Quality(f"gguf {file_type} quality", f"The {file_type} file", hint, limits[file_type])
