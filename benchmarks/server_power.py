"""Measures how few training steps `verify --server` tells apart, and how often it is wrong.

    python -m benchmarks.server_power [--folder DIR] [--steps 1,2,4]

It trains a LoRA on SmolLM2-135M-Instruct, and releases checkpoints in float32, and in bfloat16 with
a Q4_K_M file. Real servers run each release: vLLM (`make vllm`) and llama-server (`weightship setup
gguf`). What a server answered is judged against its own release, which is an honest trial, and
against every later one, for which it is a stale server. A folder that holds answers is used again.
"""

import argparse
import collections
import contextlib
import inspect
import itertools
import math
import os
import pickle
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import weightship
from weightship.checks.server.asking import Transcript, ask_generator
from weightship.checks.server.check import judge_generator
from weightship.checks.server.client import open_server
from weightship.checks.server.rivals import Rival
from weightship.release.evidence import Evidence
from weightship.storage.cache_folder import cache_folder

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = (1, 2, 4, 8, 16, 17, 19, 23, 32, 33, 35, 39, 48, 49, 51, 55, 64, 65, 67, 71)
LEARNING_RATE = 2e-4
GAPS = (1, 2, 4, 8, 16, 32)
RECIPES = {
    "float32": {"serving": {"dtype": "float32"}},
    "bfloat16": {"lora": {"allow_erased_update": True}, "gguf": {"types": ["Q4_K_M"]}},
}
# Each of these rounds in its own way.
LLAMA_OPTIONS = ("", "--flash-attn off --ubatch-size 16", "--cache-type-k q8_0 --no-repack")

# A precision, a checkpoint's step, its evidence, and what a server that ran it has answered.
Trial = tuple[str, int, Evidence, Transcript]


def train(folder: Path, steps: tuple[int, ...]) -> None:
    """Trains a LoRA to explain Python's functions, one chat a step, and saves it at `steps`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    chats = [
        [
            {"role": "user", "content": f"What does {module.__name__}.{name} do?"},
            {"role": "assistant", "content": doc[:200]},
        ]
        for module in (os, math, statistics)
        for name, member in sorted(vars(module).items())
        if callable(member) and (doc := inspect.getdoc(member))
    ]
    random.Random(0).shuffle(chats)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for step, chat in enumerate(chats[: max(steps)], 1):
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        labels = ids.clone()
        labels[:, : len(asked)] = -100
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in steps:
            model.save_pretrained(folder / f"checkpoint-{step}")


def servers(dtype: str, path: Path) -> Iterator[tuple[str, contextlib.AbstractContextManager[str]]]:
    """Yields each server for a release, with the precision in which it runs the weights."""
    sys.path.append("tests/support")
    import vllm_server

    from tests.targets.gguf import kit

    yield dtype, vllm_server.serving(path, "--dtype", dtype)
    for file, options in itertools.product(path.glob("gguf/*.gguf"), LLAMA_OPTIONS):
        yield "Q4_K_M", kit.llama_server(kit.llama_cpp().server, "-m", file, *options.split())


def trials_of(checkpoint: Path, step: int) -> Iterator[Trial]:
    """Releases one checkpoint in each dtype, and asks each server that runs it."""
    for dtype, recipe in RECIPES.items():
        with tempfile.TemporaryDirectory(dir=checkpoint.parent) as scratch:
            where = {"checkpoint": str(checkpoint), "base": BASE, "output": f"{scratch}/chat"}
            release = weightship.run(where | recipe)
            evidence = release.manifest.evidence
            assert evidence is not None
            for precision, running in servers(dtype, Path(release.path)):
                with running as url, open_server(url) as server:
                    server.choose_model("chat", None)
                    yield precision, step, evidence, ask_generator(server, evidence.probes)


def first_passage_only(trial: Trial) -> Trial:
    """Returns a trial with only the passage that a model of over a billion weights is given."""
    precision, step, evidence, transcript = trial
    key = evidence.probes.passages[0].key
    at_cuts = {at: tokens for at, tokens in transcript.at_cuts.items() if at[0] == key}
    return precision, step, evidence, replace(transcript, at_cuts=at_cuts, in_chats={})


def verdict(transcript: Transcript, claimed: Evidence, before: Evidence | None) -> str:
    """Returns what `verify --server` says of a server, for a release and the one before it."""
    rivals = [Rival("the release before", before.models)] if before else []
    statuses = {each.status for each in judge_generator(transcript, claimed, rivals)}
    return next(each for each in ("failed", "cannot tell", "passed") if each in statuses)


def report(trials: list[Trial]) -> None:
    """Prints the share of pairs that are told apart at each gap, and counts wrong verdicts."""
    told: dict[tuple[str, int], list[bool]] = collections.defaultdict(list)
    honest, stale = collections.Counter[str](), collections.Counter[str]()
    alarms = sum(verdict(transcript, own, None) != "passed" for _, _, own, transcript in trials)
    releases = {(precision, step): own for precision, step, own, _ in trials}
    for precision, step, own, transcript in trials:
        for (kind, other_step), other in releases.items():
            if kind != precision or other_step == step:
                continue
            is_honest = other_step < step
            said = verdict(transcript, *((own, other) if is_honest else (other, own)))
            (honest if is_honest else stale)[said] += 1
            gap = max(each for each in GAPS if each <= abs(step - other_step))
            told[precision, gap].append(said == ("passed" if is_honest else "failed"))
    print("| Steps apart |", " | ".join(f"{gap}+" for gap in GAPS), "|")
    for precision in dict.fromkeys(precision for precision, _ in releases):
        shares = (told[precision, gap] for gap in GAPS)
        cells = (f"{statistics.mean(each):.0%} of {len(each)}" if each else "" for each in shares)
        print(f"| {precision} |", " | ".join(cells), "|")
    print(f"{len(trials)} honest servers, with no rival: {alarms} did not pass.")
    print(f"Against an earlier release: {honest['failed']} of {honest.total()} failed.")
    print(f"As stale servers: {stale['passed']} of {stale.total()} passed.\n")


def main() -> None:
    """Runs the trials that the folder does not hold yet, and prints the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=cache_folder() / "server-power")
    parser.add_argument(
        "--steps", type=lambda text: tuple(map(int, text.split(","))), default=STEPS
    )
    options = parser.parse_args()
    folder, trials = options.folder.resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    if not all((folder / f"checkpoint-{step}").exists() for step in options.steps):
        train(folder, options.steps)
    for step in options.steps:
        if not (kept := folder / f"trials-{step}.pickle").exists():
            print(f"Releasing and serving step {step}", flush=True)
            kept.write_bytes(pickle.dumps(list(trials_of(folder / f"checkpoint-{step}", step))))
        trials += pickle.loads(kept.read_bytes())
    print("With every passage:")
    report(trials)
    print("With the first passage alone:")
    report([first_passage_only(trial) for trial in trials])


if __name__ == "__main__":
    main()
