"""Fine-tunes a base, releases the result, and compares the release with the live model."""

import copy
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch

import weightship
from benchmarks.sweep.bases import Inputs, answer
from benchmarks.sweep.formats import FORMATS, Format, NoRuntime
from benchmarks.sweep.results import Case, Outcome, Result
from tests.support import families
from tests.support.forks import Died, describe, forked
from weightship.writer import shards


@dataclass(frozen=True)
class Truth:
    """What a release is compared with.

    Attributes:
        merged: The live model, after PEFT has merged any adapter into it.
        before: The base's logits for the inputs.
        expected: The logits that the live model gave before that merge.
    """

    merged: torch.nn.Module
    inputs: Inputs
    before: np.ndarray
    expected: np.ndarray


def try_case(case: Case, base: Path, inputs: Inputs, folder: Path) -> Result:
    """Runs one case in `folder`, on the model in `base`, which runs on `inputs`."""
    wanted, tuned = FORMATS[case.format], folder / "checkpoint"
    save = families.save_lora if case.tuning == "lora" else families.save_full
    try:
        before = answer(families.load(base), inputs).numpy()
        live = save(tuned, base, towers=wanted.has_towers)
        expected = answer(live, inputs).numpy()
        merged = live.merge_and_unload() if isinstance(live, peft.PeftModel) else live
        if case.tuning == "full" and _other_weights(tuned, merged):
            return Result(Outcome.NO_MODEL, "transformers loads another model than it saved.")
    except Exception as error:
        return Result(Outcome.NO_MODEL, f"It cannot be fine-tuned. {describe(error)}")
    if before.shape != expected.shape:  # The tuned model speaks for longer, or for less long.
        before = np.zeros_like(expected)
    truth = Truth(merged, inputs, before, expected)
    if not _distances(before, expected).sum() > 0:
        return Result(Outcome.NO_MODEL, "The fine-tune's outputs are unchanged or not finite.")
    exact = FORMATS["folder"]
    if _error(answer(merged, inputs).numpy(), truth, exact) > exact.tolerance:
        return Result(Outcome.NO_MODEL, "PEFT's own merge does not answer like its adapter.")

    recipe = {"checkpoint": tuned, "output": folder / "out", **wanted.section}
    with mock.patch.object(shards, "write_shard", wraps=shards.write_shard) as writer:
        try:
            release = weightship.run(recipe)
        except Died as error:
            return Result(Outcome.CRASHED, str(error))
        except weightship.Error as error:
            if writer.called:
                return Result(Outcome.REFUSED_LATE, str(error))
            is_lacking = forked(wanted.lacks, base)
            return Result(Outcome.NOT_IN_RUNTIME if is_lacking else Outcome.REFUSED, str(error))
        except Exception as error:
            traceback.print_exc()
            return Result(Outcome.CRASHED, describe(error))
    assert writer.called, "The sweep no longer sees when weights are written."

    outcome, detail = _judge(wanted, folder / "out", truth)
    not_run = tuple(check.name for check in release.checks if check.status == "not run")
    return Result(outcome, detail, not_run)


def _judge(wanted: Format, release: Path, truth: Truth) -> tuple[Outcome, str]:
    """Runs a release in its runtime, and compares it with the live model."""
    try:
        found = wanted.run(release / wanted.subfolder, truth.inputs)
    except NoRuntime as lack:
        return Outcome.NOT_JUDGED, str(lack)
    except Exception as failure:
        return Outcome.WRONG, f"Its runtime fails. {describe(failure)}"
    if found.shape != truth.expected.shape:
        return Outcome.WRONG, f"Its logits have the shape {found.shape}."
    if not wanted.subfolder and (names := _other_weights(release, truth.merged)):
        return Outcome.WRONG, f"{len(names)} tensors differ, such as {names[0]}."
    error = _error(found, truth, wanted)
    detail = f"Off by {error:.1%} of what the fine-tune changed."
    if error < wanted.tolerance:
        return Outcome.RIGHT, detail
    if wanted.rounding and error < 2 * (usual := _error(_jittered(truth, wanted), truth, wanted)):
        return Outcome.NOT_JUDGED, f"{detail} Noise as large as the rounding gives {usual:.1%}."
    return Outcome.WRONG, detail


def _error(found: np.ndarray, truth: Truth, wanted: Format) -> float:
    """Returns the distance from the live model's logits, as a share of the base's distance.

    In a rounded format it is the median position's, as rounding picks other experts for a few.
    """
    overall = np.median if wanted.rounding else np.linalg.norm
    error, change = (overall(_distances(each, truth.expected)) for each in (found, truth.before))
    return float(error / change)


def _distances(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns how far apart the logits of each position are, but for a shift of all by as much."""
    difference = found.astype(np.float64) - expected
    if difference.shape[-1] > 1:
        difference -= difference.mean(-1, keepdims=True)
    return np.linalg.norm(difference, axis=-1)


def _jittered(truth: Truth, wanted: Format) -> np.ndarray:
    """Returns the live model's logits, with noise of the size of the rounding in its matrices."""
    model = copy.deepcopy(truth.merged)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim > 1):
            weight.mul_(1 + wanted.rounding * torch.randn_like(weight))
    return answer(model, truth.inputs).numpy()


def _other_weights(release: Path, merged: torch.nn.Module) -> list[str]:
    """Names the weights that are not the live model's, as the inputs may not reach every tower."""
    found = families.load(release).state_dict()
    return [
        name
        for name, tensor in merged.state_dict().items()
        if name not in found
        or found[name].shape != tensor.shape
        or not torch.allclose(found[name], tensor, rtol=1e-4, atol=1e-5)
    ]
