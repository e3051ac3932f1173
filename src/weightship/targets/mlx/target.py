"""The target: convert with mlx-lm; then tie each tensor, and run the folder in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from weightship.changes import Change, remark
from weightship.errors import InputError, require_extra
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.processes.isolated import run_isolated
from weightship.recipe.runtimes import Mlx
from weightship.release.manifest import Check, passed
from weightship.storage.files import File
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.quality_limits import MLX_MAX_KL
from weightship.targets.target import Reference, SavedModel, Written

_TOKENS = 64  # On a CPU, MLX multiplies quantised weights slowly.


@dataclass(frozen=True)
class MlxTarget:
    settings: Mlx
    name: ClassVar[str] = "mlx"
    title: ClassVar[str] = "export-MLX"
    libraries: ClassVar[tuple[str, ...]] = ("mlx", "mlx-lm")

    def inputs(self) -> list[File]:
        for module in ("mlx", "mlx_lm"):
            require_extra("mlx", module, "The recipe's mlx section")
        return []

    def required_checks(self) -> tuple[str, ...]:
        return (f"mlx KL at most {self.settings.max_kl:g}",) if self.settings.max_kl else ()

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        from weightship.model.architecture import is_text_generator

        model = (plan := require_merged(plan, "mlx")).release.model
        if not (is_text_generator(model) and _is_known(str(model.json().get("model_type")))):
            raise InputError(f"mlx-lm has no {plan.architecture}.\nRemove mlx.")
        return (self._about(model.json()),)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        from weightship.targets.mlx.converting import convert
        from weightship.writer.saving import check_free_space

        assert model is not None
        bits = None if self.settings.bits == "none" else self.settings.bits
        sizes = (t.numel * (bits + 1) // 8 if bits else t.nbytes for t in model.tensors.values())
        check_free_space(folder.parent, sum(sizes))
        run_isolated(convert, model.folder, folder, bits, without=("torch",))
        return finish_folder(model, folder, self._about(model.planned.json()), library="mlx")

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        from weightship.checks import float16, logits
        from weightship.inference.probe_text import probe_ids
        from weightship.model.vocabulary.tokenizer import load_tokenizer
        from weightship.targets.mlx.runtime import logits_of, overflow_in, tie

        assert reference is not None
        model, bits = reference.model, self.settings.bits
        count = run_isolated(tie, folder.parent, folder, without=("torch",))
        detail = f"each of {count} tensors is the saved one, or what quantising that gives"
        checks = [passed("mlx tied to the saved model", detail)]
        names = ("mlx in mlx-lm", "mlx quantised layers", "mlx quality")
        finite = [float16.check_name(self.name)] if _has_float16(model) else []
        wanted = (*(names[:1] if bits == "none" else names), *finite)
        if skipped := logits.for_want_of_memory(model, *wanted):
            return (*checks, *skipped)
        ids = probe_ids(model, load_tokenizer(model))[0][:_TOKENS]
        expected = reference.logits([ids], range(len(ids)))[0]
        saved, served, *plain = run_isolated(
            logits_of, folder.parent, folder, ids, without=("torch",)
        )
        fault = "In mlx-lm, the saved weights do not answer as they do in transformers"
        hint = "mlx-lm may lack a setting of config.json."
        checks.append(logits.proof(names[0], logits.distance(expected, saved), fault, hint))
        if bits != "none":
            fault = "In mlx-lm, mlx/ does not answer like its own weights"
            checks.append(logits.proof(names[1], logits.distance(plain[0], served), fault))
            loss, way_out = logits.distance(expected, served), "Raise mlx.bits, or mlx.max_kl."
            limit = self.settings.max_kl or MLX_MAX_KL[bits]
            checks.append(logits.quality(names[2], loss, limit, "mlx/", way_out))
        if finite:
            overflow = run_isolated(overflow_in, folder, ids, without=("torch",))
            checks.append(float16.folder_check(self.name, "mlx-lm", overflow, len(ids)))
        return tuple(checks)

    def _about(self, config: Mapping[str, Any]) -> Change:
        part = "text model alone" if "text_config" in config else "model"
        bits = "" if self.settings.bits == "none" else f" in {self.settings.bits} bits"
        return remark(f"`mlx/` has the {part}{bits}, for mlx-lm.")


def _has_float16(model: Model) -> bool:
    """Tells whether mlx-lm computes in float16. It goes by the tensors, not by the config."""
    return any(tensor.dtype == "float16" for tensor in model.tensors.values())


def _is_known(model_type: str) -> bool:
    """From mlx-lm's files, since importing it changes settings of transformers."""
    spec = find_spec("mlx_lm")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    is_alias = f'"{model_type}": "' in (package / "utils.py").read_text("utf-8")
    return is_alias or model_type in {path.stem for path in package.glob("models/*.py")}
