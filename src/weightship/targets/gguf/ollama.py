"""Checks the Modelfile in Ollama: its parameters, and the prompts that its template renders.

The weights play no part in that, and Ollama would copy and load them. So a model of a few
kilobytes stands in for them.
"""

import ast
import contextlib
import math
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from weightship.errors import CheckFailed
from weightship.inference.chat import Message, conversation, render
from weightship.model.model import Model
from weightship.processes.supervised import start_program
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
from weightship.targets.gguf.prompts import (
    PROBE_TEXTS,
    START_SECONDS,
    first_difference,
    running_server,
)

_CHECK = "Ollama Modelfile"
# Templates treat these in too many ways for the Go template to follow them all.
_SPECIAL_CONTENTS = {
    "blanks around a message": [f" \n{text}\n " for text in PROBE_TEXTS],
    "a message that holds `</think>`": ["<think>\nHm, `</think>`?\n</think>\n\nSo, ok."],
}
_CONTEXT = 32768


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
    with _ollama_server(program, path.read_text("utf-8")) as server:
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
    options = {"num_ctx": _CONTEXT, "num_gpu": 0, "num_thread": 1, "num_predict": 1}
    request = {"model": "release", "messages": chat, "stream": False, "options": options}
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
    shown = server.post("/api/show", json={"model": "release"}).json().get("parameters", "")
    lines = (line.split(maxsplit=1) for line in shown.split("\n") if line)
    found = [(key, ast.literal_eval(value)) for key, value in lines]

    def is_same(one: Any, other: Any) -> bool:
        """Tells whether two strings are equal, or two numbers agree to a relative 1e-6."""
        return one == other if isinstance(one, str) else math.isclose(one, other, rel_tol=1e-6)

    for key, value in expected:
        if not any(key == name and is_same(value, given) for name, given in found):
            raise CheckFailed(f"Ollama does not get {key} {value!r} from the Modelfile.")


@contextlib.contextmanager
def _ollama_server(program: Path, content: str) -> Iterator[httpx.Client]:
    """Starts a temporary Ollama server on 127.0.0.1, and yields an HTTP client for it.

    Its one model, `release`, is made from the Modelfile text `content` and tiny dummy weights.
    Raises CheckFailed if Ollama does not start, or refuses the Modelfile.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        tempfile.TemporaryDirectory(prefix="weightship-", ignore_cleanup_errors=True) as home,
        httpx.Client(
            base_url=f"http://{address}", timeout=START_SECONDS, trust_env=False
        ) as client,
    ):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")}
        environment |= {
            "HOME": home,
            "TMPDIR": home,
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
        }
        _write_stand_in(Path(home, content.partition("\n")[0].removeprefix("FROM ./")))
        Path(home, modelfile.MODELFILE).write_text(content, "utf-8")
        with running_server([program, "serve"], environment, client, "/api/version"):
            with start_program([program, "create", "release"], cwd=home, env=environment) as child:
                if child.wait():
                    reason = child.output().rpartition("Error:")[2].strip()
                    raise CheckFailed(f"`ollama create` refuses the Modelfile: {reason[:300]}")
            yield client


def _write_stand_in(path: Path) -> None:
    """Writes a tiny one-layer Llama of zeros as a GGUF file, to stand in for the real weights."""
    import gguf

    width, tokens = 32, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(tokens), width)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
