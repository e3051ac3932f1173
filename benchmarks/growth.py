"""Two costs at growing sizes: an adapter with a pattern for each module, and one huge record.

Each should grow no faster than its input. `stats` uses SmolLM2's tokenizer, from the Hub.
"""

import base64
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.whole_command import WEIGHTSHIP, run

LAYERS = (20, 70, 80, 286)  # With seven patterns each.
MEGABYTES = (5, 50)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def huge_records(folder: Path) -> None:
    for size in MEGABYTES:
        # In pieces: a child's peak memory starts at its parent's.
        with (folder / "huge.jsonl").open("w") as file:
            file.write('{"messages": [{"role": "user", "content": "data:image/png;base64,')
            file.writelines(
                base64.b64encode(random.randbytes(750_000)).decode() for _ in range(size)
            )
            file.write('"}, {"role": "assistant", "content": "A cat."}]}\n')
        timed = run(*WEIGHTSHIP, "stats", folder / "huge.jsonl", "--tokenizer", TOKENIZER, "--json")
        print(f"{size:5} MB of base64 {timed}  {json.loads(timed.output)['tokens']:,} tokens")


def many_patterns(folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    import tiny
    import torch
    from peft import LoraConfig
    from safetensors.torch import save_file

    for layers in (1, *LAYERS):  # The first pays for the imports.
        model, adapter = tiny.llama(num_hidden_layers=layers), folder / f"adapter-{layers}"
        shapes = {n: m.weight.shape for n, m in model.named_modules() if n.endswith("_proj")}
        ranks = {name: 1 + number % 7 for number, name in enumerate(shapes)}
        base = tiny.save_base(folder / f"base-{layers}", model)
        LoraConfig(
            target_modules=tiny.PROJECTIONS, rank_pattern=ranks, base_model_name_or_path=str(base)
        ).save_pretrained(adapter)
        factors = {}
        for name, (rows, columns) in shapes.items():
            factors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(ranks[name], columns)
            factors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(rows, ranks[name]) / 1e3
        save_file(factors, adapter / "adapter_model.safetensors")
        seconds = []
        for options in ({"verify": {"behaviour": False}}, {}):
            start = time.perf_counter()
            tiny.release(adapter, folder / f"release-{layers}-{len(options)}", **options)
            seconds.append(time.perf_counter() - start)
        if layers in LAYERS:
            print(
                f"{len(ranks):5} patterns {seconds[0]:6.1f} s, with every check {seconds[1]:6.1f} s"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        huge_records(Path(scratch))
        many_patterns(Path(scratch))
