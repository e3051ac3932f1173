"""The allow-list of auxiliary files: those beside the weights that a loader reads, and licences.

A release copies no other file unless the recipe's `files.include` names it, because a training
folder may also hold secrets and training data. `open_auxiliary_files` applies the list.
"""

import posixpath
import re
from collections.abc import Iterator

from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.text import read_json, read_text

CARD = "README.md"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
TRAINING_CONFIG = "training_config.json"

_VOCABULARY = re.compile(
    r"tokenizer\.json|vocab\.(json|txt)|[^/]*\.(model|spm|tiktoken)|tekken\.json"
)
_TOKENIZER_SETTINGS = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|normalizer|emoji|byte_maps"
    r"|(entity|target)_vocab|vocab-(src|tgt)|word_(shape|pronunciation))\.json"
    r"|(merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|tokenizer\.model\.v\w+"
)
_CHAT_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja")
_MODEL_SETTINGS = re.compile(
    r"((generation|(video_)?preprocessor|processor|audio_tokenizer)_)?config\.json"
    r"|modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json"
)
_MODEL_DATA = re.compile(
    # Qwen Omni's voices, MMS's languages, WeatherNext's mask, and ERNIE's font.
    r"spk_dict\.pt|adapter\.[\w-]+\.(safetensors|bin)|attention_mask\.safetensors|[\w-]+\.ttf"
    # Bark's voices.
    r"|speaker_embeddings_path\.json|speaker_embeddings/(\w+/)?\w+_prompt\.npy"
    # wav2vec2's decoder, as pyctcdecode saves it.
    r"|alphabet\.json|language_model/(attrs\.json|unigrams\.txt|[^/]*\.(arpa|bin|binary))"
    r"|custom_generate/(generate\.py|requirements\.txt)"
)
_LOADER_FOLDERS = re.compile(
    r"additional_chat_templates|speaker_embeddings|language_model|custom_generate"
)
# A processor saves each tokenizer but its first into a folder of its own.
_FURTHER_TOKENIZER = re.compile(r"\w+_tokenizer")
_MODULE_WEIGHTS = re.compile(r"model\.safetensors|pytorch_model\.bin|(router|asym)_config\.json")
_LICENCE = re.compile(
    r"(?i:licen[cs]es?|notices?|use_policy|copying|copyright|(model|third[-_]party)[-_](licen[cs]e|notice)s?"
    r"|licen[cs]e[-_.](model|code|weights|mit|apache|bsd|gpl|cc)[-_.\d]*)"
    # Only in capitals: `drivers_license.pdf` is not one.
    r"|([\w.-]+[-_ ]){1,5}LICEN[CS]E([-_ ]AGREEMENT)?"
)
# Other `.model` files are taken only where custom code names them.
_SENTENCEPIECE = re.compile(r"(?i).*(token|piece|spm|bpe|vocab).*\.model")
_IMPORT = re.compile(r"^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_QUOTED_NAME = re.compile(r"""["']([\w-]+(?:\.\w+)+)["']""")
# The suffixes of data files that custom code may open. `.json`, `.txt` and `.env` are left out,
# since code names its secrets and its training data in the same way.
_DATA_OF_CODE = (".pt", ".pth", ".bin", ".npy", ".npz", ".pkl", ".mvn", ".model")


def is_vocabulary(name: str) -> bool:
    """Tells whether a file's name is that of a tokenizer's vocabulary, such as tokenizer.json.

    Any name that ends in `.model`, `.spm` or `.tiktoken` counts.
    """
    return _VOCABULARY.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    """Tells whether a file's name is a tokenizer's, such as tokenizer.json or merges.txt."""
    return is_vocabulary(name) or _TOKENIZER_SETTINGS.fullmatch(name) is not None


def is_chat_template(name: str) -> bool:
    """Tells whether a path is that of a chat template, the default one or a named one."""
    return _CHAT_TEMPLATE.fullmatch(name) is not None


def is_licence(path: str) -> bool:
    """Tells whether a path names a licence or a notice, or a text in a REUSE `LICENSES/` folder."""
    stem, suffixes = re.subn(r"\.(md|txt|rst|pdf)$", "", path, flags=re.IGNORECASE)
    folder, _, name = stem.rpartition("/")
    if folder:
        return bool(re.fullmatch(r"(?i)licen[cs]es", folder) and (suffixes or is_licence(name)))
    return _LICENCE.fullmatch(stem) is not None


def find_licences(folder: Folder) -> dict[str, Location]:
    """Returns the licences and notices in a folder and in its licence subfolders, by path."""
    found = {name: Location(folder, name) for name in folder.files}
    for name in filter(is_licence, folder.folders):
        inside = folder.subfolder(name)
        found |= {f"{name}/{file}": Location(inside, file) for file in inside.files}
    return {path: location for path, location in found.items() if is_licence(path)}


def open_auxiliary_files(folder: Folder) -> dict[str, File]:
    """Opens the files beside a model's weights that a release needs, keyed and sorted by path.

    They are the tokenizer, chat templates, configs and other data that a loader reads,
    adapter_config.json, training_config.json, the licences, and the model's custom code with the
    data that it opens.
    """
    files = {
        name: folder.open(name)
        for name in folder.files
        if is_read_by_a_loader(name) or name in (ADAPTER_CONFIG, TRAINING_CONFIG)
    }
    further = [*find_licences(folder).items(), *_find_in_subfolders(folder, files)]
    files |= {path: location.open() for path, location in further}
    files |= _open_custom_code(folder, files)
    return dict(sorted(files.items()))


def is_read_by_a_loader(path: str) -> bool:
    """Tells whether a path is that of a file, other than the main weights, that loads with a model.

    That is a tokenizer's file, a chat template, a config, or known data such as Bark's voices.
    """
    patterns = (_CHAT_TEMPLATE, _MODEL_SETTINGS, _MODEL_DATA)
    is_listed = is_tokenizer_file(path) or any(pattern.fullmatch(path) for pattern in patterns)
    is_other_model = path.endswith(".model") and not _SENTENCEPIECE.fullmatch(path)
    return is_listed and not is_other_model and not path.startswith(".")


def _find_in_subfolders(folder: Folder, files: dict[str, File]) -> Iterator[tuple[str, Location]]:
    """Yields the path and location of each file in a subfolder of `folder` that the model needs.

    Only known subfolders are searched: a sentence transformer's modules, whose weights count too, a
    processor's further tokenizers, and a few such as `additional_chat_templates`. `files` holds the
    top-level files, for modules.json.
    """
    modules = _sentence_transformer_modules(files)
    for name in folder.folders:
        is_module = name in modules
        is_part = is_module or _FURTHER_TOKENIZER.fullmatch(name)
        if is_part or _LOADER_FOLDERS.fullmatch(name):
            for inner, location in folder.subfolder(name).walk().items():
                leaf = inner.rpartition("/")[2]
                if is_read_by_a_loader(leaf if is_part else f"{name}/{inner}") or (
                    is_module and _MODULE_WEIGHTS.fullmatch(leaf)
                ):
                    yield f"{name}/{inner}", location


def _sentence_transformer_modules(files: dict[str, File]) -> list[object]:
    """Returns the folder of each module that a sentence transformer's modules.json lists."""
    modules = read_json(files["modules.json"]) if "modules.json" in files else []
    if not isinstance(modules, list):
        return []
    return [module.get("path") for module in modules if isinstance(module, dict)]


def _open_custom_code(folder: Folder, files: dict[str, File]) -> dict[str, File]:
    """Opens a model's custom code in `folder`, and returns the files by path.

    It starts from the Python files in `files`, and the modules that the configs there name.
    Relative imports and quoted names of data files are followed. The code is searched as text, and
    never run.
    """
    wanted = [path for path in files if path.endswith(".py")]
    if folder.folders or any(name.endswith(".py") for name in folder.files):
        wanted += [path for name, file in files.items() for path in _modules_named_in(name, file)]
    found: dict[str, File] = {}
    while wanted:
        path = wanted.pop()
        if path in found or not (location := folder.find(path)):
            continue
        found[path] = location.open()
        if path.endswith(".py"):
            wanted += _files_needed_by(path, read_text(found[path]))
    return found


def _modules_named_in(name: str, file: File) -> Iterator[str]:
    """Yields the path of the Python file for each `module.Class` string in a config file.

    Such strings occur in an `auto_map`, a custom pipeline, and a sentence transformer's modules.
    Nothing is yielded unless the file's `name` is modules.json or ends in `config.json`.
    """
    if name.endswith("config.json") or name == "modules.json":
        text = read_text(file)
        for module in re.findall(r'"(\w+(?:\.\w+)*)\.[A-Z]\w*"', text):
            yield module.replace(".", "/") + ".py"


def _files_needed_by(path: str, source: str) -> Iterator[str]:
    """Yields the paths that a module's source may need: its relative imports and its data files.

    The paths are guesses, which need not exist.
    """
    here = posixpath.dirname(path)
    for module, names in _IMPORT.findall(source):
        for each in [module] if module else re.findall(r"\w+", names):
            yield posixpath.join(here, each.replace(".", "/") + ".py")
    for name in _QUOTED_NAME.findall(source):
        is_data = name.endswith(_DATA_OF_CODE) or "vocab" in name
        if is_data and not name.startswith(("pytorch_model", "adapter_model")):
            yield posixpath.join(here, name)
