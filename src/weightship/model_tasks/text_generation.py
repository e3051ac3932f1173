"""The task of a language model: it replies to a chat or, with no chat template, continues a text.

A reply follows from three things: the prompt's ids, the logits, and the ids at which it ends. The
answers here are the first and the last. Logits are compared apart, on one probe, since a streamed
model would be read from the disk again for every token that it generated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from weightship.checkpoints.files.known_names import is_chat_template
from weightship.inference.chat import encode, stop_ids
from weightship.inference.clients import Runnable, has_processor
from weightship.metrics import loss
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.chats import CHATS, Chat
from weightship.model_tasks.examples import TEXTS
from weightship.model_tasks.task import ModelTask

_CHAT_USAGE = """messages = [{{"role": "user", "content": "Why does bread rise?"}}]
inputs = {tokenizer}.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors="pt"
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
    is_in_config = bool(model.json(TOKENIZER_CONFIG).get("chat_template"))
    return is_in_config or any(map(is_chat_template, model.files))


def _generates_text(model: Model) -> bool:
    """Tells whether the model is a decoder with a tokenizer, and writes text and not speech."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES

    from weightship.model.architecture import architecture_of, is_text_generator

    speaks = architecture_of(model).name in MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.values()
    return has_tokenizer(model) and is_text_generator(model) and not speaks


def _examples(model: Model) -> Sequence[Chat | str]:
    """Returns the built-in chats or, for a model with no chat template, plain texts."""
    return CHATS if has_chat_template(model) else TEXTS


def _prompts(runnable: Runnable, examples: Sequence[Chat | str]) -> list[Prompt]:
    """Returns the ids that transformers gives the model for each example, and where it stops."""
    tokenizer = runnable.load_tokenizer()
    stops = frozenset(stop_ids(runnable.model, tokenizer))

    def ids_of(example: Chat | str) -> tuple[int, ...] | None:
        if isinstance(example, str):
            return tuple(tokenizer.encode(example, verbose=False))
        text = example.prompt(tokenizer)
        return None if text is None else tuple(encode(tokenizer, text))

    return [Prompt(ids_of(example), stops) for example in examples]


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
    metric=loss.METRIC,
    usage=_usage,
    endpoint="/v1/chat/completions",
)
