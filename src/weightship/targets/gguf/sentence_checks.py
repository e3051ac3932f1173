"""Proves an embedder's or a reranker's GGUF files on raw text, in the servers that users run.

llama-server gets the options of the printed command. The F16 file must answer like the saved model
through sentence-transformers, and any other type may lose only so much.
"""

import bisect
import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import httpx
import numpy as np

from weightship.checks.task_answers import check_answers
from weightship.errors import CheckFailed, listed
from weightship.inference.clients import Runnable
from weightship.model.libraries import torch_lock
from weightship.model_tasks.examples import TEXTS, affordable_tokens, is_overlong
from weightship.model_tasks.feature_extraction import Text
from weightship.model_tasks.task import AnyTask
from weightship.model_tasks.text_ranking import Pair
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf.context import window_of
from weightship.targets.gguf.installation import find_ollama
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.metadata import has_space_only_at_start
from weightship.targets.gguf.modelfile import MODELFILE
from weightship.targets.gguf.ollama_needs import not_run_without_memory, not_run_without_ollama
from weightship.targets.gguf.projector_weights import require_held
from weightship.targets.gguf.prompts import PROBE_TEXTS, describe_mismatch, tokenize
from weightship.targets.gguf.sentence_models import (
    RERANK_TEMPLATE,
    Serving,
    default_prompt,
    fill_template,
    load_without_weights,
    token_ids,
)
from weightship.targets.gguf.servers import OLLAMA_MODEL, llama_server, ollama_server
from weightship.targets.target import Reference, worker_threads

