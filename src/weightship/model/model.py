"""A model that has not been written yet: lazy tensors, and the files that go beside them.

This module imports neither torch nor transformers, since runs that load no model use it too.
"""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.files.known_names import CONFIG
from weightship.storage.files import File
from weightship.storage.text import json_file, read_json_object
from weightship.tensors.lazy import Tensor

Json = dict[str, Any]

# The key of config.json with the bias of a reward model's trained head, which its class lacks.
SCORE_OFFSET = "score_offset"


@dataclass(frozen=True)
class Model:
    """A Hugging Face model folder that is described in memory and has not been written.

    Attributes:
        label: Where the model came from, for messages.
        tensors: The lazy tensors, by their stored names.
        files: The config, the tokenizer and the other files, by their paths within the folder.
        trust_remote_code: Whether Python code among the files may be run.
        class_name: The transformers class that was trained. None means the one in the config.
    """

    label: str
    tensors: Mapping[str, Tensor]
    files: Mapping[str, File]
    trust_remote_code: bool
    class_name: str | None = None

    def json(self, name: str = CONFIG) -> Json:
        """Returns the content of one of the model's JSON files, or `{}` if it has no such file."""
        return read_json_object(self.files[name]) if name in self.files else {}

    def patched(self, name: str, edit: Callable[[Json], object]) -> "Model":
        """Returns the model with one JSON file edited, without re-saving it through transformers.

        Args:
            name: The file. One that is missing counts as `{}`, and is created if edited.
            edit: Changes the parsed content in place. If it changes nothing, the file keeps its
                bytes and this same model is returned.
        """
        before = self.json(name)
        after = copy.deepcopy(before)
        edit(after)
        if repr(after) == repr(before):  # Not ==, under which a NaN differs from itself.
            return self
        label = self.files[name].label if name in self.files else name
        return replace(self, files={**self.files, name: json_file(label, after)})

    @contextlib.contextmanager
    def unpacked(self, wanted: Callable[[str], bool]) -> Iterator[Path]:
        """Writes the files that `wanted` selects into a temporary folder, and yields the folder.

        This is for transformers, which reads configs and tokenizers only from disk.

        Args:
            wanted: Chooses the files by name. If custom code is trusted, the Python and vocabulary
                files are added.
        """
        with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
            for name, file in self.files.items():
                if wanted(name) or (self.trust_remote_code and _is_needed_by_custom_code(name)):
                    path = Path(folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.read())
            yield Path(folder)


def as_list(setting: Any) -> list[Any]:
    """Returns as a list a setting that may be one value, several or None, like `eos_token_id`."""
    if setting is None:
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def config_sections(config: Json) -> Iterator[Json]:
    """Yields a config's JSON and each config nested in it, such as `text_config`.

    They are not copies, so editing one edits `config`.
    """
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("_config") or "model_type" in value):
            yield from config_sections(value)


def _is_needed_by_custom_code(name: str) -> bool:
    """Tells whether a file's name ends in `.py` or contains "vocab".

    Custom code needs those files: a custom tokenizer may give its vocabulary any such name.
    """
    return name.endswith(".py") or "vocab" in name
