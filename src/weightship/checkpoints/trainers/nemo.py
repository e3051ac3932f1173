"""NeMo Automodel: `epoch_E_step_S/model/` holds an adapter, or a model in `consolidated/`."""

from dataclasses import replace

from weightship.checkpoints.files.ignored import COPY, TRAINING_STATE
from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.checkpoints.formats import hugging_face
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.trainers.trainer import Trainer
from weightship.errors import InputError
from weightship.storage.folders import Location

_MODEL, _CONSOLIDATED = "model", "consolidated"
_SIGNS_OF_NEMO = {".hf_metadata", "automodel_peft_config.json", _CONSOLIDATED}


def _read_weights(location: Location, hints: Hints) -> Weights | None:
    """Opens a NeMo Automodel save, given the step's folder or its `model/`.

    The result has the weights, their config and tokenizer, and which files a release ignores.
    Returns None for any other checkpoint. Raises InputError if the save holds only each rank's
    shards.
    """
    step = folder = location.folder
    if location.file is not None or any(
        name.startswith(hugging_face.MODEL_FILES + hugging_face.ADAPTER_FILES)
        for name in step.files
    ):
        return None
    ignored, prefix = {}, ""
    if _MODEL in step.folders:
        folder, prefix = step.subfolder(_MODEL), f"{_MODEL}/"
        others = (*step.files, *(f"{name}/" for name in step.folders if name != _MODEL))
        ignored = dict.fromkeys(others, TRAINING_STATE)
    if not _SIGNS_OF_NEMO & {*folder.files, *folder.folders}:
        return None
    ignored |= {prefix + name: COPY for name in folder.files if name.startswith("shard-")}
    saved = folder.subfolder(_CONSOLIDATED) if _CONSOLIDATED in folder.folders else folder
    if weights := hugging_face.read(Location(saved), hints):
        return replace(weights, auxiliary_files=open_auxiliary_files(saved), ignored=ignored)
    raise InputError(
        f"{folder.label} holds each rank's shards, which NeMo has not consolidated.\n"
        "Run its consolidate.sh, or train with checkpoint.save_consolidated."
    )


TRAINER = Trainer(
    name="NeMo", model_path=rf"(.*step_\d+)/{_MODEL}(/{_CONSOLIDATED})?", read_weights=_read_weights
)