# The largest error of a vector by file type, unless the recipe sets another.
DEFAULT_MAX_ERROR = {
    "F16": 0.005,
    "BF16": 0.03,
    "Q8_0": 0.1,
    "Q6_K": 0.2,
    "Q5_K_M": 0.3,
    "Q5_K_S": 0.3,
    "Q4_K_M": 0.4,
    "Q4_K_S": 0.4,
    "Q3_K_L": 0.6,
    "Q3_K_M": 0.6,
    "Q3_K_S": 0.6,
    "Q2_K": 0.8,
}
# A score's error is absolute up to 1, where a reranker's logits span about 20.
_SCORE_LEEWAY = 4
_OLLAMA_CHECK = "Ollama Modelfile"
_MAX_ADDED_TOKENS = 200
# The model types whose layers' matrices the converter only renames and reorders.
_COPIED_TYPES = (
    *("bert", "distilbert", "roberta", "xlm-roberta", "modernbert"),
    *("gemma3_text", "llama", "qwen2", "qwen3"),
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Probe:
    """An example as a server gets it, with what sentence-transformers makes of it.

    Attributes:
        label: Names the example in an error.
        sent: The text with its prompt, or the query and the document.
        ids: The right token ids.
        answer: The right vector or score.
    """

    label: str
    sent: Any
    ids: list[int]
    answer: Any


@dataclass(frozen=True)
class _Trial:
    """The examples of a task, and the files that are to answer them.

    Attributes:
        reference: Keeps each released file's answers, for `verify --server`.
        leeway: The factor on the default limits.
    """

    files: GgufFiles
    serving: Serving
    task: AnyTask
    probes: Sequence[_Probe]
    reference: Reference
    leeway: int = 1

    def compare(self, name: str, fault: str, file_type: str, found: Sequence[Any]) -> Check:
        """Checks an answer to each probe against the limit of the file's type."""
        defaults = {each: self.leeway * limit for each, limit in DEFAULT_MAX_ERROR.items()}
        limit = (defaults | self.files.settings.max_error)[file_type]
        labels, expected = zip(*((each.label, each.answer) for each in self.probes), strict=True)
        check = check_answers(name, fault, self.task, labels, expected, found, limit)
        longest = max(len(each.ids) for each in self.probes)
        return passed(name, f"{check.detail}; the longest has {longest} tokens")


def check_embedder(files: GgufFiles, reference: Reference, serving: Serving) -> list[Check]:
    """Checks an embedder's files in llama-server and its Modelfile in Ollama, or raises."""
    embedder = load_without_weights(reference.model, Runnable.load_embedder)

    def inputs(example: Text) -> tuple[str, list[int]]:
        """Returns the text that a client sends for an example, and the right ids."""
        prompt = embedder.prompts.get(example.prompt_name)
        ids = token_ids(embedder, example.text, prompt or default_prompt(embedder))
        return (prompt or "") + example.text, ids

    trial = _prepare(files, reference, serving, Text, inputs)
    texts = {text: inputs(Text(text))[1] for text in _tokenizer_texts(embedder.tokenizer)}
    texts |= {each.sent: each.ids for each in trial.probes}
    checks = [*_check_in_llama_server(trial, embedder.tokenizer, texts, _embed, framed=True)]
    return [*checks, *_check_weights(files, reference), _check_in_ollama(trial)]


def check_reranker(files: GgufFiles, reference: Reference, serving: Serving) -> list[Check]:
    """Checks a reranker's files in llama-server, or raises CheckFailed."""
    reranker = load_without_weights(reference.model, Runnable.load_reranker)

    def inputs(example: Pair) -> tuple[tuple[str, str], list[int]]:
        """Returns the pair that a client sends for an example, and the right ids."""
        pair = (example.query, example.document)
        return pair, token_ids(reranker, pair, default_prompt(reranker))

    trial = _prepare(files, reference, serving, lambda text: Pair(TEXTS[0], text), inputs)
    trial = replace(trial, leeway=_SCORE_LEEWAY)
    further = (inputs(Pair(TEXTS[0], text)) for text in _tokenizer_texts(reranker.tokenizer))
    pairs = [*further, *((each.sent, each.ids) for each in trial.probes)]
    texts = {fill_template(serving.metadata[RERANK_TEMPLATE], *pair): ids for pair, ids in pairs}
    checks = [*_check_in_llama_server(trial, reranker.tokenizer, texts, _rerank, framed=False)]
    return [*checks, *_check_weights(files, reference)]


@torch_lock()
def _prepare(
    files: GgufFiles,
    reference: Reference,
    serving: Serving,
    example_of: Callable[[str], Any],
    inputs: Callable[[Any], tuple[Any, list[int]]],
) -> _Trial:
    """Puts the task's examples to the saved model, and returns them with their right answers.

    llama-server cuts no text, so those beyond its length give way to one that just fits. For a
    large model that text is shorter, but still passes any sliding window.

    Args:
        example_of: Makes an example of a text.
        inputs: Returns what a client sends for an example, and the right token ids.
    """
    task, model = reference.task, reference.model
    assert task is not None
    wanted = max(affordable_tokens(model), 2 * (window_of(model) or 0))
    words = " ".join(itertools.islice(itertools.cycle(TEXTS[1].split()), wanted))
    fitting = bisect.bisect(
        range(1, len(words)),
        min(wanted, serving.length),
        key=lambda end: len(inputs(example_of(words[:end]))[1]),
    )
    short = (example for example in task.examples(model) if not is_overlong(_text_of(example)))
    labels = {each: str(each) for each in short if len(inputs(each)[1]) <= serving.length}
    if long_text := words[:fitting].rstrip():
        labels[example_of(long_text)] = "a long text"
    _log.info("Running %s in float32", reference.label)
    examples, answers = reference.answers(replace(task, examples=lambda _: list(labels)))
    probes = [
        _Probe(labels[example], *inputs(example), answer)
        for example, answer in zip(examples, answers, strict=True)
    ]
    return _Trial(files, serving, task, probes, reference)


def _text_of(example: Text | Pair) -> str:
    """Returns the text of an example that may be too long."""
    return example.text if isinstance(example, Text) else example.document


def _tokenizer_texts(tokenizer: Any) -> list[str]:
    """Returns texts that only test the tokenizer: other scripts, code, and its added words."""
    if has_space_only_at_start(tokenizer):  # llama.cpp puts a space after an added token too.
        return [*PROBE_TEXTS]
    added = [token for token in tokenizer.added_tokens_decoder.values() if not token.special]
    return [*PROBE_TEXTS, *(f"Well {token} yes" for token in added[-_MAX_ADDED_TOKENS:])]


def _check_in_llama_server(
    trial: _Trial,
    tokenizer: Any,
    texts: Mapping[str, list[int]],
    ask: Callable[[httpx.Client, Any], tuple[Any, int]],
    *,
    framed: bool,
) -> Iterator[Check]:
    """Starts llama-server on each file, and checks its token ids and then its answers.

    Args:
        texts: The right ids, by text. One file will do, since all have the same tokenizer.
        ask: Returns the server's answer for what a probe sends, and how many tokens it counted.
        framed: Whether the server adds its special tokens to `texts`.
    """
    files = trial.files
    for file_type, path in files.paths.items():
        _log.info("Running the %s file in llama-server", file_type)
        options = trial.serving.options
        with llama_server(files.llama_cpp, path, *options, threads=worker_threads()) as server:
            if file_type == "F16":
                yield _check_ids(server, tokenizer, texts, framed=framed)
            found = [
                _counted(each, *ask(server, each.sent), "llama-server") for each in trial.probes
            ]
            if file_type in files.settings.types:
                _record(trial.reference, file_type, functools.partial(ask, server))
        if file_type == "F16":
            fault = "In llama-server, the F16 file does not answer like the saved model"
            yield trial.compare("gguf F16 in llama.cpp", fault, file_type, found)
        else:
            fault = f"The {file_type} file has lost too much (gguf.max_error sets the bound)"
            yield trial.compare(f"gguf {file_type} quality", fault, file_type, found)


def _record(reference: Reference, file_type: str, ask: Callable[[Any], tuple[Any, int]]) -> None:
    """Records a running file's answers to the probes of `verify --server`."""
    if probes := reference.probes:
        sent = [
            (probes.query, text) if probes.query else probes.prompt + text for text in probes.texts
        ]
        with contextlib.suppress(CheckFailed):  # A text may be beyond a very short context.
            reference.record_answers(f"the {file_type} file", [ask(each)[0] for each in sent])


def _check_ids(
    server: httpx.Client, tokenizer: Any, texts: Mapping[str, list[int]], *, framed: bool
) -> Check:
    """Checks that llama-server gives each text the ids that `texts` maps it to."""
    faults = [
        describe_mismatch(tokenizer, expected, found)
        for text, expected in texts.items()
        if (found := tokenize(server, text, special=framed)) != expected
    ]
    if faults:
        shown = listed([*dict.fromkeys(faults)])
        raise CheckFailed(f"llama.cpp does not tokenize like sentence-transformers:{shown}")
    return passed("gguf token ids", f"{len(texts)} texts get the same ids, special tokens included")


def _check_weights(files: GgufFiles, reference: Reference) -> Iterator[Check]:
    """Checks that the F16 file holds the matrices of the saved model's layers, value for value.

    A light adapter moves a vector less than llama.cpp's arithmetic does. Nothing is yielded for a
    family whose weights the converter may change.
    """
    model = reference.model
    if model.json().get("model_type") in _COPIED_TYPES:
        in_layers = ((n, t) for n, t in model.tensors.items() if re.search(r"\.\d+\.", n))
        matrices = {name: tensor for name, tensor in in_layers if len(tensor.shape) == 2}
        require_held(files.paths["F16"], matrices)
        detail = f"all {len(matrices)} matrices of the layers have the saved values, in float16"
        yield passed("gguf F16 weights", detail)


def _check_in_ollama(trial: _Trial) -> Check:
    """Creates the model from the Modelfile in Ollama, and checks the vectors that it gives.

    Ollama copies the file and loads it whole, so the check is "not run" without the memory.
    """
    files, file_type = trial.files, trial.files.settings.types[0]
    if trial.serving.no_modelfile:
        return not_run(_OLLAMA_CHECK, f"none was written, since {trial.serving.no_modelfile}")
    if (program := find_ollama()) is None:
        return not_run_without_ollama(_OLLAMA_CHECK)
    path = files.paths[file_type]
    if held := not_run_without_memory(_OLLAMA_CHECK, f"the {file_type} file", path):
        return held
    _log.info("Running the %s file in Ollama", file_type)
    with ollama_server(program, files.folder / MODELFILE, files.folder) as server:
        found = [
            _counted(each, *_embed_in_ollama(server, each.sent), "Ollama") for each in trial.probes
        ]
    fault = f"In Ollama, the {file_type} file does not answer like the saved model"
    check = trial.compare(_OLLAMA_CHECK, fault, file_type, found)
    return passed(_OLLAMA_CHECK, f"Ollama ran the {file_type} file; {check.detail}")


def _counted(probe: _Probe, answer: Any, tokens: int, server: str) -> Any:
    """Returns a server's answer, or raises CheckFailed if it read another number of tokens."""
    if tokens != len(probe.ids):
        raise CheckFailed(
            f"{server} reads {tokens} tokens for {probe.label}, and sentence-transformers "
            f"{len(probe.ids)}."
        )
    return answer


def _embed(server: httpx.Client, text: str) -> tuple[np.ndarray, int]:
    """Returns llama-server's vector for a text, and how many tokens it read."""
    answer = _post(server, "llama-server", "/v1/embeddings", {"input": text})
    # JSON has null for NaN, which this turns back.
    return np.array(answer["data"][0]["embedding"], float), answer["usage"]["prompt_tokens"]


def _rerank(server: httpx.Client, pair: tuple[str, str]) -> tuple[float, int]:
    """Returns llama-server's score for a query and a document, and how many tokens it read."""
    answer = _post(server, "llama-server", "/v1/rerank", {"query": pair[0], "documents": [pair[1]]})
    score = answer["results"][0]["relevance_score"]
    return np.nan if score is None else score, answer["usage"]["prompt_tokens"]


def _embed_in_ollama(server: httpx.Client, text: str) -> tuple[np.ndarray, int]:
    """Returns Ollama's vector for a text, computed on the CPU, and how many tokens it read."""
    options = {"num_gpu": 0, "num_thread": worker_threads()}
    request = {"model": OLLAMA_MODEL, "input": text, "options": options}
    answer = _post(server, "Ollama", "/api/embed", request)
    return np.array(answer["embeddings"][0], float), answer["prompt_eval_count"]


def _post(server: httpx.Client, name: str, path: str, request: Mapping[str, Any]) -> Any:
    """Returns the JSON answer of the server called `name`, or raises CheckFailed with its error."""
    try:
        answer = server.post(path, json=request)
    except httpx.TransportError as error:
        raise CheckFailed(f"{name} stopped while it answered {path}: {error}") from None
    if not answer.is_success:
        raise CheckFailed(f"{name} cannot answer {path}: {answer.text[:300]}")
    return answer.json()
