"""The `Kind` for a reranker, which llama-server serves at /v1/rerank. Ollama has no such call.

llama.cpp has three heads: RoBERTa's, ModernBERT's, and Qwen3's choice between yes and no. It gives
every token the same type, so it cannot run BERT's cross-encoders, which mark the document's.
"""

import re
from collections.abc import Sequence
from typing import Any

from weightship.inference.clients import Runnable
from weightship.model.model import Model
from weightship.model_tasks.examples import TEXTS
from weightship.release.manifest import Check
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.sentence_models import (
    POOLING_TYPE,
    RERANK_TEMPLATE,
    SentenceKind,
    Serving,
    body_entries,
    default_prompt,
    fill_template,
    longest_exact,
    module_names,
    refuse,
    size_options,
    token_ids,
)
from weightship.targets.target import Reference

_RANK = 4  # llama.cpp's number for pooling through a head.
# Words that no template holds, and that any tokenizer gives back as they are.
_MARKS = {"query": "zqz", "document": "zdz"}
_CLASSIFIERS = tuple(
    f"{family}ForSequenceClassification" for family in ("Roberta", "XLMRoberta", "ModernBert")
)
_YES_OR_NO = "Qwen3ForCausalLM"


def _prove(files: GgufFiles, reference: Reference, serving: Serving) -> Sequence[Check]:
    """Checks a reranker's files, through a module that is too heavy to import with the target."""
    from weightship.targets.gguf.sentence_checks import check_reranker

    return check_reranker(files, reference, serving)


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
        no_modelfile="Ollama does not rerank",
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


KIND = SentenceKind(TASKS=("text-ranking",), load=Runnable.load_reranker, read=_read, prove=_prove)
