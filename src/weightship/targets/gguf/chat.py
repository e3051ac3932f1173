"""The `Kind` for a model that generates text: its metadata, its Modelfile and its checks."""

import functools
import logging
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightship.changes import Change, remark
from weightship.checks.logits import MAX_KL, Match, Quality
from weightship.errors import InputError
from weightship.model.model import Model
from weightship.processes.isolated import run_isolated
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check
from weightship.storage.files import LocalFile
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.target import Reference, tokenizer_of, worker_threads

if TYPE_CHECKING:
    from weightship.targets.gguf.expert_choices import Experts
    from weightship.targets.gguf.file_checks import CheckJob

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
_TOKENS_PAST_A_WINDOW = 64

_log = logging.getLogger(__name__)


def describe(model: Model, settings: Gguf, ollama_fault: str | None = None) -> tuple[Change, ...]:
    """Returns remarks on a cap on the context, and on what Ollama needs for the model's features.

    Raises InputError unless the model generates text.
    """
    from weightship.model.architecture import architecture_of, is_text_generator
    from weightship.model.vocabulary.tokenizer import has_tokenizer, load_for_ids
    from weightship.targets.gguf.context import describe_cap
    from weightship.targets.gguf.modelfile import describe_ollama

    if not is_text_generator(model):  # A model of no known task comes here too.
        name = architecture_of(model).name
        raise InputError(
            f"gguf takes a decoder that generates text, which {name} is not.\n"
            "For an embedder, set task: feature-extraction. Otherwise remove gguf from the recipe."
        )
    if settings.max_error:
        raise InputError(
            "gguf.max_error limits an embedder or a reranker.\n"
            "For a model that generates text, set gguf.max_kl."
        )
    # A model with no tokenizer is refused next.
    ollama = (
        describe_ollama(model, load_for_ids(model), ollama_fault) if has_tokenizer(model) else None
    )
    return tuple(remark(sentence) for sentence in (describe_cap(model), ollama) if sentence)


def metadata(model: Model, tokenizer: Any, name: str) -> Mapping[str, Any]:
    """Returns the GGUF entries that make llama.cpp tokenize, prompt, sample and stop as trained."""
    from weightship.targets.gguf.context import context_cap
    from weightship.targets.gguf.metadata import CONTEXT_LENGTH, gguf_metadata

    cap = context_cap(model)
    return gguf_metadata(model, tokenizer, name) | ({CONTEXT_LENGTH: cap} if cap else {})


def converter_settings(model: Model) -> Mapping[str, Any]:
    """Returns no settings, since the converter takes a decoder for a generator."""
    return {}


def check_dry_run(llama_cpp: LlamaCpp, path: Path, model: Model, tokenizer: Any) -> None:
    """Checks the token ids, the chats and the attention window of a file that has no weights."""
    from weightship.checkpoints.formats.gguf_file import read_header
    from weightship.targets.gguf.context import window_of
    from weightship.targets.gguf.file_checks import require_window
    from weightship.targets.gguf.prompts import check_prompts
    from weightship.targets.gguf.stand_in import write_with_tokenizer

    # llama-server would read the whole hole as it starts.
    header, small = read_header(LocalFile(path)), path.with_name("stand-in.gguf")
    write_with_tokenizer(small, header)
    options = server_options(model, tokenizer)
    check_prompts(llama_cpp, small, header.metadata, options, model, tokenizer)
    if window := window_of(model):
        run_isolated(require_window, llama_cpp, path, window)


def modelfile(model: Model, tokenizer: Any, gguf_name: str) -> str | None:
    """Returns the Modelfile for the file `gguf_name`, or None if Ollama cannot match the template.

    The Modelfile's check later reports why.
    """
    from weightship.targets.gguf.context import context_cap
    from weightship.targets.gguf.modelfile import render_modelfile, why_no_modelfile

    if why_no_modelfile(model, tokenizer):
        return None
    return render_modelfile(model, tokenizer, gguf_name, context_cap(model))


def try_modelfile(files: GgufFiles, modelfile: str, tokenizer: Any) -> Sequence[Check]:
    """Checks that Ollama answers like llama.cpp, or raises OllamaCannotServe."""
    from weightship.targets.gguf.ollama_answers import try_in_ollama

    return try_in_ollama(files, modelfile, tokenizer)


def server_options(model: Model, tokenizer: Any) -> tuple[str, ...]:
    """Returns llama-server's options for the template's default for thinking, and for any cap."""
    from weightship.targets.gguf.context import context_cap
    from weightship.targets.gguf.jinja_template import thinking_options

    cap = context_cap(model)
    return (*thinking_options(tokenizer), *(("--ctx-size", str(cap)) if cap else ()))


