"""Checks that llama-server turns text and chats into the very token ids that transformers does.

The check of Ollama shares the probe texts.
"""

import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from weightship.checkpoints.tokenizer import TOKENIZER_JSON
from weightship.errors import CheckFailed, listed
from weightship.inference.chat import conversation, encode, render
from weightship.model.model import Model
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.metadata import (
    has_chat_template,
    has_space_only_at_start,
    should_add_bos,
)
from weightship.targets.gguf.servers import llama_server

PROBE_TEXTS = (
    "I'm sure they'll pay $1,234.50 by 7:45 (or 20261), won't they?",
    "def area(r):\n    return 3.14159 * r ** 2",
    "¿Dónde está la estación? 東京は雨です。 🚀",
    'She wrote "no" & left.\n\nThe END',
    "One more, please.",
)
_ROLES = (
    ("user",),
    ("system", "user"),
    ("user", "assistant", "user", "assistant", "user"),
    ("system", "user", "assistant", "user"),
)
_IDS_CHECK, _CHAT_CHECK = "gguf token ids", "gguf chat template"
_MAX_IN_CONTEXT = 200


def check_prompts(llama_cpp: LlamaCpp, path: Path, model: Model, tokenizer: Any) -> list[Check]:
    """Starts llama-server on the GGUF file, and checks its tokenizer and its chat template.

    Raises CheckFailed if either gives other token ids than transformers.
    """
    with llama_server(llama_cpp, path) as server:
        return [*_check_token_ids(server, model, tokenizer), _check_chats(server, model, tokenizer)]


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
    alone = ["".join(map(str, added[start : start + 50])) for start in range(0, len(added), 50)]
    ordinary = [token for token in added if not token.special][-_MAX_IN_CONTEXT:]
    in_context = [f"Well {token} yes,{token}and" for token in ordinary]
    texts = [*PROBE_TEXTS, *in_context]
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
                model, tokenizer, text, _tokenize(server, text, special=False)
            )
        )
    ]
    bos = _tokenize(server, "", special=True)
    if bos != [tokenizer.bos_token_id] * should_add_bos(tokenizer):
        faults.append(f"it adds the ids {bos} to every text")
    if faults:
        raise CheckFailed(f"llama.cpp does not tokenize like transformers:{listed(faults)}")
    yield passed(
        _IDS_CHECK, f"{len(texts)} texts and all {len(added)} added tokens get the same ids"
    )


def _check_chats(server: httpx.Client, model: Model, tokenizer: Any) -> Check:
    """Checks that llama-server turns sample chats into the token ids that transformers gives.

    If the ids differ, transformers is tried again with the template variable `date_string` or
    `enable_thinking`, which llama-server sets. If they still differ, it raises CheckFailed. The
    check is "not run" if the model has no chat template that renders.
    """
    if not has_chat_template(tokenizer):
        return not_run(_CHAT_CHECK, "the model has none")
    chats = [conversation(roles, PROBE_TEXTS) for roles in _ROLES]
    chats = [chat for chat in chats if render(tokenizer, chat) is not None]
    if not chats:
        return not_run(_CHAT_CHECK, "transformers cannot render a plain conversation with it")
    found = []
    for chat in chats:
        answer = server.post("/apply-template", json={"messages": chat})
        if not answer.is_success:
            raise CheckFailed(f"llama-server cannot run the chat template: {answer.text[:300]}")
        found.append(_tokenize(server, answer.json()["prompt"], special=True))
    # llama-server gives these variables to every template, whatever the file says.
    variables: dict[str, dict[str, object]] = {
        "": {},
        ", once both set date_string to today, as llama-server does": {
            "date_string": datetime.date.today().strftime("%d %b %Y")
        },
        ", once both set enable_thinking, as llama-server does without --reasoning off": {
            "enable_thinking": True
        },
    }
    faults: list[str] = []
    for remark, given in variables.items():
        texts = (str(render(tokenizer, chat, **given)) for chat in chats)
        differences = (
            _describe_difference(model, tokenizer, *pair) for pair in zip(texts, found, strict=True)
        )
        if not (fault := next(filter(None, differences), None)):
            detail = f"{len(chats)} conversations get the same ids as in transformers{remark}"
            return passed(_CHAT_CHECK, detail)
        faults.append(fault)
    raise CheckFailed(f"llama-server renders a chat unlike transformers: {faults[0]}")


def _describe_difference(model: Model, tokenizer: Any, text: str, found: list[int]) -> str | None:
    """Says where llama.cpp's token ids for `text`, `found`, first differ from transformers'.

    Returns None if they equal transformers' ids, or those that tokenizer.json alone gives.
    """
    expected = encode(tokenizer, text)
    if found == expected or found == _ids_from_tokenizer_json(model, text):
        return None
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


def _tokenize(server: httpx.Client, text: str, *, special: bool) -> list[int]:
    """Returns llama-server's token ids for a text. With `special`, it adds tokens such as BOS."""
    request = {"content": text, "add_special": special, "parse_special": True}
    return server.post("/tokenize", json=request).raise_for_status().json()["tokens"]
