"""Refuses a checkpoint that was not written whole, although it may still load.

There are four kinds of fault:

- Missing files. A trainer that keeps its last few checkpoints deletes the oldest file by file, in
  no useful order. What is left may load, with the base's tokenizer or template in place of the
  trained ones.
- Mixed saves. A save that was killed while overwriting an older one leaves shards of both.
- Zeros from a stalled download, which `truncation` recognises.
- Tensors that fail the CRC-32 of their archive.

`check_integrity` looks at what opening a checkpoint shows. Holes of zeros and checksums take every
byte, so the writers gather evidence as they read, and `check_read_evidence` judges it. A recipe
overrules any of the four with `files.known_whole`.
"""

import contextlib
import fnmatch
import glob
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import (
    CONFIG,
    GENERATION_CONFIG,
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.checkpoints.files.truncation import describe_stalled_hole, describe_stalled_tail
from weightship.checkpoints.formats import hct
from weightship.checkpoints.formats.hugging_face import INDEX_SUFFIX
from weightship.checkpoints.trainers.hf_trainer import RANDOM_STATE, TRAINER_STATE
from weightship.checkpoints.training.run import is_of_another_training, was_added_later
from weightship.checkpoints.training.steps import (
    is_step_name,
    open_step_folder,
    real_path,
    series_of,
    step_of,
)
from weightship.errors import InputError, listed
from weightship.recipe.settings import Files
from weightship.storage.files import File
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.text import read_json_object
from weightship.tensors.digests import Extent, IntegrityEvidence, extent_of, find_crc_failures
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import stored_parts

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NEIGHBOURS = 2  # On each side: the nearest may be half removed as well.

# Besides the tokenizer and the template, the files without which a model loads as another model.
_PART_OF_THE_MODEL = re.compile(
    r"((adapter|training|generation|(video_)?preprocessor|processor|sentence_bert)_)?config\.json"
    r"|modules\.json|config_sentence_transformers\.json|\d+_(Pooling|Dense)"
    r"|additional_chat_templates|(non_lora.*|.*projector.*|.*_head)\.(bin|pt|safetensors)"
)
_NEEDS_NO_VOCABULARY = re.compile(r"(ByT5|Canine|Dia|Perceiver)Tokenizer")
_OTHER_VOCABULARY = re.compile(r".*vocab.*|.*\.tokenizer|byte_maps\.json")

_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}(/|$)")


class HalfWritten(InputError):
    """An input looks half-written. The message ends with the recipe line that overrules this."""


def check_integrity(checkpoint: Checkpoint, files: Files) -> None:
    """Raises InputError if a checkpoint lacks shards or tensors, or looks half-written.

    A float tensor of shape (0,) counts as missing: ZeRO-3 saves those if its parameters are not
    gathered first.
    """
    weights = checkpoint.weights
    if weights.faults:
        raise InputError(f"{checkpoint.label} is incomplete:{listed(weights.faults)}")
    empty = [n for n, t in weights.tensors.items() if t.shape == (0,) and t.dtype in PLAIN_FLOATS]
    if empty or not weights.tensors:
        raise InputError(
            f"{checkpoint.label} has {'empty' if empty else 'no'} tensors, as happens when ZeRO-3 "
            f"parameters are not gathered before saving.{listed(empty)}\nName DeepSpeed's "
            "global_stepN folder, or save with stage3_gather_16bit_weights_on_model_save."
        )
    check_not_half_written(checkpoint, files)


def check_not_half_written(checkpoint: Checkpoint, files: Files) -> None:
    """Raises HalfWritten if a checkpoint has lost files, mixes two saves, or was cut short.

    A weight file counts as cut short if it ends in zeros such as a stalled download leaves; HCT
    files are exempt. Only the last few bytes of each are read, unless those are zeros. A weight
    file that the recipe's `files.known_whole` names is not read, and switches off the first two
    checks.
    """
    in_doubt = _files_to_check(checkpoint, files)
    if len(in_doubt) == len(checkpoint.weights.files):
        _check_no_file_is_missing(checkpoint)
        _check_one_save(checkpoint)
    if checkpoint.weights.format != hct.FORMAT:
        for file in in_doubt:
            if zeros := describe_stalled_tail(file, checkpoint.weights.tensors):
                raise _stalled_download_error(file, zeros)


