"""Whether the weights that an adapter is merged into are those that it was trained on."""

import re
from collections.abc import Iterator, Mapping

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint, checkpoint_at
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.named_base import named_base
from weightship.errors import Error, InputError
from weightship.recipe.model import Loading, Recipe
from weightship.references import hub_id_in_cache, is_hub_id
from weightship.storage.files import File
from weightship.storage.folders import Location
from weightship.storage.locate import locate
from weightship.storage.places import is_place
from weightship.tensors.compare import differing_samples
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

_HINT = (
    "Set base: to the model that it was trained on or, if this is meant, allow_other_base: true."
)
_QUANTISED = re.compile(r"([-_.](unsloth|bnb|4-?bit|8-?bit|nf4|fp8|gptq|awq|int[48]|dynamic))+$")
_TUNED = re.compile(r"[-_.](instruct|it|chat)(?=[-_.]|$)")


def check_bases(inputs: Inputs) -> Iterator[str]:
    """Raises if a base is known to be another. Yields what the report should say of them."""
    recipe, own, base = inputs.settings, inputs.checkpoint, inputs.base
    assert own is not None
    if recipe.lora.base_is_residual:
        return
    is_base_used = (
        own.is_adapter_alone or recipe.fill_missing_from_base or recipe.lora.merge is False
    )
    if base and base.weights.tensors and is_base_used:
        yield from _check_base(inputs, own, inputs.adapter_config, base, own)
    for found in inputs.adapters:
        below = base if base and own.is_adapter_alone else own
        yield from _check_base(inputs, found, found.files.get(ADAPTER_CONFIG), below, own)


def _check_base(
    inputs: Inputs, adapter: Checkpoint, config: File | None, base: Checkpoint, own: Checkpoint
) -> Iterator[str]:
    """A further adapter may also have been trained on a release of `own`, the checkpoint."""
    recipe, lineage = inputs.settings, inputs.lineage
    if lineage.has_merged(base, adapter):
        raise InputError(
            f"The base of {adapter.label}, {base.label}, is a release into which it is merged "
            "already.\nSet base: to the model that it was trained on."
        )
    try:
        reference = named_base(adapter, config)
    except Error:
        reference = None
    if reference is None:
        return
    # A witness knows better than file times, unless the recipe leaves it unchecked.
    is_unchecked = isinstance(recipe, Recipe) and not recipe.verify.behaviour
    has_witness = adapter is own and inputs.witness is not None and not is_unchecked
    if reference == base.label and not has_witness and _is_saved_over(base, adapter):
        yield _other(recipe, adapter, base, "was saved over after the adapter was written")
    if named := _as_it_was(reference, adapter, inputs):
        reference = f"{reference}@{named.commit}"
    elif adapter is own and not recipe.base:
        return
    named = named or open_named(reference, adapter, inputs)
    if named is None or (not is_one_folder(named, base) and _is_saved_over(named, adapter)):
        if _is_known_by_name_to_differ(reference, base):
            yield _other(recipe, adapter, base, f"is not {reference}, on which it was trained")
        else:
            yield f"Training saw the base {reference}, which is not at hand to compare."
        return
    if is_one_folder(named, base) or (adapter is not own and lineage.has_merged(named, own)):
        return
    if tensor := first_difference(named, base):
        yield _other(
            recipe, adapter, base, f"differs from {reference}, on which it was trained, in {tensor}"
        )
    elif _is_quantised(named) != _is_quantised(base):
        yield f"Training saw {reference}, which is {base.label} stored at another precision."