def check(files: GgufFiles, reference: Reference) -> Sequence[Check]:
    """Checks the GGUF files against the saved model, or raises CheckFailed.

    llama-server and Ollama must build the same prompts as transformers. Then llama.cpp runs the
    files, to check their logits, attention window and stop tokens, and that they do not overflow.
    """
    from weightship.targets.gguf.predictions import record_files

    model = reference.model
    tokenizer = tokenizer_of(model)
    prompts = _check_prompts(files, model, tokenizer)  # These are the quick ones.
    checks = (*_check_answers(files, reference, model, tokenizer), *prompts)
    record_files(files, reference)
    return checks


def _check_prompts(files: GgufFiles, model: Model, tokenizer: Any) -> list[Check]:
    """Checks the prompts of llama-server, started as users are told to, and those of Ollama."""
    from weightship.checkpoints.formats.gguf_file import read_header
    from weightship.targets.gguf.context import context_cap
    from weightship.targets.gguf.modelfile import MODELFILE, why_no_modelfile
    from weightship.targets.gguf.ollama import check_modelfile
    from weightship.targets.gguf.prompts import check_prompts

    # All are shown to have the same metadata, and llama-server reads the whole file as it starts.
    path = min(files.paths.values(), key=lambda each: each.stat().st_size)
    entries, options = read_header(LocalFile(path)).metadata, server_options(model, tokenizer)
    checks = check_prompts(files.llama_cpp, path, entries, options, model, tokenizer)
    written = files.folder / MODELFILE
    # Otherwise Ollama has failed on the real file, and `try_modelfile` has reported that.
    if written.exists() or why_no_modelfile(model, tokenizer):
        checks += check_modelfile(written, entries, model, tokenizer, context_cap(model))
    return checks


def _check_answers(
    files: GgufFiles, reference: Reference, model: Model, tokenizer: Any
) -> list[Check]:
    """Runs the saved model and then the files on the probe, and checks the files' answers.

    A mixture of experts that does not match is compared again, with the same experts on both sides.
    That takes another pass of the saved model, which all others are spared.
    """
    from weightship.targets.gguf.expert_choices import experts_in
    from weightship.targets.gguf.file_checks import Mismatch, check_files
    from weightship.targets.gguf.unreached_weights import check_unreached_weights

    compare = functools.cache(lambda: check_unreached_weights(files.paths["F16"], model))
    with tempfile.TemporaryDirectory(dir=files.folder) as scratch:
        job_with = functools.partial(_check_job, files, reference, model, tokenizer, Path(scratch))
        try:
            checks = run_isolated(check_files, job_with(None), meanwhile=compare)
        except Mismatch:
            if (experts := experts_in(files.paths["F16"])) is None:
                raise
            _log.info("Comparing again, with the saved model's choices of experts")
            checks = run_isolated(check_files, job_with(experts))
    return [*checks, compare()]


def _check_job(
    files: GgufFiles,
    reference: Reference,
    model: Model,
    tokenizer: Any,
    scratch: Path,
    experts: "Experts | None",
) -> "CheckJob":
    """Runs the saved model on the probe, and returns the job that compares the files with it.

    The logits are stored in `scratch`. With `experts`, the choices among those are recorded too.
    """
    import numpy as np

    from weightship.inference.chat import stop_ids
    from weightship.targets.gguf.context import context_cap, short_window_logits, window_of
    from weightship.targets.gguf.expert_choices import record_choices
    from weightship.targets.gguf.file_checks import CheckJob, Expected
    from weightship.targets.gguf.vocabulary import text_rows

    def answer(name: str, run: Callable[[list[int]], np.ndarray], ids: list[int]) -> Expected:
        """Stores the logits that `run` gives for `ids`, in a file of that name."""
        logits, choices = record_choices(run, ids, experts) if experts else (run(ids), ())
        np.save(scratch / name, logits)
        return Expected(scratch / name, choices)

    def run_anew(ids: list[int]) -> np.ndarray:
        """Runs the saved model, although the reference has kept its logits."""
        return reference.logits([ids], range(len(ids)))[0]

    ids, text_length = reference.probe_ids()
    window, cap = window_of(model), context_cap(model)
    rows = text_rows(model) or math.inf
    ids = [index for index in ids if index < rows][:cap]
    expected = answer("logits.npy", run_anew if experts else reference.logits_at, ids)
    shortened = None
    if window and not cap and len(ids) < window + _TOKENS_PAST_A_WINDOW:
        run_short = functools.partial(short_window_logits, reference)
        shortened = answer("short-window.npy", run_short, ids[:_TOKENS_PAST_A_WINDOW])
    return CheckJob(
        llama_cpp=files.llama_cpp,
        files=files.paths,
        released=files.settings.types,
        ids=ids,
        text_length=text_length,
        expected=expected,
        stops={index: tokenizer.decode([index]) for index in stop_ids(model, tokenizer)},
        criteria={each: _criterion(each, files.settings) for each in files.paths},
        threads=worker_threads(),
        window=window,
        with_short_window=shortened,
    )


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
