"""Asks the tokenizer that mlx-lm loads for its prompts, and for what its chat template needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_config, load_tokenizer

from weightship.errors import CheckFailed, first_line
from weightship.model_tasks.chats import CHATS, Chat
from weightship.model_tasks.text_generation import Prompt, prompts_of


def tokenizer_in(folder: Path, trust_remote_code: bool) -> Any:
    """Loads a folder's tokenizer and stop tokens as `mlx_lm.load` does, or raises CheckFailed."""
    try:
        stops = load_config(folder).get("eos_token_id")
        return load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, stops)
    except Exception as error:  # A tokenizer's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot load the tokenizer: {first_line(error)}") from None


def served_prompts(tokenizer: Any, examples: Sequence[Chat | str]) -> list[Prompt]:
    """Returns what mlx-lm's `tokenizer` makes of each example, as the printed command serves it."""
    variables = needed_variables(tokenizer)
    return prompts_of(tokenizer, tokenizer.eos_token_ids, examples, is_dated=False, **variables)


def needed_variables(tokenizer: Any) -> dict[str, bool]:
    """Returns what mlx-lm must be told, to render a chat as its template does by default.

    If a request does not set `enable_thinking`, mlx-lm sets it by whether the vocabulary has a
    token such as `<think>`. The result is empty if that does no harm, or no value helps.
    """
    plain = [chat for chat in CHATS if not chat.variables]
    trained = [chat.rendered(tokenizer._tokenizer) for chat in plain]
    for variables in ({}, {"enable_thinking": not tokenizer.has_thinking}):
        if [chat.rendered(tokenizer, None, **variables) for chat in plain] == trained:
            return variables
    return {}
