"""The `Kind` for an embedder, which llama-server serves at /v1/embeddings and Ollama at /api/embed.

llama.cpp has the body, three ways to pool, and for Gemma two plain Dense layers. It puts nothing
around a text but one token at each end. A model that needs more is refused.
"""

import json
from collections.abc import Sequence
from typing import Any

from weightship.inference.clients import Runnable
from weightship.model.model import Model
from weightship.model_tasks.examples import TEXTS
from weightship.model_tasks.feature_extraction import prompts_of
from weightship.release.manifest import Check
from weightship.targets.gguf.kind import GgufFiles
from weightship.targets.gguf.metadata import CONTEXT_LENGTH
from weightship.targets.gguf.sentence_models import (
    POOLING_TYPE,
    SentenceKind,
    Serving,
    body_entries,
    default_prompt,
    is_causal,
    is_word_piece,
    longest_exact,
    module_names,
    refuse,
    size_options,
    token_ids,
)
from weightship.targets.target import Reference

# llama.cpp's numbers, by sentence-transformers' names.
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
# The folders of the Dense modules that the converter reads, with the names that it gives them.
_DENSE_NAMES = {"2_Dense": "dense_2", "3_Dense": "dense_3"}
# The model types that Ollama 0.24 is tested to embed with. It crashes on Qwen2, for one.
_OLLAMA_ENCODERS = ("bert", "roberta", "xlm-roberta", "gemma3_text")
_OLLAMA_DECODERS = ("llama", "qwen3")


def _prove(files: GgufFiles, reference: Reference, serving: Serving) -> Sequence[Check]:
    """Checks an embedder's files, through a module that is too heavy to import with the target."""
    from weightship.targets.gguf.sentence_checks import check_embedder

    return check_embedder(files, reference, serving)


def _read(model: Model, embedder: Any) -> Serving:
    """Derives the `Serving` from a `SentenceTransformer`, or raises InputError."""
    names = module_names(embedder)
    is_normalised = names[-1] == "Normalize"
    dense = list(embedder)[2 : len(names) - is_normalised]
    if names != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * is_normalised]:
        refuse(f"its modules are {', '.join(names)}, and llama.cpp can only pool and normalise")
    if embedder.truncate_dim:
        refuse(
            f"it cuts each vector to {embedder.truncate_dim} numbers, and llama.cpp sends all",
            "Remove truncate_dim from config_sentence_transformers.json and cut in the client",
        )
    _require_plain_prompts(embedder)
    pooling = _pooling_mode(embedder[1])
    folders = _dense_folders(model, embedder, dense)
    is_split = is_causal(embedder) and pooling == "lasttoken"
    longest = longest_exact(model, embedder)
    length, sizes = size_options(embedder, longest, is_split=is_split)
    entries = body_entries(embedder) | _framing_entries(embedder)
    entries[POOLING_TYPE] = _POOLING_TYPES[pooling]
    if is_split:  # The server rounds its context up, as far as this.
        entries[CONTEXT_LENGTH] = longest + 1
    for folder, layer in zip(folders, dense, strict=True):
        entries[f"{{arch}}.{_DENSE_NAMES[folder]}_feat_in"] = layer.in_features
        entries[f"{{arch}}.{_DENSE_NAMES[folder]}_feat_out"] = layer.out_features
    no_modelfile = _ollama_obstacle(embedder, is_normalised=is_normalised, is_split=is_split)
    return Serving(
        metadata=entries,
        # The converter would take a Qwen3 for a reranker if its name said so.
        converter_settings={"module_paths": folders, "is_rerank": False},
        options=("--embeddings", *sizes, *(() if is_normalised else ("--embd-normalize", "-1"))),
        length=length,
        notes=_notes(model, embedder, length, no_modelfile),
        no_modelfile=no_modelfile,
        # Ollama would pool each batch of a text apart.
        ollama_sizes={"num_ctx": length} | ({} if is_split else {"num_batch": length}),
    )


def _require_plain_prompts(embedder: Any) -> None:
    """Raises InputError unless a client gets each vector by sending its prompt before the text."""
    if prompt := default_prompt(embedder):
        refuse(
            f"it puts {prompt!r} before every text by default, and llama.cpp puts nothing there",
            "Set default_prompt_name to null in config_sentence_transformers.json and let clients "
            "send that prefix",
        )
    if not embedder[1].include_prompt and embedder[1].pooling_mode != "lasttoken":
        refuse("its pooling leaves out the prompt (include_prompt), and llama.cpp's cannot")


