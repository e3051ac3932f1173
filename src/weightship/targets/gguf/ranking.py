"""The `Kind` for a reranker, which llama-server serves at /v1/rerank. Ollama has no such call.

llama.cpp has three heads: RoBERTa's, ModernBERT's, and Qwen3's choice between yes and no. It gives
every token the same type, so it cannot run BERT's cross-encoders, which mark the document's.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weightship.changes import Change, remark
from weightship.inference.clients import Runnable
from weightship.model.model import Model
from weightship.model_tasks.examples import TEXTS
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.metadata import general_name
from weightship.targets.gguf.sentence_models import (
    POOLING_TYPE,
    RERANK_TEMPLATE,
    Serving,
    body_entries,
    default_prompt,
    fill_template,
    longest_exact,
    module_names,
    read_serving,
    refuse,
    require_no_kl_limit,
    size_options,
    token_ids,
)
from weightship.targets.target import Reference

TASKS = ("text-ranking",)

_RANK = 4  # llama.cpp's number for pooling through a head.
# Words that no template holds, and that any tokenizer gives back as they are.
_MARKS = {"query": "zqz", "document": "zdz"}
_CLASSIFIERS = tuple(
    f"{family}ForSequenceClassification" for family in ("Roberta", "XLMRoberta", "ModernBert")
)
_YES_OR_NO = "Qwen3ForCausalLM"


def describe(model: Model, settings: Gguf) -> tuple[Change, ...]:
    """Returns how long a pair may be, or raises InputError if llama.cpp cannot score pairs."""
    require_no_kl_limit(settings)
    return tuple(map(remark, serving_of(model).notes))


def metadata(model: Model, tokenizer: Any, name: str) -> Mapping[str, Any]:
    """Returns the GGUF entries that make llama.cpp join a pair as the reranker does."""
    return {"general.name": general_name(model, tokenizer, name), **serving_of(model).metadata}


def converter_settings(model: Model) -> Mapping[str, Any]:
    """Returns the settings that make the converter write a decoder's head for yes and no."""
    return serving_of(model).converter_settings


def modelfile(model: Model, tokenizer: Any, gguf_name: str) -> str | None:
    """Returns None, since Ollama does not rerank."""
    return None


def server_options(model: Model, tokenizer: Any) -> tuple[str, ...]:
    """Returns the options that make llama-server rerank, up to the model's length."""
    return serving_of(model).options


def check(files: GgufFiles, reference: Reference) -> Sequence[Check]:
    """Checks that llama-server scores raw pairs as the saved model does."""
    from weightship.targets.gguf.sentence_checks import check_reranker

    return check_reranker(files, reference, serving_of(reference.model))


def serving_of(model: Model) -> Serving:
    """Returns how llama.cpp is to serve a reranker, or raises InputError if it cannot."""
    return read_serving(model, Runnable.load_reranker, _read)


def _read(model: Model, reranker: Any) -> Serving:
    """Derives the `Serving` from a `CrossEncoder`, or raises InputError."""
    types = reranker.preprocess([TEXTS[:2]]).get("token_type_ids")
    if getattr(reranker[0].config, "type_vocab_size", 0) > 1 and types is not None and types.any():
        refuse("it tells the document from the query by token types, which llama.cpp sets to zero")
    settings = _head_settings(reranker)
    _require_activation(reranker, "Sigmoid" if settings else "Identity")
    length, sizes = size_options(reranker, longest_exact(model, reranker), is_split=False)
    entries = {POOLING_TYPE: _RANK, RERANK_TEMPLATE: _pair_template(reranker)}
    return Serving(
        metadata=body_entries(reranker) | entries,
        converter_settings=settings,
        options=("--rerank", *sizes),
        length=length,
        notes=(f"As GGUF, a pair may have {length} tokens. llama-server refuses a longer one.",),
    )


def _head_settings(reranker: Any) -> dict[str, Any]:
    """Returns the converter's settings for a decoder's head, and none for a classifier's.

    Raises InputError if llama.cpp has no such head.
    """
    body, names = reranker[0].model, module_names(reranker)
    name, config = type(body).__name__, body.config
    if name == _YES_OR_NO and names[1:] == ["LogitScore"]:
        if reranker[1].false_token_id is None:
            refuse("it scores by one token's logit, and llama.cpp by the odds of two")
        return {
            "is_rerank": True,
            "is_tied_embeddings": config.tie_word_embeddings,
            "token_true_id": reranker[1].true_token_id,
            "token_false_id": reranker[1].false_token_id,
        }
    if name not in _CLASSIFIERS or names[1:]:
        refuse(
            f"it scores with {', '.join([name, *names[1:]])}, and llama.cpp has only the heads of "
            f"{', '.join(_CLASSIFIERS)} and {_YES_OR_NO}"
        )
    if config.model_type == "modernbert":
        head = (config.classifier_pooling, config.classifier_activation, config.classifier_bias)
        if head != ("mean", "gelu", False):
            refuse("llama.cpp's ModernBERT head pools by the mean, and has GELU and no bias")
    return {}


def _require_activation(reranker: Any, followed: str) -> None:
    """Raises InputError unless the scores end in `followed`, the activation that llama.cpp has."""
    if (found := type(reranker.activation_fn).__name__) != followed:
        refuse(
            f"its scores pass through {found}, and llama-server's through {followed}. They would "
            "rank alike, but a threshold would not hold",
            f"Save the CrossEncoder with activation_fn=torch.nn.{followed}()",
        )


def _pair_template(reranker: Any) -> str:
    """Returns the text into which llama-server puts a query and a document, as the reranker does.

    It holds the special tokens, any chat template and any default prompt. Raises InputError if no
    such text gives the reranker's ids.
    """
    tokenizer, prompt = reranker.tokenizer, default_prompt(reranker)
    template = tokenizer.decode(
        token_ids(reranker, tuple(_MARKS.values()), prompt), clean_up_tokenization_spaces=False
    )
    for field, mark in _MARKS.items():
        template = template.replace(mark, f"{{{field}}}")
    # Some tokenizers decode with a space that the text did not have.
    tight = re.sub(r" ?(\{query\}|\{document\}) ?", r"\1", template)
    query, document = TEXTS[:2]
    expected = token_ids(reranker, (query, document), prompt)
    for each in (tight, template):
        filled = fill_template(each, query, document)
        if tokenizer.encode(filled, add_special_tokens=False) == expected:
            return each
    return refuse("it joins a query and a document in a way that llama-server's template cannot")
