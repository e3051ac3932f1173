"""Checks in a written folder that `generate` would end a reply where the chat template ends it.

The plan has chosen the stop tokens from the files alone (`model.vocabulary.turn_ends`). None of
that is used here: the folder's own tokenizer renders and encodes a reply, and transformers reads
the generation config. No weights are needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.errors import CheckFailed
from weightship.inference.chat import encode
from weightship.inference.clients import Runnable
from weightship.model.model import as_list
from weightship.model.vocabulary.chat_template import all_templates, processor_template
from weightship.model_tasks.chats import SEVERAL_TURNS, TOOL_RESULT, Chat
from weightship.release.manifest import Check, not_run, passed

NAME = "a reply ends"

# Each chat has a reply and one more turn. The words are the reply's last, and that turn's first.
_REPLIES = {
    "an answer": (SEVERAL_TURNS, "warm.", "And at"),
    "a tool call": (TOOL_RESULT, "Paulo", "28 "),
}


def check_replies_end(release: Runnable) -> Sequence[Check]:
    """Checks that a stop token is among those that the template writes after a reply.

    An answer and a tool call are tried, with the tokenizer's template and any of the processor's.
    The result is empty for a model with no template. Raises CheckFailed if the template writes
    special tokens there, and `generate` stops at none of them.
    """
    from weightship.model.vocab_size import vocab_size

    if not all_templates(release.model):
        return ()
    tokenizer, stops = release.load_tokenizer(), _stops_of_generate(release)
    rows, endings = vocab_size(release.model) or 0, dict[str, str]()
    special = {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content.strip() and index < rows
    }
    for template in dict.fromkeys([None, processor_template(release.model)]):
        for kind, (chat, *words) in _REPLIES.items():
            ids = list(_ids_after_reply(tokenizer, template, chat, *words))
            if stop := [index for index in ids if index in stops]:
                endings[kind] = tokenizer.convert_ids_to_tokens(stop[0])
            elif closing := [special[index] for index in ids if index in special]:
                raise CheckFailed(
                    f"The model would never stop: its chat template follows {kind} with "
                    f"{' '.join(dict.fromkeys(closing))}, and `generate` stops only at {stops}.\n"
                    "Name the token that ends a reply in vocab.extra_stop_tokens."
                )
    if not endings:
        return (not_run(NAME, "the chat template writes no special token after a reply"),)
    ends = ", and ".join(f"{kind} at `{token}`" for kind, token in endings.items())
    return (passed(NAME, f"the generation config stops {ends}"),)


def _stops_of_generate(release: Runnable) -> list[int]:
    """Returns the ids at which `generate` stops, read from the folder as `from_pretrained` does."""
    from transformers import GenerationConfig

    has_own = GENERATION_CONFIG in release.model.files
    options: Any = {} if has_own else {"config_file_name": CONFIG, "_from_model_config": True}
    return as_list(GenerationConfig.from_pretrained(release.folder, **options).eos_token_id)


def _ids_after_reply(
    tokenizer: Any, template: str | None, chat: Chat, last_word: str, next_word: str
) -> Iterator[int]:
    """Yields the ids that follow the chat's reply: as the last turn, and then as an earlier one.

    Nothing is yielded for a template that rejects the chat, or leaves the reply out.
    """
    question = chat.messages[0]["content"]
    for turns in (replace(chat, messages=chat.messages[:2]), chat):
        forms = (each.rendered(tokenizer, template) or "" for each in (turns, turns.in_parts()))
        reply = next((text.partition(question)[2] for text in forms if question in text), "")
        yield from encode(tokenizer, reply.partition(last_word)[2].partition(next_word)[0])