def _pooling_mode(pooling: Any) -> str:
    """Returns the mode of a Pooling module, or raises InputError if llama.cpp lacks it."""
    if pooling.pooling_mode not in _POOLING_TYPES:
        refuse(f"it pools by {pooling.pooling_mode}, and llama.cpp only by mean, cls or lasttoken")
    return pooling.pooling_mode


def _dense_folders(model: Model, embedder: Any, layers: Sequence[Any]) -> list[str]:
    """Returns the folders of the Dense modules, or raises InputError if llama.cpp cannot run them.

    It runs those of EmbeddingGemma: one or two matrices, which end at the body's own width.
    """
    from torch import nn

    if not layers:
        return []
    if model.json().get("architectures") != ["Gemma3TextModel"]:
        refuse("it has a Dense module, which llama.cpp runs only in a Gemma embedder")
    is_plain = all(
        isinstance(layer.activation_function, nn.Identity)
        and not (layer.bias or layer.use_residual)
        for layer in layers
    )
    width = embedder[0].config.hidden_size
    if not is_plain or len(layers) > len(_DENSE_NAMES) or layers[-1].out_features != width:
        refuse(
            "llama.cpp runs at most two Dense modules, with no bias, activation or residual, and "
            f"the last must give {width} numbers"
        )
    listed = json.loads(model.files["modules.json"].read())[2:]
    folders = list(_DENSE_NAMES)[: len(layers)]
    for folder, entry in zip(folders, listed, strict=False):
        if entry["path"] != folder or f"{folder}/model.safetensors" not in model.files:
            refuse(
                f"the converter reads {entry['path']} only as {folder}/model.safetensors",
                "Save the model again with sentence-transformers",
            )
    return folders


def _framing_entries(embedder: Any) -> dict[str, Any]:
    """Returns the GGUF entries by which llama.cpp puts the embedder's tokens around a text.

    The last need not be the tokenizer's EOS: Qwen3's is its padding. Raises InputError if there is
    more than one token at either end, as a chat template would put.
    """
    plain = embedder.tokenizer.encode(TEXTS[0], add_special_tokens=False)
    ids = token_ids(embedder, TEXTS[0])
    first, last = ids[:1] * (ids[0] != plain[0]), ids[-1:] * (ids[-1] != plain[-1])
    if ids != [*first, *plain, *last]:
        framed = embedder.tokenizer.decode(ids)
        refuse(f"it embeds {TEXTS[0]!r} as {framed!r}, and llama.cpp adds one token at each end")
    entries: dict[str, Any] = {"add_bos_token": bool(first), "add_eos_token": bool(last)}
    entries |= {"bos_token_id": first[0]} if first else {}
    # WordPiece ends with the separator, whose key has this spelling.
    entries |= {"eos_token_id": last[0], "seperator_token_id": last[0]} if last else {}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def _ollama_obstacle(embedder: Any, *, is_normalised: bool, is_split: bool) -> str | None:
    """Returns why Ollama cannot serve an embedder, as a clause, or None if it can.

    `is_split` tells whether the model is causal and pools its last token.
    """
    if not is_normalised:
        return "Ollama normalises every vector, and this model does not"
    if is_word_piece(embedder.tokenizer):
        return "Ollama before 0.30 gives wrong vectors for WordPiece text with an accent or a `$`"
    model_type = embedder[0].config.model_type
    if model_type not in (*_OLLAMA_ENCODERS, *_OLLAMA_DECODERS):
        return f"Ollama is not known to embed with {model_type}"
    if model_type in _OLLAMA_DECODERS and not is_split:
        return "Ollama does not compute again the start that a text shares with the one before"
    return None


def _notes(model: Model, embedder: Any, length: int, no_modelfile: str | None) -> tuple[str, ...]:
    """Returns sentences on where the servers need other input than sentence-transformers."""
    cut = "" if no_modelfile else ", and Ollama cuts it"
    notes = [
        f"As GGUF, a text may have {length} tokens. llama-server refuses a longer one{cut}.",
    ]
    if prompts := prompts_of(model):
        shown = (f"`{json.dumps(text, ensure_ascii=False)}` ({n})" for n, text in prompts.items())
        notes.append(f"A GGUF server adds no prompt. Send it before the text: {', '.join(shown)}.")
    if no_modelfile:
        notes.append(f"No Modelfile is written, since {no_modelfile}.")
    return tuple(notes)


KIND = SentenceKind(
    TASKS=("feature-extraction",), load=Runnable.load_embedder, read=_read, prove=_prove
)
