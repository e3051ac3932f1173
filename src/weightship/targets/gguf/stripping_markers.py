"""Makes chats right for a tokenizer whose markers swallow the blanks beside them, as Phi-4's do.

llama.cpp ignores a token's `lstrip` and `rstrip`. So the GGUF file's chat template takes those
blanks out of the prompt itself. A marker is an added token that is special, or is spelt like one.
Any other token may stand in running text, and must tokenize rightly as it is.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightship.inference.chat import conversation, render
from weightship.model.model import Model

_SPELT_AS_SPECIAL = re.compile(r"<\|.+\|>")
_WRAPPED = """\
{%% set unstripped %%}
%(template)s{%% endset %%}
{%% set stripped = namespace(text=unstripped) %%}
{%% for marker in %(left)s %%}
{%% set parts = stripped.text.split(marker) %%}
{%% set stripped.text = "" %%}
{%% for part in parts %%}
{%% set stripped.text = stripped.text + (part if loop.last else part.rstrip() + marker) %%}
{%% endfor %%}
{%% endfor %%}
{%% for marker in %(right)s %%}
{%% set parts = stripped.text.split(marker) %%}
{%% set stripped.text = "" %%}
{%% for part in parts %%}
{%% set stripped.text = stripped.text + (part if loop.first else marker + part.lstrip()) %%}
{%% endfor %%}
{%% endfor %%}
{{ stripped.text }}"""


@dataclass(frozen=True)
class StrippingMarkers:
    """The texts of the markers that swallow the blanks on their `left`, and on their `right`."""

    left: Sequence[str]
    right: Sequence[str]

    def __contains__(self, text: str) -> bool:
        return text in self.left or text in self.right

    def wrap(self, template: str) -> str:
        """Returns a Jinja template that gives the prompt of `template` without those blanks."""
        return _WRAPPED % {
            "template": template.removesuffix("\n"),  # Jinja drops that at the end of a source.
            "left": json.dumps(self.left, ensure_ascii=False),
            "right": json.dumps(self.right, ensure_ascii=False),
        }

    def would_strip(self, prompt: str) -> bool:
        """Tells whether a marker in `prompt` has a blank on a side where it swallows those."""
        patterns = [rf"\s{re.escape(marker)}" for marker in self.left]
        patterns += [rf"{re.escape(marker)}\s" for marker in self.right]
        return any(re.search(pattern, prompt) for pattern in patterns)


def stripping_markers(model: Model, tokenizer: Any) -> StrippingMarkers | None:
    """Returns the markers whose blanks llama.cpp would keep, or None if a chat has none of them."""
    markers = [
        token
        for token in tokenizer.added_tokens_decoder.values()
        if (token.lstrip or token.rstrip)
        and (token.special or _SPELT_AS_SPECIAL.fullmatch(token.content))
    ]
    if not markers or is_stripped_by_name(model, tokenizer):
        return None
    if not any(token.content in plain_prompt(tokenizer) for token in markers):
        return None
    return StrippingMarkers(
        [token.content for token in markers if token.lstrip],
        [token.content for token in markers if token.rstrip],
    )


def plain_prompt(tokenizer: Any) -> str:
    """Returns the prompt for a few turns without blanks, or "" if the template gives none."""
    return render(tokenizer, conversation(["user", "assistant", "user"], ["a", "b", "c"])) or ""


def is_stripped_by_name(model: Model, tokenizer: Any) -> bool:
    """Tells whether the tokenizer is Phi-3's, for which llama.cpp has a rule of its own.

    That rule fails on a vocabulary without `<unk>`, such as Phi-4's.
    """
    added = tokenizer.added_tokens_decoder.values()
    is_phi3 = model.json().get("model_type") == "phi3" and "<unk>" in map(str, added)
    return is_phi3 and any(token.rstrip for token in added)
