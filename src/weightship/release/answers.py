"""The `answers` in the release.json of version 0.2.0, where later releases have `evidence`.

A token is stored as a digest of its text. `checks.server.earlier` compares servers with the record.
"""

import hashlib
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

# The base's label, beside those of the saved model and of the GGUF files.
BASE = "its base"
# The keys of any stop token, and of any token that has no text to compare.
STOP, BLANK = "stop", "blank"

# The probabilities of the likeliest next tokens, by `token_key`.
Probabilities = Annotated[dict[str, Annotated[float, Field(ge=0, le=1.001)]], Field(min_length=1)]


class Question(BaseModel):
    """One built-in question, with what each recorded model predicts in answer to it.

    Attributes:
        turns: How many turns of the conversation make up the question.
        prompt_tokens: The length of the prompt, as transformers tokenizes it.
        reply: The token keys of the start of the first GGUF file's greedy answer, if there is one.
        probabilities: For each model, by label: its likeliest tokens before the reply and after
            each of the reply's tokens. The base's end at the first token that the base lacks.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    turns: int
    prompt_tokens: int
    reply: tuple[str, ...]
    probabilities: Annotated[dict[str, tuple[Probabilities, ...]], Field(alias="odds")]


class Answers(BaseModel):
    """The `answers` of release.json.

    Attributes:
        conversation: What the user and the assistant say, by turns.
        special: The keys of the special tokens among the likeliest. Some servers spell those out
            and others do not, so they are not compared.
        is_dated: The prompt may hold today's date, so that its length may vary.
    """

    model_config = ConfigDict(frozen=True)

    conversation: tuple[str, ...]
    questions: Annotated[tuple[Question, ...], Field(min_length=1)]
    special: tuple[str, ...] = ()
    is_dated: bool = False


def token_key(text: str) -> str:
    """Returns the key by which a token is recorded and compared: a short digest of its text.

    Servers differ on the space before a token, so that is stripped. They also differ on bytes that
    are half a character, so such a token has the key "blank", as does one with no text.
    """
    text = text.strip()
    if not text or "\ufffd" in text:
        return BLANK
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
