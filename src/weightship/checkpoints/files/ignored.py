"""What trainers and publishers leave in a model's folder, known by name."""

import re

from weightship.checkpoints.trainers import torchtune
from weightship.client.witness.file import WITNESS
from weightship.storage.release_files import RECORDS

TRAINING_STATE = "training state"
OTHER_CHECKPOINT = "another checkpoint"
REFERENCE = "the reference model"
CRITIC = "the critic"
COPY = "a second copy of the weights"
EXPORT = "an export for another runtime"
IGNORED = "files.ignore"
UNREAD = "read by no loader"

_FILES = {
    "a witness": re.escape(WITNESS),
    TRAINING_STATE: r"trainer_state\.json|training_args\.bin|latest|zero_to_fp32\.py|.*\.distcp"
    r"|(optim|optimizer|optimizer_states?|(lr_)?scheduler|scaler|amp|sampler|dataloader"
    r"|dl_state_dict|rng_state|random_states|extra_state|recipe_state|training_state)([-_]?(\d+|rank|world).*)?"
    r"\.(pt|pth|bin|pkl|safetensors)|.*_(optim|model)_states\.pt",
    OTHER_CHECKPOINT: r"((checkpoint|ckpt|step|epoch|iter)[-_=]?\d+.*|last)\.(pt|pth|ckpt)",
    # Other layouts and precisions, whose tensors cannot be compared by name.
    COPY: r"consolidated[-.\d\w]*\.(safetensors|pth|pt)|pytorch_model_fsdp(_\d+)?\.bin"
    rf"|{re.escape(torchtune.OWN_ADAPTER)}"
    r"|(tf|flax|rust)_model[-\w]*\.(h5|msgpack|ot)|.*\.index(\.\w+)?\.json"
    r"|(pytorch_)?model\.(b?fp?\d+)[-\w]*\.(bin|safetensors)",
    EXPORT: r".*\.(onnx|onnx_data|gguf|tflite|mlmodel|nemo|pte)|openvino_.*",
    "the records of that release": "|".join(map(re.escape, RECORDS)),
    UNREAD: r"\..*",
}
_FOLDERS = {
    TRAINING_STATE: r"runs|wandb|mlruns|(.*[-_])?logs|tensorboard|optimizer_\d+|global_step_?\d+",
    OTHER_CHECKPOINT: r"(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+.*|checkpoints|tmp([-_.].*)?",
    REFERENCE: r"ref|reference|ref_(model|adapter)",
    COPY: r"original|pytorch_model_fsdp_\d+",
    EXPORT: r"onnx|openvino|coreml|metal|gguf|.*\.(mlpackage|mlmodelc)",
    UNREAD: r"\..*|__pycache__|venv|node_modules",
}
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|pth\.tar|ckpt|hct|h5|msgpack|ot|npz|keras)")


def why_file_is_left(name: str) -> str | None:
    return next((why for why, pattern in _FILES.items() if re.fullmatch(pattern, name)), None)


def why_folder_is_left(name: str) -> str | None:
    return next((why for why, pattern in _FOLDERS.items() if re.fullmatch(pattern, name)), None)


def is_named_like_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name.lower()) is not None