def check_read_evidence(
    checkpoints: Iterable[Checkpoint], files: Files, evidence: Mapping[Extent, IntegrityEvidence]
) -> None:
    """Raises HalfWritten if tensors failed their CRC-32, or held a stalled download's zeros.

    It judges what was seen while the weights of `checkpoints` were read to write the release. HCT
    checkpoints are skipped.

    Args:
        files: The recipe's `files`, whose `known_whole` exempts a file.
        evidence: The CRC-32 of each stored tensor, and the position of a run of zeros in it, by the
            tensor's file and byte range.
    """
    crcs = {extent: seen.crc for extent, seen in evidence.items() if seen.crc is not None}
    zeros = defaultdict(list)
    for (label, _, _), seen in evidence.items():
        if seen.zeros_at is not None:
            zeros[label].append(seen.zeros_at)
    for checkpoint in (each for own in checkpoints for each in (own, *own.extra_weights.values())):
        if checkpoint.weights.format == hct.FORMAT:
            continue
        tensors = checkpoint.weights.tensors
        in_doubt = {file.label: file for file in _files_to_check(checkpoint, files)}
        parts = stored_parts(*tensors.values()) if crcs else []
        read = [part for part in parts if extent_of(part) in crcs and part.file.label in in_doubt]
        for part in find_crc_failures(read, crcs):
            raise HalfWritten(
                f"{part.file.label} is damaged: the values of a tensor fail the archive's "
                "checksum (CRC-32).\nCopy it again, or use another checkpoint. "
                + _known_whole_hint("If it was changed in place on purpose", part.file.label, 2)
            )
        for label, file in in_doubt.items():
            if label in zeros and (hole := describe_stalled_hole(file, zeros[label], tensors)):
                raise _stalled_download_error(file, hole)


def _check_no_file_is_missing(checkpoint: Checkpoint) -> None:
    """Raises HalfWritten if a folder such as `checkpoint-500` has lost a config or tokenizer file.

    The neighbouring steps show what it should have. A checkpoint outside such a folder is not
    checked.
    """
    folder = open_step_folder(checkpoint.location.folder)
    if folder and (missing := _describe_missing_files(folder)):
        raise HalfWritten(
            f"{folder.label} is half removed or half written: it {missing}.\n"
            "Use another checkpoint, or put back what it lacks. "
            + _known_whole_hint("If it is meant to be so", folder.label, 1)
        )


def _check_one_save(checkpoint: Checkpoint) -> None:
    """Raises HalfWritten if file times show that an interrupted save overwrote some shards."""
    if new := _shards_of_a_later_save(checkpoint):
        names = new[0].name + (f" and {len(new) - 1} more" if len(new) > 1 else "")
        raise HalfWritten(
            f"{checkpoint.label} mixes the shards of two saves: one that never finished wrote "
            f"{names} after the index and the other shards.\nSave again, into an empty folder. "
            + _known_whole_hint("If it is a copy of one save, or was edited", checkpoint.label, 1)
        )


def _stalled_download_error(file: File, zeros: str) -> HalfWritten:
    """Builds the error for a weight file with zeros that a stalled download seems to have left.

    `zeros` follows the file's name in the message, as in "ends in 4,096 bytes of zeros".
    """
    return HalfWritten(
        f"{file.label} {zeros}, as a stalled download or copy leaves it.\nFetch it again. "
        + _known_whole_hint("If those zeros are the model's own", file.label, 2)
    )


