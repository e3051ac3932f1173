"""Checks the Modelfile in Ollama: its parameters, and the prompts that Ollama renders with it.

The weights play no part in that, so `stand_in.py` replaces them. `ollama_answers.py` runs those.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from weightship.errors import CheckFailed
from weightship.inference.chat import Message, conversation, render
from weightship.model.model import Model
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf import modelfile
from weightship.targets.gguf.go_template import infer_chat_format
from weightship.targets.gguf.installation import find_ollama
from weightship.targets.gguf.jinja_template import render_undated, thinking_default
from weightship.targets.gguf.metadata import has_chat_template
from weightship.targets.gguf.ollama_needs import not_run_without_ollama
from weightship.targets.gguf.prompts import PROBE_TEXTS, first_difference
from weightship.targets.gguf.servers import OLLAMA_MODEL
from weightship.targets.gguf.stand_in import ARCHITECTURE_KEY, CONTEXT, ollama_with_stand_in
from weightship.targets.gguf.stripping_markers import stripping_markers

MODELFILE_CHECK = "Ollama Modelfile"
# Templates treat these in too many ways for the Go template to follow them all.
_SPECIAL_CONTENTS = {
    "blanks around a message": [f" \n{text}\n " for text in PROBE_TEXTS],
    "a message that holds `</think>`": [
        "<think>\nHm, `</think>`?\n</think>\n\nSo, ok.",
        "<think>\nHm.\n</think>\n\nSo, ok.",
    ],
}
# For this architecture, Ollama cuts the reasoning from earlier replies before any template runs.
_FILTERED_ARCHITECTURE = "qwen3"
_REASONING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)


def check_modelfile(
    path: Path, metadata: Mapping[str, Any], model: Model, tokenizer: Any, context: int | None
) -> Iterator[Check]:
    """Checks that Ollama reads the Modelfile's parameters, and renders chats as transformers does.

    First yields a "not run" check for each case that cannot be compared, such as a system prompt
    that the Go template refuses. The last check is the overall result, which is "not run" if no
    Modelfile was written or Ollama is not installed. Raises CheckFailed on a difference.

    Args:
        metadata: That of the GGUF file which the Modelfile names.
        context: The cap on the context's length, if there is one.
    """
    if reason := modelfile.why_no_modelfile(model, tokenizer):
        yield not_run(MODELFILE_CHECK, f"none was written, since {reason}")
        return
    chats, left_out = _comparable_chats(tokenizer, metadata[ARCHITECTURE_KEY])
    yield from left_out
    if stripping_markers(model, tokenizer):
        why = "Ollama 0.24 keeps blanks around a message, which the tokenizer's markers swallow"
        yield not_run(f"{MODELFILE_CHECK}, blanks beside a marker", why)
    program = find_ollama()
    if program is None:
        yield not_run_without_ollama(MODELFILE_CHECK)
        return
    with ollama_with_stand_in(program, path.read_text("utf-8"), metadata, tokenizer) as server:
        version = server.get("/api/version").json()["version"]
        _require_parameters(server, modelfile.modelfile_parameters(model, tokenizer, context))
        prompts = _require_same_prompts(server, tokenizer, chats)
    yield passed(
        MODELFILE_CHECK, f"Ollama {version} reads its stops and generation defaults, and {prompts}"
    )


def _comparable_chats(
    tokenizer: Any, architecture: str
) -> tuple[list[list[dict[str, str]]], list[Check]]:
    """Returns the chats that Ollama must render alike, and "not run" for each other case."""
    if not has_chat_template(tokenizer):
        return [], []
    form = infer_chat_format(tokenizer)
    chats, left_out = form.conversations(PROBE_TEXTS), []
    instructed = conversation(["system", "user"], PROBE_TEXTS)
    if instructed not in chats and render(tokenizer, instructed):
        why = "Ollama cannot place one as the chat template does, so it refuses one"
        left_out.append(not_run(f"{MODELFILE_CHECK}, system prompt", why))
    for what, contents in _SPECIAL_CONTENTS.items():
        special = form.conversations(contents)
        if all(
            form.render(_as_filtered(chat, architecture)) == render_undated(tokenizer, chat)
            for chat in special
        ):
            chats += special
        else:
            why = f"Ollama's prompt differs for {what}"
            left_out.append(not_run(f"{MODELFILE_CHECK}, special text", why))
    if modelfile.thinks_only_on_request(tokenizer):
        why = "Ollama refuses `think: true`, since it would otherwise think by default"
        left_out.append(not_run(f"{MODELFILE_CHECK}, thinking on", why))
    return chats, left_out


def _as_filtered(chat: Sequence[Message], architecture: str) -> Sequence[Message]:
    """Returns a chat as Ollama gives it to the template of a model of this GGUF architecture."""
    if architecture != _FILTERED_ARCHITECTURE:
        return chat
    return [
        {**message, "content": _REASONING.sub("", message["content"])}
        if message["role"] == "assistant"
        else message
        for message in chat
    ]


def _require_same_prompts(
    server: httpx.Client, tokenizer: Any, chats: Sequence[Sequence[Message]]
) -> str:
    """Raises CheckFailed unless Ollama renders the chats as transformers does. Says what held.

    With no chats, Ollama must pass a text on as it is. If the template has a thinking switch, each
    chat is also sent with each value of `think` that Ollama takes.
    """
    if not chats:
        found = _ollama_prompt(server, conversation(["user"], PROBE_TEXTS), None)
        _require_same_prompt(found, PROBE_TEXTS[0])
        return "passes text on as it is"
    settings = {"no switch": (), "on": (True, False)}.get(thinking_default(tokenizer), (False,))
    prefix = modelfile.runtime_prefix(tokenizer)
    for think in (None, *settings):
        variables = {} if think is None else {"enable_thinking": think}
        for chat in chats:
            found = prefix + _ollama_prompt(server, chat, think)
            _require_same_prompt(found, str(render(tokenizer, chat, **variables)))
    values = ", ".join(str(think).lower() for think in settings)
    switch = f", with `think` {values} and absent" if settings else ""
    return f"renders {len(chats)} conversations as transformers does{switch}"


def _ollama_prompt(server: httpx.Client, chat: Sequence[Message], think: bool | None) -> str:
    """Returns the prompt that Ollama renders for a chat, without having it generate a reply."""
    options = {"num_ctx": CONTEXT, "num_gpu": 0, "num_thread": 1, "num_predict": 1}
    request = {"model": OLLAMA_MODEL, "messages": chat, "stream": False, "options": options}
    answer = server.post("/api/chat", json=request | {"think": think, "_debug_render_only": True})
    if not answer.is_success or "_debug_info" not in answer.json():
        raise CheckFailed(f"Ollama does not show a prompt for the Modelfile: {answer.text[:300]}")
    return answer.json()["_debug_info"]["rendered_template"]


def _require_same_prompt(found: str, expected: str) -> None:
    """Raises CheckFailed, quoting the first difference, unless Ollama's prompt is as expected."""
    if found != expected:
        start = max(first_difference(found, expected) - 20, 0)
        raise CheckFailed(
            f"Ollama renders a chat unlike transformers: {found[start : start + 80]!r} in place "
            f"of {expected[start : start + 80]!r}"
        )


def _require_parameters(server: httpx.Client, expected: Sequence[modelfile.Parameter]) -> None:
    """Raises CheckFailed unless the Ollama `server` reports the `expected` Modelfile parameters."""
    shown = server.post("/api/show", json={"model": OLLAMA_MODEL}).json().get("parameters", "")
    lines = (line.split(maxsplit=1) for line in shown.split("\n") if line)
    found = [(key, ast.literal_eval(value)) for key, value in lines]

    def is_same(one: Any, other: Any) -> bool:
        """Tells whether two strings are equal, or two numbers agree to a relative 1e-6."""
        return one == other if isinstance(one, str) else math.isclose(one, other, rel_tol=1e-6)

    for key, value in expected:
        if not any(key == name and is_same(value, given) for name, given in found):
            raise CheckFailed(f"Ollama does not get {key} {value!r} from the Modelfile.")
