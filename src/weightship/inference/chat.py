"""How transformers turns a conversation into a prompt, and where it ends the reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.model.model import Model, as_list

Message = Mapping[str, str]


def conversation(roles: Sequence[str], contents: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def render(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> str | None:
    """Returns the prompt, or None where there is no chat template or it rejects these messages."""
    try:
        return render_chat(tokenizer, messages, add_generation_prompt=True, **variables)
    except ChatRejected:
        return None


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stop_ids(model: Model, tokenizer: Any) -> list[int]:
    """The tokenizer's EOS, then every other token at which `generate` stops."""
    config = model.json()
    sources = (model.json(GENERATION_CONFIG), config, config.get("text_config") or {})
    named: Any = next(
        (ids for each in sources if (ids := each.get("eos_token_id")) is not None), []
    )
    ids = [tokenizer.eos_token_id, *as_list(named)]
    return [i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < len(tokenizer)]
