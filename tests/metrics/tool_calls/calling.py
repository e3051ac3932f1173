"""Tools, calls, and the published chat templates that TRL keeps."""

import importlib.util
from pathlib import Path

import tiny

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def with_template(name):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    return tokenizer


def tool(name, required=(), **types):
    properties = {key: {"type": kind, "description": "Any."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def calling(*calls, **further):
    wrapped = [
        {"id": f"abcdefgh{number}", "type": "function", "function": each}
        for number, each in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": wrapped, **further}
