"""Checks the GGUF files in llama.cpp: their logits, window and stops, and float16's range.

The F16 file must answer like the saved model. Each other file may lose only so much.

llama.cpp computes in float32. But by default it rounds the keys and values to float16, and Ollama
and GPUs also round the input of each F16 matrix. The proof of the F16 file avoids both where it
can. Each released file is run as it is served, and must not overflow.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.checks.logits import Match, Quality, check_logits
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.context import SHORT_WINDOW, shared_length
from weightship.targets.gguf.expert_choices import Choices, Steering
from weightship.targets.gguf.installation import OWN_LLAMA_CPP, LlamaCpp
from weightship.targets.gguf.libllama import LoadedModel, load_model
from weightship.targets.gguf.observer import Overflow

# The fewest that a released file is run on. Activations are largest at the first tokens.
_OVERFLOW_TOKENS = 32
_OVERFLOW_HINT = (
    "llama.cpp holds keys, values and the input of an F16 matrix in float16. If this is the F16 "
    "file, choose BF16 or Q8_0 in gguf.types; otherwise remove gguf."
)

_WINDOW_CHECK = "gguf attention window"
# Cut off from its first tokens, a model magnifies rounding. On SmolLM2, float16 then cost a KL of
# 2e-5, and a window that one layer lost at least 0.08.
_WINDOW_SLACK = 10
_WINDOW_HINT = (
    "Limit the model to the length at which both agree, with "
    "`config: {{max_position_embeddings: {}}}`, or remove gguf."
)


class Mismatch(CheckFailed):
    """The F16 file's logits are not the saved model's."""


@dataclass(frozen=True)
class Expected:
    """How the saved model has answered some tokens.

    Attributes:
        logits: An .npy file with a row for each token.
        choices: The experts that it chose, if llama.cpp is to be given the same.
    """

    logits: Path
    choices: Choices = ()


@dataclass(frozen=True)
class CheckJob:
    """The GGUF files to check, and what the worker process compares them with.

    Attributes:
        llama_cpp: The installation that runs them.
        files: Their paths by file type, with F16 among them.
        released: The file types that stay in the release.
        ids: The token ids to run.
        text_length: How many of `ids`, from the start, are real text. Quality is measured on those.
        expected: The saved model's answer to `ids`.
        stops: The token ids at which generation must end, with their text.
        criteria: The bounds on the logits, by file type.
        threads: How many threads llama.cpp may use.
        window: The model's attention window, or None if it has none.
        with_short_window: Its answer to the first of `ids` with `SHORT_WINDOW`. None if it has no
            window, or if `ids` or the context's cap settle it.
    """

    llama_cpp: LlamaCpp
    files: Mapping[str, Path]
    released: Sequence[str]
    ids: Sequence[int]
    text_length: int
    expected: Expected
    stops: Mapping[int, str]
    criteria: Mapping[str, Match | Quality]
    threads: int
    window: int | None
    with_short_window: Expected | None


def check_files(job: CheckJob) -> list[Check]:
    """Checks the job's GGUF files in libllama: their logits, window, stop tokens and overflows.

    The F16 file must answer like the saved model, and each other file must stay within its KL
    limit. Call this in a worker process. Raises CheckFailed at the first failure.
    """
    try:
        checks = _prove_f16(job)
    except Overflow as overflow:
        if "F16" in job.released:
            raise _overflow_error("F16", overflow) from None
        raise CheckFailed(
            "The GGUF files cannot be proven. Their proof runs the F16 file, and this llama.cpp "
            f"rounds the input of {overflow.product} to float16, which cannot hold it.\n"
            f"Unset any {OWN_LLAMA_CPP}, since the build of `weightship setup gguf` rounds in "
            "fewer places. Otherwise remove gguf."
        ) from None
    for file_type in job.released:
        try:
            checks += _check_as_served(job, file_type)
        except Overflow as overflow:
            raise _overflow_error(file_type, overflow) from None
    return checks


def require_window(llama_cpp: LlamaCpp, path: Path, window: int) -> None:
    """Raises CheckFailed if a file's header makes llama.cpp lose the model's attention `window`.

    Call this in a worker process.
    """
    with load_model(llama_cpp, path, length=1, threads=1, has_weights=False) as model:
        _compare_windows(window, model)


def _prove_f16(job: CheckJob) -> list[Check]:
    """Checks the F16 file's logits, stop tokens and attention window, with a float32 cache."""
    with _load(job, "F16") as model:
        window = _compare_windows(job.window, model)
        logits = _match(job.criteria["F16"], model, job.ids, job.expected)
        checks = [logits, _check_stops(job, model.stop_ids())]
    if window:
        checks.append(passed(_WINDOW_CHECK, window + _probe_short_window(job)))
    return checks


