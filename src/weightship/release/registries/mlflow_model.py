"""Lays a release out as an MLflow model, whose `predict` makes the call of the model's task.

`mlflow.transformers.save_model` would copy the weights once more, save the tokenizer anew and
record this machine's path. Here every file stays the release's own.
"""

import functools
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from weightship.checkpoints.files.known_names import CONFIG, is_chat_template, is_tokenizer_file
from weightship.model.model import SCORE_OFFSET
from weightship.release.manifest import Manifest
from weightship.storage.files import LocalFile
from weightship.storage.text import read_json_object

RELEASE_FOLDER = "model"

# The pipeline for each of transformers' tables of classes. The first that has the class counts.
_PIPELINES = {
    "CAUSAL_LM": "text-generation",
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "TOKEN_CLASSIFICATION": "token-classification",
    "CTC": "automatic-speech-recognition",
    "SPEECH_SEQ_2_SEQ": "automatic-speech-recognition",
    "AUDIO_CLASSIFICATION": "audio-classification",
    "IMAGE_CLASSIFICATION": "image-classification",
    "MASKED_LM": "fill-mask",
}
# These are the defaults. MLflow ignores a loader's `model_config` for what is not declared.
_GENERATOR_OPTIONS = {"include_prompt": True, "return_full_text": True}
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}
_PIPELINE_LOADER = "mlflow.transformers"
# MLflow has no loader for a reranker or a reward model, so this module travels with those.
_OWN_LOADER = "weightship_scorers"
_LOADER_BY_TASK = {
    "feature-extraction": "mlflow.sentence_transformers",
    "text-ranking": _OWN_LOADER,
}


def model_files(folder: Path, manifest: Manifest, scratch: Path) -> dict[str, Path]:
    """Lays out the release in `folder` as an MLflow model, mapping artifact paths to local files.

    It writes MLmodel into `scratch`. A model that MLflow can run also gets the pyfunc flavor,
    python_env.yaml and requirements.txt, and the transformers flavor if it has a pipeline.
    """
    from mlflow.models import Model

    files = {f"{RELEASE_FOLDER}/{name}": folder / name for name in sorted(manifest.every_file)}
    model = Model(model_uuid=manifest.id, utc_time_created=manifest.created)
    pipeline, texts = _pipeline_of(manifest), {}
    if pipeline:
        files |= _add_transformers_flavor(model, folder, manifest, pipeline)
    if loader := _loader_of(folder, manifest, pipeline):
        files |= _add_pyfunc_flavor(model, loader, pipeline)
        python = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
        texts["python_env.yaml"] = yaml.safe_dump(python)
        texts["requirements.txt"] = "".join(f"{r}\n" for r in _requirements(manifest, pipeline))
    for name, text in (texts | {"MLmodel": model.to_yaml()}).items():
        files[name] = scratch / name
        files[name].write_text(text, "utf-8")
    return files


def _pipeline_of(manifest: Manifest) -> str | None:
    """Returns the transformers pipeline that runs a release's class, such as "text-generation".

    Returns None for an adapter, and for a class that none of MLflow's pipelines runs. So it does
    for a model of sentence-transformers other than a classifier, whose modules a pipeline skips.
    """
    from transformers.models.auto import modeling_auto

    if manifest.model is None or manifest.model.kind == "adapter":
        return None
    has_modules = "modules.json" in manifest.files or manifest.model.task in _LOADER_BY_TASK
    for kind, pipeline in _PIPELINES.items():
        for classes in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            if manifest.model.architecture in ((classes,) if isinstance(classes, str) else classes):
                return None if has_modules and not pipeline.endswith("classification") else pipeline
    return None


def _loader_of(folder: Path, manifest: Manifest, pipeline: str | None) -> str | None:
    """Returns the module with which `mlflow.pyfunc` loads a release, or None if there is none."""
    if manifest.model is None or manifest.model.kind == "adapter":
        return None
    if loader := _LOADER_BY_TASK.get(manifest.model.task or ""):
        return loader
    if SCORE_OFFSET in read_json_object(LocalFile(folder / CONFIG)):
        return _OWN_LOADER
    return _PIPELINE_LOADER if pipeline else None


def _add_transformers_flavor(
    model: Any, folder: Path, manifest: Manifest, pipeline: str
) -> dict[str, Path]:
    """Adds the flavor that `mlflow.transformers` loads, and returns the further files it needs."""
    assert manifest.model is not None
    components = _components(manifest, pipeline)
    model.add_flavor(
        "transformers",
        task=pipeline,
        instance_type=f"{pipeline.title().replace('-', '')}Pipeline",
        model_binary=RELEASE_FOLDER,
        pipeline_model_type=manifest.model.architecture,
        transformers_version=manifest.libraries["transformers"],
        components=list(components),
        **{f"{name}_type": kind for name, kind in components.items()},
    )
    settings = [name for name in manifest.files if _is_for_a_component(name)]
    return {f"components/{c}/{name}": folder / name for c in components for name in settings}


def _add_pyfunc_flavor(model: Any, loader: str, pipeline: str | None) -> dict[str, Path]:
    """Adds the flavor that `mlflow.pyfunc` loads, and returns the further files it needs."""
    from mlflow import pyfunc

    add = functools.partial(pyfunc.add_to_model, model, loader, python_env="python_env.yaml")
    if loader == _PIPELINE_LOADER:
        add(model_config=_GENERATOR_OPTIONS if pipeline == "text-generation" else None)
    elif loader == _OWN_LOADER:
        add(data=RELEASE_FOLDER, code="code")
        return {f"code/{loader}.py": Path(__file__).with_name(f"{loader}.py")}
    else:
        add(data=RELEASE_FOLDER)
    return {}


def _components(manifest: Manifest, pipeline: str) -> dict[str, str]:
    """Returns the preprocessors that the transformers `pipeline` needs, with their classes.

    An example is `{"tokenizer": "AutoTokenizer"}`.
    """
    components = (
        {"tokenizer": "AutoTokenizer"} if any(map(is_tokenizer_file, manifest.files)) else {}
    )
    if pipeline == "image-classification":
        return {"image_processor": "AutoImageProcessor"}
    if pipeline in ("automatic-speech-recognition", "audio-classification"):
        return components | {"feature_extractor": "AutoFeatureExtractor"}
    return components


def _is_for_a_component(name: str) -> bool:
    """Tells whether `name` is a tokenizer or processor file, a chat template or config.json."""
    return is_tokenizer_file(name) or is_chat_template(name) or name in (CONFIG, *_PROCESSOR_FILES)


def _requirements(manifest: Manifest, pipeline: str | None) -> Iterator[str]:
    """Yields the lines of requirements.txt, which is all that `mlflow models serve` installs."""
    import mlflow

    assert manifest.model is not None
    yield f"mlflow=={mlflow.__version__}"
    for name in dict.fromkeys(("torch", "transformers", manifest.model.library or "transformers")):
        yield f"{name}=={manifest.libraries[name].partition('+')[0]}"
    if pipeline == "image-classification":
        yield "pillow"
