"""Renders the witness's short chat with a template that may come from anywhere."""

from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.client.witness.text import CHAT, dateless_template


def rendered_chat(tokenizer: Any, **tokens: Any) -> str | None:
    """Returns None where no template takes the chat. Raises TemplateOverLimit."""
    if (template := dateless_template(tokenizer)) is None:
        return None
    try:
        return render_chat(
            tokenizer, CHAT, chat_template=template, add_generation_prompt=True, **tokens
        )
    except ChatRejected:
        return None
