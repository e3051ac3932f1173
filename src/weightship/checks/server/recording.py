"""Records how the saved model, its base and a target's files answer the built-in questions.

`verify --server` later compares a server with this record. Each question is the one before and two
more turns, so one short pass over a model answers them all.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from weightship.errors import InputError
from weightship.inference.chat import conversation, encode, render, stop_ids
from weightship.inference.decoding import DecoderLogits, Replies, TopK
from weightship.inference.passes import passes_of
from weightship.model.architecture import text_config
from weightship.model.libraries import explained
from weightship.model.plan import Adapted, Plan
from weightship.model.vocab_size import vocab_size
from weightship.model_tasks.registry import task_of
from weightship.model_tasks.text_generation import is_chat_task
from weightship.release.answers import (
    BASE,
    BLANK,
    SAVED,
    STOP,
    TOP_TOKENS,
    Answers,
    Question,
    sum_by_key,
    token_key,
)

CONVERSATION = ("Who are you?", "Guess.", "Tell a story.", "No.", "Help me!")

Ids = list[int]
# Runs a target's files. It takes the prompts and the stop tokens, and returns the files' replies.
AskFiles = Callable[[Sequence[Ids], Ids], Replies]

_log = logging.getLogger(__name__)


class AnswerRecording:
    """The recording of the saved model's and its base's answers, as `PreparedWork`.

    Args:
        saved: The release as it was read back from its files.
        tokenizer: The release's tokenizer. With None, nothing is recorded.
        ask_files: Puts the questions to a target's files too. The models then also predict each
            token of those files' replies.
    """

    def __init__(
        self, plan: Plan, saved: Adapted, tokenizer: Any, ask_files: AskFiles | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._by_model: dict[str, _NextTokens] = {}
        with _skipped_on_failure():
            self._prepare(plan, saved, ask_files)
        self.passes = passes_of(*self._by_model.values())

    def _prepare(self, plan: Plan, saved: Adapted, ask_files: AskFiles | None) -> None:
        """Tokenizes the built-in chat questions, and loads the models whose answers are recorded.

        Those are `saved`, the release as read back from its files, and, for a LoRA, its base.
        `ask_files`, if given, is called now to get the replies of an export's files. No model is
        loaded unless the release has a chat task and a chat template.
        """
        model, tokenizer = plan.release.model, self._tokenizer
        if tokenizer is None or not is_chat_task(task_of(plan)):
            return
        self._prompts = _prompts(
            tokenizer, getattr(text_config(model), "max_position_embeddings", None)
        )
        if not self._prompts:
            return
        self._stops, ids = stop_ids(model, tokenizer), list(self._prompts.values())
        self._files = ask_files(ids, self._stops) if ask_files else Replies([[] for _ in ids], {})
        _log.info("Recording answers, for `weightship verify --server`")
        models = {SAVED: saved}
        if plan.source.adapters:
            models[BASE] = Adapted(plan.source.model)
        self._by_model = {
            label: _NextTokens(each, ids, self._files.replies) for label, each in models.items()
        }

    def result(self) -> Answers | None:
        """Returns the release's and its base's next-token probabilities on built-in chat questions.

        They go into release.json. Returns None if nothing could be recorded, as for a model that
        does not chat, or cannot run with its weights on disk.
        """
        if self._by_model:
            with _skipped_on_failure():
                top_k = {label: each.result() for label, each in self._by_model.items()}
                replies = replace(self._files, top_k=top_k | dict(self._files.top_k))
                return _build_answers(self._tokenizer, self._stops, self._prompts, replies)
        return None


@contextlib.contextmanager
def _skipped_on_failure() -> Iterator[None]:
    """Logs and suppresses a failure to run a model within the block.

    The release then just has no recorded answers for `verify --server`.
    """
    try:
        with explained("The questions cannot be put to this model"):
            yield
    except InputError as error:  # Not every model can be streamed, and its release is no worse.
        _log.info("No answers are recorded. %s", error)


def _build_answers(tokenizer: Any, stops: Ids, prompts: dict[int, Ids], files: Replies) -> Answers:
    """Builds the record of questions and answers that release.json keeps for `verify --server`.

    Ordinary tokens are stored as short digests of their texts, not as ids. `stops` has the ids that
    end a reply, and `prompts` each prompt's ids by its number of turns. `files` holds the replies,
    and the likeliest tokens of every model.
    """
    keys, top_k = _TokenKeys(tokenizer, stops), files.top_k
    questions = tuple(
        Question(
            turns=turns,
            prompt_tokens=len(prompt),
            reply=tuple(map(keys.text_key, files.replies[number])),
            probabilities={
                label: tuple(map(keys.probabilities, found[number]))
                for label, found in top_k.items()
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
    """Returns the token ids of each built-in question's prompt, by its number of turns.

    A question is left out if the chat template rejects it, or if it is too long for `positions`,
    the model's context length.
    """
    prompts = {}
    for turns in range(1, len(CONVERSATION) + 1, 2):
        text = render(tokenizer, conversation(["user", "assistant"] * turns, CONVERSATION[:turns]))
        if text and len(ids := encode(tokenizer, text)) < (positions or np.inf):
            prompts[turns] = ids
    return prompts


class _NextTokens:
    """One model's likeliest tokens after each prompt and each token of its reply.

    It is `PreparedWork` with a single forward pass.
    """

    def __init__(self, adapted: Adapted, prompts: Sequence[Ids], replies: Sequence[Ids]) -> None:
        rows = vocab_size(adapted.model) or np.inf
        # The model reads each prompt and reply up to the first id for which it has no row.
        self._sequences = [
            list(itertools.takewhile(lambda index: index < rows, [*prompt, *reply]))
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        self._spans = [
            range(len(prompt) - 1, len(ids))
            for prompt, ids in zip(prompts, self._sequences, strict=True)
        ]
        self._positions = sorted({position for span in self._spans for position in span})
        # A sequence that starts another is answered on the way, and needs no row in the batch.
        self._batch: list[Ids] = []
        for ids in sorted(self._sequences, key=len, reverse=True):
            if self._row_of(ids) is None:
                self._batch.append(ids)
        self._logits = (
            DecoderLogits(adapted, self._batch, self._positions) if self._positions else None
        )
        self.passes = passes_of(self._logits)

    def result(self) -> list[list[TopK]]:
        """Returns the model's 10 likeliest tokens after each prompt and each token of its reply.

        The outer list has an entry for each prompt, and the inner one for each position, up to the
        first id that the model has no embedding for.
        """
        if self._logits is None:
            return [[] for _ in self._sequences]
        logits, found = self._logits.result(), []
        for ids, span in zip(self._sequences, self._spans, strict=True):
            row = logits[self._row_of(ids)]
            found.append([TopK.of(row[self._positions.index(at)], TOP_TOKENS) for at in span])
        return found

    def _row_of(self, ids: Ids) -> int | None:
        """Returns the index of the input batch's first sequence that starts with `ids`, or None."""
        return next((row for row, each in enumerate(self._batch) if each[: len(ids)] == ids), None)


