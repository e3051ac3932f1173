"""Chooses a release's config, tokenizer and other files from the checkpoint's and the base's."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CONFIG,
    is_chat_template,
    is_licence,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.errors import InputError, listed
from weightship.model.model import Model, as_list
from weightship.storage.files import File, MemoryFile, refuse_lfs_pointer
from weightship.storage.text import as_plain_utf8, read_json, read_json_object, read_text

TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"


def overlay(base: Mapping[str, File], trained: Mapping[str, File]) -> dict[str, File]:
    """What training saved wins. A tokenizer is taken whole, never mixed from two folders."""
    # A part in a folder of its own, such as a sentence transformer's module, is taken whole too.
    parts = {name.partition("/")[0] for name in trained if "/" in name and not is_licence(name)}
    files = {name: file for name, file in base.items() if name.partition("/")[0] not in parts}
    if any(map(is_vocabulary, trained)):
        files = {name: file for name, file in files.items() if not is_tokenizer_file(name)}
        if isinstance(template := _template_in_config(base), str):
            files.setdefault(
                CHAT_TEMPLATE, MemoryFile(CHAT_TEMPLATE, template.encode(errors="replace"))
            )
    if any(map(is_chat_template, trained)) or _template_in_config(trained):
        files = {name: file for name, file in files.items() if not is_chat_template(name)}
    # An adapter's model card describes an adapter.
    skipped = (ADAPTER_CONFIG, "README.md") if ADAPTER_CONFIG in trained else ()
    return files | {name: _readable(name, f) for name, f in trained.items() if name not in skipped}


def with_one_chat_template(model: Model) -> Model:
    """Readers differ on where they look for the template, so every place must agree."""
    if CHAT_TEMPLATE not in model.files:
        return model
    text = read_text(model.files[CHAT_TEMPLATE])
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        if isinstance(model.json(name).get("chat_template"), str):
            model = model.patched(name, lambda settings: settings.update(chat_template=text))
    return model


def with_chat_template(model: Model, template: File) -> Model:
    text = read_text(template).replace("\r\n", "\n")
    files = {**model.files, CHAT_TEMPLATE: MemoryFile(template.label, text.encode())}
    model = replace(model, files=files)
    return with_one_chat_template(
        model.patched(TOKENIZER_CONFIG, lambda settings: settings.update(chat_template=text))
    )


def check_custom_code(model: Model) -> None:
    """Raises if an `auto_map` names a file that is not there. Imports nothing."""
    missing = []
    for name in (CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json"):
        auto_map = model.json(name).get("auto_map")
        for entry in auto_map.values() if isinstance(auto_map, dict) else ():
            for reference in as_list(entry):
                module = f"{str(reference).rpartition('.')[0]}.py"
                # `other/repo--module.Class` lives in another repository.
                if reference and "--" not in module and module not in model.files:
                    missing.append(f"{module}, named by {model.files[name].label}")
    if missing:
        raise InputError(
            f"The model's custom code is incomplete:{listed(dict.fromkeys(missing))}\n"
            "Copy those files beside it, or set base to a folder that has them."
        )


def _template_in_config(files: Mapping[str, File]) -> object:
    settings = read_json_object(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else {}
    return settings.get("chat_template")


def _readable(name: str, file: File) -> File:
    if not (is_tokenizer_file(name) or is_chat_template(name) or name.endswith("config.json")):
        return file
    refuse_lfs_pointer(file)
    if name.endswith("config.json"):
        read_json(file)
    return as_plain_utf8(file) if name.endswith((".json", ".jinja")) else file
