"""The task of an embedder: `SentenceTransformer.encode` turns a text into a vector.

The vector comes from all of the folder's modules, such as its pooling, Dense layers and
normalisation, and depends on the prompt that goes before the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.inference.clients import SENTENCE_CONFIG, Runnable, sentence_model_type
from weightship.metrics.ranking.scoring import EMBEDDER
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.examples import TEXTS, is_overlong, overlong_texts
from weightship.model_tasks.task import ModelTask

if TYPE_CHECKING:
    import numpy as np

# Some models have a prompt for each benchmark, and each one costs a pass over the weights.
_MAX_PROMPTS = 3
_USAGE = """model = sentence_transformers.SentenceTransformer(folder{options})
queries = model.encode_query(["Why does bread rise?"])
documents = model.encode_document(["Yeast gives off gas.", "The ferry leaves at nine."])
answer = model.similarity(queries, documents)"""


@dataclass(frozen=True)
class Text:
    """A text to embed.

    Attributes:
        prompt_name: Which of the model's prompts goes before it. None means its default, if any.
    """

    text: str
    prompt_name: str | None = None

    def __str__(self) -> str:
        what = "a text beyond the model's length" if is_overlong(self.text) else repr(self.text)
        return f"{what} after the prompt {self.prompt_name!r}" if self.prompt_name else what


def prompts_of(model: Model) -> dict[str, str]:
    """Returns the prompts that the model's users put before a text, by name, but no empty one."""
    prompts = model.json(SENTENCE_CONFIG).get("prompts")
    return {name: text for name, text in prompts.items() if text} if prompts else {}


def _encodes_text(model: Model) -> bool:
    """Tells whether the model takes token ids, and has a tokenizer."""
    from weightship.model.architecture import architecture_of

    return has_tokenizer(model) and architecture_of(model).skeleton.main_input_name == "input_ids"


def _examples(model: Model) -> list[Text]:
    """Returns short texts, one that has to be cut, and one after each of the first prompts."""
    names = sorted(prompts_of(model), key=lambda name: name not in ("query", "document"))
    prompted = [Text(TEXTS[0], name) for name in names[:_MAX_PROMPTS]]
    return [*map(Text, (*TEXTS, *overlong_texts(model))), *prompted]


def _embed(runnable: Runnable, examples: Sequence[Text]) -> list["np.ndarray"]:
    """Embeds the examples with `SentenceTransformer.encode`, in padded batches."""
    embedder = runnable.load_embedder()
    vectors: dict[Text, np.ndarray] = {}
    batches: dict[tuple[str | None, bool], list[Text]] = {}
    for example in examples:
        batches.setdefault((example.prompt_name, is_overlong(example.text)), []).append(example)
    for (prompt_name, _), batch in batches.items():
        texts = [example.text for example in batch]
        found = embedder.encode(texts, prompt_name=prompt_name, show_progress_bar=False)
        vectors |= dict(zip(batch, found, strict=True))
    return [vectors[example] for example in examples]


def _distance(expected: "np.ndarray", found: "np.ndarray") -> float:
    """Returns the relative error of a vector. Unlike the cosine, it shows a wrong length too."""
    from weightship.inference.measures import error_of_like_arrays

    return error_of_like_arrays(expected, found)


TASK = ModelTask(
    name="feature-extraction",
    needs="a model that reads text, with a tokenizer",
    suits=_encodes_text,
    is_evident=lambda model: sentence_model_type(model) == "SentenceTransformer",
    narrows=("text-generation", "image-text-to-text"),
    examples=_examples,
    answer=_embed,
    distance=_distance,
    metric=EMBEDDER,
    library="sentence-transformers",
    usage=lambda model: _USAGE.format(options=", trust_remote_code=True" * model.trust_remote_code),
    endpoint="/v1/embeddings",
)
