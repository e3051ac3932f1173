"""Loads a model as its users do: by `pipeline`, `SentenceTransformer` or `CrossEncoder`.

Those libraries read the folder themselves, with its tokenizer, processor, pooling and prompts, so
no reading of weightship's comes between a raw input and its answer. Only the weights may be handed
in, for a model that is too large to load or that no folder holds. The libraries are imported on
use.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from weightship.checkpoints.files.known_names import GENERATION_CONFIG, SENTENCE_CONFIG
from weightship.model.model import Model
from weightship.model.plan import Adapted

# In float32. The libraries load a smaller model themselves, and are handed a larger one streamed.
STREAMED_FROM_BYTES = 768 << 20

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_LOADERS = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}


def has_processor(model: Model) -> bool:
    """Tells whether the model's files say how to prepare pictures or sound for it."""
    return any(name in model.files for name in _PROCESSOR_FILES)


def sentence_model_type(model: Model) -> str | None:
    """Returns the class of sentence-transformers that saved the model, such as "CrossEncoder".

    The result is None for a model without that library's modules.json.
    """
    if "modules.json" not in model.files:
        return None
    return model.json(SENTENCE_CONFIG).get("model_type") or "SentenceTransformer"


@dataclass(frozen=True)
class Runnable:
    """A model's folder, ready for the call that its users make. Everything runs in float32.

    Attributes:
        model: The description of the model in the folder.
        folder: Holds the model's small files, and its weights too unless `module` is given.
        module: Returns the running transformers model to use in place of the folder's weights.
        tokenizer: The folder's tokenizer, if the caller has loaded it already.
    """

    model: Model
    folder: Path
    module: Callable[[], Any] | None = None
    tokenizer: Any = None

    def load_tokenizer(self) -> Any:
        """Loads the folder with `AutoTokenizer`."""
        from transformers import AutoTokenizer

        if self.tokenizer is not None:
            return self.tokenizer
        return AutoTokenizer.from_pretrained(self.folder, **self._trust)

    def load_processor(self) -> Any:
        """Loads the folder with `AutoProcessor`."""
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.folder, **self._trust)

    def load_module(self) -> Any:
        """Returns the running transformers model, with the folder's generation config."""
        from transformers import GenerationConfig

        from weightship.model.architecture import architecture_of

        if self.module is None:
            kind = type(architecture_of(self.model).skeleton)
            return kind.from_pretrained(self.folder, **_loading_options())
        module = self.module()
        if module.can_generate() and GENERATION_CONFIG in self.model.files:
            module.generation_config = GenerationConfig.from_pretrained(self.folder)
        return module

    def load_pipeline(self, task: str, *preprocessors: str) -> Any:
        """Returns transformers' `pipeline` for a task.

        `preprocessors` are those to load from the folder: "tokenizer", "image_processor" or
        "feature_extractor".
        """
        import transformers

        module = self.load_module()
        loaders = {name: getattr(transformers, _LOADERS[name]) for name in preprocessors}
        parts = {
            name: by.from_pretrained(self.folder, **self._trust) for name, by in loaders.items()
        }
        return transformers.pipeline(task, model=module, device=module.device, **parts)

    def load_embedder(self) -> Any:
        """Loads the folder as a `SentenceTransformer`."""
        from sentence_transformers import SentenceTransformer

        return self._load_sentence_model(SentenceTransformer)

    def load_reranker(self) -> Any:
        """Loads the folder as a `CrossEncoder`."""
        from sentence_transformers import CrossEncoder

        return self._load_sentence_model(CrossEncoder)

    @property
    def _trust(self) -> dict[str, bool]:
        """The argument that tells a loader whether the folder's own code may run."""
        return {"trust_remote_code": self.model.trust_remote_code}

    def _load_sentence_model(self, kind: Any) -> Any:
        """Loads the folder with a class of sentence-transformers, around any given `module`."""
        from sentence_transformers.base.modules import Transformer

        module = self.module() if self.module else None

        def given_module(_: Any, path: str, task: str, *args: Any, **kwargs: Any) -> Any:
            """Returns what the library would have loaded: for an embedder, the model's body."""
            assert module is not None
            return module.base_model if task == "feature-extraction" else module

        with contextlib.ExitStack() as stack:
            logger = logging.getLogger("sentence_transformers")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            if module is not None:  # The library has no argument for a model that is loaded.
                stack.enter_context(mock.patch.object(Transformer, "_load_model", given_module))
            return kind(
                str(self.folder),
                device="cpu" if module is None else str(module.device),
                local_files_only=True,
                model_kwargs=_loading_options(),
                **self._trust,
            )


@contextlib.contextmanager
def runnable_around(model: Model, module: Callable[[], Any]) -> Iterator[Runnable]:
    """Yields a `Runnable` with the model's small files in a temporary folder, and `module`."""
    with model.unpacked(lambda name: True) as folder:
        yield Runnable(model, folder, module)


@contextlib.contextmanager
def runnable_release(saved: Adapted, folder: Path) -> Iterator[Runnable]:
    """Yields a `Runnable` for the release in `folder`, of which `saved` is the reading.

    A small model is loaded from the folder. A large one, or an adapter on its base, is streamed.
    """
    from weightship.inference.building import instantiate

    nbytes = 4 * sum(tensor.numel for tensor in saved.model.tensors.values())
    if not saved.adapters and nbytes < STREAMED_FROM_BYTES:
        yield Runnable(saved.model, folder)
        return
    streamed = functools.partial(instantiate, saved, streamed=True)
    with runnable_around(saved.model, streamed) as runnable:
        yield runnable


def _loading_options() -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` loads float32 and runs its own kernels.

    A config may name other kernels, which would be fetched from the Hub and run.
    """
    import torch

    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return {"dtype": torch.float32, **eager}
