"""Checks that llama-server, with the projector file, answers about a picture like the saved model.

The prompt comes first: the picture must get as many tokens as the processor gives it, among the
same words. llama.cpp sets other blanks around a picture than some processors do, and nothing in the
files changes that. So the check reports those, and runs the saved model on llama.cpp's own ids.

The picture has a size that neither side resizes, so that the answers can be compared closely. What
llama.cpp does with other sizes is reported apart.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightship.checks.task_answers import CannotAnswer, ask
from weightship.errors import CheckFailed
from weightship.inference.chat import render
from weightship.inference.clients import Runnable, runnable_release
from weightship.model.libraries import torch_lock
from weightship.model_tasks import image_text_to_text
from weightship.model_tasks.examples import picture
from weightship.model_tasks.image_text_to_text import PictureQuestion
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.libmtmd import Tokens, tokenize_with_picture
from weightship.targets.gguf.media_replies import (
    TEXT_ONLY_HINT,
    chat_request,
    check_reply,
    first_logits,
    post,
    server_with_projector,
)
from weightship.targets.gguf.prompts import first_difference
from weightship.targets.gguf.vision_families import Family
from weightship.targets.target import Reference

_TOKENS_CHECK = "gguf picture tokens"
_MEDIUM = "picture"
_PREPARING = replace(image_text_to_text.TASK, answer=image_text_to_text.prepare)
# Widths and heights of what people send: a thumbnail, a screenshot and a photo.
_USUAL_SIZES = ((200, 150), (1280, 720), (1800, 2400))

_log = logging.getLogger(__name__)


def check_picture(
    files: GgufFiles, projector: Path, family: Family, reference: Reference, options: Sequence[str]
) -> list[Check]:
    """Sends a picture to llama-server, and checks the prompt's tokens and the reply's first token.

    `options` are those of the printed command. A difference raises CheckFailed, except for those
    that are built into llama.cpp, each of which becomes a "not run" check.
    """
    with torch_lock():
        size = family.native_size()
        pixels = family.prepare(picture(*size))
        counts = [family.tokens_for(*each) for each in _USUAL_SIZES]
    question, placeholders = PictureQuestion(*size), family.placeholders(pixels)
    _log.info("Showing llama-server %s", question)
    url = f"data:image/png;base64,{question.png_base64()}"
    part = {"type": "image_url", "image_url": {"url": url}}
    request = chat_request(part, question.text, family.tokenizer)
    with server_with_projector(files, projector, options, len(placeholders)) as server:
        prompt = post(server, "/apply-template", request, _MEDIUM)["prompt"]
        tokens, *usual_tokens = run_isolated(
            tokenize_with_picture,
            files.llama_cpp,
            files.paths["F16"],
            projector,
            prompt,
            (size, *_USUAL_SIZES),
            options,
        )
        ids = _fill_in(tokens, placeholders, question)
        reply = post(server, "/v1/chat/completions", request, _MEDIUM)
    if (count := reply["usage"]["prompt_tokens"]) != len(ids):
        raise CheckFailed(
            f"llama-server reads {count} tokens for {question}, where {len(ids)} are expected."
        )
    with torch_lock(), runnable_release(reference.saved(), reference.folder) as saved:
        checks = list(_check_prompt(saved, family, question, ids, len(placeholders)))
        expected = first_logits(saved, ids, pixels, family.config.image_token_id, _MEDIUM)
    return [
        *checks,
        check_reply(reply, expected, _MEDIUM),
        _other_sizes(family, counts, usual_tokens),
    ]


def _fill_in(tokens: Tokens, placeholders: Sequence[int], question: PictureQuestion) -> list[int]:
    """Returns llama.cpp's prompt as the saved model reads it, with the picture's placeholders.

    Raises CheckFailed if llama.cpp gives the picture another number of tokens.
    """
    if tokens.count(None) != len(placeholders):
        raise CheckFailed(
            f"llama.cpp gives {question} {tokens.count(None)} tokens, and the image processor "
            f"gives it {len(placeholders)}.\n{TEXT_ONLY_HINT}"
        )
    remaining = iter(placeholders)
    return [next(remaining) if token is None else token for token in tokens]


def _check_prompt(
    saved: Runnable, family: Family, question: PictureQuestion, ids: list[int], in_picture: int
) -> Iterator[Check]:
    """Checks llama-server's prompt `ids` against the processor's, which may differ only in blanks.

    If they do differ so, or the processor does not run, a "not run" check follows the passed one.
    """
    read = f"llama-server reads {len(ids)} tokens for {question}"
    counted = passed(_TOKENS_CHECK, f"{read}; {in_picture} are the picture's, as in transformers")
    around = f"{_TOKENS_CHECK}, text around"
    try:
        (inputs,) = ask(_PREPARING, saved, [question])
    except CannotAnswer as error:
        among = _check_template_words(family.tokenizer, question, ids)
        yield passed(_TOKENS_CHECK, counted.detail + among)
        yield not_run(around, f"the model's processor does not run: {error}")
        return
    expected = inputs["input_ids"][0].tolist()
    if expected == ids:
        yield passed(_TOKENS_CHECK, f"{read}, with the same ids as the processor gives")
        return
    tokenizer = family.tokenizer
    wanted, got = (
        _tokens_from(tokenizer, each, first_difference(expected, ids)) for each in (expected, ids)
    )
    difference = f"the processor gives {len(expected)}, with {wanted} where llama.cpp has {got}"
    if len({"".join(tokenizer.decode(each).split()) for each in (expected, ids)}) > 1:
        raise CheckFailed(f"{read}, but {difference}.\n{TEXT_ONLY_HINT}")
    yield counted
    yield not_run(
        around, f"llama.cpp sets other blanks. It reads {len(ids)} tokens, and {difference}"
    )


def _check_template_words(tokenizer: Any, question: PictureQuestion, ids: list[int]) -> str:
    """Compares the text around the picture in `ids` with the chat template's, but for blanks.

    This needs no processor, which only replaces the template's token for a picture. Returns a
    clause for the check's detail, which is empty if the template has no such token. Raises
    CheckFailed on a difference.
    """
    text = {"type": "text", "text": question.text}
    wanted, without = (
        "".join((render(tokenizer, [{"role": "user", "content": parts}]) or "").split())
        for parts in ([{"type": "image"}, text], [text])
    )
    marks = [each for each in tokenizer.get_added_vocab() if each in wanted and each not in without]
    if not marks:
        return ""
    found = "".join(tokenizer.decode(ids).split())
    sides = (wanted.partition(mark) for mark in marks)
    if not any(found.startswith(before) and found.endswith(after) for before, _, after in sides):
        raise CheckFailed(
            f"For {question}, llama-server has other words around it than the chat template, "
            f"which gives {wanted[-200:]!r}.\n{TEXT_ONLY_HINT}"
        )
    return ", and the chat template's words are around them"


def _tokens_from(tokenizer: Any, ids: Sequence[int], position: int) -> list[str]:
    """Returns the text of a few tokens around `position`, with each repetition left out."""
    distinct = (index for index, _ in itertools.groupby(ids[max(position - 1, 0) :]))
    return [tokenizer.decode([index]) for index in itertools.islice(distinct, 4)]


def _other_sizes(family: Family, counts: Sequence[int], prompts: Sequence[Tokens]) -> Check:
    """Returns a "not run" check that says how llama.cpp treats pictures of the usual sizes.

    `counts` are the tokens that the processor gives them, and `prompts` are llama.cpp's.
    """
    unequal = [
        f"{found} tokens for {width} by {height} (the processor: {count})"
        for (width, height), count, prompt in zip(_USUAL_SIZES, counts, prompts, strict=True)
        if (found := prompt.count(None)) != count
    ]
    tokens = ", ".join(unequal) or f"as many tokens as the processor for {len(counts)} usual sizes"
    why = f"llama.cpp resizes with its own filter, and {family.resizing}. It gives {tokens}"
    return not_run("gguf pictures of other sizes", why)
