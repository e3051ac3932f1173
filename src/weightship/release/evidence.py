"""The `evidence` of release.json: built-in probes, and how each model answered them.

`checks.server` makes the record, and compares servers with it. All text in it is weightship's own
or the chat template's. What a model predicted is stored as token ids and digests, so the record
quotes nothing that the model has learnt.
"""

import base64
import struct
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from weightship.frozen import Frozen

# The label of the Hugging Face model, beside those of the exports' files.
SAVED = "the saved model"
# How many of the likeliest tokens are kept at each position. mlx-lm's server gives at most 11.
TOP_TOKENS = 10
CHAT, EMBEDDINGS, RERANK = "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"


def pack(numbers: Iterable[float]) -> str:
    """Returns numbers as little-endian float32 in base64, which keeps them on one line of JSON.

    A whole number below 2**24, such as a token id, is kept exactly.
    """
    values = list(numbers)
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def unpack(packed: str) -> list[float]:
    """Returns the numbers that `pack` was given."""
    return [value for (value,) in struct.iter_unpack("<f", base64.b64decode(packed))]


def _validate_packed(packed: str) -> str:
    """Returns the text unchanged, or raises ValueError unless `unpack` can read it."""
    if len(base64.b64decode(packed, validate=True)) % 4:
        raise ValueError("is not a list of float32 numbers")
    return packed


Packed = Annotated[str, AfterValidator(_validate_packed)]


class Request(Frozen):
    """A chat, as a client sends it to a server.

    Attributes:
        about: What the chat tries, for messages.
        body: Its `messages` and any `tools`, in the form of OpenAI's API.
        prompt_tokens: The length of its prompt in transformers.
    """

    about: str
    body: dict[str, Any]
    prompt_tokens: int


class Passage(Frozen):
    """A prompt and a written reply. Each model predicts the next token at many cuts through it.

    Attributes:
        key: A digest of what the model reads. Another release's passage with the same key is the
            same question, so that the answers of the two can be compared.
        request: The chat that the reply answers. None for a model with no chat template.
        text: The prompt and the reply, as the chat template writes them on any day.
        reply_start: Where in `text` the reply begins.
        ids: The token ids of `text`.
        cuts: For each cut, how many of the ids and how many of the characters lie before it.
    """

    key: str
    request: Request | None
    text: str
    reply_start: int
    ids: Packed
    cuts: Packed
    has_picture: bool = False

    def token_ids(self) -> list[int]:
        """Returns the ids of the whole passage."""
        return [int(index) for index in unpack(self.ids)]

    def cut_lengths(self) -> list[tuple[int, int]]:
        """Returns the number of tokens and the number of characters before each cut."""
        lengths = [int(length) for length in unpack(self.cuts)]
        return list(zip(lengths[::2], lengths[1::2], strict=False))


class Probes(Frozen):
    """What the models were asked, and what a server is asked in its turn.

    Attributes:
        endpoint: `CHAT`, `EMBEDDINGS` or `RERANK`.
        requests: Further chats, of which only the prompts and the ends of the replies are checked.
        stops: The text of each token that ends a reply, by its id.
        first_token: The text of a BOS token, which a server may put before a raw prompt itself.
        is_dated: A chat's prompt may hold today's date, so that it differs from the passage's.
        texts: What an embedder embeds, or the documents that a reranker scores against `query`.
        prompt: The embedder's default prompt. No server applies it, so a client has to send it.
        texts_key: A digest of those.
    """

    endpoint: str
    passages: tuple[Passage, ...] = ()
    requests: tuple[Request, ...] = ()
    stops: dict[int, str] = Field(default_factory=dict)
    first_token: str = ""
    is_dated: bool = False
    texts: tuple[str, ...] = ()
    query: str = ""
    prompt: str = ""
    texts_key: str = ""


class Recorded(Frozen):
    """How one model or file answered the probes.

    Attributes:
        tables: By the key of a passage: for each cut, the id, the digest and the log-probability of
            each of the likeliest tokens. By `texts_key`: a vector or a score for each text.
        noise: How far its answers move when only the arithmetic changes, as to bfloat16. None if
            that was not measured.
        is_blind: The model takes pictures, but this format leaves that part out.
    """

    tables: dict[str, Packed]
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    is_blind: bool = False


class Predecessor(Frozen):
    """The release that was in service when this one was made.

    Attributes:
        models: Its answers, by label. Empty if it could not be asked.
    """

    id: str
    models: dict[str, Recorded]


class Evidence(Frozen):
    """What `verify --server` compares a server with.

    Attributes:
        models: The answers of the saved model and of each export's file, by label.
        base: The base's answers, or None if the base was not at hand or cannot read the probes.
    """

    probes: Probes
    models: dict[str, Recorded]
    base: Recorded | None = None
    before: Predecessor | None = None
