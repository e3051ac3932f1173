"""Sends requests to an OpenAI-compatible server, and reads its answers in each server's dialect.

The server is not trusted: its answers are limited in size and validated, and its text is escaped
before it is shown.
"""

import contextlib
import itertools
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weightship.errors import InputError, TransientError, first_line, listed
from weightship.redaction import redacted
from weightship.release.evidence import TOP_TOKENS

# Not OPENAI_API_KEY, which would go to whichever server is named.
API_KEY = "WEIGHTSHIP_SERVER_API_KEY"
MAX_ANSWER_BYTES = 16 << 20
_TIMEOUT = httpx.Timeout(600, connect=10)  # A server may load the model first.

# SGLang takes a penalty from the model's files, and applies it before it reports probabilities.
_NO_PENALTY = {"repetition_penalty": 1, "repeat_penalty": 1}
_TOP_TOKENS_IN_TGI = 5
# A server that is busy or starting has not judged the request.
_NOT_NOW = (408, 429, 502, 503, 504)
_LEAST_LOGPROB = -1e4  # Stands for minus infinity, as JSON's null does.
_MOST_PROBABILITY = 1.5  # Of all listed tokens. Rounding to 16 bits takes it a little above 1.
# A Kubernetes service picks a replica for each connection, and not for each request.
_NO_KEEP_ALIVE = httpx.Limits(max_keepalive_connections=0)

Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class Token:
    """One of the likeliest tokens at a position. A server gives its id, its text or both."""

    id: int | None
    text: str
    logprob: float


@dataclass(frozen=True)
class Reply:
    """A server's greedy continuation of one prompt.

    Attributes:
        tokens: For each token of the reply, the likeliest ones, most probable first. Empty if the
            server gives no log-probabilities.
        has_stopped: Whether the model ended the reply itself, and not the limit on its length.
        prompt_tokens: The length of the prompt, or None if the server does not count it.
        unlisted: How many tokens the server counts in the reply but does not list, other than a
            stop token.
        in_prompt: The likeliest tokens in place of each of the prompt's, if the server gave them.
    """

    tokens: Sequence[Sequence[Token]]
    has_stopped: bool
    prompt_tokens: int | None
    unlisted: int = 0
    in_prompt: Sequence[Sequence[Token]] = ()

    @property
    def first(self) -> Sequence[Token]:
        """The likeliest first tokens, or none if the server may have left that position out.

        Ollama leaves out the tags around a model's reasoning.
        """
        return self.tokens[0] if self.tokens and not self.unlisted else ()


class Refused(InputError):
    """The server rejects a request, so that another form of it may succeed."""


class KeyRefused(InputError):
    """The server wants an API key, or another one."""


class _Token(BaseModel):
    """A token in the API's `logprobs`, with the likeliest tokens at its position."""

    id: int | None = None
    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_Token"] | None = None


class _PromptToken(BaseModel):
    """A token in vLLM's `prompt_logprobs`."""

    logprob: float | None = None
    decoded_token: str | None = None


class _Logprobs(BaseModel):
    """The API's `logprobs`: `content` for a chat, and either field for a completion."""

    content: list[_Token] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(BaseModel):
    """One answer in a completion or a chat completion."""

    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _PromptToken] | None] | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    """The token counts of a completion."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    """The body of an answer to a completion or a chat completion, as far as it is needed here."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _Generated(BaseModel):
    """The body of an answer to Ollama's own POST /api/generate."""

    done_reason: str
    logprobs: list[_Token] | None = None
    prompt_eval_count: int | None = None


class _Result(BaseModel):
    """The vector or the score of one text."""

    model_config = ConfigDict(allow_inf_nan=False)

    index: int
    embedding: list[float] = []
    relevance_score: float = 0


class _Results(BaseModel):
    """The body of an answer to POST /v1/embeddings, which has `data`, or to /v1/rerank."""

    data: list[_Result] = []
    results: list[_Result] = []


class _Model(BaseModel):
    """One entry in the server's list of models."""

    id: str
    owned_by: str | None = None


class _Models(BaseModel):
    """The body of an answer to GET /v1/models."""

    data: list[_Model] | None = None


