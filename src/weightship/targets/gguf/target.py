"""The GGUF target: converts to F16, quantises, and ties each file to the F16 file.

What depends on the model's task lies in a module for each `Kind`.
"""

import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from weightship.changes import Change, remark
from weightship.checkpoints.files.known_names import CARD
from weightship.checks.logits import kl_limit_requirement
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.model_tasks.registry import task_of
from weightship.model_tasks.task import AnyTask
from weightship.processes.isolated import run_isolated
from weightship.progress import format_size
from weightship.recipe.targets import Gguf
from weightship.release.manifest import Check, FileRecord, not_run
from weightship.release.output import serving_name
from weightship.release.verify import ReadBack, Scan
from weightship.release.writing import write_file
from weightship.storage.file_writer import WrittenFile
from weightship.storage.files import File, LocalFile, MemoryFile
from weightship.storage.text import digest_of
from weightship.targets.gguf import chat, embedding, ranking
from weightship.targets.gguf.installation import find_llama_cpp, find_ollama, require_llama_cpp
from weightship.targets.gguf.kind import GgufFiles, Kind, OllamaCannotServe
from weightship.targets.gguf.ollama_needs import OLLAMA
from weightship.targets.model_folder import sync_and_read_back, write_card
from weightship.targets.target import (
    Command,
    Reference,
    SavedModel,
    Target,
    Written,
    tokenizer_of,
)

