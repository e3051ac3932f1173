"""Fails unless a folder holds the base plus the adapter's update, once, in every adapted weight.

Usage: merged.py BASE ADAPTER OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

ROWS = 8
# Rounding to bfloat16 blurs the update by about a tenth. None of it, or twice, is off by 1.
TOLERANCE = 0.25


def first_rows(folder: Path) -> dict[str, torch.Tensor]:
    rows = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            rows |= {name: file.get_slice(name)[:ROWS].float() for name in file.keys()}  # noqa: SIM118
    return rows


def faults(base: Path, adapter: Path, output: Path) -> list[str]:
    before, after = first_rows(base), first_rows(output)
    if missing := before.keys() - after.keys():
        return [f"{name} is missing" for name in sorted(missing)]
    settings = json.loads((adapter / "adapter_config.json").read_text())
    factors = load_file(adapter / "adapter_model.safetensors")
    found = []
    for name, weight in before.items():
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        update = torch.zeros(())
        if f"{stem}.lora_A.weight" in factors:
            product = factors[f"{stem}.lora_B.weight"][:ROWS] @ factors[f"{stem}.lora_A.weight"]
            update = settings["lora_alpha"] / settings["r"] * product
        if (after[name] - weight - update).norm() > TOLERANCE * update.norm():
            found.append(f"{name} is not the base plus its update")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(*map(Path, sys.argv[1:]))) or 0)
