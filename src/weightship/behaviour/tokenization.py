"""Whether the released tokenizer treats old text as the source's did."""

from collections.abc import Sequence
from typing import Any

from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed

NAME = "tokenization"
_CHAT = (
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Green."},
    {"role": "user", "content": "Another?"},
)


def compare_tokenizers(source: Any, release: Any, texts: Sequence[str], *, chat: bool) -> Check:
    """`chat` is false where the recipe replaced the template on purpose."""
    faults = []
    if chat and (rendered := _render(source, source)):
        if _render(release, source) != rendered:
            faults.append("the chat template renders differently")
        texts = (*texts, rendered)
    # A text that holds a new token is meant to change.
    new = release.get_added_vocab().keys() - source.get_added_vocab().keys()
    new |= {release.eos_token, release.pad_token} - {source.eos_token, source.pad_token, None}
    kept = [text for text in texts if not any(token in text for token in new)]
    for text in kept:
        ids = [each.encode(text, add_special_tokens=False) for each in (source, release)]
        if ids[0] != ids[1]:
            faults.append(f"{text[:60]!r} was {ids[0][:20]}, and is now {ids[1][:20]}")
    if faults:
        raise CheckFailed(f"The release does not tokenize like its source:{listed(faults)}")
    with_chat = ", a rendered chat among them," if chat and rendered in kept else ""
    return passed(NAME, f"{len(kept)} texts{with_chat} give the same ids as before")


def _render(tokenizer: Any, roles: Any) -> str | None:
    """With the source's EOS and padding, since the recipe may change those on purpose."""
    tokens = {role: getattr(roles, role) for role in ("eos_token", "pad_token")}
    try:
        return tokenizer.apply_chat_template(
            list(_CHAT), tokenize=False, add_generation_prompt=True, **tokens
        )
    except Exception:  # There is no template, or one that raises on this conversation.
        return None
