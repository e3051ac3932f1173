"""A model that has not been written: lazy tensors, and the files that go beside them."""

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


@dataclass(frozen=True)
class Model:
    """A Hugging Face folder in waiting.

    Attributes:
        tensors: By their names on disk.
        class_name: The transformers class that was trained. None means the config's own.
    """

    label: str
    tensors: Mapping[str, Tensor]
    files: Mapping[str, File]
    trust_remote_code: bool
    class_name: str | None = None

    def json(self, name: str = CONFIG) -> Json:
        return read_json_object(self.files[name]) if name in self.files else {}

    def patched(self, name: str, edit: Callable[[Json], object]) -> "Model":
        """Edits a JSON file in place of re-saving it. With no change, its bytes are kept."""
        before = self.json(name)
        after = copy.deepcopy(before)
        edit(after)
        if repr(after) == repr(before):  # Not ==, under which a NaN differs from itself.
            return self
        label = self.files[name].label if name in self.files else name
        return replace(self, files={**self.files, name: json_file(label, after)})

    @contextlib.contextmanager
    def unpacked(self, wanted: Callable[[str], bool]) -> Iterator[Path]:
        """Puts some files, and the model's code if it is trusted, where transformers can read."""
        with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
            for name, file in self.files.items():
                if wanted(name) or (self.trust_remote_code and _is_code(name)):
                    path = Path(folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.read())
            yield Path(folder)


def _is_code(name: str) -> bool:
    """A custom tokenizer may call its vocabulary anything."""
    return name.endswith(".py") or "vocab" in name


def as_list(setting: Any) -> list[Any]:
    """Reads a setting that may be one value, several, or None, as `eos_token_id` may."""
    if setting is None:
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def sections(config: Json) -> Iterator[Json]:
    """A config and those nested in it, such as `text_config`."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("_config") or "model_type" in value):
            yield from sections(value)
