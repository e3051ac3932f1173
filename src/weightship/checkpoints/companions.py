"""Which files beside the weights belong in a release."""

import re
from collections.abc import Iterator

from weightship.formats.weights import Weights
from weightship.release.names import RECORDS
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.text import read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TRAINING_CONFIG = "training_config.json"

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|hct|h5|msgpack|ot|onnx|onnx_data|gguf|tflite"
    r"|mlmodel|nemo|pkl|index\.json)"
)
_TRAINING_STATE = re.compile(
    r"\..*|trainer_state\.json|(all|train|eval|test|predict)_results\.json|trainer_log\.jsonl"
    r"|events\.out\.tfevents.*|latest|zero_to_fp32\.py|.*\.(log|tmp|lock|pyc)"
)
_OTHER_FOLDERS = re.compile(
    r"\..*|(checkpoint|global_step|tmp)[-_\d].*|runs|wandb|mlruns|.*logs|tensorboard|__pycache__"
)
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.(json|txt)|.*\.(model|spm|tiktoken)|tekken\.json")
_TOKENIZER_SETTINGS = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|normalizer)\.json|merges\.txt|bpe\.codes"
)
_CHAT_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_MODEL_SETTINGS = re.compile(
    r"((adapter|training|generation|(video_)?preprocessor|processor)_)?config\.json"
    r"|(?i:licen[cs]e|notice|use_policy).*"
)


def is_vocabulary(name: str) -> bool:
    return _VOCABULARY.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return is_vocabulary(name) or _TOKENIZER_SETTINGS.fullmatch(name) is not None


def is_chat_template(name: str) -> bool:
    return _CHAT_TEMPLATE.fullmatch(name) is not None


def open_companions(location: Location, weights: Weights | None) -> dict[str, File]:
    """Opens all but weights and training state, by path within the folder.

    Beside a single file, which may lie among anything, only files that a model is known to
    use are taken.
    """
    folder = location.folder
    if location.file is not None:
        found = {
            name: Location(folder, name)
            for name in folder.files
            if is_tokenizer_file(name) or is_chat_template(name) or _MODEL_SETTINGS.fullmatch(name)
        }
    else:
        skipped = {*RECORDS, "manifest.json"} if weights and weights.format == "hct" else RECORDS
        found = {
            name: Location(folder, name)
            for name in folder.files
            if not (_WEIGHTS.fullmatch(name) or _TRAINING_STATE.fullmatch(name) or name in skipped)
        }
        found |= dict(_in_subfolders(folder))
    return {name: found[name].open() for name in sorted(found)}


def _in_subfolders(folder: Folder) -> Iterator[tuple[str, Location]]:
    modules = _sentence_transformer_modules(folder)
    for name in folder.folders:
        if _OTHER_FOLDERS.fullmatch(name):
            continue
        inside = folder.subfolder(name).walk()
        # A subfolder with weights in it is another export of the model, stale by now.
        if name in modules or not any(map(_WEIGHTS.fullmatch, inside)):
            for path, location in inside.items():
                if not any(map(_TRAINING_STATE.fullmatch, path.split("/"))):
                    yield f"{name}/{path}", location


def _sentence_transformer_modules(folder: Folder) -> list[object]:
    modules = read_json(folder.open("modules.json")) if "modules.json" in folder.files else []
    if not isinstance(modules, list):
        return []
    return [module.get("path") for module in modules if isinstance(module, dict)]
