"""What an embedder and a reranker share as GGUF: how they are read, and how long a text may be.

sentence-transformers itself reads the model's files, around a model with no weights, so every form
of its configs is understood as its users' call understands it.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from weightship.changes import Change, remark
from weightship.checks.task_answers import running_users_call
from weightship.errors import InputError
from weightship.inference.clients import Runnable, runnable_around
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check
from weightship.targets.gguf.context import context_cap
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.metadata import general_name
from weightship.targets.target import Reference

# Runnable.load_embedder or Runnable.load_reranker.
Loader = Callable[[Runnable], Any]

POOLING_TYPE = "{arch}.pooling_type"
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
# Both servers take the memory for a whole context at the start, which is gigabytes beyond this.
_LONGEST_CONTEXT = 8192


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How llama.cpp is to hold and serve one embedder or reranker.

    Attributes:
        metadata: The GGUF entries that replace the converter's.
        converter_settings: The attributes to set on the converter's object.
        options: llama-server's options.
        length: The most tokens that a text, or a pair, may have with those options.
        notes: What users must know, in sentences.
        no_modelfile: Why Ollama cannot serve the model, as a clause, or None if it can.
        ollama_sizes: The Modelfile's parameters.
    """

    metadata: Mapping[str, Any]
    converter_settings: Mapping[str, Any] = field(default_factory=dict)
    options: tuple[str, ...]
    length: int
    notes: tuple[str, ...]
    no_modelfile: str | None
    ollama_sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SentenceKind:
    """The `Kind` for models that sentence-transformers loads, which takes all from a `Serving`.

    Attributes:
        read: Derives the `Serving` from a model and what `load` made of it, or raises InputError.
        prove: Checks the files against the saved model, or raises CheckFailed.
    """

    TASKS: tuple[str, ...]
    load: Loader
    read: Callable[[Model, Any], Serving]
    prove: Callable[[GgufFiles, Reference, Serving], Sequence[Check]]

    def serving_of(self, model: Model) -> Serving:
        """Returns how llama.cpp is to serve the model, or raises InputError if it cannot.

        The result is cached, since a large tokenizer takes seconds to load and each step asks.
        """
        files = [(name, file.fingerprint) for name, file in model.files.items()]
        slot = _cache_slot((self, model.class_name, model.trust_remote_code, *files))
        if not slot:
            with torch_lock():
                loaded = load_without_weights(model, self.load)
                _require_followed_body(model, loaded)
                slot.append(self.read(model, loaded))
        return slot[0]

    def describe(
        self, model: Model, settings: Gguf, ollama_fault: str | None = None
    ) -> tuple[Change, ...]:
        """Returns how to send texts to the servers, or raises InputError if they cannot answer."""
        if settings.max_kl:
            raise InputError(
                "gguf.max_kl limits a model that generates text.\n"
                "For an embedder or a reranker, set gguf.max_error."
            )
        return tuple(map(remark, self.serving_of(model).notes))

    def metadata(self, model: Model, tokenizer: Any, name: str) -> Mapping[str, Any]:
        """Returns the GGUF entries that make llama.cpp frame and pool a text as the model does."""
        entries = self.serving_of(model).metadata
        return {"general.name": general_name(model, tokenizer, name), **entries}

    def converter_settings(self, model: Model) -> Mapping[str, Any]:
        """Returns the settings that make the converter write Dense modules or a decoder's head."""
        return self.serving_of(model).converter_settings

    def check_dry_run(self, llama_cpp: LlamaCpp, path: Path, model: Model, tokenizer: Any) -> None:
        """Checks nothing, since `describe` refuses the tokenizers that llama.cpp gets wrong."""

    def modelfile(self, model: Model, tokenizer: Any, gguf_name: str) -> str | None:
        """Returns a Modelfile that gives Ollama the model's length, or None if it cannot serve."""
        serving = self.serving_of(model)
        if serving.no_modelfile:
            return None
        lines = (f"PARAMETER {key} {value}\n" for key, value in serving.ollama_sizes.items())
        return "".join([f"FROM ./{gguf_name}\n", *lines])

    def try_modelfile(self, files: GgufFiles, modelfile: str, tokenizer: Any) -> Sequence[Check]:
        """Returns no checks, since `check` runs the real file in Ollama."""
        return ()

    def server_options(self, model: Model, tokenizer: Any) -> tuple[str, ...]:
        """Returns the options that make llama-server do the task, up to the model's length."""
        return self.serving_of(model).options

    def check(self, files: GgufFiles, reference: Reference) -> Sequence[Check]:
        """Checks that the servers answer raw texts as the saved model does."""
        return self.prove(files, reference, self.serving_of(reference.model))


@torch_lock()
def load_without_weights(model: Model, load: Loader) -> Any:
    """Loads the model's files with sentence-transformers, around a model on the meta device."""
    from weightship.model.architecture import architecture_of

    skeleton = copy.deepcopy(architecture_of(model).skeleton)  # The library edits its config.
    with running_users_call(), runnable_around(model, lambda: skeleton) as runnable:
        return load(runnable)