def _known_whole_hint(condition: str, label: str, depth: int) -> str:
    """Returns an error's hint on how to exempt a file from the integrity checks, by `known_whole`.

    Args:
        condition: The start of the hint, which says when an exemption is right.
        depth: How many of the last components of the path `label` go into the suggested pattern.
    """
    name = json.dumps(glob.escape("/".join(label.split("/")[-depth:])), ensure_ascii=False)
    return f"{condition}, add to the recipe:\n  files: {{known_whole: [{name}]}}"


def _files_to_check(checkpoint: Checkpoint, files: Files) -> list[File]:
    """Returns the checkpoint's weight files that the recipe's `files.known_whole` does not exempt.

    A pattern there may name one file, or the checkpoint's whole folder.
    """

    def is_named(label: str) -> bool:
        """Tells whether a pattern of the recipe's `files.known_whole` matches the end of a path."""
        ends = (pattern.removeprefix("./").strip("/") for pattern in files.known_whole)
        return any(fnmatch.fnmatchcase(f"/{label}", f"*/{end}") for end in ends)

    numbered = open_step_folder(checkpoint.location.folder) if files.known_whole else None
    if is_named(checkpoint.label) or (numbered and is_named(numbered.label)):
        return []
    return [file for file in checkpoint.weights.files if not is_named(file.label)]


def _describe_missing_files(folder: Folder) -> str | None:
    """Says which model files a folder such as `checkpoint-10` has lost, or returns None if none.

    The folder is compared with the neighbouring steps. Unless a finished neighbour confirms that
    nothing is missing, it is also checked for an incomplete tokenizer and a lost
    trainer_state.json.

    The text is a clause without its subject: "lacks tokenizer.json, which checkpoint-20 ... has".
    """
    is_confirmed = False
    for sibling in _neighbouring_steps(folder):
        lacking = [name for name in _model_parts(sibling) if name not in _model_parts(folder)]
        if lost := [name for name in lacking if not was_added_later(name, sibling, folder)]:
            if not is_of_another_training(folder, sibling):
                return f"lacks {', '.join(lost)}, which {_real_name(sibling)} beside it has"
        elif TRAINER_STATE in sibling.files:
            is_confirmed = True
    return (
        None
        if is_confirmed
        else _describe_partial_tokenizer(folder) or _describe_partial_trainer_state(folder)
    )


def _real_name(folder: Folder) -> str:
    """Returns a folder's name after following links."""
    return real_path(folder).rpartition("/")[2]


def _neighbouring_steps(folder: Folder) -> Iterator[Folder]:
    """Yields the checkpoint folders nearest in step to `folder`: two later, then two earlier.

    It yields fewer where there are fewer, or they cannot be opened.
    """
    above, _, name = real_path(folder).rpartition("/")
    try:
        run = locate(above or "/").folder
    except InputError:  # Permission to read a checkpoint need not extend to the folder above.
        return
    own = step_of(name) or 0
    alike = (each for each in run.folders if series_of(each) == series_of(name))
    steps = sorted((step_of(each) or 0, each) for each in alike if is_step_name(each))
    later = [name for step, name in steps if step > own]
    earlier = [name for step, name in reversed(steps) if step < own]
    for name in (*later[:_NEIGHBOURS], *earlier[:_NEIGHBOURS]):
        with contextlib.suppress(InputError):  # Rotated away just now.
            yield run.subfolder(name)


def _model_parts(folder: Folder) -> list[str]:
    """Lists the names in a folder that shape the model: configs, tokenizer, templates and heads."""
    return [
        name
        for name in (*folder.files, *folder.folders)
        if is_tokenizer_file(name) or is_chat_template(name) or _PART_OF_THE_MODEL.fullmatch(name)
    ]


