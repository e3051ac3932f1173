"""Fine-tunes a base, releases the result, and compares the release with the live model."""

import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch

import weightship
from benchmarks.sweep.bases import Inputs, answer
from benchmarks.sweep.forks import Died, describe
from benchmarks.sweep.formats import FORMATS, Format, NoRuntime
from benchmarks.sweep.results import Case, Outcome, Result
from tests.support import families
from weightship.writer import shards


def try_case(case: Case, base: Path, inputs: Inputs, folder: Path) -> Result:
    """Runs one case in `folder`, on the model in `base`, which runs on `inputs`."""
    wanted, tuned = FORMATS[case.format], folder / "checkpoint"
    save = families.save_lora if case.tuning == "lora" else families.save_full
    try:
        before = answer(families.load(base), inputs).numpy()
        live = save(tuned, base, towers=wanted.has_towers)
        expected = answer(live, inputs).numpy()
    except Exception as error:
        return Result(Outcome.NO_MODEL, f"It cannot be fine-tuned. {describe(error)}")
    if not _distance(before, expected) > 0:
        return Result(Outcome.NO_MODEL, "The fine-tune's outputs are unchanged or not finite.")

    recipe = {"checkpoint": tuned, "output": folder / "out", **wanted.section}
    with mock.patch.object(shards, "write_shard", wraps=shards.write_shard) as writer:
        try:
            release = weightship.run(recipe)
        except Died as error:
            return Result(Outcome.CRASHED, str(error))
        except weightship.Error as error:
            return Result(Outcome.REFUSED_LATE if writer.called else Outcome.REFUSED, str(error))
        except Exception as error:
            traceback.print_exc()
            return Result(Outcome.CRASHED, describe(error))
    assert writer.called, "The sweep no longer sees when weights are written."

    outcome, detail = _judge(wanted, folder / "out", inputs, before, expected)
    if case.format == "folder" and (names := _other_weights(folder / "out", live)):
        outcome, detail = Outcome.WRONG, f"{len(names)} tensors differ, such as {names[0]}."
    not_run = tuple(check.name for check in release.checks if check.status == "not run")
    return Result(outcome, detail, not_run)


def _judge(
    wanted: Format, release: Path, inputs: Inputs, before: np.ndarray, expected: np.ndarray
) -> tuple[Outcome, str]:
    """Runs a release in its runtime, and weighs its error against what the fine-tune changed."""
    try:
        error = _distance(wanted.run(release / wanted.subfolder, inputs), expected)
    except NoRuntime as lack:
        return Outcome.NOT_JUDGED, str(lack)
    except Exception as failure:
        return Outcome.WRONG, f"Its runtime fails. {describe(failure)}"
    share = error / _distance(before, expected)
    outcome = Outcome.RIGHT if share < wanted.tolerance else Outcome.WRONG
    return outcome, f"Off by {share:.1%} of what the fine-tune changed."


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns how far apart logits are, leaving out the shift that makes them log-probabilities."""
    if found.shape != expected.shape:
        raise ValueError(f"The logits have the shape {found.shape}, not {expected.shape}.")
    difference = found.astype(np.float64) - expected
    return float(np.linalg.norm(difference - difference.mean(-1, keepdims=True)))


def _other_weights(release: Path, live: torch.nn.Module) -> list[str]:
    """Names the weights that are not the live model's, as the inputs may not reach every tower."""
    merged = live.merge_and_unload() if isinstance(live, peft.PeftModel) else live
    found = families.load(release).state_dict()
    return [
        name
        for name, tensor in merged.state_dict().items()
        if name not in found
        or found[name].shape != tensor.shape
        or not torch.allclose(found[name], tensor, rtol=1e-4, atol=1e-5)
    ]