def _as_it_was(reference: str, adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    """A Hub model with no revision, if it has had a commit since the adapter was written."""
    if not is_hub_id(reference) or "@" in reference:
        return None
    from weightship.storage.hub import former_commit

    try:
        commit = former_commit(reference, adapter.origin.written_at)
    except Error:
        return None
    return open_named(f"{reference}@{commit}", adapter, inputs) if commit else None


def _is_saved_over(base: Checkpoint, adapter: Checkpoint) -> bool:
    """A copy's files are new ones. save_pretrained writes into the config.json that is there."""
    config, trained = base.files.get(CONFIG), adapter.origin.written_at
    if config is None or config.created_at is None or config.created_at > trained:
        return False
    return min(config.written_at, base.origin.written_at) > trained


def open_named(reference: str, adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    """Opens the base that an adapter's training saw, if possible. No weights are downloaded."""
    is_own = adapter.label == inputs.origin.location
    training, is_witnessed = (inputs.training, inputs.is_witnessed) if is_own else (None, False)
    try:
        if is_place(reference):
            location = locate(
                inputs.lineage.base_at_training(reference, adapter, training, is_witnessed)
            )
        else:
            from weightship.storage.hub import open_repository

            location = Location(open_repository(reference, download=False))
        return checkpoint_at(location, read_weights(location, Hints()))
    except Error:
        in_cache = hub_id_in_cache(reference)  # The path of another machine's cache.
        return open_named(in_cache, adapter, inputs) if in_cache else None


def is_one_folder(one: Checkpoint, other: Checkpoint) -> bool:
    files = ([file.fingerprint for file in each.weights.files] for each in (one, other))
    return next(files) == next(files)


def first_difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """A tensor in which two models differ. Quantisation leaves the embeddings to go by."""
    first, second = _plain(one), _plain(other)
    if _is_quantised(one) or _is_quantised(other):
        # Norms are left out, since AWQ and SmoothQuant fold their scales into them.
        first = {n: t for n, t in first.items() if n in second and _is_unpacked(t, second[n])}
    elif first.keys() & second.keys() and _depth(first) != _depth(second):
        return "its number of layers"
    return next(differing_samples(first, second), None)


def _plain(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    # A body that is saved alone lacks its prefix, and transformers 5 moved the towers below one.
    prefix = re.compile(r"^((model|transformer|language_model|bert|roberta|distilbert)\.)+")
    return {prefix.sub("", n): t for n, t in tensors.items() if t.dtype in PLAIN_FLOATS}


def _depth(tensors: Mapping[str, Tensor]) -> int:
    numbers = (re.match(r"(layers|h|encoder\.layers?)\.(\d+)\.", name) for name in tensors)
    return max((int(found[2]) for found in numbers if found), default=0)


def _is_unpacked(one: Tensor, other: Tensor) -> bool:
    return len(one.shape) == 2 == len(other.shape) and 1 not in (*one.shape, *other.shape)


def _is_quantised(checkpoint: Checkpoint) -> bool:
    return bool((checkpoint.json(CONFIG) or {}).get("quantization_config"))


def _is_known_by_name_to_differ(reference: str, base: Checkpoint) -> bool:
    """For a base that cannot be read. A folder's name says little, unless it marks a tuning."""
    named = hub_id_in_cache(reference) or reference
    one, other = (
        _QUANTISED.sub("", label.partition("@")[0].rpartition("/")[2].lower())
        for label in (named, hub_id_in_cache(base.label) or base.label)
    )
    if base.commit and not is_place(named):
        repository, _, revision = named.partition("@")
        is_commit = repository == base.label and re.fullmatch(r"[0-9a-f]{40}", revision)
        return (
            revision != base.commit
            if is_commit
            else not (one.endswith(other) or other.endswith(one))
        )
    untuned = {re.sub(r"[-_.](base|pt)$", "", _TUNED.sub("", name)) for name in (one, other)}
    return len(untuned) == 1 and bool(_TUNED.search(one)) != bool(_TUNED.search(other))


def _other(recipe: Loading, adapter: Checkpoint, base: Checkpoint, how: str) -> str:
    if not recipe.allow_other_base:
        raise InputError(f"The base of {adapter.label}, {base.label}, {how}.\n{_HINT}")
    return f"As allow_other_base permits, the base {base.label} {how}."