def _describe_partial_tokenizer(folder: Folder) -> str | None:
    """Returns a phrase for an error if a folder has only part of a tokenizer, and otherwise None.

    An example is "has tokenizer_config.json, but no vocabulary".
    """
    if _TOKENIZER_CONFIG not in folder.files:
        # transformers saves each of these only together with the config.
        need_config = {
            "tokenizer.json",
            "special_tokens_map.json",
            "added_tokens.json",
            "merges.txt",
        }
        found = sorted(need_config.intersection(folder.files))
        return f"has {found[0]}, but no {_TOKENIZER_CONFIG}" if found else None
    if any(is_vocabulary(name) or _OTHER_VOCABULARY.fullmatch(name) for name in folder.files):
        return None
    settings = read_json_object(folder.open(_TOKENIZER_CONFIG))
    kind = str(settings.get("tokenizer_class"))
    if "auto_map" in settings or _NEEDS_NO_VOCABULARY.fullmatch(kind):
        return None
    return f"has {_TOKENIZER_CONFIG}, but no vocabulary"


def _describe_partial_trainer_state(folder: Folder) -> str | None:
    """Returns a phrase for an error if a folder has rng_state.pth but no trainer_state.json.

    That marks an interrupted deletion: a person who slims a checkpoint deletes the random state,
    and not trainer_state.json alone. Returns None for any other folder, and for one that still has
    its vocabulary and chat template.
    """
    if TRAINER_STATE in folder.files or not any(map(RANDOM_STATE.fullmatch, folder.files)):
        return None
    if any(map(is_vocabulary, folder.files)) and any(map(is_chat_template, folder.files)):
        return None
    return f"has a Trainer's random state, but no {TRAINER_STATE}, and may have lost more"


def _shards_of_a_later_save(checkpoint: Checkpoint) -> list[File]:
    """Returns the shards that an unfinished second save overwrote, as far as file times show.

    A save ends with its index file, so no shard of a finished save is newer than that. Returns []
    if the times do not fit an interrupted save, and for a checkpoint that has no index or comes
    from the Hub.
    """
    files = checkpoint.weights.files
    index = next((f for f in files if f.name.endswith(INDEX_SUFFIX)), None)
    if index is None or _is_from_the_hub(checkpoint):
        return []
    shards = [file for file in files if _SHARD.fullmatch(file.name)]
    configs = [checkpoint.files[n] for n in (CONFIG, GENERATION_CONFIG) if n in checkpoint.files]
    return _shards_rewritten_after_config(index, shards, configs)


def _is_from_the_hub(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint is on the Hub, or is a snapshot in the Hub's cache.

    A snapshot is one commit, whenever each of its files was fetched, so its file times say nothing.
    """
    return bool(checkpoint.commit or _SNAPSHOT.search(checkpoint.label))


def _shards_rewritten_after_config(
    index: File, shards: list[File], configs: list[File]
) -> list[File]:
    """Returns the shards that are newer than `index`, if an interrupted save explains their times.

    `save_pretrained` rewrites the configs in place, then each shard in order, then the index. So an
    interrupted save leaves new configs, and the first shards but not all, newer than the old index.
    Returns [] for any other pattern of times.
    """
    if not configs or _are_created_after(index, configs):
        return []
    begun = configs[0].written_at
    if begun == index.written_at and configs[0].created_at is None:
        return []  # A store counts in seconds, so an upload gives many files one time.
    new = [s for s in shards if s.written_at >= begun and s.written_at > index.written_at]
    in_order = new == shards[: len(new)] and _are_written_in_order([index, *configs, *new])
    return new if in_order and len(new) < len(shards) else []


def _are_created_after(index: File, files: Sequence[File]) -> bool:
    """Tells whether all `files` were created after the shards' `index` file was last written.

    Such files overwrote nothing of that save. Returns False where creation times are unknown.
    """
    return index.created_at is not None and all(
        file.created_at is not None and file.created_at >= index.written_at for file in files
    )


def _are_written_in_order(files: Sequence[File]) -> bool:
    """Tells whether the files' modification times never decrease along the sequence."""
    return all(a.written_at <= b.written_at for a, b in itertools.pairwise(files))