def _check_as_served(job: CheckJob, file_type: str) -> list[Check]:
    """Runs a released file with llama.cpp's defaults, and checks its quality unless it is F16.

    Raises Overflow at the first matrix product that float16 cannot hold.
    """
    ids = job.ids[: max(_OVERFLOW_TOKENS, 0 if file_type == "F16" else job.text_length)]
    with _load(job, file_type, as_served=True) as model:
        if file_type == "F16":
            checks = []
            list(model.feed(ids, skip=len(ids) - 1))
        else:
            found = model.feed(ids, doing=f"Running the {file_type} file in llama.cpp")
            expected = np.load(job.expected.logits, mmap_mode="r")[: job.text_length]
            checks = [check_logits(job.criteria[file_type], expected, found)]
    detail = f"with llama.cpp's default arithmetic and cache, over {len(ids)} tokens"
    return [*checks, passed(f"gguf {file_type} finite", detail)]


def _overflow_error(file_type: str, overflow: Overflow) -> CheckFailed:
    """Returns the error for a released file that overflows."""
    from weightship.checks.float16 import overflow_error  # This takes seconds, for torch.

    return overflow_error(f"In llama.cpp, the {file_type} file", overflow.product, _OVERFLOW_HINT)


def _check_stops(job: CheckJob, found: set[int]) -> Check:
    """Checks that the token ids at which llama.cpp stops, `found`, include all of `job.stops`.

    Those are the ids at which transformers stops, and a missing one raises CheckFailed. llama.cpp
    also guesses further stop tokens from their names, which the passed check only lists.
    """
    if lost := [repr(text) for index, text in job.stops.items() if index not in found]:
        raise CheckFailed(f"llama.cpp would not stop where transformers does, at:{listed(lost)}")
    further = sorted(found - job.stops.keys())
    stops = ", ".join(f"`{text}`" for text in job.stops.values()) or "no token"
    guessed = f", and by their names at the ids {further}" if further else ""
    return passed("gguf stops", f"llama.cpp stops at {stops}{guessed}")


def _compare_windows(window: int | None, model: LoadedModel) -> str | None:
    """Says how llama.cpp keeps to the attention `window`, or returns None if there is none to keep.

    Raises CheckFailed if llama.cpp uses another window or none, and the file's context is long
    enough for that to matter.
    """
    length = shared_length(window, model.window)
    if length is None:
        return f"llama.cpp uses the model's window of {window:,} tokens" if window else None
    if length < model.context_length:
        ours, theirs = (f"{n:,} tokens" if n else "all" for n in (window, model.window))
        raise CheckFailed(
            f"llama.cpp loses the model's attention window: it attends to {theirs} where "
            f"transformers attends to {ours}.\n{_WINDOW_HINT.format(length)}"
        )
    return f"the context is capped at {model.context_length:,} tokens" if window else None


def _probe_short_window(job: CheckJob) -> str:
    """Compares the F16 file with the saved model past the window, once both have it shortened.

    That shows that the same layers have the window, and that it ends at the same token. Returns a
    clause for the check's detail, which is empty if there is nothing to run or llama.cpp takes no
    other length. Raises CheckFailed on a difference.
    """
    if job.with_short_window is None:
        return ""
    architecture = read_header(LocalFile(job.files["F16"])).metadata["general.architecture"]
    with _load(job, "F16", {f"{architecture}.attention.sliding_window": SHORT_WINDOW}) as model:
        if model.window != SHORT_WINDOW:
            return ""
        fault = "llama.cpp loses the model's attention window in some layers, or adds it to others"
        hint = _WINDOW_HINT.format(job.window)
        criterion = Match(_WINDOW_CHECK, fault, hint, _WINDOW_SLACK * job.criteria["F16"].max_kl)
        check = _match(criterion, model, job.ids, job.with_short_window)
    return f"; with it cut to {SHORT_WINDOW} in both, {check.detail}"


def _load(
    job: CheckJob, file_type: str, overrides: Mapping[str, int] = {}, *, as_served: bool = False
) -> AbstractContextManager[LoadedModel]:
    """Loads the job's GGUF file of `file_type` for a `with` block."""
    return load_model(
        job.llama_cpp,
        job.files[file_type],
        length=len(job.ids),
        threads=job.threads,
        as_served=as_served,
        is_observed=True,
        overrides=overrides,
    )


def _match(
    criterion: Match | Quality, model: LoadedModel, ids: Sequence[int], expected: Expected
) -> Check:
    """Runs the F16 file `model` on as many of `ids` as the saved model ran, and compares the two.

    Raises Mismatch if the logits are outside the criterion's bounds, and CheckFailed if llama.cpp
    would choose too many other experts than the expected ones.
    """
    logits = np.load(expected.logits, mmap_mode="r")
    steering = Steering(expected.choices) if expected.choices else None
    model.steer(steering)
    found = model.feed(ids[: len(logits)], doing="Running the F16 file in llama.cpp")
    try:
        check = check_logits(criterion, logits, found)
    except Overflow:
        raise
    except CheckFailed as error:
        raise Mismatch(str(error)) from None
    return passed(check.name, f"{check.detail}; {steering.judge()}") if steering else check
