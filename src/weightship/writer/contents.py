"""Decides which files a release has, and which tensors go into each shard, in what order.

Nothing is written here.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from weightship.changes import Change
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, INDEX_SUFFIX, MODEL_FILES
from weightship.checkpoints.keys import PEFT_PREFIX, natural_order, plain_name
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import is_mask_name
from weightship.model.layout import layout_of
from weightship.model.lora.adapter import name_in_file
from weightship.model.plan import Plan
from weightship.model.runtime_tensors import check_structure
from weightship.model.vocab_size import has_audio_vocabulary, vocab_size, vocabulary_axes
from weightship.release.manifest import ModelRecord
from weightship.storage.files import File
from weightship.storage.text import json_file
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast
from weightship.writer.adapter_in_vllm import plan_vllm

# The tensors of each shard, by the shard's file name, in the order in which they are written.
Shards = Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Contents:
    """The shards and other files that save-serving will write for a plan.

    Attributes:
        files: All files but the shards, by name.
        causes: What changed each tensor, by its name on disk.
        record: What the manifest will say about the model.
        remarks: What the user should know about serving it.
    """

    shards: Shards
    files: Mapping[str, File]
    causes: Mapping[str, tuple[str, ...]]
    record: ModelRecord
    remarks: tuple[Change, ...] = ()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors of all the release's shards, by name."""
        return {name: tensor for shard in self.shards.values() for name, tensor in shard.items()}

    @property
    def nbytes(self) -> int:
        """Returns the bytes of all tensors and other files, without the shards' headers."""
        weights = sum(tensor.nbytes for tensor in self.tensors.values())
        return weights + sum(file.size for file in self.files.values())


def contents_of(plan: Plan, max_shard_size: int) -> Contents:
    """Decides which files the plan's release will have, and which tensors go into each shard.

    A whole model is split into shards, and an unmerged adapter gets one file. Nothing is written.
    Raises if the tensors do not fit the architecture, or if training added tokens without resizing
    the embedding.
    """
    if plan.release.adapters:
        return _adapter_contents(plan)
    model = plan.release.model
    check_structure(model)
    architecture = architecture_of(model)
    sources = layout_of(architecture, model.tensors).sources
    causes = {name: plan.causes.get(name, ()) for name in model.tensors}
    for name, stored_names in sources.items():
        for stored in stored_names:
            causes[stored] = tuple(dict.fromkeys((*causes[stored], *plan.causes.get(name, ()))))
    weights = {s for name in sources if name in architecture.parameters for s in sources[name]}
    buffers = {s for name in sources for s in sources[name]} - weights
    record = ModelRecord(
        kind="model",
        architecture=plan.architecture,
        vocabulary_tensors=tuple(
            sources[name][0]
            for name, axis in vocabulary_axes(model).items()
            if name in sources and axis == 0
            # Molmo stores its embedding in two parts, neither of which has every row.
            if model.tensors[sources[name][0]].shape[0] == vocab_size(model)
        ),
        tokens_without_rows=_tokens_without_rows(plan),
        masks=tuple(
            name
            for name, tensor in sorted(model.tensors.items())
            if tensor.dtype in PLAIN_FLOATS
            and (name in buffers or (name not in weights and is_mask_name(name)))
        ),
    )
    shards = split_into_shards(model.tensors, max_shard_size)
    return Contents(shards, {**model.files, **index_file(shards)}, causes, record)


def split_into_shards(tensors: Mapping[str, Tensor], limit: int) -> Shards:
    """Splits tensors into shards of at most `limit` bytes, named as transformers names them.

    The shards are filled in the natural order of the tensors' names. A tensor that is larger than
    the limit gets a shard of its own.
    """
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name in sorted(tensors, key=natural_order):
        if groups[-1] and size + tensors[name].nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensors[name]
        size += tensors[name].nbytes
    if len(groups) == 1:
        return {MODEL_FILES[0]: in_aligned_order(groups[0])}
    return {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": in_aligned_order(group)
        for number, group in enumerate(groups, 1)
    }


def in_aligned_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sorts tensors by element size, largest first, and then by name, with layer 2 before layer 10.

    Written in this order, each tensor starts at a multiple of its element size, which readers that
    memory-map the file need.
    """
    order = sorted(tensors, key=lambda n: (-DTYPES[tensors[n].dtype].size, natural_order(n)))
    return {name: tensors[name] for name in order}


def index_file(shards: Shards) -> dict[str, File]:
    """Builds model.safetensors.index.json, and returns it as {name: file}, or {} for one shard."""
    if len(shards) == 1:
        return {}
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    name = MODEL_FILES[0] + INDEX_SUFFIX
    return {name: json_file(name, index)}


def _adapter_contents(plan: Plan) -> Contents:
    """Returns the files of a release that is an unmerged adapter, as PEFT would save them.

    The float tensors are cast to the recipe's `serving.dtype`, unless that is "keep".
    """
    (adapter,) = plan.release.adapters
    tensors = {
        name_in_file(key): cast(tensor, plan.dtype)
        if plan.dtype != "keep" and tensor.dtype in PLAIN_FLOATS
        else tensor
        for key, tensor in adapter.tensors.items()
    }
    # A config.json would make loaders take the folder for a whole model.
    files = {name: file for name, file in plan.release.model.files.items() if name != CONFIG}
    files[ADAPTER_CONFIG] = json_file(ADAPTER_CONFIG, dict(adapter.config))
    causes = {name_in_file(key): plan.causes.get(plain_name(key), ()) for key in adapter.tensors}
    in_vllm, remark = plan_vllm(plan)
    record = ModelRecord(
        kind="adapter",
        architecture=plan.architecture,
        vocabulary_tensors=tuple(
            PEFT_PREFIX + key
            for key in adapter.saved()
            if vocabulary_axes(plan.release.model).get(plain_name(key)) == 0
            # The card resizes the base to these, which would resize such a model's audio codes.
            if not has_audio_vocabulary(plan.release.model)
        ),
        tokens_without_rows=_tokens_without_rows(plan),
        vllm=in_vllm,
    )
    return Contents({ADAPTER_FILES[0]: in_aligned_order(tensors)}, files, causes, record, (remark,))


def _tokens_without_rows(plan: Plan) -> tuple[str, ...]:
    """Returns the tokenizer's tokens whose ids lie past the last row of the embedding.

    Some public models ship such tokens, and they are allowed. Raises InputError for one that the
    base's tokenizer lacks or, if that is not at hand, that is not special: training added it
    without resizing the model.
    """
    model, base = plan.release.model, plan.inputs.base
    rows = vocab_size(model)
    if not rows or not vocabulary_axes(model):
        return ()
    tokens = read_tokens(model.files)
    past = tokens.beyond_rows(rows)
    published = (read_tokens(base.files).ids if base and past else None) or tokens.special
    if unexpected := [token for token in past if token not in published]:
        raise InputError(
            f"The tokenizer has tokens past the {rows} rows of {model.label}:{listed(unexpected)}\n"
            "They were added without resizing the model. To give them rows, set "
            "vocab.pad_to_multiple: 1."
        )
    return tuple(past)
