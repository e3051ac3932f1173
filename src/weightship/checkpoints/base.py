"""Finds the base model that an adapter names, and checks that a run merges into that base.

An adapter merged into other weights than it was trained on still loads and runs, so nothing later
would show the mistake. `resolve_named_base` reads the name as the trainer meant it, and
`check_bases` compares that model with the base that the run opened.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import NO_WEIGHTS, Checkpoint, build_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_settings import read_training_config
from weightship.errors import Error, InputError
from weightship.recipe.settings import Loading, Recipe
from weightship.references import hub_id_in_cache, is_hub_id, is_url, path_or_hub_id
from weightship.storage.files import File
from weightship.storage.folders import Location
from weightship.storage.locate import locate
from weightship.storage.paths import is_path_or_url
from weightship.storage.text import read_json_object
from weightship.tensors.compare import differing_samples
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

_HINT = (
    "Set base: to the model that it was trained on or, if this is meant, allow_other_base: true."
)
_QUANTISED = re.compile(r"([-_.](unsloth|bnb|4-?bit|8-?bit|nf4|fp8|gptq|awq|int[48]|dynamic))+$")
_TUNED = re.compile(r"[-_.](instruct|it|chat)(?=[-_.]|$)")


def open_adapter_config(checkpoint: Checkpoint) -> File | None:
    """Opens the adapter_config.json of the checkpoint's adapter, or returns None if it has none.

    The file normally lies beside the weights. If training_config.json names a `lora.adapter_path`,
    the config in that folder counts instead, and InputError is raised if it cannot be read.
    """
    training = read_training_config(checkpoint)
    path = training.lora.get("adapter_path") if training and training.lora else None
    if not path:
        return checkpoint.files.get(ADAPTER_CONFIG)
    try:
        folder = next(_candidate_folders(str(path), checkpoint), None)
        return locate(str(folder or path)).folder.open(ADAPTER_CONFIG)
    except InputError as error:
        raise InputError(
            f"{error}\nIt is the lora.adapter_path of the training_config.json beside "
            f"{checkpoint.label}, and its settings rule the merge."
        ) from error


def resolve_named_base(checkpoint: Checkpoint, adapter_config: File | None) -> str | None:
    """Returns the base model that a checkpoint names, or None if it names none.

    The name comes from training_config.json, or else from `adapter_config`. The result is an
    absolute path, a URL, or a Hub id, with the revision that was trained on where that is recorded.
    """
    if training := read_training_config(checkpoint):
        return _resolve_as_trainer_did(training.model_name, checkpoint)
    settings = read_json_object(adapter_config) if adapter_config else {}
    if not settings.get("base_model_name_or_path"):
        return None
    reference = _resolve_as_trainer_did(str(settings["base_model_name_or_path"]), checkpoint)
    if settings.get("revision") and not reference.startswith("/"):
        return f"{reference}@{settings['revision']}"
    return reference


def check_bases(inputs: Inputs) -> Iterator[str]:
    """Checks that a run's adapters are merged into the base models that they were trained on.

    Yields notes for the run's report, such as that the named base is not at hand to compare. An
    adapter that names no base is not compared. Nothing is checked under `lora.base_is_residual`,
    where the base is meant to differ.

    Raises:
        InputError: If a base is known to be another model and `allow_other_base` is not set, or if
            the base is a release that already has the adapter merged.
    """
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


def open_named_base(reference: str, adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    """Opens `reference`, the base model that `adapter` names, as it was during training.

    A link such as `latest` is followed to the release that it led to at that time. A path in
    another machine's Hub cache is tried as a Hub id, and no weights are downloaded from the Hub.
    Returns None if the model cannot be opened.
    """
    is_own = adapter.label == inputs.origin.location
    training, is_witnessed = (inputs.training, inputs.is_witnessed) if is_own else (None, False)
    try:
        if is_path_or_url(reference):
            location = locate(
                inputs.lineage.base_at_training(reference, adapter, training, is_witnessed)
            )
        else:
            from weightship.storage.hub import open_repository

            location = Location(open_repository(reference, download=False))
        return build_checkpoint(location, read_weights(location, Hints()))
    except Error:
        in_cache = hub_id_in_cache(reference)  # It may be a path in another machine's Hub cache.
        return open_named_base(in_cache, adapter, inputs) if in_cache else None


def open_base_without_weights(name: str, checkpoint: Checkpoint) -> Checkpoint:
    """Opens the base that a checkpoint's trainer recorded as `name`, but downloads no weights.

    Raises InputError if nothing has that name, or if it is a URL, which no trainer records.
    """
    if is_url(name):
        raise InputError(f"{checkpoint.label} names a URL as its base.")
    location = locate(_resolve_as_trainer_did(name, checkpoint))
    weights = NO_WEIGHTS if location.folder.commit else read_weights(location, Hints())
    return build_checkpoint(location, weights)


def has_same_weight_files(one: Checkpoint, other: Checkpoint) -> bool:
    """Tells whether two checkpoints were opened from the very same weight files.

    It compares the files' fingerprints, such as inode, size and times, so a copy does not count.
    """
    files = ([file.fingerprint for file in each.weights.files] for each in (one, other))
    return next(files) == next(files)


def find_difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """Compares samples of two models' tensors, and returns the name of one that differs.

    Returns None if all samples agree, and the words "its number of layers" for models of different
    depths. Only float tensors that both models have are compared, and at most 32 if a file is
    remote. If either model is quantised, only the matrices that both store unquantised are
    compared, such as the embeddings, and depths are not.
    """
    first, second = _comparable_tensors(one), _comparable_tensors(other)
    if _is_quantised(one) or _is_quantised(other):
        # Norms are left out, since AWQ and SmoothQuant fold their scales into them.
        first = {n: t for n, t in first.items() if n in second and _are_both_matrices(t, second[n])}
    elif first.keys() & second.keys() and _last_layer_index(first) != _last_layer_index(second):
        return "its number of layers"
    return next(differing_samples(first, second), None)


def _resolve_as_trainer_did(text: str, checkpoint: Checkpoint) -> str:
    """Turns the base model's name that a trainer recorded into an absolute path, URL or Hub id.

    `text` may be relative to the trainer's working folder, which is unknown. So a model folder of
    that name is first looked for in and above the checkpoint's folder, and then `text` is resolved
    from the current folder. Raises InputError if a `text` in the form of a Hub id then leads to the
    checkpoint's own output folder.
    """
    for folder in _candidate_folders(text, checkpoint):
        if not is_hub_id(text) or not Path(checkpoint.label).is_relative_to(folder):
            if (folder / CONFIG).exists():
                return str(folder)
        # Outputs are often named after the model: `out/acme/tiny/checkpoint-10` for `acme/tiny`.
        elif _may_be_a_base(folder, checkpoint) and not _is_on_the_hub(text):
            return str(folder)
    reference = path_or_hub_id(text, Path.cwd())
    if (
        is_hub_id(text)
        and reference.startswith("/")
        and Path(checkpoint.label).is_relative_to(reference)
    ):
        raise InputError(
            f"{checkpoint.label} names the base {text}, which from here is its own output folder."
            "\nSet base: to the model that it was trained on, or run from another folder."
        )
    return reference


def _candidate_folders(text: str, checkpoint: Checkpoint) -> Iterator[Path]:
    """Yields the existing folders that a trainer may have meant by the path `text`.

    A relative path started at the trainer's working folder, which is not recorded. So `text` is
    tried from the checkpoint's folder, and then from each folder above it. Yields nothing for a
    checkpoint that is not on a disk.
    """
    if checkpoint.label.startswith("/"):
        for start in (Path(checkpoint.label), *Path(checkpoint.label).parents):
            if os.path.isdir(start / text):  # noqa: PTH112 - Path.is_dir raises on a long name
                yield Path(os.path.normpath(start / text))


def _may_be_a_base(folder: Path, checkpoint: Checkpoint) -> bool:
    """Tells whether `folder` may hold the base model of a checkpoint that lies inside it.

    It must have a config.json that is no newer than the checkpoint, and no trainer's output such as
    `checkpoint-*`. Always False for a checkpoint that has a step number.
    """
    config = folder / CONFIG
    return (
        config.exists()
        and config.stat().st_mtime <= checkpoint.origin.written_at
        and checkpoint.origin.step is None
        and not any(any(folder.glob(sign)) for sign in ("checkpoint-*", "train*_*.*"))
    )


def _is_on_the_hub(text: str) -> bool:
    """Tells whether the text resolves to a Hub repository that can be opened."""
    try:
        return locate(text).folder.commit is not None
    except InputError:
        return False


def _check_base(
    inputs: Inputs, adapter: Checkpoint, config: File | None, base: Checkpoint, own: Checkpoint
) -> Iterator[str]:
    """Checks that `base` is the model that `adapter` was trained on, and yields report notes.

    Raises InputError if `base` is a release that already has the adapter merged, or if it is known
    to be another model and `allow_other_base` is not set.

    Args:
        config: The adapter's adapter_config.json, which names the model that it was trained on. If
            no model is named, there is no comparison.
        base: The weights that the adapter is about to be merged into.
        own: The run's checkpoint. It is `adapter` itself, unless that comes from `lora.adapters`.
            Such a further adapter may also have been trained on a release of `own`.
    """
    recipe, lineage = inputs.settings, inputs.lineage
    if lineage.has_merged(base, adapter):
        raise InputError(
            f"The base of {adapter.label}, {base.label}, is a release into which it is merged "
            "already.\nSet base: to the model that it was trained on."
        )
    try:
        reference = resolve_named_base(adapter, config)
    except Error:
        reference = None
    if reference is None:
        return
    # A witness is better evidence than file times, unless the recipe turns its check off.
    is_unchecked = isinstance(recipe, Recipe) and not recipe.verify.behaviour
    has_witness = adapter is own and inputs.witness is not None and not is_unchecked
    if reference == base.label and not has_witness and _is_overwritten_since(base, adapter):
        yield _refuse_or_note(recipe, adapter, base, "was saved over after the adapter was written")
    if named := _open_former_revision(reference, adapter, inputs):
        reference = f"{reference}@{named.commit}"
    elif adapter is own and not recipe.base:
        return
    named = named or open_named_base(reference, adapter, inputs)
    if named is None or (
        not has_same_weight_files(named, base) and _is_overwritten_since(named, adapter)
    ):
        if _is_known_by_name_to_differ(reference, base):
            yield _refuse_or_note(
                recipe, adapter, base, f"is not {reference}, on which it was trained"
            )
        else:
            yield f"Training saw the base {reference}, which is not at hand to compare."
        return
    if has_same_weight_files(named, base) or (
        adapter is not own and lineage.has_merged(named, own)
    ):
        return
    if tensor := find_difference(named, base):
        yield _refuse_or_note(
            recipe, adapter, base, f"differs from {reference}, on which it was trained, in {tensor}"
        )
    elif _is_quantised(named) != _is_quantised(base):
        yield f"Training saw {reference}, which is {base.label} stored at another precision."


def _open_former_revision(reference: str, adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    """Opens the Hub model `reference` at the commit that was current when `adapter` was saved.

    Returns None unless `reference` is a Hub id with no revision, the model has had a newer commit,
    and the earlier commit can be opened.
    """
    if not is_hub_id(reference) or "@" in reference:
        return None
    from weightship.storage.hub import former_commit

    try:
        commit = former_commit(reference, adapter.origin.written_at)
    except Error:
        return None
    return open_named_base(f"{reference}@{commit}", adapter, inputs) if commit else None


def _is_overwritten_since(base: Checkpoint, adapter: Checkpoint) -> bool:
    """Tells whether the base was saved again, in place, after the adapter was written.

    It was if its config.json was created before the adapter was written, and both that file and the
    weights were modified afterwards. A mere copy would have been created afterwards too. Returns
    False if the creation time is unknown.
    """
    config, trained = base.files.get(CONFIG), adapter.origin.written_at
    if config is None or config.created_at is None or config.created_at > trained:
        return False
    return min(config.written_at, base.origin.written_at) > trained


def _comparable_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns a model's unquantised float tensors, renamed so that two saves can be compared.

    Prefixes such as DDP's `module.`, `model.` and `transformer.` are removed from the names.
    """
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    # A body that is saved alone lacks its prefix, and transformers 5 moved the towers below one.
    prefix = re.compile(r"^((model|transformer|language_model|bert|roberta|distilbert)\.)+")
    return {prefix.sub("", n): t for n, t in tensors.items() if t.dtype in PLAIN_FLOATS}


