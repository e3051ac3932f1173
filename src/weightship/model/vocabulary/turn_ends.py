"""Makes a chat model stop at the token with which its template ends the assistant's reply.

A base model stops at the end of a document. A chat fine-tune learns to end its turn with another
token, such as `<|im_end|>`, and no trainer adds that one to the generation config.

The token is found by rendering a reply, and reading what the template writes after it. That takes
only the tokenizer's files, since loading a large vocabulary is slow.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.changes import action, remark
from weightship.chat_templates import ChatRejected, render_chat
from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.checkpoints.tokenizer import Tokens, read_tokens
from weightship.markdown import code
from weightship.model.plan import Plan
from weightship.model.vocab_size import vocab_size
from weightship.model.vocabulary.chat_template import all_templates, blank_tokenizer, in_parts
from weightship.model.vocabulary.special_tokens import EOS_ID, stop_ids, with_stop_ids
from weightship.model.vocabulary.tokenizer import load_for_ids
from weightship.model.witnessed import generation_settings, token_ids

Message = Mapping[str, Any]
# Renders messages with options for the template. It gives "" if the template rejects them.
_Render = Callable[..., str]

# Words that no template writes. They mark a reply's first and last part, and the next turn.
_FIRST, _LAST, _NEXT = "Aardvark", "Zebu", "Narwhal"
# Training often adds a token such as `<|im_end|>` without marking it as special.
_MARKUP = re.compile(r"<[^<>\s]{2,64}>|\[[^\[\]\s]{2,64}\]")
_QUESTION = {"role": "user", "content": "Name an animal."}
_TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds an animal.",
        "parameters": {
            "type": "object",
            "properties": {"name": {"type": "string", "description": "Its name."}},
            "required": ["name"],
        },
    },
}


@dataclass(frozen=True)
class _Reply:
    """One kind of reply that a template may end in its own way.

    Attributes:
        message: The reply, which ends with the word `_LAST`.
        longer: The same reply with an earlier part, which holds the word `_FIRST`.
        following: The turn after the reply, which holds the word `_NEXT`.
        options: What else the template needs to render the reply.
    """

    message: Message
    longer: Message
    following: Message
    options: Mapping[str, Any]


def _calls(*names: str) -> Message:
    """Returns a reply that calls the tool once for each name."""
    calls = [
        {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": given}}
        for given in ({"name": name} for name in names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


_TEXT = {"role": "assistant", "content": _LAST}
_ANSWER = _Reply(
    _TEXT,
    _TEXT | dict.fromkeys(("reasoning_content", "thinking"), _FIRST),
    {"role": "user", "content": _NEXT},
    {},
)
_CALL = _Reply(
    _calls(_LAST),
    _calls(_FIRST, _LAST),
    {"role": "tool", "name": "find", "tool_call_id": "call00001", "content": _NEXT},
    {"tools": [_TOOL]},
)
# Llama 3.1 ends a call with `<|eom_id|>` only if it is offered tools of its own too.
_REPLIES = (_ANSWER, _CALL, replace(_CALL, options={**_CALL.options, "builtin_tools": ["python"]}))


def plan_turn_ends(plan: Plan) -> Plan:
    """Adds to the release's stop tokens each token with which a chat template ends a reply.

    A release that already stops at the end of an answer and of a tool call is left as it is.
    """
    model = plan.release.model
    if not (templates := all_templates(model)):
        return plan
    tokens, rows = read_tokens(model.files), vocab_size(model) or 0
    # A tokenizer's class has default roles, which its files may leave out.
    roles = tokens.roles if "eos_token" in tokens.roles else load_for_ids(model).special_tokens_map
    stops, added = token_ids(generation_settings(model).get(EOS_ID)), list[int]()

    def control_ids(text: str) -> list[int]:
        """Returns the ids of the control tokens in a text that the model is able to write."""
        return [index for index in _control_ids(text, tokens) if index < rows]

    for reply, template in itertools.product(_REPLIES, templates):
        render = _renderer(template, roles)
        added += _missing_stop(reply, render, control_ids, {*stops, *added})
    if not added:
        return plan
    is_adapter = bool(plan.release.adapters)
    ids = list(dict.fromkeys([*(stops or stop_ids(model)), *added]))
    names = " and ".join(code(token) for token, index in tokens.ids.items() if index in added)
    rest = f"generation stop at {names}, with which the chat template ends a reply."
    changes = [action("Made", "make", rest)]
    if is_adapter:
        changes.append(
            remark(f"Loaders take the base's stop tokens, so give them this {GENERATION_CONFIG}.")
        )
    model = with_stop_ids(model, ids, is_adapter=is_adapter)
    return plan.after(replace(plan.release, model=model), changes)


def _missing_stop(
    reply: _Reply, render: _Render, control_ids: Callable[[str], list[int]], stops: set[int]
) -> list[int]:
    """Returns a list with the id that ends this kind of reply, or none if a stop does so already.

    Three places are tried in turn, for a control token that does not also occur inside a reply:

    1. What ends every turn, the user's too. Phi-3 writes `<|end|>`, and EOS only after the last.
    2. What ends the last reply. gpt-oss has `<|return|>` there, and `<|end|>` after earlier ones.
    3. What opens the next turn. GLM has nothing else, so its replies end with `<|user|>`.
    """
    chat = [_QUESTION, reply.message]
    if _LAST not in render(chat, **reply.options):  # The template wants a call written as content.
        chat = [_QUESTION, {**reply.message, "content": _LAST}]
    as_last, as_earlier = (
        render(each, **reply.options) for each in (chat, [*chat, reply.following])
    )
    last, earlier = (control_ids(_after_reply(text)) for text in (as_last, as_earlier))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))
    shared = [index for index, _ in pairs]
    if stops.intersection(shared):
        return []
    after_question = control_ids(as_last.partition(_QUESTION["content"])[2].partition(_LAST)[0])
    ends_every_turn = [index for index in after_question[:1] if index in shared]
    inside = set()
    for each in (_ANSWER, reply):
        before_last_part = render([_QUESTION, each.longer], **each.options).rpartition(_LAST)[0]
        inside.update(control_ids(before_last_part.partition(_FIRST)[2]))
    # A template that ignores `add_generation_prompt` may always go on to open a further reply.
    can_close = render([_QUESTION]) != render([_QUESTION], add_generation_prompt=True)
    closing = -1 if can_close else 0
    for ids, position in ((ends_every_turn, 0), (last, closing), (earlier, 0)):
        if stops.intersection(ids):
            break
        if outside := [index for index in ids if index not in inside]:
            return [outside[position]]
    return []


def _renderer(template: str, roles: Mapping[str, Any]) -> _Render:
    """Returns a function that renders messages with `template`, and the special tokens `roles`."""
    tokenizer = blank_tokenizer()

    def render(messages: Sequence[Message], **options: Any) -> str:
        """Renders the messages as strings or, for a template that takes only those, as parts."""
        for given in (messages, in_parts(messages)):
            try:
                text = render_chat(tokenizer, given, chat_template=template, **roles, **options)
            except ChatRejected:
                continue
            if _QUESTION["content"] in text:
                return text
        return ""

    return render


def _after_reply(text: str) -> str:
    """Returns what a rendered chat has between the reply's last word and any next turn's first."""
    return text.partition(_LAST)[2].partition(_NEXT)[0]


def _control_ids(text: str, tokens: Tokens) -> Iterator[int]:
    """Yields the ids of the tokens in `text` that are special or spelt as markup, in their order.

    White space never counts, though some tokenizers list it among their special tokens.
    """
    candidates = (*tokens.special, *_MARKUP.findall(text))
    present = {each for each in candidates if each.strip() and each in text and each in tokens.ids}
    pattern = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    for token in re.findall(pattern, text) if present else ():
        yield tokens.ids[token]
