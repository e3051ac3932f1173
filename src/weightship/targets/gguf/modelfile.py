"""Writes the Modelfile from which `ollama create` makes a model, and says what Ollama can do.

Before 0.30, Ollama renders every chat with the Modelfile's TEMPLATE. Later versions run the GGUF
file's Jinja in llama-server instead, if they find more features in it: tools or thinking.
"""

from typing import Any

from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.inference.chat import stop_ids
from weightship.model.model import Model
from weightship.targets.gguf.go_template import NoEqualTemplate, go_template
from weightship.targets.gguf.jinja_template import takes_tools, thinking_default
from weightship.targets.gguf.metadata import has_chat_template, sampling_defaults, should_add_bos
from weightship.targets.gguf.stripping_markers import plain_prompt, stripping_markers

MODELFILE = "Modelfile"

Parameter = tuple[str, str | int | float]

# Starts of `model_type`. Ollama renders these models' chats in code that no Modelfile switches off.
_BUILT_IN_RENDERERS = ("gemma4", "laguna", "nemotron_h")
# Its own engine wants their vision tower in the same file, and its llama.cpp aborts on them.
_CRASHING = ("qwen3_vl", "qwen3_vl_moe")
# Left to the Jinja, Ollama would think in every request that does not say otherwise. A Modelfile
# that names a parser keeps its TEMPLATE in every version, and this parser changes nothing.
_KEEP_TEMPLATE = "PARSER passthrough"


def render_modelfile(
    model: Model, tokenizer: Any, file_name: str, context: int | None = None
) -> str:
    """Returns the text of an Ollama Modelfile for the GGUF file `file_name`, which lies beside it.

    `context` is the cap on the context's length, if there is one. Raises NoEqualTemplate if Ollama
    cannot render the trained prompt. The TEMPLATE is never left out, because Ollama would then pick
    one that is only similar, whatever version the Modelfile REQUIRES.
    """
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{_template(model, tokenizer)}"""']
    if thinks_only_on_request(tokenizer):
        lines.append(_KEEP_TEMPLATE)
    lines += [
        f"PARAMETER {key} {_format_value(value)}"
        for key, value in modelfile_parameters(model, tokenizer, context)
    ]
    return "\n".join([*lines, ""])


def why_no_modelfile(model: Model, tokenizer: Any) -> str | None:
    """Returns why Ollama cannot render the model's trained prompt, or None if it can."""
    try:
        _template(model, tokenizer)
    except NoEqualTemplate as reason:
        return str(reason)
    return None


def thinks_only_on_request(tokenizer: Any) -> bool:
    """Tells whether the chat template has a thinking switch that is not on by default."""
    return thinking_default(tokenizer) in ("off", "neither")


def describe_ollama(model: Model, tokenizer: Any, fault: str | None = None) -> str | None:
    """Returns sentences on what Ollama needs for the model's features, or None for plain chat.

    `fault` says how Ollama has failed on the model's file, if it has.
    """
    if reason := fault or why_no_modelfile(model, tokenizer):
        return f"`gguf/` has no Modelfile, since {reason}. Serve it with llama-server."
    has_tools = takes_tools(tokenizer)
    if thinks_only_on_request(tokenizer):
        refused = "`think: true` and tools" if has_tools else "`think: true`"
        return (
            f"Every version of Ollama refuses {refused} for this model, since it would otherwise "
            "think by default, which the chat template does not. llama-server has no such limit."
        )
    has_switch = thinking_default(tokenizer) == "on"
    sentences = ["In Ollama, `think` works in version 0.24 and later."] * has_switch
    if has_tools and _prefers_jinja(model, tokenizer, has_switch):
        sentences.append(
            "Tools need llama-server or Ollama 0.30 or later, which runs the GGUF file's own chat "
            "template. Earlier versions refuse them."
        )
    elif has_tools:
        sentences.append("Tools need llama-server. Ollama refuses them for this chat template.")
    return " ".join(sentences) or None


def runtime_prefix(tokenizer: Any) -> str:
    """Returns the text that llama.cpp puts before every prompt: the BOS token, or nothing."""
    return tokenizer.bos_token if should_add_bos(tokenizer) else ""


def modelfile_parameters(model: Model, tokenizer: Any, context: int | None) -> list[Parameter]:
    """Returns the PARAMETER lines of the model's Ollama Modelfile, as (name, value) pairs.

    They are a `stop` for each stop token and stop string, the sampling settings, `num_predict` if
    generation_config.json sets `max_new_tokens`, and `num_ctx` if `context` caps the length.
    """
    generation = model.json(GENERATION_CONFIG)
    strings = generation.get("stop_strings") or []
    stops = [tokenizer.decode([index]) for index in stop_ids(model, tokenizer)]
    stops += [strings] if isinstance(strings, str) else strings
    found: list[Parameter] = [("stop", text) for text in dict.fromkeys(stops) if text]
    found += sampling_defaults(model).items()
    if generation.get("max_new_tokens"):
        found.append(("num_predict", int(generation["max_new_tokens"])))
    if context:
        found.append(("num_ctx", context))
    return found


def _template(model: Model, tokenizer: Any) -> str:
    """Returns the Modelfile's TEMPLATE, or raises NoEqualTemplate."""
    if (family := str(model.json().get("model_type"))).startswith(_BUILT_IN_RENDERERS):
        raise NoEqualTemplate(
            f"Ollama gives every {family} model a prompt of its own, whatever the template"
        )
    if family in _CRASHING:
        raise NoEqualTemplate(f"Ollama 0.24 crashes on a {family} model from llama.cpp's converter")
    if not has_chat_template(tokenizer):
        return "{{ .Prompt }}"
    markers = stripping_markers(model, tokenizer)
    if markers and markers.would_strip(plain_prompt(tokenizer)):
        raise NoEqualTemplate("Ollama keeps blanks of the template that the tokenizer swallows")
    return go_template(tokenizer, runtime_prefix(tokenizer))


def _prefers_jinja(model: Model, tokenizer: Any, has_switch: bool) -> bool:
    """Tells whether Ollama 0.30 finds tools in the default Jinja, and more than the TEMPLATE has.

    Ollama looks for these words in the template's source. For gpt-oss it has a parser of its own,
    and so keeps the TEMPLATE.
    """
    if model.json().get("model_type") == "gpt_oss":
        return False
    source = tokenizer.get_chat_template()
    has_tags = "<think>" in source and "</think>" in source
    return ("tools" in source or "tool_call" in source) and (has_tags or not has_switch)


def _format_value(value: str | int | float) -> str:
    """Formats the value of a PARAMETER line in an Ollama Modelfile.

    A Modelfile has no escapes, so text that holds a quote goes in triple quotes.
    """
    if not isinstance(value, str):
        return str(value)
    return f'"""{value}"""' if '"' in value else f'"{value}"'
