"""Works out how vLLM must serve an embedder or a reranker to answer as sentence-transformers does.

vLLM reads only some of that library's files, and takes its own default for the rest without a word.
So the model is loaded by the library, and its modules are translated into vLLM's options.
"""

import json
from dataclasses import dataclass
from typing import Any

from weightship.errors import InputError
from weightship.inference.building import instantiate
from weightship.inference.clients import runnable_around
from weightship.model.libraries import explained, isolated, torch_lock
from weightship.model.model import Json, Model
from weightship.model.plan import Adapted
from weightship.model_tasks import feature_extraction, text_ranking
from weightship.model_tasks.task import AnyTask

_POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
# Their capitals and spaces show a library that changes a text before its tokenizer sees it.
_QUERY, _DOCUMENT = "Why does Bread rise?", "Yeast gives off CO2."


@dataclass(frozen=True)
class Pooling:
    """What vLLM and its clients need beside the model's own files. A generator needs nothing.

    Attributes:
        options: The options of `vllm serve`.
        pair_template: The template that joins a query and a document, if a reranker has one.
        advice: Sentences on what a request must hold, where no option can see to it.
    """

    options: tuple[str, ...] = ()
    pair_template: str | None = None
    advice: tuple[str, ...] = ()


def pooling_of(model: Model, task: AnyTask | None) -> Pooling:
    """Returns what vLLM needs to do the model's task, if that is to embed or to rank.

    Raises InputError if vLLM cannot answer as sentence-transformers does.
    """
    if not task or task.name not in (feature_extraction.TASK.name, text_ranking.TASK.name):
        return Pooling()
    embeds = task.name == feature_extraction.TASK.name
    with (
        torch_lock(),
        explained(f"sentence-transformers cannot run {model.label}"),
        isolated(),
        runnable_around(model, lambda: instantiate(Adapted(model), streamed=True)) as runnable,
    ):
        if embeds:
            return _for_embedder(runnable.load_embedder())
        return _for_reranker(runnable.load_reranker())


def _for_embedder(embedder: Any) -> Pooling:
    """Translates a `SentenceTransformer`: its pooling, its length and how it is to be called."""
    kinds = _kinds_of_modules(embedder)
    normalises, dense = kinds[-1] == "Normalize", kinds.count("Dense")
    if kinds != ["Transformer", "Pooling", *["Dense"] * dense, *["Normalize"] * normalises]:
        raise _refusal(f"it runs Pooling, Dense and Normalize in that order, and not {kinds[1:]}")
    if any(getattr(module, "use_residual", False) for module in embedder):
        raise _refusal("its Dense layer has no residual connection")
    pooling = embedder[1]
    if pooling.pooling_mode not in _POOLING_TYPES:
        raise _refusal(
            f"it pools by {', '.join(_POOLING_TYPES)}, and not by {pooling.pooling_mode}"
        )
    skips_prompt = not pooling.include_prompt and any(embedder.prompts.values())
    if skips_prompt and pooling.pooling_mode != "lasttoken":
        raise _refusal("it cannot leave the prompt out of the pooling")
    pooler = {"pooling_type": _POOLING_TYPES[pooling.pooling_mode], "use_activation": normalises}
    overrides, advice = {}, _how_to_send_a_text(embedder)
    if embedder.truncate_dim:
        pooler["dimensions"], overrides["is_matryoshka"] = embedder.truncate_dim, True
        if normalises:
            advice += ("vLLM normalises a vector after cutting it, so compare them by cosine.",)
    options = ("--runner", "pooling", *_json_option("--pooler-config", pooler))
    return Pooling((*options, *_json_option("--hf-overrides", overrides)), advice=advice)


def _how_to_send_a_text(embedder: Any) -> tuple[str, ...]:
    """Says which request gives vLLM the token ids that `encode` gives the model.

    Nothing is said if that is the plain text as `input`.
    """
    tokenizer, prompt = embedder.tokenizer, _default_prompt(embedder)
    expected, has_prompts = _ids_of(embedder, _QUERY), any(embedder.prompts.values())
    if expected == tokenizer(prompt + _QUERY)["input_ids"]:
        return ("vLLM adds no prompt: start each text with its own.",) if has_prompts else ()
    chat = [*_as_system_message(prompt), {"role": "user", "content": _QUERY}]
    for opens_reply in (False, True) if tokenizer.chat_template else ():
        found = tokenizer.apply_chat_template(chat, add_generation_prompt=opens_reply)["input_ids"]
        if found == expected:
            system = ", after its prompt as the system's" if has_prompts else ""
            option = " Set `add_generation_prompt`." if opens_reply else ""
            return (
                "The model embeds a text within its chat template, so send vLLM `messages` and "
                f"not `input`: the text as the user's{system}.{option}",
            )
    raise _refusal("no request makes it tokenise a text in the same way")


