"""Renders chat templates as transformers does, within limits on time and size.

A chat template is a program that comes with a model. transformers runs it in Jinja's sandbox, which
limits what a template can reach, but not how long it runs or how much it builds.

Start at `render_chat`. budget.py holds the limits, and metering.py compiles a template so that it
is checked against them. The package is also part of the wheel `weightship-client`, so it uses
relative imports.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from ..errors import InputError, first_line
from .budget import TemplateOverLimit

__all__ = ["ChatRejected", "TemplateOverLimit", "render_chat"]

_is_limited: ContextVar[bool] = ContextVar("is_limited", default=False)
_hook_lock = threading.Lock()


class ChatRejected(InputError):
    """There is no chat template, or the template raised an error on this conversation.

    The message is the template's own, and may quote the conversation.
    """


def render_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
    """Renders `messages` as `apply_chat_template` does, within limits on time and size.

    `options` are passed on to that method. It works in any thread, and for a processor as for a
    tokenizer.

    Raises:
        ChatRejected: There is no template, or it raised an error on this conversation.
        TemplateOverLimit: The template loops or builds too much. A server would hang on it, so
            callers let this error end the run.
    """
    with _hook_lock:
        _hook_into_transformers()
    token = _is_limited.set(True)
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    except TemplateOverLimit:
        raise
    except Exception as error:  # A template may raise anything.
        raise ChatRejected(first_line(error)) from error
    finally:
        _is_limited.reset(token)


@functools.cache
def _hook_into_transformers() -> None:
    """Patches transformers, so that chat templates get time and size limits inside `render_chat`.

    Other callers of transformers are not affected. transformers has no option for this. Rendering
    without it would lose what it and each tokenizer class do to a conversation first, and so give
    other text than a server gets.
    """
    from transformers.utils import chat_template_utils

    from .metering import compile_metered

    compile_plain = chat_template_utils._compile_jinja_template
    environment = compile_plain("").environment

    @functools.wraps(compile_plain)
    def compile_template(source: str) -> Any:
        """Compiles a chat template, with time and size limits only inside `render_chat`."""
        return compile_metered(source, environment) if _is_limited.get() else compile_plain(source)

    chat_template_utils._compile_jinja_template = compile_template
