"""Asks an OpenAI-compatible server for greedy answers, with their log-probabilities.

The server is not trusted: its answers are limited in size and validated, and its text is escaped
before it is shown.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, Field, ValidationError

from weightship.errors import InputError, TransientError, first_line, listed
from weightship.redaction import redacted
from weightship.release.answers import TOP_TOKENS, sum_by_key, token_key

# Not OPENAI_API_KEY, which would go to whichever server is named.
API_KEY = "WEIGHTSHIP_SERVER_API_KEY"
MAX_ANSWER_BYTES = 16 << 20
_TIMEOUT = httpx.Timeout(600, connect=10)  # A server may load the model first.

Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class Reply:
    """A server's answer to one question.

    Attributes:
        tokens: The `token_key` of each token. Empty if the server lists no tokens, since its text
            does not show where they end.
        probabilities: The likeliest tokens at each position. Empty if the server does not give
            them.
        has_stopped: Whether the model ended the answer itself, and not the limit on its length.
        prompt_tokens: The length of the prompt, or None if the server does not count it.
        unlisted: How many tokens the server counts in the answer but does not list, other than a
            stop token.
    """

    tokens: tuple[str, ...]
    probabilities: tuple[dict[str, float], ...]
    has_stopped: bool
    prompt_tokens: int | None
    unlisted: int


class _Token(BaseModel):
    """A token in the API's `logprobs`, with the likeliest tokens at its position."""

    token: str
    logprob: float | None = None
    top_logprobs: list["_Token"] | None = None


class _Content(BaseModel):
    """The API's `message`, whose content is text, or its `logprobs`, whose content is tokens."""

    content: list[_Token] | str | None = None


class _Choice(BaseModel):
    """One answer in a chat completion."""

    message: _Content
    logprobs: _Content | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    """The token counts of a chat completion."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    """The body of an answer to POST /v1/chat/completions, as far as it is needed here."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _Model(BaseModel):
    """One entry in the server's list of models."""

    id: str


class _Models(BaseModel):
    """The body of an answer to GET /v1/models."""

    data: list[_Model] | None = None


class _Refused(InputError):
    """The server rejects something in the request, so a simpler request may succeed."""


class Server:
    """A connection to an OpenAI-compatible server, which `open_server` makes.

    Attributes:
        label: The server's address without credentials, for messages.
    """

    def __init__(self, client: httpx.Client, key: str) -> None:
        self._client, self._key = client, key
        self.label = redacted(str(client.base_url)).removesuffix("/v1/")

    def model_for(self, name: str) -> str:
        """Returns the id of the served model that has this name, or else of the only one.

        Raises InputError if that does not single out one model.
        """
        served = [model.id for model in self._request(_Models, "GET", "models").data or ()]
        named = [each for each in served if each.lower().removesuffix(":latest") == name.lower()]
        if len(named or served) != 1:
            raise InputError(
                f"{self.label} serves {len(served)} models:{listed(map(self._printable, served))}\n"
                "Name one with --model."
            )
        return (named or served)[0]

    def ask(self, model: str, turns: Sequence[str], length: int) -> Reply:
        """Asks the server's `model` for a greedy chat reply of up to `length` tokens.

        `turns` are the messages of the user and the assistant in turn, starting with the user's. It
        asks for log-probabilities too, and asks again without them if the server refuses.
        """
        roles = ("user", "assistant") * len(turns)
        messages = [{"role": r, "content": turn} for r, turn in zip(roles, turns, strict=False)]
        request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": length}
        try:
            return _to_reply(
                self._complete(request | {"logprobs": True, "top_logprobs": TOP_TOKENS})
            )
        except _Refused:
            # Either it has no log-probabilities, or it refuses this too and says what is wrong.
            return _to_reply(self._complete(request))

    def _complete(self, request: dict[str, Any]) -> _Completion:
        """Posts one request for a chat completion, and returns the validated answer."""
        return self._request(_Completion, "POST", "chat/completions", json=request)

    def _request(self, schema: type[Schema], method: str, path: str, **options: Any) -> Schema:
        """Sends a request to a path under /v1, and returns the answer parsed as `schema`.

        Raises:
            TransientError: The server does not answer.
            InputError: It answers with an error, with too many bytes, or in another form.
        """
        body = bytearray()
        try:
            with self._client.stream(method, path, **options) as answer:
                for chunk in answer.iter_bytes():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        raise InputError(f"{self.label} sent over {MAX_ANSWER_BYTES:,} bytes.")
        except httpx.HTTPError as error:
            reason = self._printable(first_line(error))
            raise TransientError(f"{self.label} does not answer: {reason}") from None
        said = f"{self.label} answers /v1/{path} with status {answer.status_code}"
        if answer.status_code in (401, 403):
            raise InputError(f"{said}.\nSet {API_KEY} to its key.")
        if not answer.is_success:
            kind = _Refused if answer.status_code in (400, 422, 501) else InputError
            raise kind(f"{said}: {self._printable(body.decode(errors='replace'))}")
        try:
            return schema.model_validate_json(body)
        except ValidationError:
            raise InputError(f"{said}, but not as an OpenAI-compatible server does.") from None

    def _printable(self, text: str) -> str:
        """Returns a server's text in a form that is safe to show: redacted, cut short and escaped.

        At most 300 characters are kept. A server may repeat the API key, and its text must not
        steer the terminal.
        """
        text = text.replace(self._key, "***") if self._key else text
        return repr(redacted(text)[:300])[1:-1]


@contextlib.contextmanager
def open_server(url: str) -> Iterator[Server]:
    """Yields a client for the server at `url`, which may be given with or without /v1.

    The API key comes from the variable WEIGHTSHIP_SERVER_API_KEY. No redirect is followed, so the
    key goes nowhere else. Raises InputError for a malformed URL or key.
    """
    key = os.environ.get(API_KEY, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{API_KEY} holds a space, or a character that no header can.")
    root = re.sub(r"(/v1(/chat/completions)?)?/*$", "", url.strip())
    try:
        address = httpx.URL(f"{root}/v1/")
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or address.query:
        raise InputError("--server should be a URL such as http://127.0.0.1:8080.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=address, headers=headers, timeout=_TIMEOUT) as client:
        yield Server(client, key)


def _to_reply(answer: _Completion) -> Reply:
    """Converts the first choice of a chat completion to a `Reply`.

    Each token is replaced by a short digest of its text. The probabilities are kept only if the
    server lists more than one token at every position.
    """
    choice = answer.choices[0]
    content = choice.logprobs.content if choice.logprobs else None
    tokens = content if isinstance(content, list) else []
    tops = [token.top_logprobs or [] for token in tokens]
    probabilities = tuple(
        sum_by_key((token_key(top.token), _probability(top)) for top in each) for each in tops
    )
    has_stopped = choice.finish_reason == "stop"
    counted = (answer.usage.completion_tokens if answer.usage else None) or 0
    return Reply(
        tokens=tuple(token_key(token.token) for token in tokens),
        probabilities=probabilities if all(len(each) > 1 for each in tops) else (),
        has_stopped=has_stopped,
        prompt_tokens=(answer.usage and answer.usage.prompt_tokens) or None,
        unlisted=max(counted - has_stopped - len(tokens), 0),
    )


def _probability(token: _Token) -> float:
    """Returns a token's probability, at most 1. A missing or NaN log-probability gives 0."""
    is_number = token.logprob is not None and not math.isnan(token.logprob)
    return math.exp(min(token.logprob or 0.0, 0.0)) if is_number else 0.0
