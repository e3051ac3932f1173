"""Checks that llama-server turns text and chats into the very token ids that transformers does.

Any difference stops the release, with one exception. If the file has the model's own template, and
llama-server renders only chats with tools in another way, no file or option mends that, and the
model may never use tools. Such a chat is reported as "not run".

The check of Ollama shares the probe texts.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from weightship.checkpoints.tokenizer import TOKENIZER_JSON
from weightship.errors import CheckFailed, listed
from weightship.inference.chat import Message, conversation, encode
from weightship.model.model import Model
from weightship.model_tasks.chats import CHATS, Chat
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf.converter_folder import SPACE
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.jinja_template import takes_tools, template_for, thinking_default
from weightship.targets.gguf.metadata import (
    has_chat_template,
    has_space_only_at_start,
    should_add_bos,
)
from weightship.targets.gguf.servers import llama_server
from weightship.targets.gguf.stripping_markers import stripping_markers

PROBE_TEXTS = (
    "I'm sure they'll pay $1,234.50 by 7:45 (or 20261), won't they?",
    "def area(r):\n    return 3.14159 * r ** 2",
    "¿Dónde está la estación? 東京は雨です。 🚀",
    'She wrote "no" & left.\n\nThe END',
    "One more, please.",
)
# Beside the task's chats, these put the awkward texts into every role.
_PROBE_CHATS = tuple(
    Chat(f"the turns {', '.join(roles)}", tuple(conversation(roles, PROBE_TEXTS)))
    for roles in (
        ("user",),
        ("system", "user"),
        ("user", "assistant", "user", "assistant", "user"),
        ("system", "user", "assistant", "user"),
    )
)
_IDS_CHECK, _CHAT_CHECK = "gguf token ids", "gguf chat template"
_MAX_IN_CONTEXT = 200


def check_prompts(
    llama_cpp: LlamaCpp,
    path: Path,
    metadata: Mapping[str, Any],
    options: Sequence[str],
    model: Model,
    tokenizer: Any,
) -> list[Check]:
    """Starts llama-server on the GGUF file, and checks its tokenizer and its chat template.

    `metadata` is the file's, and `options` are those of the command that users are given. Raises
    CheckFailed if llama-server gives other token ids than transformers.
    """
    with llama_server(llama_cpp, path, *options) as server:
        return [
            *_check_token_ids(server, model, tokenizer),
            *_check_chats(server, metadata, model, tokenizer),
        ]


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the first index at which two sequences differ, or else the shorter one's length."""
    unequal = (position for position, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def _check_token_ids(server: httpx.Client, model: Model, tokenizer: Any) -> Iterator[Check]:
    """Checks that llama-server tokenizes sample texts and added tokens as transformers does.

    It must also add the BOS token exactly when the tokenizer and any chat template both start with
    it. A difference raises CheckFailed. If llama.cpp cannot place leading spaces as the tokenizer
    does, the texts that would show it are avoided, and a "not run" check that says so is yielded
    before the passed one.
    """
    rows = server.get("/v1/models").json()["data"][0]["meta"]["n_vocab"]
    # The source may have had special tokens past its last embedding row. All others must be there.
    added = [t for i, t in tokenizer.added_tokens_decoder.items() if i < rows or not t.special]
    # Gemma adds runs of spaces in SentencePiece's spelling, which is not how a text has them.
    runs = [f"a{' ' * len(token.content)}b" for token in added if not token.content.strip(SPACE)]
    spelt = [token for token in added if token.content.strip(SPACE)]
    alone = ["".join(map(str, spelt[start : start + 50])) for start in range(0, len(spelt), 50)]
    ordinary = [token.content for token in spelt if not token.special]
    if markers := stripping_markers(model, tokenizer):
        ordinary = [token for token in ordinary if token not in markers]  # A chat has these.
        why = "llama.cpp keeps those that transformers swallows, except in a chat"
        yield not_run(f"{_IDS_CHECK}, blanks beside a marker", why)
    in_context = [_in_context(token) for token in ordinary[-_MAX_IN_CONTEXT:]]
    texts = [*PROBE_TEXTS, *in_context, *runs]
    if has_space_only_at_start(tokenizer):
        texts = (
            [f"{tokenizer.eos_token}{t}" for t in texts]
            if has_chat_template(tokenizer)
            else [*PROBE_TEXTS]
        )
        where = (
            "at the start of plain text" if has_chat_template(tokenizer) else "after an added token"
        )
        yield not_run(
            f"{_IDS_CHECK}, leading space", f"llama.cpp cannot match transformers {where}"
        )
    faults = [
        fault
        for text in (*alone, *texts)
        if (
            fault := _describe_difference(
                model, tokenizer, text, tokenize(server, text, special=False)
            )
        )
    ]
    bos = tokenize(server, "", special=True)
    if bos != [tokenizer.bos_token_id] * should_add_bos(tokenizer):
        faults.append(f"it adds the ids {bos} to every text")
    if faults:
        raise CheckFailed(f"llama.cpp does not tokenize like transformers:{listed(faults)}")
    yield passed(
        _IDS_CHECK, f"{len(texts)} texts and all {len(added)} added tokens get the same ids"
    )


def _in_context(token: str) -> str:
    """Returns a text that has an added token both between blanks and without any."""
    return f"Well {token} yes,{token}and"


def _check_chats(
    server: httpx.Client, metadata: Mapping[str, Any], model: Model, tokenizer: Any
) -> Iterator[Check]:
    """Checks that llama-server turns sample chats into the token ids that transformers gives.

    A chat that the template rejects has no right prompt, and is left out. So are chats with tools,
    if the template has no place for them. Raises CheckFailed, or yields the results.
    """
    if not has_chat_template(tokenizer):
        yield not_run(_CHAT_CHECK, "the model has none")
        return
    chats = [*CHATS, *_PROBE_CHATS]
    if markers := stripping_markers(model, tokenizer):
        text = "".join(map(_in_context, (*markers.left, *markers.right)))
        chats.append(Chat("blanks beside markers", tuple(conversation(["user"], [f" \n{text} "]))))
    chats = [chat for chat in chats if chat.prompt(tokenizer) is not None]
    if plain := [chat for chat in chats if not chat.tools]:
        for chat in plain:
            if fault := _chat_fault(server, model, tokenizer, chat):
                raise _chat_error(chat, fault)
        switch = "" if thinking_default(tokenizer) == "no switch" else ", with thinking on and off"
        detail = f"{len(plain)} conversations get the same ids as in transformers{switch}"
        yield passed(_CHAT_CHECK, detail)
    else:
        yield not_run(_CHAT_CHECK, "transformers cannot render a plain conversation with it")
    if takes_tools(tokenizer):
        for chat in (chat for chat in CHATS if chat.tools):
            yield _check_tool_chat(server, metadata, model, tokenizer, chat)


def _check_tool_chat(
    server: httpx.Client, metadata: Mapping[str, Any], model: Model, tokenizer: Any, chat: Chat
) -> Check:
    """Checks llama-server's ids for a chat with tools, which are "not run" if they differ.

    Raises CheckFailed if the cause is that the file, whose `metadata` is given, has another
    template than the model.
    """
    name, expected = f"{_CHAT_CHECK}, {chat}", chat.prompt(tokenizer)
    if expected is None:
        return not_run(name, "the chat template rejects such a chat")
    fault = _chat_fault(server, model, tokenizer, chat)
    if fault is None:
        return passed(name, "llama-server gives the same ids as transformers")
    shipped = template_for(metadata, chat.tools)
    prompt = shipped and chat.prompt(tokenizer, chat_template=shipped)
    if not prompt or encode(tokenizer, prompt) != encode(tokenizer, expected):
        raise _chat_error(chat, fault)
    return not_run(name, f"do not send this model tools in llama-server or Ollama, since {fault}")


def _chat_fault(server: httpx.Client, model: Model, tokenizer: Any, chat: Chat) -> str | None:
    """Says how llama-server's ids for a chat differ from transformers', or returns None."""
    request: dict[str, Any] = {"messages": [_as_sent(message) for message in chat.messages]}
    request |= {"tools": chat.tools} if chat.tools else {}
    request |= {"chat_template_kwargs": chat.variables} if chat.variables else {}
    before = chat.prompt(tokenizer)
    answer = server.post("/apply-template", json=request)
    if not answer.is_success:
        return f"llama-server cannot run the chat template: {_error_text(answer)}"
    found = tokenize(server, answer.json()["prompt"], special=True)
    if _describe_difference(model, tokenizer, str(before), found) is None:
        return None
    # A template may print the date or the time, which may just have changed.
    return _describe_difference(model, tokenizer, str(chat.prompt(tokenizer)), found)


def _chat_error(chat: Chat, fault: str) -> CheckFailed:
    """Returns the error for a chat that llama-server renders wrongly."""
    return CheckFailed(f"llama-server renders a chat unlike transformers, for {chat}: {fault}")


def _error_text(answer: httpx.Response) -> str:
    """Returns the end of an error from llama-server, which has the cause after a quoted source."""
    try:
        message = str(answer.json()["error"]["message"])
    except (ValueError, LookupError):
        message = answer.text
    return message.strip().rpartition("\n")[2][:300]


def _as_sent(message: Message) -> Message:
    """Returns a message as OpenAI's clients send it: a call's arguments are JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return {**message, "content": message["content"] or None, "tool_calls": calls}


def _describe_difference(model: Model, tokenizer: Any, text: str, found: list[int]) -> str | None:
    """Says where llama.cpp's token ids for `text`, `found`, first differ from transformers'.

    Returns None if they equal transformers' ids, or those that tokenizer.json alone gives.
    """
    expected = encode(tokenizer, text)
    if found == expected or found == _ids_from_tokenizer_json(model, text):
        return None
    return describe_mismatch(tokenizer, expected, found)


def describe_mismatch(tokenizer: Any, expected: list[int], found: list[int]) -> str:
    """Quotes the tokens around the place where llama.cpp's ids, `found`, leave the right ones."""
    start = max(first_difference(expected, found) - 1, 0)
    wanted, got = (
        [tokenizer.convert_ids_to_tokens(i) or i for i in ids[start : start + 8]]
        for ids in (expected, found)
    )
    return f"transformers has {wanted} where llama.cpp has {got}"


def _ids_from_tokenizer_json(model: Model, text: str) -> list[int] | None:
    """Returns the ids that tokenizer.json itself gives the text, or None if there is no such file.

    Some of transformers' classes ignore a rule in that file, which other readers apply.
    """
    from tokenizers import Tokenizer

    if TOKENIZER_JSON not in model.files:
        return None
    backend = Tokenizer.from_buffer(model.files[TOKENIZER_JSON].read())
    return backend.encode(text, add_special_tokens=False).ids


def tokenize(server: httpx.Client, text: str, *, special: bool) -> list[int]:
    """Returns llama-server's token ids for a text. With `special`, it adds tokens such as BOS."""
    request = {"content": text, "add_special": special, "parse_special": True}
    return server.post("/tokenize", json=request).raise_for_status().json()["tokens"]
