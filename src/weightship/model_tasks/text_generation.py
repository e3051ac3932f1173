"""The task of a language model: it replies to a chat or, with no chat template, continues a text.

A reply follows from three things: the prompt's ids, the logits, and the ids at which it ends. The
answers here are the first and the last. Logits are compared apart, on one probe, since a streamed
model would be read from the disk again for every token that it generated.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from weightship.inference.chat import encode, stop_ids
from weightship.inference.clients import Runnable, has_processor
from weightship.metrics import loss
from weightship.model.model import Model
from weightship.model.vocabulary.chat_template import all_templates, processor_template
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.chats import CHATS, Chat
from weightship.model_tasks.examples import TEXTS
from weightship.model_tasks.reply_ends import check_replies_end
from weightship.model_tasks.task import AnyTask, ModelTask

_CHAT_USAGE = """messages = [{{"role": "user", "content": "Why does bread rise?"}}]
inputs = {tokenizer}.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
_TEXT_USAGE = 'inputs = {tokenizer}("Bread rises because", return_tensors="pt")'
_GENERATE = """
output = model.generate(**inputs, max_new_tokens=64)
answer = {tokenizer}.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)"""


@dataclass(frozen=True)
class Prompt:
    """What a runtime makes of a request, before and after the model has its say.

    Attributes:
        ids: The token ids that the model reads, or None if the chat template rejects the request.
        stops: The ids at which the reply ends.
    """

    ids: tuple[int, ...] | None
    stops: frozenset[int]


def has_chat_template(model: Model) -> bool:
    """Tells whether the model's files include a chat template."""
    return any(all_templates(model))


def is_chat_task(task: AnyTask | None) -> bool:
    """Tells whether a model of this task replies to chats, as a vision-language model does too."""
    return task is not None and task.endpoint == TASK.endpoint


def with_chat_template(tokenizer: Any, model: Model) -> Any:
    """Returns the tokenizer or, if only the processor has a chat template, a copy with that one."""
    if not tokenizer.chat_template and (template := processor_template(model)):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def prompts_of(
    tokenizer: Any,
    stops: Iterable[int],
    examples: Sequence[Chat | str],
    *,
    is_dated: bool,
    **variables: Any,
) -> list[Prompt]:
    """Returns the ids that a loaded tokenizer gives the model for each example, with `stops`.

    Args:
        is_dated: Whether a template that writes the date gets today's.
        variables: What the template is given, unless a chat has its own value.
    """

    def ids_of(example: Chat | str) -> tuple[int, ...] | None:
        """Returns the ids of one example, or None if the template rejects it."""
        if isinstance(example, str):
            return tuple(tokenizer.encode(example, verbose=False))
        text = (example.prompt if is_dated else example.rendered)(tokenizer, **variables)
        return None if text is None else tuple(encode(tokenizer, text))

    return [Prompt(ids_of(example), frozenset(stops)) for example in examples]


def _generates_text(model: Model) -> bool:
    """Tells whether the model is a decoder with a tokenizer, and writes text and not speech."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES

    from weightship.model.architecture import architecture_of, is_text_generator

    speaks = architecture_of(model).name in MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.values()
    return has_tokenizer(model) and is_text_generator(model) and not speaks


def _examples(model: Model) -> Sequence[Chat | str]:
    """Returns the built-in chats or, for a model with no chat template, plain texts."""
    return CHATS if has_chat_template(model) else TEXTS


def _prompts(
    runnable: Runnable, examples: Sequence[Chat | str], *, is_dated: bool = True
) -> list[Prompt]:
    """Returns the ids that transformers gives the model for each example, and where it stops.

    The template is the tokenizer's or, if only the processor has one, the processor's.
    """
    tokenizer = with_chat_template(runnable.load_tokenizer(), runnable.model)
    return prompts_of(tokenizer, stop_ids(runnable.model, tokenizer), examples, is_dated=is_dated)


def _distance(expected: Prompt, found: Prompt) -> float:
    """Returns 0 if the ids are equal and no stop is lost, or else infinity.

    A request that the trained model's template rejects has no right answer, so any will do.
    """
    is_same = expected.ids is None or expected.ids == found.ids
    return 0.0 if is_same and expected.stops <= found.stops else inf


def _usage(model: Model) -> str:
    """Returns code that generates a reply to a chat, or the continuation of a text."""
    code = (_CHAT_USAGE if has_chat_template(model) else _TEXT_USAGE) + _GENERATE
    return code.format(tokenizer="processor.tokenizer" if has_processor(model) else "tokenizer")


TASK = ModelTask(
    name="text-generation",
    needs="a decoder that generates text, with a tokenizer",
    suits=_generates_text,
    examples=_examples,
    answer=_prompts,
    distance=_distance,
    needs_weights=False,
    check_release=check_replies_end,
    metric=loss.METRIC,
    usage=_usage,
    endpoint="/v1/chat/completions",
)
# For a runtime that renders with transformers too. Its prompts then do not depend on the clock.
UNDATED = replace(TASK, answer=functools.partial(_prompts, is_dated=False))