class _TokenKeys:
    """Turns token ids into the keys that release.json stores: short digests of the tokens' texts.

    Attributes:
        special: The text keys of the special and stop tokens that `probabilities` has met.
    """

    def __init__(self, tokenizer: Any, stops: Ids) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special: set[str] = set()

    def text_key(self, index: int) -> str:
        """Returns a short digest of the text of the token with id `index`, for release.json.

        It returns the marker BLANK instead for an id that the tokenizer lacks, and for a token
        whose text is empty, whitespace or part of a character.
        """
        is_token = index < len(self._tokenizer)
        return token_key(self._tokenizer.decode([index])) if is_token else BLANK

    def probabilities(self, top_k: TopK) -> dict[str, float]:
        """Returns the probabilities in `top_k`, rounded to five digits, as release.json has them.

        A token's key is a short digest of its text, or a shared marker for a stop, special or blank
        token. Tokens with the same key are added up.
        """
        pairs = zip(map(self._key, top_k.ids), top_k.probabilities, strict=True)
        return {key: float(f"{probability:.5g}") for key, probability in sum_by_key(pairs).items()}

    def _key(self, index: int) -> str:
        """Returns the key under which release.json stores the probability of the token id `index`.

        A stop token gets the marker STOP. Another special token, an unknown id, or a token without
        readable text gets BLANK. The rest get a short digest of their text. Stop and special tokens
        are also noted in `self.special`.
        """
        if index not in self._stops and index not in self._special:
            return self.text_key(index)
        self.special.add(self.text_key(index))
        return STOP if index in self._stops else BLANK