def refuse(cause: str, step: str | None = None) -> NoReturn:
    """Raises InputError for a model that llama.cpp would serve wrongly, with a step that helps."""
    hint = f"{step}, or remove gguf" if step else "Remove gguf"
    raise InputError(f"gguf cannot serve this model: {cause}.\n{hint} from the recipe.")


@torch_lock()
def token_ids(loaded: Any, given: Any, prompt: str | None = None) -> list[int]:
    """Returns the ids that sentence-transformers makes of a text or a pair, without cutting."""
    uncut = {"text": {"truncation": False, "verbose": False}}
    with running_users_call():
        features = loaded.preprocess([given], prompt=prompt, processing_kwargs=uncut)
    return features["input_ids"][0].tolist()


def default_prompt(loaded: Any) -> str | None:
    """Returns the prompt that sentence-transformers uses if its caller names none."""
    return loaded.prompts.get(loaded.default_prompt_name)


def fill_template(template: str, query: str, document: str) -> str:
    """Returns the text that llama-server makes of a reranker's template and a pair."""
    return template.replace("{query}", query).replace("{document}", document)


def module_names(loaded: Any) -> list[str]:
    """Returns the names of a model's modules. One that is not the library's own has a full name."""
    kinds = map(type, loaded)
    return [
        kind.__name__
        if kind.__module__.startswith("sentence_transformers.")
        else f"{kind.__module__}.{kind.__name__}"
        for kind in kinds
    ]


def is_causal(loaded: Any) -> bool:
    """Tells whether each token attends only to those before it, as in a decoder."""
    body = loaded[0].model
    has_mask = any(getattr(module, "is_causal", False) for module in body.modules())
    return has_mask and getattr(body.config, "is_causal", True)


def body_entries(loaded: Any) -> dict[str, Any]:
    """Returns the GGUF entries for those settings of the model's body that the converter misses."""
    entries: dict[str, Any] = {"{arch}.attention.causal": is_causal(loaded)}
    if (config := loaded[0].config).model_type == "modernbert":
        # The converter reads a key that transformers 5 no longer saves.
        entries["{arch}.attention.layer_norm_epsilon"] = float(config.norm_eps)
    return entries


def longest_exact(model: Model, loaded: Any) -> int:
    """Returns the most tokens for which llama.cpp computes what sentence-transformers does."""
    limits = [loaded.max_seq_length, context_cap(model)]
    for name, table in loaded[0].model.named_modules():
        if name.endswith("position_embeddings") and hasattr(table, "padding_idx"):
            # RoBERTa counts positions from after its padding.
            skipped = 0 if table.padding_idx is None else table.padding_idx + 1
            limits.append(table.num_embeddings - skipped)
    return min(limit for limit in limits if limit)


def size_options(loaded: Any, longest: int, *, is_split: bool) -> tuple[int, tuple[str, ...]]:
    """Returns the most tokens that llama-server will take, and the options that make it so.

    Args:
        longest: The most tokens that the model takes.
        is_split: Whether the server computes a text in several batches. It then wants room for one
            more token. Otherwise a text must fit one batch, of 512 tokens by default.
    """
    context = min(longest + is_split, _LONGEST_CONTEXT)
    options = f"--ctx-size {context}"
    if not is_split:
        options += f" --batch-size {context} --ubatch-size {context}"
    # A decoder's slots would share one context, and fail if long texts came at once. An encoder
    # gets the server's default.
    options += " --parallel 1" if is_causal(loaded) else " --parallel 4 --kv-unified"
    return context - is_split, tuple(options.split())


def _require_followed_body(model: Model, loaded: Any) -> None:
    """Raises InputError if llama.cpp would fold a text's case, or run the body, otherwise."""
    if module_names(loaded)[0] != "Transformer":
        refuse(f"llama.cpp has no module like its first, {module_names(loaded)[0]}")
    backend = getattr(loaded.tokenizer, "backend_tokenizer", None)
    folded = backend.normalizer.normalize_str("É") if backend and backend.normalizer else "É"
    if is_word_piece(loaded.tokenizer):
        if folded != "e":
            refuse(
                "its WordPiece tokenizer keeps capitals or accents, and llama.cpp always drops both"
            )
    elif folded.islower():
        refuse("it lowers a text's case (do_lower_case), which llama.cpp does only for WordPiece")
    config = loaded[0].config
    if config.model_type == "modernbert" and not config.hidden_activation.startswith("gelu"):
        refuse(f"its activation is {config.hidden_activation}, and llama.cpp's ModernBERT has GELU")
    if model.json().get("architectures") == ["Gemma3TextModel"] and is_causal(loaded):
        refuse("its attention is causal, and llama.cpp's Gemma embedder attends both ways")


def is_word_piece(tokenizer: Any) -> bool:
    """Tells whether a tokenizer is BERT's kind, for which each runtime has fixed rules."""
    from tokenizers.models import WordPiece

    return isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", 0), WordPiece)


@functools.lru_cache(maxsize=4)
def _cache_slot(key: tuple[object, ...]) -> list[Serving]:
    """Returns the list that caches a model's `Serving` for a key; it is empty until one is read."""
    return []
