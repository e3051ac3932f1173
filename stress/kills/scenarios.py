"""The recipes whose runs are killed, and the files that they read."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import tiny

from stress.kills.registries import Registry, mlflow_server, mock_hub
from tests.targets.gguf import kit

COMMON = {
    "name": "model",
    "vocab": {"add_tokens": ["<laugh>"], "pad_to_multiple": 8},
    "serving": {"max_shard_size": "1MB"},
    "verify": {"behaviour": False},  # It writes nothing.
}
_LATEST = {"output": "out/{id}", "latest": "out/latest"}
_ROLLOUT_STEPS = ("promote-latest", "roll-out")
_GATE = {"dataset": "../inputs/heldout.jsonl", "prompts": [], "max_regression": "50%"}
# Its worker stands for one that holds a GPU, and never ends by itself.
_COMMAND = {
    "command": ["sh", "-c", "sleep 600 & sleep 0.1; echo '{\"score\": 1}'", "sh", "{model}"],
    "metrics": {"score": "higher"},
}


@dataclass(frozen=True)
class Scenario:
    """A recipe, whose run of the adapter `last` is killed.

    Attributes:
        before: The adapters that were released undisturbed before that.
        aim: The steps at which the kills are aimed. By default, the whole run.
        status: The exit status of an undisturbed run.
        registry: Starts the server that the recipe pushes to.
        rolls_out: Whether the recipe rolls out to a llama-server.
    """

    settings: dict
    before: tuple[str, ...] = ("earlier",)
    last: str = "next"
    aim: tuple[str, ...] = ()
    status: int = 0
    registry: Callable[[], AbstractContextManager[Registry | None]] = nullcontext
    rolls_out: bool = False


SCENARIOS = {
    "first": Scenario({"output": "out/new/model"}, before=()),
    "overwrite": Scenario({"output": "out/model", "overwrite": True, "latest": "out/latest"}),
    "latest": Scenario(_LATEST),
    # `keep` spares the release that was in service, so one more is needed.
    "keep": Scenario(_LATEST | {"keep": 1}, before=("oldest", "earlier")),
    # Forward passes then run on threads of their own, behind the writer.
    "checked": Scenario(_LATEST | {"verify": {}}, aim=("save-serving", "verify-behaviour")),
    "gguf": Scenario(_LATEST | {"gguf": True}, aim=("export",)),
    "compressed": Scenario(_LATEST | {"compressed": {"schemes": ["int8"]}}, aim=("export",)),
    "gate": Scenario(_LATEST | {"evaluate": _GATE | _COMMAND}, aim=("evaluate",)),
    "held": Scenario(
        _LATEST | {"evaluate": _GATE},
        last="worse",
        aim=("evaluate", "publish", "promote-latest"),
        status=3,
    ),
    "hub": Scenario(_LATEST, aim=("push",), registry=mock_hub),
    "mlflow": Scenario(_LATEST, aim=("push",), registry=mlflow_server),
    "rollout": Scenario(_LATEST, ("old",), "new", aim=_ROLLOUT_STEPS, rolls_out=True),
    # The server keeps the old weights, so the run goes back, and fails.
    "reverted": Scenario(
        _LATEST, ("old",), "stale", aim=(*_ROLLOUT_STEPS, "revert-latest"), status=1, rolls_out=True
    ),
}


def build_inputs(root: Path) -> None:
    """In `root/inputs`: a base of several shards' size, adapters of it, and held-out texts."""
    folder = root / "inputs"
    base = kit.save_model(folder / "base", hidden_size=256, intermediate_size=768)
    for seed, name in enumerate(("oldest", "earlier", "next")):
        tiny.save_adapter(folder / name, base, seed=seed)
    tiny.save_adapter(folder / "worse", base, size=1, modules_to_save=["lm_head"])
    records = (json.dumps({"text": f"The ship has {count} sails."}) for count in range(12))
    (folder / "heldout.jsonl").write_text("\n".join(records))
    # One release in this process, so that no fork spends its time on imports.
    gate = _GATE | {"dataset": folder / "heldout.jsonl"}
    tiny.release(folder / "next", root / "warm-up", vocab=COMMON["vocab"], evaluate=gate)
