"""The Modelfile from which `ollama create` makes a model."""

from typing import Any

from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.inference.chat import stop_ids
from weightship.model.model import Model
from weightship.targets.gguf.go_template import form_of, go_template
from weightship.targets.gguf.metadata import adds_bos, has_chat, sampling_of

MODELFILE = "Modelfile"

Parameter = tuple[str, str | int | float]


def modelfile(model: Model, tokenizer: Any, file_name: str) -> str:
    """Raises NoEqualTemplate. Without a TEMPLATE, Ollama would pick one that is only similar."""
    template = "{{ .Prompt }}"
    if has_chat(tokenizer):
        template = go_template(form_of(tokenizer), added_by_the_runtime(tokenizer))
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {key} {_value(value)}" for key, value in parameters(model, tokenizer)]
    return "\n".join([*lines, ""])


def added_by_the_runtime(tokenizer: Any) -> str:
    return tokenizer.bos_token if adds_bos(tokenizer) else ""


def parameters(model: Model, tokenizer: Any) -> list[Parameter]:
    generation = model.json(GENERATION_CONFIG)
    strings = generation.get("stop_strings") or []
    stops = [tokenizer.decode([index]) for index in stop_ids(model, tokenizer)]
    stops += [strings] if isinstance(strings, str) else strings
    found: list[Parameter] = [("stop", text) for text in dict.fromkeys(stops) if text]
    found += sampling_of(model).items()
    if generation.get("max_new_tokens"):
        found.append(("num_predict", int(generation["max_new_tokens"])))
    return found


def _value(value: str | int | float) -> str:
    """A Modelfile has no escapes."""
    if not isinstance(value, str):
        return str(value)
    return f'"""{value}"""' if '"' in value else f'"{value}"'
