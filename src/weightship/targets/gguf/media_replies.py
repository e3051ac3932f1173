"""Compares the first token of llama-server's reply about a picture or a sound with the model's."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from weightship.checks.logits import Match, check_logits
from weightship.checks.task_answers import CannotAnswer, ask
from weightship.errors import CheckFailed
from weightship.inference.clients import Runnable
from weightship.model_tasks import image_text_to_text
from weightship.release.manifest import Check
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.libmtmd import MARKER
from weightship.targets.gguf.servers import ANSWER_SECONDS, llama_server
from weightship.targets.target import worker_threads

TEXT_ONLY_HINT = "If no tower was trained, task: text-generation exports the text alone."
ROOM_FOR_TEXT = 2048
_TOP_TOKENS = 1000
# Looser than for text: a tower rounds to float16 here and there, and an overview is resized.
_MAX_KL = 1e-3
# These keep the arithmetic in float32, as for the text model's logits.
_EXACT_OPTIONS = "--flash-attn off --cache-type-k f32 --cache-type-v f32".split()


def server_with_projector(
    files: GgufFiles, projector: Path, options: Sequence[str], media_tokens: int
) -> AbstractContextManager[httpx.Client]:
    """Starts llama-server on the F16 and projector files, with the printed command's `options`."""
    return llama_server(
        files.llama_cpp,
        files.paths["F16"],
        "--mmproj",
        projector,
        *options,
        *_EXACT_OPTIONS,
        context=media_tokens + ROOM_FOR_TEXT,
        threads=worker_threads(),
        settings={"LLAMA_MEDIA_MARKER": MARKER},
    )


def chat_request(media: Mapping[str, Any], text: str, tokenizer: Any) -> dict[str, Any]:
    """Returns the body of an OpenAI chat request, for the probabilities of the first token.

    `media` is the part of the message that holds the picture or the sound.
    """
    # The server gives no probabilities with half a character. The bias does not change them.
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]
    return {
        "messages": [{"role": "user", "content": [media, {"type": "text", "text": text}]}],
        "max_tokens": 1,
        "temperature": 0,
        "logit_bias": {str(letter): 1e4},
        "logprobs": True,
        "top_logprobs": _TOP_TOKENS,
    }


def post(server: httpx.Client, path: str, request: dict[str, Any], medium: str) -> Any:
    """Returns llama-server's answer to a request with a `medium`, or raises CheckFailed."""
    try:
        answer = server.post(path, json=request, timeout=ANSWER_SECONDS)
    except httpx.TransportError as error:
        reason = f"it stopped, or gave no answer ({type(error).__name__})"
    else:
        if answer.is_success:
            return answer.json()
        reason = answer.text[:300]
    raise CheckFailed(f"llama-server fails on a chat with a {medium}: {reason}\n{TEXT_ONLY_HINT}")


def first_logits(
    saved: Runnable, ids: list[int], prepared: Any, image_id: int, medium: str
) -> np.ndarray:
    """Runs the saved model on a prompt and its `prepared` medium, and returns the next logits."""
    import torch

    def answer(saved: Runnable, _: object) -> list[Any]:
        """Gives the model those of a processor's usual outputs that it takes."""
        module, prompt = saved.load_module(), torch.tensor([ids])
        in_picture = (prompt == image_id).long()
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **prepared}
        inputs |= {"token_type_ids": in_picture, "mm_token_type_ids": in_picture}
        taken = inspect.signature(module.forward).parameters
        inputs = {name: value for name, value in inputs.items() if name in taken}
        return [image_text_to_text.first_logits(module, inputs)]

    try:
        return ask(replace(image_text_to_text.TASK, answer=answer), saved, [ids])[0]
    except CannotAnswer as error:
        raise CheckFailed(
            f"In transformers, the saved model fails on a {medium}: {error}\n{TEXT_ONLY_HINT}"
        ) from None


def check_reply(reply: Any, expected: np.ndarray, medium: str) -> Check:
    """Checks the probabilities of the server's likeliest first tokens against `expected` logits."""
    criterion = Match(
        f"gguf {medium} in llama-server",
        f"With the projector file, llama-server does not answer about a {medium} like the saved "
        "model",
        f"llama.cpp may lack a setting of the tower or the processor. {TEXT_ONLY_HINT}",
        _MAX_KL,
    )
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    found = np.array([each["logprob"] for each in top], np.float64)
    return check_logits(criterion, [expected[[each["id"] for each in top]]], [found])
