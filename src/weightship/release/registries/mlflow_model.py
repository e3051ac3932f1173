"""A release in the layout of MLflow's transformers flavor.

mlflow.transformers.save_model would copy the weights once more, save the tokenizer anew and record
this machine's path. Here every file stays the release's own.
"""

import platform
from collections.abc import Iterator
from pathlib import Path

import yaml

from weightship.checkpoints.files.known_names import CONFIG, is_chat_template, is_tokenizer_file
from weightship.release.manifest import Manifest

RELEASE_FOLDER = "model"

# transformers' table of classes, and their pipeline. The first that has a class counts.
_TASKS = {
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


def model_files(folder: Path, manifest: Manifest, scratch: Path) -> dict[str, Path]:
    """By path in the model's artifact. Without a pipeline, it has only the release."""
    from mlflow import pyfunc
    from mlflow.models import Model

    files = {f"{RELEASE_FOLDER}/{name}": folder / name for name in sorted(manifest.every_file)}
    model = Model(model_uuid=manifest.id, utc_time_created=manifest.created)
    texts = {}
    if manifest.model and (task := _task(manifest)):
        components = _components(manifest, task)
        settings = [name for name in manifest.files if _is_for_a_component(name)]
        files |= {f"components/{c}/{name}": folder / name for c in components for name in settings}
        model.add_flavor(
            "transformers",
            task=task,
            instance_type=f"{task.title().replace('-', '')}Pipeline",
            model_binary=RELEASE_FOLDER,
            pipeline_model_type=manifest.model.architecture,
            transformers_version=manifest.libraries["transformers"],
            components=list(components),
            **{f"{name}_type": kind for name, kind in components.items()},
        )
        options = _GENERATOR_OPTIONS if task == "text-generation" else None
        pyfunc.add_to_model(
            model, "mlflow.transformers", python_env="python_env.yaml", model_config=options
        )
        python = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
        texts["python_env.yaml"] = yaml.safe_dump(python)
        texts["requirements.txt"] = "".join(f"{line}\n" for line in _requirements(manifest, task))
    for name, text in (texts | {"MLmodel": model.to_yaml()}).items():
        files[name] = scratch / name
        files[name].write_text(text, "utf-8")
    return files


def _requirements(manifest: Manifest, task: str) -> Iterator[str]:
    """`mlflow models serve` installs these and nothing else."""
    import mlflow

    yield f"mlflow=={mlflow.__version__}"
    for name in ("torch", "transformers"):
        yield f"{name}=={manifest.libraries[name].partition('+')[0]}"
    if task == "image-classification":
        yield "pillow"


def _task(manifest: Manifest) -> str | None:
    from transformers.models.auto import modeling_auto

    assert manifest.model is not None
    for kind, task in _TASKS.items() if manifest.model.kind == "model" else ():
        for classes in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            if manifest.model.architecture in ((classes,) if isinstance(classes, str) else classes):
                return task
    return None


def _components(manifest: Manifest, task: str) -> dict[str, str]:
    components = (
        {"tokenizer": "AutoTokenizer"} if any(map(is_tokenizer_file, manifest.files)) else {}
    )
    if task == "image-classification":
        return {"image_processor": "AutoImageProcessor"}
    if task in ("automatic-speech-recognition", "audio-classification"):
        return components | {"feature_extractor": "AutoFeatureExtractor"}
    return components


def _is_for_a_component(name: str) -> bool:
    return is_tokenizer_file(name) or is_chat_template(name) or name in (CONFIG, *_PROCESSOR_FILES)
