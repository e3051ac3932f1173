"""The compressed-tensors target: quantises the saved model as it streams, and checks the folder."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from weightship.changes import Change, remark
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checks.logits import Match, Quality, kl_limit_requirement
from weightship.errors import CheckFailed, require_extra
from weightship.model.libraries import torch_lock
from weightship.model.plan import Adapted, Plan
from weightship.model_tasks import (
    feature_extraction,
    image_text_to_text,
    text_generation,
    text_ranking,
)
from weightship.model_tasks.registry import task_of
from weightship.recipe.targets import Compressed
from weightship.release.manifest import Check, FileRecord
from weightship.release.output import serving_name
from weightship.release.writing import write_file
from weightship.storage.files import File, MemoryFile
from weightship.storage.text import json_file
from weightship.targets.model_folder import finish_folder, require_merged, require_same_config
from weightship.targets.target import (
    Command,
    Reference,
    SavedModel,
    Target,
    Written,
)

if TYPE_CHECKING:
    from weightship.targets.compressed.pooling import Pooling
    from weightship.targets.compressed.selection import Selection

# The largest mean KL from the saved model that a scheme may have, unless the recipe sets another.
_DEFAULT_MAX_KL = {"fp8": 0.15, "int8": 1.0}
# At that default, how far an embedding or a reranker's score may be from the saved model's.
_MAX_ERROR = {
    feature_extraction.TASK.name: {"fp8": 0.5, "int8": 1.0},
    text_ranking.TASK.name: {"fp8": 0.3, "int8": 0.6},
}
_SHARD_BYTES = 5 * 10**9
_PAIR_TEMPLATE = "pair_template.jinja"
_TITLES = {"fp8": "FP8", "int8": "int8 (W8A8)"}
_INT8_LIMITS = (
    "vLLM does not start with int8 on a Blackwell GPU, nor SGLang with int8 experts: use fp8 there."
)


@dataclass(frozen=True)
class CompressedTarget(Target):
    """Exports one folder of 8-bit weights, in FP8 or in int8.

    Attributes:
        scheme: "fp8" or "int8", which is also the folder's name.
        max_kl: The recipe's limit on the mean KL from the saved model, or None for the default.
    """

    scheme: str
    max_kl: float | None
    libraries: ClassVar[tuple[str, ...]] = ("compressed-tensors",)
    is_streamed: ClassVar[bool] = True
    tasks: ClassVar[tuple[str, ...]] = tuple(
        module.TASK.name
        for module in (text_generation, image_text_to_text, feature_extraction, text_ranking)
    )

    @classmethod
    def from_settings(cls, settings: Compressed) -> list[Target]:
        """Returns one target for each of the recipe's `compressed.schemes`: "fp8" or "int8"."""
        return [cls(scheme, settings.max_kl.get(scheme)) for scheme in settings.schemes]

    @property
    def name(self) -> str:
        """The name of the export's folder in a release: "fp8" or "int8"."""
        return self.scheme

    @property
    def title(self) -> str:
        """The name of the export's task run in the Prefect UI: "export-fp8" or "export-int8"."""
        return f"export-{self.name}"

    def inputs(self) -> list[File]:
        """Raises InputError unless compressed-tensors is installed, and returns an empty list.

        The export depends on no files other than the model's.
        """
        require_extra("compressed", "compressed_tensors", "The recipe's compressed section")
        return []

    def required_checks(self) -> tuple[str, ...]:
        """Returns a requirement such as "fp8 KL at most 0.1" if the recipe sets `max_kl`, else ().

        An existing release that was not checked against that limit is not up to date.
        """
        return kl_limit_requirement(self.name, self.max_kl)

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns a sentence on what the FP8 or int8 folder will hold, before anything is written.

        Raises InputError if the planned model cannot be quantised, has an unmerged adapter, or is
        missing because the recipe has no checkpoint and `plan` is None.
        """
        from weightship.model.compat.head import vllm_options
        from weightship.targets.compressed.pooling import pooling_of
        from weightship.targets.compressed.selection import require_decoder, select_weights

        model = (plan := require_merged(plan, "compressed")).release.model
        require_decoder(model, has_task=(task := task_of(plan)) is not None)
        vllm_options(model)  # Only to refuse a model whose head vLLM cannot use.
        return (self._description(select_weights(model, self.name), pooling_of(model, task)),)

    @torch_lock()  # torch quantises in this process.
    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Quantises the saved `model` into safetensors shards in `folder`, a few rows at a time.

        Adds config.json, a model card and files such as the tokenizer's, and returns the hashes of
        all files. `model` must not be None.
        """
        from weightship.model.compat.head import vllm_options
        from weightship.targets.compressed.pooling import pooling_of
        from weightship.targets.compressed.quantising import (
            SCHEMES,
            quantise_tensors,
            quantization_config,
            with_scales_last,
        )
        from weightship.targets.compressed.selection import select_weights
        from weightship.writer.contents import index_file, split_into_shards
        from weightship.writer.saving import check_free_space
        from weightship.writer.shards import write_shards

        assert model is not None
        selection = select_weights(replace(model.planned, tensors=model.tensors), self.name)
        scheme = SCHEMES[self.name]
        tensors = quantise_tensors(selection, scheme)
        check_free_space(folder.parent, sum(tensor.nbytes for tensor in tensors.values()))
        config = open_checkpoint(str(model.folder)).json(CONFIG) or {}
        config["quantization_config"] = quantization_config(selection, scheme)
        shards = {
            name: with_scales_last(shard)
            for name, shard in split_into_shards(tensors, _SHARD_BYTES).items()
        }
        files = {CONFIG: json_file(CONFIG, config), **index_file(shards)}
        if template := (pooling := pooling_of(model.planned, model.task)).pair_template:
            files[_PAIR_TEMPLATE] = MemoryFile(_PAIR_TEMPLATE, template.encode())
        for name, file in files.items():
            write_file(folder / name, file)
        # These were searched for infinities when they were saved, and may keep any they have.
        unquantised = tensors.keys() - selection.weights
        written = write_shards(folder, shards, unquantised, doing=f"Writing {self.name}/")
        hashed = {name: FileRecord(size=s.size, sha256=s.sha256) for name, s in written.items()}
        options = (*vllm_options(model.planned), *pooling.options)
        commands = [[*each, *options] for each in self.serve_commands(".", model.name, files)]
        finished = finish_folder(
            model,
            folder,
            self._description(selection, pooling),
            library="vllm" if selection.unread else "transformers",
            commands=commands,
            hashed=hashed,
        )
        read_backs = {name: each.read_back for name, each in written.items() if each.read_back}
        return replace(
            finished,
            read_backs={**finished.read_backs, **read_backs},
            serve_options={"vllm": options} if options else {},
        )

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Checks the FP8 or int8 export in `folder` against the saved model, `reference`.

        Its tensors must be the saved ones, correctly rounded, and its prompts, stop tokens and
        config the same. It is then run in transformers; see `outputs_check`. If it loads in
        float16, it must not overflow. A failure raises CheckFailed.
        """
        from weightship.checkpoints.quantised import dequantise
        from weightship.targets.compressed.experts import with_stacks
        from weightship.targets.compressed.files_check import check_files
        from weightship.targets.compressed.outputs_check import (
            Comparison,
            check_generator,
            check_scores,
        )
        from weightship.targets.compressed.quantising import SCHEMES
        from weightship.targets.compressed.selection import select_weights
        from weightship.targets.compressed.weights_check import check_matches_source

        assert reference is not None
        model, written = reference.model, open_checkpoint(str(folder))
        config = (written.json(CONFIG) or {}) | {"dtype": "float32"}
        if "quantization_config" not in config:
            raise CheckFailed(
                f"{self.name}/{CONFIG} lacks quantization_config: no runtime reads it."
            )
        with torch_lock():
            selection, tensors = select_weights(model, self.name), written.weights.tensors
            scheme, unread = SCHEMES[self.name], selection.unread
            checks = [check_matches_source(self.name, selection.tensors, tensors, scheme)]
            plain = with_stacks(dequantise(tensors, config, written.label)[0], unread)
        checks += check_files(folder, reference)
        own, task = Adapted(replace(model, tensors=plain)), reference.task
        comparison = Comparison(folder, reference, own, unread, *self._criteria())
        if task and not text_generation.is_chat_task(task):
            # KL grows with the square of the error.
            scale = math.sqrt(comparison.quality.max_kl / _DEFAULT_MAX_KL[self.name])
            checks += check_scores(comparison, task, scale * _MAX_ERROR[task.name][self.name])
        else:
            checks += check_generator(comparison)
        require_same_config(folder, model, {"quantization_config"})
        return tuple(checks)

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns the command that serves the folder with vLLM."""
        command = ["vllm", "serve", folder, "--served-model-name", serving_name(name)]
        if _PAIR_TEMPLATE in files:
            command += ["--chat-template", f"{folder}/{_PAIR_TEMPLATE}"]
        return [command]

    def _criteria(self) -> tuple[Match, Quality]:
        """Returns the two criteria that the FP8 or int8 export's logits must meet.

        The first demands a close match with the export's own dequantised weights. The second limits
        the mean KL from the unquantised model.
        """
        fault = f"In transformers, {self.name}/ does not answer like its own weights"
        hint = "Raise compressed.max_kl, or serve the 16-bit model."
        max_kl = self.max_kl or _DEFAULT_MAX_KL[self.name]
        return (
            Match(f"{self.name} in transformers", fault),
            Quality(f"{self.name} quality", f"{self.name}/", hint, max_kl),
        )

    def _description(self, selection: "Selection", pooling: "Pooling") -> Change:
        """Says what the folder holds, where it does not run and how it is to be called."""
        said = [f"`{self.name}/` has the model in {_TITLES[self.name]}, as compressed-tensors."]
        if selection.unread:
            said.append("Its experts are laid out for vLLM: transformers cannot load them.")
        if self.name == "int8":
            said.append(_INT8_LIMITS)
        return remark(" ".join([*said, *pooling.advice]))
