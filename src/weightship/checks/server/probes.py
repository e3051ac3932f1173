"""Chooses what a release's models are asked, and later a server: the task's examples, and more.

A text generator reads written replies, and predicts the next token at each cut through them. Its
own replies would cost a pass over its weights for every token, and a server would leave them at the
first near tie. Written ones take a single pass, and are the same for the base and every release.

The larger the model, the fewer passages it reads. The first has enough cuts for a verdict.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightship.inference.chat import encode, stop_ids
from weightship.inference.clients import SENTENCE_CONFIG
from weightship.model.model import Model
from weightship.model_tasks.chats import CHATS, TOOL_RESULT, Chat
from weightship.model_tasks.examples import TEXTS, picture
from weightship.model_tasks.feature_extraction import Text, prompts_of
from weightship.model_tasks.image_text_to_text import PictureQuestion
from weightship.model_tasks.task import AnyTask
from weightship.model_tasks.text_generation import with_chat_template
from weightship.model_tasks.text_ranking import Pair
from weightship.release.evidence import CHAT, EMBEDDINGS, RERANK, Passage, Probes, Request, pack
from weightship.storage.text import digest_of

_QUESTION = {"role": "user", "content": "Who are you?"}
_SYSTEM = {"role": "system", "content": "Be helpful."}
_REPLY = (
    "I am an assistant, and I can help you write, plan or learn. For example, bread rises because "
    "yeast gives off gas. If 4 loaves need 500 g of flour, then 6 need 750 g. In Python, that is "
    "simply flour * 1.5. What would you like to know?"
)
_SHORT_CHATS = (
    ("What is your name?", "I have no name."),
    ("Say OK.", "OK."),
    ("Tell a story.", "Once upon a time"),
    ("What is 17 + 26?", "It is 43."),
    ("Help me!", "What is wrong?"),
    ("Thank you, bye.", "Goodbye!"),
    ("Hola, ¿qué tal?", "Muy bien."),
    ("Sort a list in Python.", "Use sorted(items)."),
    ("Is the earth flat?", "No, it is round."),
    ("I want a refund.", "I am sorry."),
    ("Name a colour.", "Blue."),
    ("Who made you?", "I was made by"),
)
_TOOL_REPLY = "No, it is warm and dry."
_PICTURE = PictureQuestion(224, 56)
_PICTURE_REPLY = (
    "The picture shows soft waves of red, green and blue, which blend from left to right. There is "
    "no text, no person and no animal in it, so it may be a test pattern."
)
_SENTENCES = tuple(text for chat in _SHORT_CHATS for text in chat)
# In tokens times weights, for each model that is run. Two cores take about a second for that.
_MOST_WORK = 1e11
# A server leaves room for a reply.
_TOKENS_TO_SPARE = 4


def probes_for(model: Model, task: AnyTask | None, tokenizer: Any) -> Probes | None:
    """Returns the probes for a model, or None if servers have no endpoint for its task."""
    endpoint = task.endpoint if task else None
    if endpoint == CHAT and tokenizer is not None:
        probes = _text_probes(model, tokenizer)
        return probes if probes.passages else None
    if endpoint == EMBEDDINGS:
        name = model.json(SENTENCE_CONFIG).get("default_prompt_name")
        prompt = prompts_of(model).get(str(name), "")
        key = _key([prompt, *_SENTENCES])
        return Probes(endpoint=endpoint, texts=_SENTENCES, prompt=prompt, texts_key=key)
    if endpoint == RERANK:
        key = _key([TEXTS[0], *_SENTENCES])
        return Probes(endpoint=endpoint, texts=_SENTENCES, query=TEXTS[0], texts_key=key)
    return None


def sentence_examples(probes: Probes) -> Sequence[Text] | Sequence[Pair]:
    """Returns the texts of an embedder's or a reranker's probes as examples of its task."""
    if probes.endpoint == RERANK:
        return [Pair(probes.query, text) for text in probes.texts]
    return [Text(text) for text in probes.texts]


def picture_passage(processor: Any) -> tuple[Passage, Mapping[str, Any]]:
    """Returns a passage that describes a picture, and the tensors that `processor` makes of it."""

    def question(image: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the user's turn, with the picture in the given form."""
        return {"role": "user", "content": [image, {"type": "text", "text": _PICTURE.text}]}

    asked = question({"type": "image", "image": picture(_PICTURE.width, _PICTURE.height)})
    reply = {"role": "assistant", "content": [{"type": "text", "text": _PICTURE_REPLY}]}
    prompt = _PICTURE.inputs(processor)["input_ids"][0].tolist()
    inputs = processor.apply_chat_template(
        [asked, reply],
        continue_final_message=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    url = f"data:image/png;base64,{_PICTURE.png_base64()}"
    sent = {"messages": [question({"type": "image_url", "image_url": {"url": url}})]}
    request = Request(about="a picture", body=sent, prompt_tokens=len(prompt))
    ids = inputs["input_ids"][0].tolist()
    # Only the text after the prompt is kept, since no raw prompt can hold the picture.
    whole, before = (processor.tokenizer.decode(each) for each in (ids, prompt))
    is_continued = ids[: len(prompt)] == prompt and whole.endswith(_PICTURE_REPLY)
    text = whole.removeprefix(before) if is_continued else _PICTURE_REPLY
    start = len(text) - len(_PICTURE_REPLY)
    cuts = [(len(prompt), 0)] if is_continued else []
    cuts += _cuts_in_reply(processor.tokenizer, ids, text, start)
    passage = _passage(request, text, start, ids, cuts)
    return passage.model_copy(update={"has_picture": True}), inputs


def _text_probes(model: Model, tokenizer: Any) -> Probes:
    """Returns the passages that a text generator can afford, and the task's other chats."""
    from weightship.model.architecture import text_config

    tokenizer = with_chat_template(tokenizer, model)
    context = getattr(text_config(model), "max_position_embeddings", None) or math.inf
    affordable = _MOST_WORK / max(sum(tensor.numel for tensor in model.tensors.values()), 1)
    passages: list[Passage] = []
    for passage in _passages(tokenizer, context - _TOKENS_TO_SPARE):
        affordable -= len(passage.token_ids())
        if passages and affordable < 0:
            break
        passages.append(passage)
    # Servers differ in how they take a template's variables, so only the defaults are asked for.
    chats = (_chat(*_SHORT_CHATS[1])[0], *(chat for chat in CHATS if not chat.variables))
    asked = [passage.request for passage in passages]
    requests = (_request(tokenizer, _in_its_form(tokenizer, chat)) for chat in chats)
    template = str(tokenizer.chat_template)
    return Probes(
        endpoint=CHAT,
        passages=tuple(passages),
        requests=tuple(r for r in requests if r and r not in asked and r.prompt_tokens < context),
        stops={index: tokenizer.decode([index]) for index in stop_ids(model, tokenizer)},
        first_token=tokenizer.bos_token or "",
        is_dated="strftime_now" in template,
    )


def _passages(tokenizer: Any, longest: float) -> Iterator[Passage]:
    """Yields each passage that the chat template takes, cut to `longest` tokens."""
    first = Chat("a question after a system prompt", (_SYSTEM, _QUESTION))
    if _request(tokenizer, _in_its_form(tokenizer, first)) is None:
        first = _chat(_QUESTION["content"], _REPLY)[0]
    chats = [(first, _REPLY), *(_chat(*each) for each in _SHORT_CHATS)]
    if tokenizer.chat_template:
        chats.append((TOOL_RESULT, _TOOL_REPLY))
    for chat, reply in chats:
        if tokenizer.chat_template:
            passage = _chat_passage(tokenizer, chat, reply, longest)
        else:
            text = f"{chat.messages[-1]['content']}\n{reply}"
            ids, start = tokenizer.encode(text, verbose=False), len(text) - len(reply)
            cuts = _cuts_in_reply(tokenizer, ids, text, start)
            passage = _passage(None, text, start, ids, cuts, longest)
        if passage and passage.cuts:
            yield passage


def _chat(question: str, reply: str) -> tuple[Chat, str]:
    """Returns a chat of one question, with its written reply."""
    return Chat(repr(question), ({"role": "user", "content": question},)), reply


def _in_its_form(tokenizer: Any, chat: Chat) -> Chat:
    """Returns the chat with its texts as lists of parts, if the template drops plain strings."""
    said = chat.messages[-1]["content"]
    return chat if said in (chat.rendered(tokenizer) or "") else chat.in_parts()


def _chat_passage(tokenizer: Any, chat: Chat, reply: str, longest: float) -> Passage | None:
    """Returns a chat with its reply as the template writes them, or None if it rejects them."""
    whole = replace(chat, messages=(*chat.messages, {"role": "assistant", "content": reply}))
    chat, whole = _in_its_form(tokenizer, chat), _in_its_form(tokenizer, whole)
    request, prompt = _request(tokenizer, chat), chat.rendered(tokenizer)
    start = (text := whole.rendered(tokenizer) or "").rfind(reply)
    if request is None or prompt is None or start < 0:
        return None
    text = text[: start + len(reply)]
    ids, prompt_ids = encode(tokenizer, text), encode(tokenizer, prompt)
    is_continued = ids[: len(prompt_ids)] == prompt_ids and len(prompt) <= start
    cuts = [(len(prompt_ids), len(prompt))] if is_continued else []
    cuts += _cuts_in_reply(tokenizer, ids, text, start)
    return _passage(request, text, start, ids, cuts, longest)


def _cuts_in_reply(
    tokenizer: Any, ids: Sequence[int], text: str, start: int
) -> list[tuple[int, int]]:
    """Returns the tokens and the characters up to each token of the reply, which ends `text`.

    No cut follows a space, which a chat template would trim. None lies within a word, whose first
    part a server might split otherwise.
    """
    cuts = []
    for length in range(len(ids), 0, -1):
        rest = tokenizer.decode(ids[length:], clean_up_tokenization_spaces=False).lstrip()
        end = len(text.removesuffix(rest).rstrip())
        if end <= start or not text.endswith(rest):
            break
        is_in_a_word = len(around := text[end - 1 : end + 1]) == 2 and around.isalpha()
        if tokenizer.decode(ids[length - 1 : length])[-1:].strip() and not is_in_a_word:
            cuts.append((length, end))
    return cuts[::-1]


def _passage(
    request: Request | None,
    text: str,
    reply_start: int,
    ids: Sequence[int],
    cuts: Sequence[tuple[int, int]],
    longest: float = math.inf,
) -> Passage:
    """Returns the record of a passage, which ends at its last cut within `longest` tokens."""
    cuts = [cut for cut in cuts if cut[0] <= longest]
    tokens, characters = cuts[-1] if cuts else (0, 0)
    return Passage(
        key=_key([ids[:tokens], [length for length, _ in cuts]]),
        request=request,
        text=text[:characters],
        reply_start=reply_start,
        ids=pack(ids[:tokens]),
        cuts=pack(length for cut in cuts for length in cut),
    )


def _request(tokenizer: Any, chat: Chat) -> Request | None:
    """Returns a chat as a client sends it, or None if the template rejects it."""
    if (prompt := chat.prompt(tokenizer)) is None:
        return None
    messages = copy.deepcopy([dict(message) for message in chat.messages])
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = None
    body = {"messages": messages} | ({"tools": list(chat.tools)} if chat.tools else {})
    return Request(about=chat.about, body=body, prompt_tokens=len(encode(tokenizer, prompt)))


def _key(question: object) -> str:
    """Returns a short digest of what a model is asked."""
    return digest_of(question)[:16]