def _last_layer_index(tensors: Mapping[str, Tensor]) -> int:
    """Returns the highest N among tensor names that start like `layers.N.` or `h.N.`, or else 0."""
    numbers = (re.match(r"(layers|h|encoder\.layers?)\.(\d+)\.", name) for name in tensors)
    return max((int(found[2]) for found in numbers if found), default=0)


def _are_both_matrices(one: Tensor, other: Tensor) -> bool:
    """Tells whether both tensors have two dimensions, neither of which has size 1.

    That rules out vectors, and the single column into which bitsandbytes packs a 4-bit weight.
    """
    return len(one.shape) == 2 == len(other.shape) and 1 not in (*one.shape, *other.shape)


def _is_quantised(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint's config.json has a `quantization_config`."""
    return bool((checkpoint.json(CONFIG) or {}).get("quantization_config"))


def _is_known_by_name_to_differ(reference: str, base: Checkpoint) -> bool:
    """Tells whether their names alone show `base` and `reference` to be different models.

    It is for when `reference` cannot be opened. Two Hub models differ if `reference` pins another
    commit of `base`, or if neither name ends with the other once suffixes such as `-bnb-4bit` are
    removed. A folder's name says little, so it counts only where the names differ just by a suffix
    of instruction tuning, as `llama` and `llama-instruct` do.
    """
    named = hub_id_in_cache(reference) or reference
    one, other = (
        _QUANTISED.sub("", label.partition("@")[0].rpartition("/")[2].lower())
        for label in (named, hub_id_in_cache(base.label) or base.label)
    )
    if base.commit and not is_path_or_url(named):
        repository, _, revision = named.partition("@")
        is_commit = repository == base.label and re.fullmatch(r"[0-9a-f]{40}", revision)
        return (
            revision != base.commit
            if is_commit
            else not (one.endswith(other) or other.endswith(one))
        )
    untuned = {re.sub(r"[-_.](base|pt)$", "", _TUNED.sub("", name)) for name in (one, other)}
    return len(untuned) == 1 and bool(_TUNED.search(one)) != bool(_TUNED.search(other))


def _refuse_or_note(recipe: Loading, adapter: Checkpoint, base: Checkpoint, how: str) -> str:
    """Raises InputError for a wrong base, or returns a note if `allow_other_base` permits it.

    `how` completes the sentence "The base ...", as in "differs from X in Y".
    """
    if not recipe.allow_other_base:
        raise InputError(f"The base of {adapter.label}, {base.label}, {how}.\n{_HINT}")
    return f"As allow_other_base permits, the base {base.label} {how}."