class Server:
    """A connection to an OpenAI-compatible server, which `open_server` makes.

    Attributes:
        label: The server's address without credentials, for messages.
        model: The name of the model that requests ask for, once `choose_model` has set it.
    """

    def __init__(self, client: httpx.Client, key: str) -> None:
        self._client, self._key, self.model = client, key, ""
        self.label = redacted(str(client.base_url)).removesuffix("/")
        self._top_tokens = TOP_TOKENS
        self._options: Mapping[str, Any] | None = None

    @property
    def gives_logprobs(self) -> bool:
        """Tells whether the server has taken a request for log-probabilities, or may yet."""
        return self._top_tokens > 0

    def choose_model(self, name: str, given: str | None) -> None:
        """Chooses the `given` model, or else the served one that has this name, or the only one.

        Raises InputError if that does not single out one model.
        """
        if given:
            self.model = given
            return
        models = self._request(_Models, "GET", "v1/models").data or []
        served = [model.id for model in models]
        named = [each for each in served if each.lower().removesuffix(":latest") == name.lower()]
        # mlx-lm lists where its folder leads now, and would load that folder if it were asked for.
        if not named and any(each.id.startswith("/") and not each.owned_by for each in models):
            named = ["default_model"]
        if len(named or served) != 1:
            raise InputError(
                f"{self.label} serves {len(served)} models:{listed(map(self._printable, served))}\n"
                "Name one with --model, or in a recipe with rollout.model."
            )
        self.model = (named or served)[0]

    def chat(self, body: Mapping[str, Any], length: int) -> Reply:
        """Asks for a greedy reply of up to `length` tokens to the chat in `body`.

        The first call finds how many log-probabilities, and which options, the server takes. Raises
        Refused if it takes the chat in no form.
        """
        if self._options is not None:
            wanted = {"logprobs": True, "top_logprobs": self._top_tokens}
            return self._complete("chat/completions", body, length, wanted)
        for count, options in itertools.product(
            (TOP_TOKENS, _TOP_TOKENS_IN_TGI), (_NO_PENALTY, {})
        ):
            self._top_tokens, self._options = count, options
            with contextlib.suppress(Refused):
                return self.chat(body, length)
        # Either it has no log-probabilities, or it refuses this too and says what is wrong.
        self._top_tokens = 0
        return self.chat(body, length)

    def complete(self, prompt: str | list[int], length: int, **options: Any) -> Reply:
        """Asks for a greedy continuation of a raw prompt, or raises Refused.

        `options` may be vLLM's own, which other servers ignore or refuse.
        """
        wanted = {"logprobs": self._top_tokens}
        return self._complete("completions", {"prompt": prompt, **options}, length, wanted)

    def complete_in_mlx(self, prompt: str | list[int], length: int) -> Reply:
        """Does as `complete` for mlx-lm's server, which takes a chat's options for that.

        A prompt that its cache holds whole ends its batching thread for good. With a seed it does
        not batch the request, and such a prompt costs only the connection.
        """
        wanted = {"logprobs": True, "top_logprobs": self._top_tokens}
        request = {"prompt": prompt, "seed": secrets.randbits(31)}  # It seeds later requests too.
        try:
            return self._complete("completions", request, length, wanted)
        except TransientError as error:
            raise Refused(str(error)) from None

    def complete_in_ollama(self, prompt: str | list[int], length: int) -> Reply:
        """Does as `complete` through Ollama's own API, as its OpenAI API takes no raw prompt."""
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": length}
        wanted = {"logprobs": True, "top_logprobs": self._top_tokens, "options": options}
        request = {"model": self.model, "prompt": prompt, "raw": True, "stream": False, **wanted}
        answer = self._request(_Generated, "POST", "api/generate", json=request)
        tokens = _listed_tokens(_Logprobs(content=answer.logprobs))
        return Reply(tokens, answer.done_reason == "stop", answer.prompt_eval_count)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """Returns the server's vector for each text."""
        results = self._results("embeddings", {"input": list(texts)}, len(texts))
        return [each.embedding for each in results]

    def embed_chat(self, body: Mapping[str, Any]) -> list[float]:
        """Returns vLLM's vector for the chat in `body`, which it puts into the chat template."""
        return self._results("embeddings", body, 1)[0].embedding

    def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Returns the server's score for each document."""
        request = {"query": query, "documents": list(documents), "top_n": len(documents)}
        return [each.relevance_score for each in self._results("rerank", request, len(documents))]

    def _results(self, path: str, body: Mapping[str, Any], count: int) -> list[_Result]:
        """Posts a request about `count` texts, and returns the results in their order."""
        answer = self._request(_Results, "POST", f"v1/{path}", json={"model": self.model, **body})
        results = sorted(answer.data or answer.results, key=lambda each: each.index)
        if [each.index for each in results] != list(range(count)):
            raise InputError(f"{self.label} answers /v1/{path} with no result for each text.")
        return results

    def _complete(
        self, path: str, body: Mapping[str, Any], length: int, logprobs: Mapping[str, Any]
    ) -> Reply:
        """Posts one request for a greedy completion, with the options that the server takes."""
        request = {"model": self.model, **body, "temperature": 0, "max_tokens": length}
        request |= {**logprobs, **(self._options or {})} if self.gives_logprobs else {}
        return _to_reply(self._request(_Completion, "POST", f"v1/{path}", json=request))

    def _request(self, schema: type[Schema], method: str, path: str, **options: Any) -> Schema:
        """Sends a request to a path on the server, and returns the answer parsed as `schema`.

        Raises:
            TransientError: The server does not answer.
            Refused: It answers with an error, or in another form.
            KeyRefused: It wants a key.
            InputError: It is not ready, or sends too many bytes.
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
        said = f"{self.label} answers /{path} with status {answer.status_code}"
        if answer.status_code in (401, 403):
            raise KeyRefused(f"{said}.\nSet {API_KEY} to its key.")
        if not answer.is_success:
            kind = InputError if answer.status_code in _NOT_NOW else Refused
            raise kind(f"{said}: {self._printable(body.decode(errors='replace'))}")
        try:
            return schema.model_validate_json(body)
        except ValidationError:
            raise Refused(f"{said}, but not as an OpenAI-compatible server does.") from None

    def _printable(self, text: str) -> str:
        """Returns a server's text in a form that is safe to show: redacted, cut short and escaped.

        At most 300 characters are kept. A server may repeat the API key, and its text must not
        steer the terminal.
        """
        text = text.replace(self._key, "***") if self._key else text
        return repr(redacted(text)[:300])[1:-1]


def api_key() -> str:
    """Returns the key in WEIGHTSHIP_SERVER_API_KEY, if any. A malformed one is an InputError."""
    key = os.environ.get(API_KEY, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{API_KEY} holds a space, or a character that no header can.")
    return key


@contextlib.contextmanager
def open_server(url: str) -> Iterator[Server]:
    """Yields a client for the server at `url`, which may be given with or without /v1.

    The API key comes from the variable WEIGHTSHIP_SERVER_API_KEY. No redirect is followed, so the
    key goes nowhere else. Raises InputError for a malformed URL or key.
    """
    key = api_key()
    root = re.sub(r"(/v1(/chat/completions|/embeddings|/rerank)?)?/*$", "", url.strip())
    try:
        address = httpx.URL(f"{root}/")
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or address.query:
        raise InputError("--server should be a URL such as http://127.0.0.1:8080.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(
        base_url=address, headers=headers, timeout=_TIMEOUT, limits=_NO_KEEP_ALIVE
    ) as client:
        yield Server(client, key)


def _to_reply(answer: _Completion) -> Reply:
    """Converts the first choice of a completion to a `Reply`."""
    choice, usage = answer.choices[0], answer.usage or _Usage()
    tokens = _listed_tokens(choice.logprobs or _Logprobs())
    has_stopped = choice.finish_reason not in (None, "length")
    in_prompt = [
        _likeliest(Token(i, t.decoded_token or "", _finite(t.logprob)) for i, t in each.items())
        for each in (each or {} for each in choice.prompt_logprobs or ())
    ]
    unlisted = max((usage.completion_tokens or 0) - has_stopped - len(tokens), 0)
    return Reply(tokens, has_stopped, usage.prompt_tokens or None, unlisted, in_prompt)


def _listed_tokens(logprobs: _Logprobs) -> list[list[Token]]:
    """Returns the likeliest tokens at each position, or none unless each position has several."""
    tops = [each.top_logprobs or [] for each in logprobs.content or ()] or [
        [_Token(token=text, logprob=value) for text, value in (each or {}).items()]
        for each in logprobs.top_logprobs or ()
    ]
    tokens = [_likeliest(map(_to_token, each)) for each in tops]
    return tokens if all(len(each) > 1 for each in tokens) else []


def _to_token(token: _Token) -> Token:
    """Converts one listed token, whose id vLLM writes into its text if it is asked to."""
    if numbered := re.fullmatch(r"token_id:(\d{1,9})", token.token):
        return Token(int(numbered[1]), "", _finite(token.logprob))
    # mlx-lm gives the tokenizer's own pieces, in which these stand for a space and a new line.
    text = token.token if token.id is None else re.sub("[Ġ▁Ċ]", " ", token.token)
    return Token(token.id, text, _finite(token.logprob))


def _likeliest(tokens: Iterable[Token]) -> list[Token]:
    """Returns as many of the tokens as a release records, most probable first.

    vLLM adds the prompt's own token, however unlikely, and mlx-lm does not sort them. There are
    none if the figures cannot be log-probabilities, as with logits, which would fit any model.
    """
    likeliest = sorted(tokens, key=lambda token: -token.logprob)[:TOP_TOKENS]
    total = sum(math.exp(token.logprob) for token in likeliest)
    return likeliest if total <= _MOST_PROBABILITY else []


def _finite(logprob: float | None) -> float:
    """Returns a log-probability of at most 0. A missing or NaN one is taken for the lowest."""
    is_number = logprob is not None and not math.isnan(logprob)
    return max(min(logprob or 0.0, 0.0), _LEAST_LOGPROB) if is_number else _LEAST_LOGPROB
