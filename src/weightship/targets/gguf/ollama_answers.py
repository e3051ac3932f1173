"""Runs the Modelfile's real file in Ollama, and compares its answers with llama.cpp's.

Ollama has an older llama.cpp, and for many families an engine of its own. So it may fail on a right
file, or compute another model from it. Such a file gets no Modelfile.

The file is tied to the saved model in llama.cpp, and so the same file there is the reference. The
loss from quantising then cancels. What is left is rounding, which is measured too, as the distance
between two of llama.cpp's own ways to compute.
"""

import logging
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from weightship.inference.chat import conversation, render
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, passed
from weightship.targets.gguf.first_layers import describe_cut, small_enough_to_hold
from weightship.targets.gguf.installation import find_ollama
from weightship.targets.gguf.kind import GgufFiles, OllamaCannotServe
from weightship.targets.gguf.modelfile import runtime_prefix
from weightship.targets.gguf.next_tokens import NextTokens, next_tokens
from weightship.targets.gguf.ollama_needs import not_run_without_memory
from weightship.targets.gguf.servers import ANSWER_SECONDS, OLLAMA_MODEL
from weightship.targets.gguf.stand_in import ollama_with_file
from weightship.targets.target import worker_threads

_CHECK = "Ollama answers"
_QUESTION = "Why does bread rise?"
_REPLY = "The yeast feeds on the sugar in the dough and gives off a gas"
_TOP_TOKENS = 5
_FURTHER_FILE = re.compile(r"\AFROM .*\nFROM (.*)")
# The bound on the distance is this much, plus so many times that of llama.cpp's own rounding.
_LEAST_BOUND, _ROUNDINGS = 0.03, 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    """What Ollama gives for one prompt.

    Attributes:
        length: How many tokens it read.
        top: Its likeliest next tokens that are whole text, each with its log-probability. It gives
            none if the likeliest is a stop token or half a character.
    """

    length: int
    top: Sequence[tuple[str, float]]


def try_in_ollama(files: GgufFiles, modelfile: str, tokenizer: Any) -> list[Check]:
    """Checks that Ollama answers as llama.cpp does, or raises OllamaCannotServe.

    `modelfile` is the text that is about to be written. The result is empty without Ollama, which
    the Modelfile's own check reports. Too little memory holds the release.
    """
    if (program := find_ollama()) is None:
        return []
    file_type = files.settings.types[0]
    threads = worker_threads()
    with small_enough_to_hold(files.paths[file_type]) as path:
        label = describe_cut(files, path)
        projectors = [files.folder / name for name in _FURTHER_FILE.findall(modelfile)]
        if held := not_run_without_memory(_CHECK, label, path, *projectors):
            return [held]
        _log.info("Running %s in llama.cpp and in Ollama", label)
        expected = run_isolated(next_tokens, files.llama_cpp, path, _prompts(tokenizer), threads)
        version, answers = _ask_ollama(program, modelfile, path, expected, threads)
    distances = []
    for wanted, answer in zip(expected, answers, strict=True):
        if answer.length != wanted.length:
            raise OllamaCannotServe(
                f"Ollama {version} splits a prompt into {answer.length} tokens, and not into "
                f"{wanted.length}"
            )
        distances += [wanted.distance(*each) for each in answer.top]
    if not distances:
        raise OllamaCannotServe(f"Ollama {version} gave no probabilities by which to check it")
    distance = statistics.median(distances)
    bound = _LEAST_BOUND + _ROUNDINGS * statistics.median(each.rounding for each in expected)
    figures = (
        f"the log-probabilities of {len(distances)} likely tokens differ from llama.cpp's by a "
        f"median of {distance:.2g} (bound {bound:.2g})"
    )
    if distance > bound:
        raise OllamaCannotServe(f"Ollama {version} computes this model wrongly: {figures}")
    return [passed(_CHECK, f"Ollama {version} ran {label}, and {figures}")]


def _prompts(tokenizer: Any) -> list[str]:
    """Returns a chat's prompt with a reply that is begun, a word longer each time."""
    chat = render(tokenizer, conversation(["user"], [_QUESTION])) or f"{_QUESTION} "
    start, words = chat.removeprefix(runtime_prefix(tokenizer)), _REPLY.split()
    return [start + " ".join(words[: count + 1]) for count in range(len(words))]


def _ask_ollama(
    program: Path, modelfile: str, path: Path, prompts: Sequence[NextTokens], threads: int
) -> tuple[str, list[_Answer]]:
    """Returns Ollama's version, and its answer to each prompt, or raises OllamaCannotServe."""
    context = max((each.length for each in prompts), default=0) + 8
    options = {"num_ctx": context, "num_thread": threads, "num_gpu": 0, "use_mmap": True}
    request = {
        "model": OLLAMA_MODEL,
        "raw": True,
        "stream": False,
        "logprobs": True,
        "top_logprobs": _TOP_TOKENS,
        "options": options | {"num_predict": 1, "temperature": 0},
    }
    with ollama_with_file(program, modelfile, path) as server:
        version, answers = server.get("/api/version").json()["version"], []
        for each in prompts:
            try:
                reply = server.post(
                    "/api/generate", json=request | {"prompt": each.prompt}, timeout=ANSWER_SECONDS
                )
            except httpx.TransportError:
                raise OllamaCannotServe(f"Ollama {version} crashes on this model") from None
            if not reply.is_success:
                raise OllamaCannotServe(f"Ollama {version} cannot run the file ({_cause(reply)})")
            answers.append(_read_answer(reply.json()))
    return version, answers


def _read_answer(reply: dict[str, Any]) -> _Answer:
    """Returns the answer in the body of Ollama's reply."""
    top = reply["logprobs"][0]["top_logprobs"] if reply.get("logprobs") else ()
    whole = (each for each in top if each["token"] and "\ufffd" not in each["token"])
    return _Answer(reply["prompt_eval_count"], [(t["token"], t["logprob"]) for t in whole])


def _cause(reply: httpx.Response) -> str:
    """Returns the start of Ollama's error, without this machine's paths, for the release's card."""
    words = str(reply.json()["error"]).partition("\n")[0].split()
    return " ".join(word for word in words if not word.startswith("/"))[:200].rstrip(":")
