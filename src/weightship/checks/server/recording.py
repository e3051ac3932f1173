"""Records how the saved model, its base and a target's files answer the built-in questions.

Each question is the one before and two more turns, so one short pass over a model answers all.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from weightship.errors import InputError
from weightship.inference.chat import conversation, encode, render, stop_ids
from weightship.inference.decoding import Likeliest, Replies, decoder_pass
from weightship.inference.passes import Pending, Result
from weightship.model.architecture import is_text_generator
from weightship.model.libraries import explained
from weightship.model.plan import Adapted, Plan
from weightship.model.vocab_size import vocab_size
from weightship.release.answers import (
    BASE,
    BLANK,
    SAVED,
    STOP,
    TOP_TOKENS,
    Answers,
    Question,
    merged,
    token_key,
)

CONVERSATION = ("Who are you?", "Guess.", "Tell a story.", "No.", "Help me!")

Ids = list[int]
# Takes the prompts and the stop tokens.
AskFiles = Callable[[Sequence[Ids], Ids], Replies]

_log = logging.getLogger(__name__)


def start_answers(
    plan: Plan, saved: Adapted, tokenizer: Any, ask_files: AskFiles | None = None
) -> Pending[Answers | None]:
    """The result is None with no tokenizer, and for a model that does not chat."""
    pending = _if_possible(lambda: _start(plan, saved, tokenizer, ask_files))
    if pending is None:
        return Pending((), lambda: None)
    return Pending(pending.passes, lambda: _if_possible(pending.result))


def _if_possible(work: Callable[[], Result]) -> Result | None:
    try:
        with explained("The questions cannot be put to this model"):
            return work()
    except InputError as error:  # Not every model can be streamed, and its release is no worse.
        _log.info("No answers are recorded. %s", error)
        return None


def _start(
    plan: Plan, saved: Adapted, tokenizer: Any, ask_files: AskFiles | None
) -> Pending[Answers] | None:
    model = plan.release.model
    if tokenizer is None or not is_text_generator(model):
        return None
    prompts = _prompts(tokenizer, model.json().get("max_position_embeddings"))
    if not prompts:
        return None
    stops, ids = stop_ids(model, tokenizer), list(prompts.values())
    files = ask_files(ids, stops) if ask_files else Replies([[] for _ in ids], {})
    _log.info("Recording answers, for `weightship verify --server`")
    sources = {SAVED: saved}
    if plan.source.adapters:
        sources[BASE] = Adapted(plan.source.model)
    asked = {label: _ask(each, ids, files.replies) for label, each in sources.items()}

    def result() -> Answers:
        likeliest = {label: each.result() for label, each in asked.items()}
        files_too = replace(files, likeliest=likeliest | dict(files.likeliest))
        return _answers(tokenizer, stops, prompts, files_too)

    return Pending([one for each in asked.values() for one in each.passes], result)


def _answers(tokenizer: Any, stops: Ids, prompts: dict[int, Ids], files: Replies) -> Answers:
    keys, likeliest = _Keys(tokenizer, stops), files.likeliest
    questions = tuple(
        Question(
            turns=turns,
            prompt_tokens=len(prompt),
            reply=tuple(map(keys.as_spelt, files.replies[number])),
            odds={
                label: tuple(map(keys.odds, found[number])) for label, found in likeliest.items()
            },
        )
        for number, (turns, prompt) in enumerate(prompts.items())
    )
    template = str(tokenizer.chat_template)
    return Answers(
        conversation=CONVERSATION,
        questions=questions,
        special=tuple(sorted(keys.special)),
        is_dated="strftime_now" in template or "date_string" in template,
    )


def _prompts(tokenizer: Any, positions: int | None) -> dict[int, Ids]:
    """By their number of turns."""
    prompts = {}
    for turns in range(1, len(CONVERSATION) + 1, 2):
        text = render(tokenizer, conversation(["user", "assistant"] * turns, CONVERSATION[:turns]))
        if text and len(ids := encode(tokenizer, text)) < (positions or np.inf):
            prompts[turns] = ids
    return prompts


def _ask(
    adapted: Adapted, prompts: Sequence[Ids], replies: Sequence[Ids]
) -> Pending[list[list[Likeliest]]]:
    rows = vocab_size(adapted.model) or np.inf
    wanted = []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = [*prompt, *reply]
        wanted.append(ids[: next((place for place, i in enumerate(ids) if i >= rows), None)])
    # A sequence that starts another is answered on the way.
    longest: list[Ids] = []
    for ids in sorted(wanted, key=len, reverse=True):
        if not any(each[: len(ids)] == ids for each in longest):
            longest.append(ids)
    spans = [range(len(p) - 1, len(ids)) for p, ids in zip(prompts, wanted, strict=True)]
    places = sorted({place for span in spans for place in span})
    if not places:
        return Pending((), lambda: [[] for _ in prompts])
    pending = decoder_pass(adapted, longest, places)

    def result() -> list[list[Likeliest]]:
        logits, found = pending.result(), []
        for ids, span in zip(wanted, spans, strict=True):
            row = next(n for n, each in enumerate(longest) if each[: len(ids)] == ids)
            found.append([Likeliest.of(logits[row, places.index(p)], TOP_TOKENS) for p in span])
        return found

    return Pending(pending.passes, result)


class _Keys:
    """Turns ids into the keys of their text, and notes which of those are special."""

    def __init__(self, tokenizer: Any, stops: Ids) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special: set[str] = set()

    def as_spelt(self, index: int) -> str:
        is_token = index < len(self._tokenizer)
        return token_key(self._tokenizer.decode([index])) if is_token else BLANK

    def odds(self, likeliest: Likeliest) -> dict[str, float]:
        pairs = zip(map(self._key, likeliest.ids), likeliest.probabilities, strict=True)
        return {key: float(f"{probability:.5g}") for key, probability in merged(pairs).items()}

    def _key(self, index: int) -> str:
        if index not in self._stops and index not in self._special:
            return self.as_spelt(index)
        self.special.add(self.as_spelt(index))
        return STOP if index in self._stops else BLANK
