"""Handles the one-output value head that TRL, LLaMA-Factory and OpenRLHF put on a language model.

| Trainer | Tensors | Saved |
| TRL | `v_head.summary.*` | Among the model's; beside an adapter, in pytorch_model.bin |
| LLaMA-Factory | The same | In value_head.safetensors or .bin |
| OpenRLHF | `PREFIX.weight`, by the config's value_head_prefix | Among the model's |

A reward model's head becomes `score.weight`, as in a sequence classifier. A policy's head is its
critic, which stays out of the release.
"""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import CRITIC
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.formats.hugging_face import VALUE_HEAD
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.keys import PEFT_PREFIX, under_prefix
from weightship.checkpoints.trainers import llama_factory
from weightship.checkpoints.trainers.hf_trainer import TRAINER_STATE, log_of
from weightship.errors import InputError, listed
from weightship.storage.files import File
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Tensor

SCORE = "score.weight"
_WEIGHT, _BIAS = f"{VALUE_HEAD}summary.weight", f"{VALUE_HEAD}summary.bias"
_TRL_HEAD_FILE, _TRL_PREFIX = "pytorch_model.bin", "pretrained_model."


def resolve_value_head(checkpoint: Checkpoint, declared: str | None) -> Checkpoint:
    """Renames a reward model's value head to `score.weight`, or drops a PPO policy's value head.

    Returns the changed checkpoint, or the same one if it has no value head. A reward head's bias
    moves to `reward_bias`, and TRL's prefix `pretrained_model.` is removed from the other names.

    Args:
        declared: The recipe's `value_head`, "reward" or "critic". None infers the role.

    Raises:
        InputError: If a declared head is missing, or the head's kind or role is unknown.
    """
    config = checkpoint.json(CONFIG) or {}
    if config.get("value_head_prefix"):
        return _resolve_openrlhf_head(checkpoint, config, declared)
    weights = checkpoint.weights
    file, head = _open_head_file(checkpoint) or (None, _head_tensors(weights.tensors))
    if not head:
        if declared:
            raise InputError(f"{checkpoint.label} has no value head.\nRemove value_head.")
        return checkpoint
    if _WEIGHT not in head or head.keys() - {_WEIGHT, _BIAS}:
        raise InputError(f"{checkpoint.label} has a value head of an unknown kind:{listed(head)}")
    body = {n.removeprefix(_TRL_PREFIX): t for n, t in weights.tensors.items() if n not in head}
    if (declared or _infer_role(checkpoint, file)) == "critic":
        ignored = {**weights.ignored, file.name if file else f"{VALUE_HEAD}*": CRITIC}
        return replace(checkpoint, weights=replace(weights, tensors=body, ignored=ignored))
    files = (*weights.files, file) if file else weights.files
    checkpoint = replace(checkpoint, weights=replace(weights, tensors=body, files=files))
    return _with_score_head(checkpoint, head[_WEIGHT], (head[_BIAS],) if _BIAS in head else ())


def _head_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of a value head: those whose names start with `v_head.`."""
    return {name: tensor for name, tensor in tensors.items() if name.startswith(VALUE_HEAD)}


def _open_head_file(checkpoint: Checkpoint) -> tuple[File, dict[str, Tensor]] | None:
    """Opens the file beside a checkpoint that holds only a value head, such as value_head.bin.

    Returns the file and its tensors. Returns None if there is no such file, or if the checkpoint
    was given as one file and not as a folder.
    """
    folder = checkpoint.location.folder
    names = (*llama_factory.VALUE_HEAD_FILES, *[_TRL_HEAD_FILE] * checkpoint.is_adapter_alone)
    for name in (name for name in names if name in folder.files and not checkpoint.location.file):
        saved = read_file(folder.open(name))
        if len(head := _head_tensors(saved.tensors)) == len(saved.tensors):
            return saved.files[0], head
    return None


def _infer_role(checkpoint: Checkpoint, file: File | None) -> str:
    """Infers from the training log whether a value head is a "reward" model's or a PPO "critic".

    The tensors of the two kinds are alike, but only PPO logs the rewards that it was given. A TRL
    head with no log counts as a critic, and only LLaMA-Factory's is ever taken for a reward
    model's. `file` is the head's own file, or None if the head lay among the model's tensors.
    Raises InputError if the role cannot be inferred.
    """
    state = checkpoint.location.folder.find(TRAINER_STATE)
    log = log_of(read_json_object(state.open())) if state else []
    logged = {key for entry in log if isinstance(entry, dict) for key in entry}
    if logged & {"reward", "objective/kl", "ppo/mean_scores"}:
        return "critic"
    is_from_llama_factory = file is not None and file.name in llama_factory.VALUE_HEAD_FILES
    if is_from_llama_factory and logged & {"grad_norm", "eval_accuracy", "train_loss"}:
        return "reward"
    if not is_from_llama_factory and state is None:  # TRL's class is made for its PPO loop.
        return "critic"
    raise InputError(
        f"{checkpoint.label} has a value head, and no training log says what it is for.\n"
        "Set value_head: reward for a reward model, or value_head: critic for a policy."
    )


def _resolve_openrlhf_head(
    checkpoint: Checkpoint, config: dict, declared: str | None
) -> Checkpoint:
    """Returns an OpenRLHF reward model's checkpoint with its value head renamed `score.weight`.

    Raises InputError if the head was not saved, or if `config` or `declared` (the recipe's
    `value_head`) says that the model is a critic, which has no policy to release.
    """
    if declared == "critic" or config.get("architectures") == ["CriticModel"]:
        raise InputError(
            f"{checkpoint.label} is a reward model or a critic of OpenRLHF, with no policy in it."
            "\nFor the policy, name the actor's folder. For a reward model, remove value_head."
        )
    prefix = PEFT_PREFIX * checkpoint.is_adapter_alone + f"{config['value_head_prefix']}."
    head = under_prefix(prefix, checkpoint.weights.tensors)
    if head.keys() != {"weight"}:
        # OpenRLHF's LoRA freezes the head at its random start, and PEFT saves nothing frozen.
        raise InputError(
            f"{checkpoint.label} is a reward model of OpenRLHF, but lacks its head, "
            f"{prefix}weight, and no base has that.\nTrain it without LoRA, or with the head "
            "under modules_to_save."
        )
    body = {n: t for n, t in checkpoint.weights.tensors.items() if not n.startswith(prefix)}
    checkpoint = replace(checkpoint, weights=replace(checkpoint.weights, tensors=body))
    return _with_score_head(checkpoint, head["weight"], ())


def _with_score_head(
    checkpoint: Checkpoint, weight: Tensor, bias: tuple[Tensor, ...]
) -> Checkpoint:
    """Returns a reward model's checkpoint with its value head's `weight` added as `score.weight`.

    In an adapter the name gets PEFT's prefix, `base_model.model.`. The head's `bias`, which may be
    empty, is kept apart from the tensors, in `reward_bias`.
    """
    name = PEFT_PREFIX * checkpoint.is_adapter_alone + SCORE
    weights = replace(checkpoint.weights, tensors={**checkpoint.weights.tensors, name: weight})
    return replace(checkpoint, weights=weights, reward_bias=bias)
