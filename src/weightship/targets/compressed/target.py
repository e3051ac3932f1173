"""The target: quantise while streaming; then tie each tensor, and run the folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from weightship.changes import Change, remark
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import CheckFailed, require_extra
from weightship.model.plan import Adapted, Plan
from weightship.processes.isolated import run_isolated
from weightship.recipe.runtimes import Compressed
from weightship.release.manifest import Check, FileRecord
from weightship.release.writing import write_file
from weightship.storage.files import File
from weightship.storage.text import json_file
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.quality_limits import COMPRESSED_MAX_KL
from weightship.targets.target import Reference, SavedModel, Written

_SHARD_BYTES = 5 * 10**9
_TITLES = {"fp8": "FP8", "int8": "int8 (W8A8)"}


def one_for_each_scheme(settings: Compressed) -> list["CompressedTarget"]:
    return [CompressedTarget(name, settings.max_kl.get(name)) for name in settings.schemes]


@dataclass(frozen=True)
class CompressedTarget:
    name: str
    max_kl: float | None
    libraries: ClassVar[tuple[str, ...]] = ("compressed-tensors",)

    @property
    def title(self) -> str:
        return f"export-{self.name}"

    def inputs(self) -> list[File]:
        require_extra("compressed", "compressed_tensors", "The recipe's compressed section")
        return []

    def required_checks(self) -> tuple[str, ...]:
        return (f"{self.name} KL at most {self.max_kl:g}",) if self.max_kl else ()

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        from weightship.targets.compressed.choice import choose

        choose(require_merged(plan, "compressed").release.model)
        return (self._about,)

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
        return finish_folder(model, folder, self._about, library="transformers", known=known)

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        import torch

        from weightship.checkpoints.quantised import dequantise
        from weightship.checks import float16, logits
        from weightship.inference.decoding import decoder_logits
        from weightship.inference.probe_text import probe_ids
        from weightship.model.architecture import architecture_of
        from weightship.model.vocabulary.tokenizer import load_tokenizer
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
        tied = tie(self.name, model.tensors, written.weights.tensors, SCHEMES[self.name])
        names = (f"{self.name} in transformers", f"{self.name} quality")
        finite = [float16.check_name(self.name)] if float16.loads_in_float16(model) else []
        if skipped := logits.for_want_of_memory(model, *names, *finite):
            return (tied, *skipped)
        ids, text_length = probe_ids(model, load_tokenizer(model))
        kind, threads = architecture_of(model).name, torch.get_num_threads()
        plain, served = run_isolated(logits_of, folder, kind, ids, threads)

        weights = dequantise(written.weights.tensors, config, written.label)[0]
        same = decoder_logits(Adapted(replace(model, tensors=weights)), [ids], range(len(ids)))[0]
        fault = f"In transformers, {self.name}/ does not answer like its own weights"
        proof = logits.proof(names[0], logits.distance(same, plain), fault)
        loss = logits.distance(reference.logits([ids[:text_length]], range(text_length))[0], served)
        limit = self.max_kl or COMPRESSED_MAX_KL[self.name]
        way_out = "Raise compressed.max_kl, or serve the 16-bit model."
        checks = [tied, proof, logits.quality(names[1], loss, limit, f"{self.name}/", way_out)]
        if finite:
            overflow = run_isolated(overflow_in_float16, folder, kind, ids, threads)
            checks.append(float16.folder_check(self.name, "transformers", overflow, len(ids)))
        return tuple(checks)

    @property
    def _about(self) -> Change:
        return remark(
            f"`{self.name}/` has the model in {_TITLES[self.name]}, as compressed-tensors."
        )
