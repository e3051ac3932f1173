"""Checks the Modelfile in Ollama: its parameters, and the prompts that its template renders.

The weights play no part in that, and Ollama would copy and load them. So a model of a few
kilobytes stands in for them.
"""

import ast
import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from weightship.errors import CheckFailed
from weightship.inference.chat import Message, conversation, render
from weightship.model.model import Model
from weightship.release.manifest import Check, Need, not_run, passed
from weightship.targets.gguf import modelfile
from weightship.targets.gguf.installation import SET_UP_HINT, find_ollama
from weightship.targets.gguf.metadata import has_chat_template
from weightship.targets.gguf.modelfile import (
    ChatFormat,
    NoEqualTemplate,
    infer_chat_format,
    render_undated,
)
from weightship.targets.gguf.prompts import PROBE_TEXTS, first_difference
from weightship.targets.gguf.servers import OLLAMA_MODEL, ollama_server
from weightship.targets.gguf.stand_in import CONTEXT, write_stand_in

_CHECK = "Ollama Modelfile"
# Templates treat these in too many ways for the Go template to follow them all.
_SPECIAL_CONTENTS = {
    "blanks around a message": [f" \n{text}\n " for text in PROBE_TEXTS],
    "a message that holds `</think>`": ["<think>\nHm, `</think>`?\n</think>\n\nSo, ok."],
}


def check_modelfile(path: Path, model: Model, tokenizer: Any) -> Iterator[Check]:
    """Checks that Ollama reads the Modelfile's parameters, and renders chats as transformers does.

    First yields a "not run" check for each case that cannot be compared, such as a system prompt
    that the Go template refuses. The last check is the overall result, which is "not run" if no
    Modelfile was written or Ollama is not installed. Raises CheckFailed on a difference.
    """
    try:
        modelfile.render_modelfile(model, tokenizer, "")
    except NoEqualTemplate as reason:
        yield not_run(_CHECK, f"none was written, since {reason}")
        return
    chats: list[list[dict[str, str]]] = []
    if has_chat_template(tokenizer):
        form = infer_chat_format(tokenizer)
        chats = form.conversations(PROBE_TEXTS)
        instructed = conversation(["system", "user"], PROBE_TEXTS)
        if instructed not in chats and render(tokenizer, instructed):
            why = "Ollama cannot place one as the chat template does, so it refuses one"
            yield not_run(f"{_CHECK}, system prompt", why)
        for what, contents in _SPECIAL_CONTENTS.items():
            special = form.conversations(contents)
            if all(_is_rendered_alike(form, tokenizer, chat) for chat in special):
                chats += special
            else:
                yield not_run(f"{_CHECK}, special text", f"Ollama's prompt differs for {what}")
    program = find_ollama()
    if program is None:
        yield not_run(_CHECK, f"Ollama is not installed. {SET_UP_HINT}", Need(runtime="Ollama"))
        return
    with ollama_with_stand_in(program, path.read_text("utf-8")) as server:
        _require_parameters(server, modelfile.modelfile_parameters(model, tokenizer))
        for chat in chats:
            found = modelfile.runtime_prefix(tokenizer) + _ollama_prompt(server, chat)
            _require_same_prompt(found, str(render(tokenizer, chat)))
        if not chats:
            _require_same_prompt(
                _ollama_prompt(server, conversation(["user"], PROBE_TEXTS)), PROBE_TEXTS[0]
            )
    prompts = (
        f"renders {len(chats)} conversations as transformers does"
        if chats
        else "passes text on as it is"
    )
    yield passed(_CHECK, f"Ollama reads its stops and generation defaults, and {prompts}")


def _is_rendered_alike(form: ChatFormat, tokenizer: Any, chat: Sequence[Message]) -> bool:
    """Tells whether Ollama's simplified template, `form`, renders `chat` as the tokenizer does."""
    return form.render(chat) == render_undated(tokenizer, chat)


def _ollama_prompt(server: httpx.Client, chat: Sequence[Message]) -> str:
    """Returns the prompt that Ollama renders for a chat, without having it generate a reply."""
    options = {"num_ctx": CONTEXT, "num_gpu": 0, "num_thread": 1, "num_predict": 1}
    request = {"model": OLLAMA_MODEL, "messages": chat, "stream": False, "options": options}
    answer = server.post("/api/chat", json=request | {"_debug_render_only": True})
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


@contextlib.contextmanager
def ollama_with_stand_in(program: Path, content: str) -> Iterator[httpx.Client]:
    """Starts Ollama on the Modelfile text `content` and tiny weights, and yields a client of it."""
    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        write_stand_in(Path(folder, content.partition("\n")[0].removeprefix("FROM ./")))
        Path(folder, modelfile.MODELFILE).write_text(content, "utf-8")
        with ollama_server(program, Path(folder, modelfile.MODELFILE)) as server:
            yield server
