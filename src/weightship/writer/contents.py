"""The files and shards that a plan comes to."""

from collections.abc import Mapping
from dataclasses import dataclass

from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES
from weightship.checkpoints.keys import PEFT_PREFIX, plain_name
from weightship.checkpoints.token_ids import read_tokens
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import is_mask_name
from weightship.model.layout import layout_of
from weightship.model.plan import Plan
from weightship.model.runtime import check_structure
from weightship.model.vocab_size import vocab_size, vocabulary_axes
from weightship.release.manifest import ModelRecord
from weightship.storage.files import File
from weightship.storage.text import json_file
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast
from weightship.writer.sharding import Shards, aligned, index_of, sharded


@dataclass(frozen=True)
class Contents:
    """What save-serving writes.

    Attributes:
        causes: What changed each tensor, by its name on disk.
    """

    shards: Shards
    files: Mapping[str, File]
    causes: Mapping[str, tuple[str, ...]]
    record: ModelRecord

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for shard in self.shards.values() for name, tensor in shard.items()}

    @property
    def nbytes(self) -> int:
        weights = sum(tensor.nbytes for tensor in self.tensors.values())
        return weights + sum(file.size for file in self.files.values())


def contents_of(plan: Plan, max_shard_size: int) -> Contents:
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
            if name in sources and axis == 0 and architecture.shapes[name][0] == vocab_size(model)
        ),
        tokens_without_rows=_tokens_without_rows(plan),
        masks=tuple(
            name
            for name, tensor in sorted(model.tensors.items())
            if tensor.dtype in PLAIN_FLOATS
            and (name in buffers or (name not in weights and is_mask_name(name)))
        ),
    )
    shards = sharded(model.tensors, max_shard_size)
    return Contents(shards, {**model.files, **index_of(shards)}, causes, record)


def _adapter_contents(plan: Plan) -> Contents:
    (adapter,) = plan.release.adapters
    tensors = {
        PEFT_PREFIX + key: cast(tensor, plan.dtype)
        if plan.dtype != "keep" and tensor.dtype in PLAIN_FLOATS
        else tensor
        for key, tensor in adapter.tensors.items()
    }
    # A config.json would make loaders take the folder for a whole model.
    files = {name: file for name, file in plan.release.model.files.items() if name != CONFIG}
    files[ADAPTER_CONFIG] = json_file(ADAPTER_CONFIG, dict(adapter.config))
    causes = {PEFT_PREFIX + key: plan.causes.get(plain_name(key), ()) for key in adapter.tensors}
    record = ModelRecord(
        kind="adapter",
        architecture=plan.architecture,
        vocabulary_tensors=tuple(
            PEFT_PREFIX + key
            for key in adapter.saved()
            if vocabulary_axes(plan.release.model).get(plain_name(key)) == 0
        ),
        tokens_without_rows=_tokens_without_rows(plan),
    )
    return Contents({ADAPTER_FILES[0]: aligned(tensors)}, files, causes, record)


def _tokens_without_rows(plan: Plan) -> tuple[str, ...]:
    """Some public models ship special tokens past their last row. Training's own are an error."""
    model, base = plan.release.model, plan.inputs.base
    rows = vocab_size(model)
    if not rows or not vocabulary_axes(model):
        return ()
    tokens = read_tokens(model.files)
    past = tokens.past(rows)
    published = read_tokens(base.files).ids if base and past else tokens.ids
    if strays := [token for token in past if token not in tokens.special or token not in published]:
        raise InputError(
            f"The tokenizer has tokens past the {rows} rows of {model.label}:{listed(strays)}\n"
            "They were added without resizing the model. To give them rows, set "
            "vocab.pad_to_multiple: 1."
        )
    return tuple(past)