_KINDS: tuple[Kind, ...] = (chat, embedding.KIND, ranking.KIND)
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
_SERVER = "llama-server"
_PROJECTOR = "mmproj-{name}-F16.gguf"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufTarget(Target):
    """Exports `gguf/`: a GGUF file of each type that the recipe lists, and an Ollama Modelfile."""

    settings: Gguf
    name: ClassVar[str] = "gguf"
    title: ClassVar[str] = "export-GGUF"
    is_streamed: ClassVar[bool] = True
    libraries: ClassVar[tuple[str, ...]] = ("gguf",)
    tasks: ClassVar[tuple[str, ...]] = tuple(task for kind in _KINDS for task in kind.TASKS)

    @classmethod
    def missing_runtimes(cls) -> list[str]:
        """Returns `["Ollama"]` if Ollama, which checks the Modelfile, is not installed, else []."""
        return [] if find_ollama() else [OLLAMA]

    def inputs(self) -> list[File]:
        """Opens two files of the installed llama.cpp: its converter's base.py, and libllama.

        They count as inputs of the release, because another version may write other bytes. Raises
        InputError if llama.cpp is not installed.
        """
        converter, llama_cpp = require_llama_cpp()
        paths = (converter / "conversion/base.py", llama_cpp.library("llama"))
        return [LocalFile(path) for path in paths]

    def required_checks(self) -> tuple[str, ...]:
        """Returns a requirement such as "gguf Q8_0 KL at most 0.1" for each limit in the recipe.

        An existing release that was not checked against those limits is not up to date.
        """
        kl, error = sorted(self.settings.max_kl.items()), sorted(self.settings.max_error.items())
        return (
            *(name for each, limit in kl for name in kl_limit_requirement(f"gguf {each}", limit)),
            *(f"gguf {each} error at most {limit:g}" for each, limit in error),
        )

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns sentences on which GGUF files will be written and how to use them.

        Raises InputError if llama.cpp is missing or cannot convert and run the planned model, if a
        trained tower would be lost, or if `plan` is None because the recipe has no checkpoint.
        Raises CheckFailed if llama.cpp would build other prompts, or lose the attention window.
        """
        from weightship.model.compat.head import require_head_is_used
        from weightship.targets.gguf.dry_run import require_convertible
        from weightship.targets.gguf.projector import check_nothing_lost, describe_towers, family_of

        if plan is None:
            raise InputError("gguf needs a checkpoint.")
        if plan.release.adapters:
            raise InputError("gguf needs a merged model; remove lora.merge: false.")
        model, task = plan.release.model, task_of(plan)
        require_head_is_used(model, "llama.cpp")
        notes = _kind_of(task).describe(model, self.settings)
        check_nothing_lost(plan, task)
        require_convertible(plan, _kind_of(task), family_of(model, task))
        return (self._description(), *describe_towers(model, task), *notes)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Writes a GGUF file of each type in `gguf.types` into `folder`, and an Ollama Modelfile.

        The saved `model` is converted to F16, from which the quantised types are made. An F16 file
        that the recipe does not list is marked for removal after the check. The Modelfile names the
        first listed type, and is left out if Ollama cannot serve the model. A vision model also
        gets a projector file. A card has the commands that serve them. Returns the files' hashes.
        """
        from weightship.targets.gguf.converter import ConversionJob, ProjectorJob, convert
        from weightship.targets.gguf.ollama_pictures import with_projector
        from weightship.targets.gguf.projector import describe_towers, family_of
        from weightship.targets.gguf.quantising import quantise
        from weightship.targets.gguf.vocabulary import text_rows

        assert model is not None
        converter, llama_cpp = require_llama_cpp()
        paths = {t: folder / f"{serving_name(model.name)}-{t}.gguf" for t in self._types}
        self._require_free_space(model, folder.parent)
        folder.mkdir()
        kind, tokenizer = _kind_of(model.task), tokenizer_of(model.planned)
        family, projector = family_of(model.planned, model.task), None
        if family:
            path = folder / _PROJECTOR.format(name=serving_name(model.name))
            settings = family.converter_settings()
            projector = ProjectorJob(path, model.name, settings, family.needs_newer_build)
        _log.info("Converting to GGUF")
        with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
            job = ConversionJob(
                converter=converter,
                model=model.folder,
                outputs={t: path for t, path in paths.items() if t in _CONVERTED},
                metadata=kind.metadata(model.planned, tokenizer, model.name),
                settings=kind.converter_settings(model.planned),
                rows=text_rows(model.planned),
                trust_remote_code=model.planned.trust_remote_code,
                scratch=Path(scratch),
                projector=projector,
            )
            # The converter has one thread, and reads the same weights.
            run_isolated(convert, job, meanwhile=model.run_reference)
        quantised = {t: path for t, path in paths.items() if t not in _CONVERTED}
        made = run_isolated(quantise, llama_cpp, paths["F16"], quantised) if quantised else {}
        released = [paths[t] for t in self.settings.types] + ([projector.path] if projector else [])
        files, read_backs = _record_files(folder, released, {paths[t]: made[t] for t in made})
        modelfile = kind.modelfile(model.planned, tokenizer, paths[self.settings.types[0]].name)
        if modelfile and family and projector:
            modelfile = with_projector(modelfile, family, projector.path.name)
        written = GgufFiles(llama_cpp, folder, paths, self.settings)
        checks, ollama_fault = _try_modelfile(kind, written, modelfile, tokenizer)
        files |= _write_modelfile(modelfile, folder) if modelfile and not ollama_fault else {}
        options = kind.server_options(model.planned, tokenizer)
        options += family.server_options() if family else ()
        with torch_lock():
            notes = kind.describe(model.planned, self.settings, ollama_fault)
        # The card is shared, so it names the programs without this machine's paths.
        commands = [
            [Path(program).name, *words, *(options if Path(program).name == _SERVER else ())]
            for program, *words in self.serve_commands(".", model.name, files)
        ]
        return Written(
            {**files, CARD: write_card(folder, self._description(), "gguf", commands)},
            identity=digest_of({name: record.sha256 for name, record in files.items()}),
            changes=(self._description(), *describe_towers(model.planned, model.task), *notes),
            checks=checks,
            serve_options={_SERVER: options} if options else {},
            scaffolding=() if "F16" in self.settings.types else (paths["F16"].name,),
            read_backs=read_backs,
        )

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Checks the GGUF files in `folder` against the saved model, or raises CheckFailed.

        Each further file must be made from the F16 file. The model's kind then runs the files.
        """
        from weightship.targets.gguf.ties import check_ties

        assert reference is not None
        llama_cpp, paths = require_llama_cpp()[1], _find_files(folder, self._types)
        ties = run_isolated(check_ties, llama_cpp, paths) if len(paths) > 1 else []
        files = GgufFiles(llama_cpp, folder, paths, self.settings)
        checks = _kind_of(reference.task).check(files, reference)
        return (*checks, *_check_towers(files, reference), *ties)

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns a llama-server command per GGUF file, and `ollama create` for a Modelfile."""
        llama_cpp, alias = find_llama_cpp(), serving_name(name)
        server = _command_name(_SERVER, llama_cpp.server if llama_cpp else None)
        projector = _PROJECTOR.format(name=alias)
        models = (file for file in files if file.endswith(".gguf") and file != projector)
        vision = ["--mmproj", f"{folder}/{projector}"] if projector in files else []
        commands = [
            [server, "--model", f"{folder}/{model}", *vision, "--alias", alias] for model in models
        ]
        if "Modelfile" in files:
            ollama = _command_name("ollama", find_ollama())
            commands.append([ollama, "create", alias, "--file", f"{folder}/Modelfile"])
        return commands

    @property
    def _types(self) -> tuple[str, ...]:
        """The GGUF types to write: F16, which the checks need, then the rest of `gguf.types`."""
        return tuple(dict.fromkeys(("F16", *self.settings.types)))

    def _description(self) -> Change:
        """Returns a sentence on which GGUF files `gguf/` holds, for the release's changes."""
        return remark(f"`gguf/` has GGUF files: {', '.join(self.settings.types)}.")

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


