"""The target: quantise while streaming; then tie each tensor, and run the folder."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from weightship.changes import Change, remark
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checks.logits import (
    Match,
    Quality,
    check_logits,
    for_want_of_memory,
    required_limit,
)
from weightship.errors import CheckFailed, require_extra
from weightship.model.libraries import torch_lock
from weightship.model.plan import Adapted, Plan
from weightship.processes.isolated import run_isolated
from weightship.recipe.runtimes import Compressed
from weightship.release.manifest import Check, FileRecord
from weightship.release.output import serving_name
from weightship.release.writing import write_file
from weightship.storage.files import File
from weightship.storage.text import json_file
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.target import (
    Command,
    Reference,
    SavedModel,
    Target,
    Written,
    worker_threads,
)

# The largest mean KL from the saved model that a scheme may have, unless the recipe sets another.
_DEFAULT_MAX_KL = {"fp8": 0.15, "int8": 1.0}
_SHARD_BYTES = 5 * 10**9
_TITLES = {"fp8": "FP8", "int8": "int8 (W8A8)"}


@dataclass(frozen=True)
class CompressedTarget(Target):
    """The folder of one scheme. `max_kl` is the recipe's limit for it, if there is one."""

    scheme: str
    max_kl: float | None
    libraries: ClassVar[tuple[str, ...]] = ("compressed-tensors",)

    @classmethod
    def from_settings(cls, settings: Compressed) -> list[Target]:
        return [cls(scheme, settings.max_kl.get(scheme)) for scheme in settings.schemes]

    @property
    def name(self) -> str:
        return self.scheme

    @property
    def title(self) -> str:
        return f"export-{self.name}"

    def inputs(self) -> list[File]:
        require_extra("compressed", "compressed_tensors", "The recipe's compressed section")
        return []

    def required_checks(self) -> tuple[str, ...]:
        return required_limit(self.name, self.max_kl)

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        from weightship.targets.compressed.choice import choose

        choose(require_merged(plan, "compressed").release.model)
        return (self._about,)

    @torch_lock()  # torch quantises in this process.
    def write(self, model: SavedModel | None, folder: Path) -> Written:
        from weightship.targets.compressed.choice import choose
        from weightship.targets.compressed.quantising import SCHEMES, quantised, quantization_config
        from weightship.writer.saving import check_free_space
        from weightship.writer.sharding import index_of, sharded
        from weightship.writer.shards import write_shards

        assert model is not None
        saved = replace(model.planned, tensors=model.tensors)
        choice, scheme = choose(saved), SCHEMES[self.name]
        tensors = quantised(model.tensors, choice, scheme)
        check_free_space(folder.parent, sum(tensor.nbytes for tensor in tensors.values()))
        config = open_checkpoint(str(model.folder)).json(CONFIG) or {}
        config["quantization_config"] = quantization_config(choice, scheme)
        shards = sharded(tensors, _SHARD_BYTES)
        for name, file in {CONFIG: json_file(CONFIG, config), **index_of(shards)}.items():
            write_file(folder / name, file)
        masks = tensors.keys() - choice.weights  # They were searched for infinities when saved.
        written = write_shards(folder, shards, masks)
        known = {name: FileRecord(size=s.size, sha256=s.sha256) for name, s in written.items()}
        commands = self.serve_commands(".", model.name, known)
        return finish_folder(
            model, folder, self._about, library="transformers", commands=commands, known=known
        )

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        from weightship.checkpoints.quantised import dequantise
        from weightship.checks import float16
        from weightship.inference.decoding import decoder_logits
        from weightship.model.architecture import architecture_of
        from weightship.targets.compressed.quantising import SCHEMES
        from weightship.targets.compressed.runtime import logits_of, overflow_in_float16
        from weightship.targets.compressed.tie import tie

        assert reference is not None
        model, written = reference.model, open_checkpoint(str(folder))
        config = (written.json(CONFIG) or {}) | {"dtype": "float32"}
        if "quantization_config" not in config:
            raise CheckFailed(
                f"{self.name}/{CONFIG} lacks quantization_config: no runtime reads it."
            )
        with torch_lock():
            tied = tie(self.name, model.tensors, written.weights.tensors, SCHEMES[self.name])
            kind, threads = architecture_of(model).name, worker_threads()
        match, quality = self._criteria()
        finite = [float16.check_name(self.name)] if float16.loads_in_float16(model) else []
        if skipped := for_want_of_memory(model, match.name, quality.name, *finite):
            return (tied, *skipped)
        ids, text_length = reference.probe_ids()
        plain, served = run_isolated(logits_of, folder, kind, ids, threads)
        with torch_lock():
            weights = dequantise(written.weights.tensors, config, written.label)[0]
            own = decoder_logits(Adapted(replace(model, tensors=weights)), [ids], range(len(ids)))
        checks = [
            tied,
            check_logits(match, own[0], plain),
            check_logits(quality, reference.logits_at(ids[:text_length]), served),
        ]
        if finite:
            overflow = run_isolated(overflow_in_float16, folder, kind, ids, threads)
            checks.append(float16.folder_check(self.name, "transformers", overflow, len(ids)))
        return tuple(checks)

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        return [["vllm", "serve", folder, "--served-model-name", serving_name(name)]]

    def _criteria(self) -> tuple[Match, Quality]:
        fault = f"In transformers, {self.name}/ does not answer like its own weights"
        hint = "Raise compressed.max_kl, or serve the 16-bit model."
        max_kl = self.max_kl or _DEFAULT_MAX_KL[self.name]
        return (
            Match(f"{self.name} in transformers", fault),
            Quality(f"{self.name} quality", f"{self.name}/", hint, max_kl),
        )

    @property
    def _about(self) -> Change:
        return remark(
            f"`{self.name}/` has the model in {_TITLES[self.name]}, as compressed-tensors."
        )
