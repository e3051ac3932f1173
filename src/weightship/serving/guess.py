"""Guesses a release's shards from names and shapes alone, with neither torch nor transformers.

It knows a whole model, a plain LoRA on linear layers, a dtype and added tokens. Nothing rests on
it: a head start is used only if the checked plan comes to the very same tensors.
"""

from weightship.checkpoints import keys
from weightship.checkpoints.companions import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_config import release_dtype
from weightship.lora.adapter import FACTORS, Adapter
from weightship.lora.arithmetic import plus_product
from weightship.lora.own_adapter import own_adapter
from weightship.model.files import overlay
from weightship.recipe.model import Recipe, Vocab
from weightship.serving.sharding import Shards, sharded
from weightship.storage.text import read_json_object
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast
from weightship.vocabulary.new_rows import NewRows
from weightship.vocabulary.tokenizer_json import TOKENIZER_JSON, added_ids

Tensors = dict[str, Tensor]


def guess_shards(recipe: Recipe, inputs: Inputs) -> Shards | None:
    """None where the release is plainly of another kind. Bad input may raise, as in planning."""
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    if inputs.adapters or recipe.vocab.describe:
        return None
    weights, lora = keys.split_peft_model(checkpoint.weights.tensors, checkpoint.label)
    if checkpoint.is_adapter_alone:
        if weights or not inputs.base:
            return None
        weights = dict(inputs.base.weights.tensors)
    source = _tied_once({n.removeprefix(keys.PEFT_PREFIX): t for n, t in weights.items()})

    sums = _sums(source, own_adapter(recipe, inputs, lora)) if lora else {}
    if sums is None or (lora and recipe.lora.merge is False):
        return None
    dtype = release_dtype(recipe.serving, checkpoint)
    tensors = {
        name: cast(sums.get(name, tensor), dtype or tensor.dtype)
        if tensor.dtype in PLAIN_FLOATS
        else tensor
        for name, tensor in source.items()
    }
    return sharded(tensors | _grown(tensors, recipe.vocab, inputs), recipe.serving.max_shard_size)


def _tied_once(tensors: Tensors) -> Tensors:
    """A state dict has the same storage under each name of a tie."""
    first_names = {tensor: name for name, tensor in reversed(tensors.items())}
    return {name: tensor for tensor, name in first_names.items()}


def _sums(source: Tensors, adapter: Adapter) -> Tensors | None:
    sums = {}
    for module in adapter.modules(FACTORS[0]):
        down, up = (adapter.tensors.get(module + suffix) for suffix in FACTORS[:2])
        weight, rank = source.get(f"{module}.weight"), adapter.rank(module)
        if not (weight and down and up and len(weight.shape) == 2):
            return None
        if (up.shape, down.shape) != ((weight.shape[0], rank), (rank, weight.shape[1])):
            return None
        sums[f"{module}.weight"] = plus_product(weight, up, down, adapter.scale(module))
    return sums if 2 * len(sums) == len(adapter.tensors) else None


def _grown(tensors: Tensors, vocab: Vocab, inputs: Inputs) -> Tensors:
    wanted = {*vocab.add_tokens, *vocab.add_special_tokens}
    if not wanted and not vocab.pad_to_multiple:
        return {}
    assert inputs.checkpoint
    files = overlay(inputs.base.files if inputs.base else {}, inputs.checkpoint.files)
    rows = read_json_object(files[CONFIG]).get("vocab_size")
    if type(rows) is not int or rows < 1:
        return {}
    # Parsing the vocabulary would take too long. Added tokens are its last, or else its first few.
    added = added_ids(files[TOKENIZER_JSON]) if TOKENIZER_JSON in files else {}
    last = max(added.values(), default=0)
    size, multiple = last + 1 if rows / 2 < last < rows else rows, vocab.pad_to_multiple or 1
    stop = -(-(size + len(wanted - added.keys())) // multiple) * multiple
    if stop == size:
        return {}
    new = NewRows(real=size, first=size, stop=stop, described={})
    return {name: new.added_to(t) for name, t in tensors.items() if t.shape[:1] == (rows,)}
