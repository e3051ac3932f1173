"""How each GGUF file answers in llama.cpp, so that a server that runs one can be recognised."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from weightship.inference.decoding import Replies, TopK
from weightship.release.answers import TOP_TOKENS
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import Running, running

_REPLY_TOKENS = 20


def replies_of(
    llama_cpp: LlamaCpp,
    files: Mapping[str, Path],
    prompts: Sequence[list[int]],
    stops: Collection[int],
    threads: int,
) -> Replies:
    """The first file answers the first prompt, and every file is led along that answer."""
    replies: list[list[int]] = [[] for _ in prompts]
    top_k: dict[str, list[list[TopK]]] = {}
    length = max(map(len, prompts)) + _REPLY_TOKENS
    for file_type, path in files.items():
        with running(llama_cpp, path, length=length, threads=threads) as model:
            if not top_k:
                replies[0] = _greedy(model, prompts[0], stops)
            top_k[f"the {file_type} file"] = [
                _along(model, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)
            ]
    return Replies(replies, top_k)


def _greedy(model: Running, prompt: list[int], stops: Collection[int]) -> list[int]:
    reply: list[int] = []
    (logits,) = model.feed(prompt, skip=len(prompt) - 1)
    while len(reply) < _REPLY_TOKENS and (best := int(logits.argmax())) not in stops:
        reply.append(best)
        (logits,) = model.feed([best])
    return reply


def _along(model: Running, prompt: list[int], reply: list[int]) -> list[TopK]:
    model.forget()
    rows = model.feed([*prompt, *reply], skip=len(prompt) - 1)
    return [TopK.of(logits, TOP_TOKENS) for logits in rows]