def _for_reranker(reranker: Any) -> Pooling:
    """Translates a `CrossEncoder`: where its score comes from, and how it joins a pair."""
    kinds, overrides = _kinds_of_modules(reranker), dict[str, object]()
    if kinds not in (["Transformer"], ["Transformer", "LogitScore"]):
        raise _refusal(f"it scores by a head or by the logits, and not by {kinds[1:]}")
    if not type(reranker.activation_fn).__module__.startswith("torch.nn.modules."):
        raise _refusal("it takes a score's activation only from torch.nn")
    options: tuple[str, ...] = ("--runner", "pooling")
    if kinds[1:]:
        ids = [n for n in (reranker[1].false_token_id, reranker[1].true_token_id) if n is not None]
        options += ("--convert", "classify")
        overrides |= {
            "classifier_from_token": reranker.tokenizer.convert_ids_to_tokens(ids),
            "method": "from_2_way_softmax" if ids[1:] else "no_post_processing",
            "use_sep_token": True,
        }
    if getattr(reranker.config, "problem_type", None):  # vLLM would choose the activation by it.
        overrides["problem_type"] = None
    template = _pair_template(reranker)
    advice = ("vLLM adds no prompt: start each query with its own.",)
    needs_advice = template is None and any(reranker.prompts.values())
    options += _json_option("--hf-overrides", overrides)
    return Pooling(options, template, advice if needs_advice else ())


def _pair_template(reranker: Any) -> str | None:
    """Returns the template with which vLLM gives a pair the ids that `predict` gives it.

    Returns None if the tokenizer alone does. Otherwise it is the chat template, after statements
    that set what sentence-transformers passes to it.
    """
    tokenizer, prompt = reranker.tokenizer, _default_prompt(reranker)
    expected = _ids_of(reranker, (_QUERY, _DOCUMENT))
    if expected == tokenizer(prompt + _QUERY, _DOCUMENT)["input_ids"]:
        return None
    variables = reranker[0].processing_kwargs.get("chat_template", {})
    statements = [f"{name} = {value!r}" for name, value in variables.items()]
    if prompt:
        statements.append(f"messages = {_as_system_message(prompt)!r} + messages")
    pair = [{"role": "query", "content": _QUERY}, {"role": "document", "content": _DOCUMENT}]
    # vLLM lets the tokenizer add its special tokens to the rendered text, where BOS may be already.
    for more in ([], ['bos_token = ""']) if tokenizer.chat_template else ():
        template = "".join(f"{{% set {each} %}}" for each in (*statements, *more))
        template += tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(pair, chat_template=template, tokenize=False)
        if tokenizer(text)["input_ids"] == expected:
            return template
    raise _refusal("no template makes it tokenise a pair in the same way")


def _kinds_of_modules(loaded: Any) -> list[str]:
    """Returns the class names of a loaded model's modules. A foreign class has its full name."""
    return [
        kind.__name__
        if kind.__module__.startswith("sentence_transformers.")
        else f"{kind.__module__}.{kind.__name__}"
        for kind in map(type, loaded)
    ]


def _default_prompt(loaded: Any) -> str:
    """Returns the prompt that sentence-transformers adds where the caller names none."""
    return loaded.prompts.get(loaded.default_prompt_name) or ""


def _as_system_message(prompt: str) -> list[Json]:
    """Returns the messages that hold a prompt within a chat template: one, or none for ""."""
    return [{"role": "system", "content": prompt}] if prompt else []


def _ids_of(loaded: Any, example: str | tuple[str, str]) -> list[int]:
    """Returns the token ids that sentence-transformers makes of a text or a pair."""
    return loaded.preprocess([example], prompt=_default_prompt(loaded))["input_ids"][0].tolist()


def _json_option(name: str, value: Json) -> tuple[str, ...]:
    """Returns an option with a JSON object as its value, or nothing if the object is empty."""
    return (name, json.dumps(value)) if value else ()


def _refusal(why: str) -> InputError:
    """Returns the error for a model that vLLM would serve wrongly. `why` is said of vLLM."""
    return InputError(
        f"vLLM would answer otherwise than sentence-transformers, as {why}.\nRemove compressed."
    )
