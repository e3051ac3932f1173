"""Imports torch, transformers and PEFT, less the work that a release has no use for."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from weightship.memory import quick_imports
from weightship.model.libraries import explained

_INDEXER = "transformers.utils.import_utils"


def are_libraries_loaded() -> bool:
    return "transformers.modeling_utils" in sys.modules


def load_libraries() -> None:
    """Saves the most if it is called before anything else imports transformers."""
    if are_libraries_loaded():
        return
    with quick_imports(), _modules_from_frames():
        importlib.import_module("torch")
        with _index_from_file_ends():
            importlib.import_module("transformers")
        with explained("transformers cannot be loaded"):
            _index_models_once()
            _put_off_scipy()
            importlib.import_module("transformers.modeling_utils")


def load_peft() -> None:
    if "peft" in sys.modules:
        return
    load_libraries()
    with quick_imports(), _modules_from_frames():
        importlib.import_module("peft")


@contextlib.contextmanager
def _modules_from_frames() -> Iterator[None]:
    """torch notes where each operator is defined, for which `inspect` seeks a frame's module.

    It resolves the path of every loaded module to find it, for 0.3 s; the frame has its name.
    """
    search = inspect.getmodule

    def getmodule(value: object, _filename: str | None = None) -> ModuleType | None:
        if inspect.isframe(value):
            module = sys.modules.get(value.f_globals.get("__name__", ""))
            if getattr(module, "__file__", None) == value.f_code.co_filename:
                return module
        return search(value, _filename)

    vars(inspect)["getmodule"] = getmodule
    try:
        yield
    finally:
        inspect.getmodule = search


@contextlib.contextmanager
def _index_from_file_ends() -> Iterator[None]:
    """transformers splits all its source into lines, for 0.4 s, to find each file's `__all__`."""
    watcher = _IndexerWatcher()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
        if watcher.original:
            vars(sys.modules[_INDEXER])["fetch__all__"] = watcher.original


class _IndexerWatcher:
    """Finds no module. The indexer is defined and used within one import; this gets in between."""

    original: Any = None

    def find_spec(self, *_: object) -> None:
        if not self.original and hasattr(sys.modules.get(_INDEXER), "fetch__all__"):
            self.original = sys.modules[_INDEXER].fetch__all__
            vars(sys.modules[_INDEXER])["fetch__all__"] = self._from_last_all

    def _from_last_all(self, source: str) -> Any:
        return self.original(source[source.rfind("\n__all__") + 1 :])


def _index_models_once() -> None:
    """transformers reads the source of all its models twice, at 0.6 s a time, to list their names.

    Its cache is too small to spare the second time.
    """
    if "transformers.models" in sys.modules:
        return
    from transformers.utils import import_utils

    read_names = import_utils.create_import_structure_from_path
    folder = Path(import_utils.__file__).parents[1] / "models"

    def with_first_reading(path: str) -> Any:
        return read_names(folder if Path(path) == folder / "__init__.py" else path)

    vars(import_utils)["create_import_structure_from_path"] = with_first_reading
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.create_import_structure_from_path = read_names


def _put_off_scipy() -> None:
    """transformers imports scipy, for 0.6 s and 35 MB, with the losses of object detectors.

    Those get a function that imports it when called.
    """
    name = "scipy.optimize"
    if name in sys.modules:
        return

    def linear_sum_assignment(*arguments: Any, **options: Any) -> Any:
        return importlib.import_module(name).linear_sum_assignment(*arguments, **options)

    stand_in = sys.modules[name] = ModuleType(name)
    vars(stand_in)["linear_sum_assignment"] = linear_sum_assignment
    try:
        importlib.import_module("transformers.loss.loss_utils")
    finally:
        del sys.modules[name]
