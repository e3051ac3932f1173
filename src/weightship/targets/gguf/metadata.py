"""Derives the GGUF metadata that makes llama.cpp tokenize, sample and stop as transformers does."""

import re
from typing import Any

from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.inference.chat import conversation, encode, render, stop_ids
from weightship.model.model import Model
from weightship.targets.gguf.jinja_template import template_entries, templates_of
from weightship.targets.gguf.stripping_markers import is_stripped_by_name, stripping_markers

Value = bool | int | float | str | list[int]

# Every key whose token ends generation. The last three are otherwise for code completion.
STOP_KEYS = tuple(
    f"tokenizer.ggml.{role}_token_id"
    for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
)
ALL_STOPS = "tokenizer.ggml.eos_token_ids"  # Ollama's own engine reads this list.
ADDS_BOS = "tokenizer.ggml.add_bos_token"
CONTEXT_LENGTH = "{arch}.context_length"
_SAMPLING_KEYS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


def gguf_metadata(model: Model, tokenizer: Any, name: str) -> dict[str, Value]:
    """Returns GGUF metadata that makes llama.cpp tokenize, sample and stop as transformers does.

    These entries replace those that llama.cpp's converter writes. `name` is the release's name.
    """
    metadata: dict[str, Value] = {
        "general.name": general_name(model, tokenizer, name),
        ADDS_BOS: should_add_bos(tokenizer),
        "tokenizer.ggml.add_eos_token": False,  # A prompt is there to be continued.
    }
    if has_space_only_at_start(tokenizer):
        metadata["tokenizer.ggml.add_space_prefix"] = not has_chat_template(tokenizer)
    if stops := stop_ids(model, tokenizer):
        metadata[ALL_STOPS] = stops
    for key, value in sampling_defaults(model).items():
        metadata[f"general.sampling.{_SAMPLING_KEYS.get(key, key)}"] = value
    templates = template_entries(tokenizer)
    if markers := stripping_markers(model, tokenizer):
        unwrapped = templates or templates_of(tokenizer)
        templates = {key: markers.wrap(template) for key, template in unwrapped.items()}
    return metadata | templates


def sampling_defaults(model: Model) -> dict[str, int | float]:
    """Returns the sampling settings of generation_config.json, under Ollama's names.

    A setting that the file lacks gets transformers' default, so that the runtime's own does not
    apply. Without `do_sample`, the result is only a temperature of zero and the repeat penalty.
    """
    given = {k: v for k, v in model.json(GENERATION_CONFIG).items() if v is not None}
    penalty = {"repeat_penalty": float(given.get("repetition_penalty", 1))}
    if not given.get("do_sample"):
        return {"temperature": 0.0, **penalty}
    return {
        "temperature": float(given.get("temperature", 1)),
        "top_k": int(given.get("top_k", 50)),
        "top_p": float(given.get("top_p", 1)),
        "min_p": float(given.get("min_p", 0)),
        **penalty,
    }


def has_chat_template(tokenizer: Any) -> bool:
    """Tells whether the tokenizer has a chat template."""
    return bool(tokenizer.chat_template)


def should_add_bos(tokenizer: Any) -> bool:
    """Tells whether llama.cpp should put the BOS token before every prompt.

    llama.cpp adds it to a chat's prompt too, where transformers leaves that to the template. So
    both the tokenizer and its chat template, if it has one that renders, must start with BOS.
    """
    is_added = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return is_added and chats_start_with_bos(tokenizer) is not False


def chats_start_with_bos(tokenizer: Any) -> bool | None:
    """Tells whether the chat template starts with the BOS token, or returns None without one."""
    prompt = render(tokenizer, conversation(["user"], ["a"]))
    if prompt is None:
        return None
    return bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)


def has_space_only_at_start(tokenizer: Any) -> bool:
    """Tells whether the tokenizer puts a space before a text, but not after a special token.

    The sign is that "a" gets other ids after the EOS token than alone. Mistral's tokenizer does
    this. llama.cpp can only add the space in both places or in neither, so the caller has to choose
    between matching chat prompts and matching plain text.
    """
    special = tokenizer.eos_token
    return bool(special) and encode(tokenizer, f"{special}a")[1:] != encode(tokenizer, "a")


def general_name(model: Model, tokenizer: Any, name: str) -> str:
    """Returns the GGUF `general.name` for the release called `name`.

    If that entry contains "phi3" or "phi-3", llama.cpp strips the white space after special tokens.
    So those spellings in `name` become "phi 3", and " (phi3)" is appended only for a Phi-3 model
    whose added tokens do have `rstrip`.
    """
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    return f"{name} (phi3)" if is_stripped_by_name(model, tokenizer) else name