def _check_towers(files: GgufFiles, reference: Reference) -> list[Check]:
    """Checks a vision model's projector file, and that no trained tower is left out of GGUF."""
    from weightship.targets.gguf.ollama_pictures import check_picture_in_ollama
    from weightship.targets.gguf.pictures import check_picture
    from weightship.targets.gguf.projector import check_nothing_lost, family_of, projector_tensors
    from weightship.targets.gguf.projector_weights import check_projector_weights
    from weightship.targets.gguf.sounds import check_sound

    model, task = reference.model, reference.task
    checks = check_nothing_lost(reference.plan, task)
    if family := family_of(model, task):
        name = files.paths["F16"].name.removesuffix("-F16.gguf")
        path = files.folder / _PROJECTOR.format(name=name)
        options = _kind_of(task).server_options(model, family.tokenizer) + family.server_options()
        checks.append(check_projector_weights(path, projector_tensors(model)))
        checks += check_picture(files, path, family, reference, options)
        if family.hears:
            checks.append(check_sound(files, path, family, reference, options))
        checks += check_picture_in_ollama(files, path, family)
    return checks


def _command_name(name: str, installed: Path | None) -> str:
    """Returns how to call a program: by `name` if that is on PATH, else by its `installed` path.

    If `installed` is None, it returns `name` all the same.
    """
    return str(installed) if installed and not shutil.which(name) else name


def _find_files(folder: Path, types: tuple[str, ...]) -> dict[str, Path]:
    """Returns the path in `folder` of the model's GGUF file of each type."""
    # A projector file has the F16 file's name after a prefix.
    return {
        file_type: min(folder.glob(f"*-{file_type}.gguf"), key=lambda path: len(path.name))
        for file_type in types
    }


def _kind_of(task: AnyTask | None) -> Kind:
    """Returns the module for a model's task. A model of no known task is taken for a chat model."""
    return next((kind for kind in _KINDS if task and task.name in kind.TASKS), chat)


def _record_files(
    folder: Path, paths: Sequence[Path], made: Mapping[Path, WrittenFile]
) -> tuple[dict[str, FileRecord], dict[str, ReadBack]]:
    """Returns the records and the read-backs of files in `folder`, by name.

    Those in `made` were hashed as they were written, and the others are read now.
    """
    unread = [path.name for path in paths if path not in made]
    records, read_backs = sync_and_read_back(folder, unread) if unread else ({}, {})
    for path, written in made.items():
        records[path.name] = FileRecord(size=written.size, sha256=written.sha256)
        if written.is_read_back:
            read_backs[path.name] = ReadBack(LocalFile(path).version, Scan(written.sha256))
    return {path.name: records[path.name] for path in paths}, read_backs


def _try_modelfile(
    kind: Kind, files: GgufFiles, modelfile: str | None, tokenizer: Any
) -> tuple[tuple[Check, ...], str | None]:
    """Returns the checks of a Modelfile's text in Ollama, and how Ollama failed, if it did."""
    from weightship.targets.gguf.ollama import MODELFILE_CHECK

    try:
        return tuple(kind.try_modelfile(files, modelfile, tokenizer) if modelfile else ()), None
    except OllamaCannotServe as fault:
        return (not_run(MODELFILE_CHECK, f"none was written, since {fault}"),), str(fault)


def _write_modelfile(content: str, folder: Path) -> Mapping[str, FileRecord]:
    """Writes an Ollama Modelfile into `folder`, and returns its size and hash by name."""
    from weightship.targets.gguf.modelfile import MODELFILE

    return {MODELFILE: write_file(folder / MODELFILE, MemoryFile(MODELFILE, content.encode()))}
