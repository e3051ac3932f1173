"""The GGUF target: converts to F16, quantises, writes the Modelfile, and checks each of them."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from weightship.changes import Change, remark
from weightship.checks.logits import MAX_KL, Match, Quality, kl_limit_requirement
from weightship.errors import InputError
from weightship.inference.decoding import Replies
from weightship.model.plan import Plan
from weightship.processes.isolated import run_isolated
from weightship.progress import format_size
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check, FileRecord
from weightship.release.output import serving_name
from weightship.release.writing import write_file
from weightship.storage.files import File, LocalFile, MemoryFile
from weightship.storage.text import digest_of
from weightship.targets.gguf.installation import find_llama_cpp, find_ollama, require_llama_cpp
from weightship.targets.model_folder import sync_and_hash
from weightship.targets.target import (
    Command,
    Reference,
    SavedModel,
    Target,
    Written,
    tokenizer_of,
    worker_threads,
)

if TYPE_CHECKING:
    from weightship.model.model import Model

# The largest mean KL from the saved model that each type may have, unless the recipe sets another.
DEFAULT_MAX_KL = {
    "F16": MAX_KL,
    "BF16": 0.03,
    "Q8_0": 0.05,
    "Q6_K": 0.2,
    "Q5_K_M": 0.3,
    "Q5_K_S": 0.3,
    "Q4_K_M": 0.6,
    "Q4_K_S": 0.6,
    "Q3_K_L": 1.0,
    "Q3_K_M": 1.0,
    "Q3_K_S": 1.5,
    "Q2_K": 3.0,
}
# The converter writes these. F16 is always made, since the other files are checked against it.
_CONVERTED = ("F16", "BF16")
# Upper bounds, by the start of a type's name. Where rows are no multiple of 256 long, a K-quant
# falls back to a larger type.
_BITS_PER_WEIGHT = {
    "F": 16,
    "B": 16,
    "Q8": 8.5,
    "Q6": 8.5,
    "Q5": 8.5,
    "Q4": 7,
    "Q3": 6.5,
    "Q2": 6.5,
}
_SPARE_BYTES = 64 << 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufTarget(Target):
    """Exports `gguf/`: a GGUF file of each type that the recipe lists, and an Ollama Modelfile."""

    settings: Gguf
    name: ClassVar[str] = "gguf"
    title: ClassVar[str] = "export-GGUF"
    libraries: ClassVar[tuple[str, ...]] = ("gguf",)

    @classmethod
    def missing_runtimes(cls) -> list[str]:
        """Returns `["Ollama"]` if Ollama, which checks the Modelfile, is not installed, else []."""
        return [] if find_ollama() else ["Ollama"]

    def inputs(self) -> list[File]:
        """Opens two files of the installed llama.cpp: its converter's base.py, and libllama.

        They count as inputs of the release, because another version may write other bytes. Raises
        InputError if llama.cpp is not installed.
        """
        converter, llama_cpp = require_llama_cpp()
        paths = (converter / "conversion/base.py", llama_cpp.library("llama"))
        return [LocalFile(path) for path in paths]

    def required_checks(self) -> tuple[str, ...]:
        """Returns a requirement such as "gguf Q8_0 KL at most 0.1" for each entry of `gguf.max_kl`.

        An existing release that was not checked against those limits is not up to date.
        """
        limits = sorted(self.settings.max_kl.items())
        return tuple(
            name
            for file_type, limit in limits
            for name in kl_limit_requirement(f"gguf {file_type}", limit)
        )

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns a sentence on which GGUF files will be written, before anything is.

        Raises InputError if llama.cpp is missing or cannot convert and run the planned model, or if
        `plan` is None because the recipe has no checkpoint.
        """
        from weightship.targets.gguf.architectures import require_supported

        if plan is None:
            raise InputError("gguf needs a checkpoint.")
        require_supported(plan, *require_llama_cpp())
        return (self._description(plan.release.model),)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes a GGUF file of each type in `gguf.types` into `folder`, and an Ollama Modelfile.

        The saved `model` is converted to F16, from which the quantised types are made. An F16 file
        that the recipe does not list is marked for removal after the check. The Modelfile names the
        first listed type, and is left out if Ollama cannot match the chat template. Returns the
        files' hashes.
        """
        from weightship.targets.gguf.converter import ConversionJob, convert
        from weightship.targets.gguf.file_checks import require_finite_weights
        from weightship.targets.gguf.metadata import gguf_metadata
        from weightship.targets.gguf.quantising import quantise

        assert model is not None
        converter, llama_cpp = require_llama_cpp()
        paths = {t: folder / f"{serving_name(model.name)}-{t}.gguf" for t in self._types}
        self._require_free_space(model, folder.parent)
        folder.mkdir()
        tokenizer = tokenizer_of(model.planned)
        _log.info("Converting to GGUF")
        with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
            job = ConversionJob(
                converter=converter,
                model=model.folder,
                outputs={t: path for t, path in paths.items() if t in _CONVERTED},
                metadata=gguf_metadata(model.planned, tokenizer, model.name),
                trust_remote_code=model.planned.trust_remote_code,
                scratch=Path(scratch),
            )
            run_isolated(convert, job)
        require_finite_weights(paths["F16"])
        quantised = {t: path for t, path in paths.items() if t not in _CONVERTED}
        records = run_isolated(quantise, llama_cpp, paths["F16"], quantised) if quantised else {}
        files = {
            paths[t].name: records.get(t) or sync_and_hash(paths[t]) for t in self.settings.types
        }
        files |= _write_modelfile(model.planned, tokenizer, paths[self.settings.types[0]])
        return Written(
            files,
            identity=digest_of({name: record.sha256 for name, record in files.items()}),
            changes=(self._description(model.planned),),
            scaffolding=() if "F16" in self.settings.types else (paths["F16"].name,),
        )

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Checks the GGUF files in `folder` against the saved model, or raises CheckFailed.

        llama-server and Ollama must build the same prompts as transformers. Then llama.cpp runs the
        files, to check their logits and stop tokens, and that they do not overflow.
        """
        import numpy as np

        from weightship.inference.chat import probe_ids, stop_ids
        from weightship.targets.gguf.file_checks import CheckJob, OverflowsWithoutBlas, check_files
        from weightship.targets.gguf.modelfile import MODELFILE
        from weightship.targets.gguf.ollama import check_modelfile
        from weightship.targets.gguf.prompts import check_prompts

        assert reference is not None
        llama_cpp, model = require_llama_cpp()[1], reference.model
        tokenizer, files = tokenizer_of(model), _find_files(folder, self._types)
        ids, text_length = probe_ids(model, tokenizer)
        # The quick checks first. One file will do: the others are shown to have the same metadata.
        prompts = check_prompts(llama_cpp, files["F16"], model, tokenizer)
        prompts += check_modelfile(folder / MODELFILE, model, tokenizer)
        _log.info("Running %s in float32", reference.label)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".npy") as logits:
            np.save(logits.name, reference.logits_at(ids))
            check_job = CheckJob(
                llama_cpp=llama_cpp,
                files=files,
                released=self.settings.types,
                ids=ids,
                text_length=text_length,
                logits=Path(logits.name),
                stops={index: tokenizer.decode([index]) for index in stop_ids(model, tokenizer)},
                criteria={file_type: self._criterion(file_type) for file_type in files},
                threads=worker_threads(),
            )
            try:
                file_checks = run_isolated(check_files, check_job)
            except OverflowsWithoutBlas:
                # The F16 file may serve only to check other files, which do not overflow.
                file_checks = run_isolated(check_files, replace(check_job, needs_blas=True))
        return (*file_checks, *prompts)

    def replies(self, folder: Path, prompts: Sequence[list[int]], stops: list[int]) -> Replies:
        """Returns each released GGUF file's likeliest next tokens after the tokenized `prompts`.

        The result also holds a greedy reply of up to 20 tokens to the first prompt, which ends at
        any of `stops`. `verify --server` uses them to recognise a server that runs one of the
        files.
        """
        from weightship.targets.gguf.libllama import record_replies

        llama_cpp, files = require_llama_cpp()[1], _find_files(folder, self.settings.types)
        return run_isolated(record_replies, llama_cpp, files, prompts, stops, worker_threads())

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns a llama-server command per GGUF file, and `ollama create` for a Modelfile."""
        llama_cpp, alias = find_llama_cpp(), serving_name(name)
        server = _command_name("llama-server", llama_cpp.server if llama_cpp else None)
        models = (file for file in files if file.endswith(".gguf"))
        commands = [[server, "--model", f"{folder}/{model}", "--alias", alias] for model in models]
        if "Modelfile" in files:
            ollama = _command_name("ollama", find_ollama())
            commands.append([ollama, "create", alias, "--file", f"{folder}/Modelfile"])
        return commands

    @property
    def _types(self) -> tuple[str, ...]:
        """The GGUF types to write: F16, which the checks need, then the rest of `gguf.types`."""
        return tuple(dict.fromkeys(("F16", *self.settings.types)))

    def _criterion(self, file_type: str) -> Match | Quality:
        """Returns the criterion by which a GGUF file's logits are compared with the saved model's.

        The F16 file must match closely. Any other type only has a limit on the mean KL, from
        `gguf.max_kl` or the default for that type.
        """
        limits = DEFAULT_MAX_KL | self.settings.max_kl
        if file_type == "F16":
            fault = "In llama.cpp, the F16 file does not answer like the saved model"
            hint = "llama.cpp may lack a setting of config.json, such as another hidden_act."
            return Match("gguf F16 in llama.cpp", fault, hint, limits[file_type])
        hint = "Choose a larger type, or raise gguf.max_kl."
        return Quality(
            f"gguf {file_type} quality", f"The {file_type} file", hint, limits[file_type]
        )

    def _description(self, model: "Model") -> Change:
        """Returns a sentence on which GGUF files `gguf/` holds, for the release's changes."""
        part = " of the text model alone" if "text_config" in model.json() else ""
        return remark(f"`gguf/` has GGUF files{part}: {', '.join(self.settings.types)}.")

    def _require_free_space(self, model: SavedModel, folder: Path) -> None:
        """Raises InputError if `folder`'s disk has less room than the GGUF files may need.

        The need is an upper estimate, and includes the F16 file.
        """
        bits = sum(
            next(n for k, n in _BITS_PER_WEIGHT.items() if t.startswith(k)) for t in self._types
        )
        needed = _SPARE_BYTES + bits / 8 * sum(tensor.numel for tensor in model.tensors.values())
        if (free := shutil.disk_usage(folder).free) < needed:
            raise InputError(
                f"The GGUF files need {format_size(needed)}, with the F16 file that the proof "
                f"rests on, but the disk that holds {folder.parent.parent} has "
                f"{format_size(free)} free.\n"
                "Free some space, or choose another output (for a store, another `staging`)."
            )


def _command_name(name: str, installed: Path | None) -> str:
    """Returns how to call a program: by `name` if that is on PATH, else by its `installed` path.

    If `installed` is None, it returns `name` all the same.
    """
    return str(installed) if installed and not shutil.which(name) else name


def _find_files(folder: Path, types: tuple[str, ...]) -> dict[str, Path]:
    """Returns the path in `folder` of the GGUF file of each type."""
    return {file_type: next(folder.glob(f"*-{file_type}.gguf")) for file_type in types}


def _write_modelfile(model: "Model", tokenizer: Any, gguf_file: Path) -> Mapping[str, FileRecord]:
    """Writes an Ollama Modelfile for `gguf_file` beside it, and returns its size and hash by name.

    If the chat template cannot be rewritten for Ollama, it writes nothing and returns {}. The
    Modelfile's check later reports why.
    """
    from weightship.targets.gguf.modelfile import MODELFILE, NoEqualTemplate, render_modelfile

    try:
        content = MemoryFile(MODELFILE, render_modelfile(model, tokenizer, gguf_file.name).encode())
    except NoEqualTemplate:
        return {}
    return {MODELFILE: write_file(gguf_file.with_name(MODELFILE), content)}
