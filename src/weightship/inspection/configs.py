"""The YAML configs of the inspect, diff and stats flows. Keys are their commands' options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from weightship.errors import InputError
from weightship.recipe.fields import ModelText, PathText, Settings
from weightship.recipe.loading import validate


class InspectConfig(Settings):
    model: ModelText
    base: ModelText | None = None
    state_key: str | None = None
    values: bool = False
    out: PathText | None = None


class DiffConfig(Settings):
    a: ModelText
    b: ModelText
    state_key_a: str | None = None
    state_key_b: str | None = None
    values: bool = False
    tolerance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    out: PathText | None = None
    plot: PathText | None = None


class StatsConfig(Settings):
    dataset: PathText
    tokenizer: ModelText
    max_length: int | None = Field(default=None, ge=1)
    chat_template: bool = True
    out: PathText | None = None
    plot: PathText | None = None


_CONFIGS: dict[str, type[Settings]] = {
    "inspect": InspectConfig,
    "diff": DiffConfig,
    "stats": StatsConfig,
}


def read_options(written: Any, folder: Path, label: str) -> dict[str, Any]:
    """The validated arguments of the job that the config's `flow` names."""
    flow = written.get("flow") if isinstance(written, Mapping) else None
    if not isinstance(flow, str) or flow not in _CONFIGS:
        raise InputError(
            f"{label} is not valid:\n  flow: should be one of {', '.join(_CONFIGS)}; "
            "a release's recipe has no such key"
        )
    options = {key: value for key, value in written.items() if key != "flow"}
    arguments = validate(_CONFIGS[flow], options, folder, label).model_dump()
    # A flow's report and errors are kept by the Prefect server, for everyone who can open it.
    return arguments | ({"may_quote": False} if flow == "stats" else {})
