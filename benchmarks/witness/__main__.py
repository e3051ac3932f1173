"""Measures the margin of the witness check, for docs/verification.md.

    python -m benchmarks.witness [tiny] [pretrained] [lora] [dora] [qlora]

Each figure is a release's largest difference from its witness, as a share of the bound on it.
Exits 1 if an honest release is stopped, or a faulty one is published.
"""

import contextlib
import math
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers

import weightship
from benchmarks.witness.faults import (
    FAULTS,
    alpha_10_percent_off,
    base_1_percent_off,
    one_row_of_a_merged_weight,
)
from tests.support import architectures, families
from weightship.checks.witness import check as witness_check

TINY = """
llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj gpt_bigcode
opt bloom falcon stablelm starcoder2 olmo olmo2 cohere granite smollm3 glm4 biogpt xglm mixtral
qwen2_moe qwen3_moe olmoe gpt_oss deepseek_v3 granitemoe gemma3 llava paligemma qwen2_vl qwen2_5_vl
qwen3_vl qwen3_vl_moe bert roberta xlm-roberta distilbert albert electra deberta-v2 modernbert mpnet
nomic_bert t5 mt5 bart mbart marian pegasus whisper wav2vec2 hubert parakeet_ctc vit dinov2
"""
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRETRAINED = {
    "distilbert/distilgpt2": "CausalLM",
    "google/flan-t5-small": "Seq2SeqLM",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google/vit-base-patch16-224": "ImageClassification",
    "openai/whisper-tiny": "SpeechSeq2Seq",
    "facebook/wav2vec2-base-960h": "CTC",
}
STEPS = 4
ANSWER = "I am the ship's parrot. I carry weights across the sea!"


@dataclass(frozen=True)
class Outcome:
    case: str
    is_honest: bool
    is_published: bool
    weights: float
    outputs: float
    words: str

    def __str__(self) -> str:
        verdict = "published" if self.is_published else "stopped"
        verdict = verdict if self.is_published == self.is_honest else verdict.upper()
        return (
            f"| {self.case} | {verdict} | {self.weights:.3g} | {self.outputs:.3g} | {self.words} |"
        )


def release(case: str, checkpoint: Path, *, is_honest: bool = True, **recipe: object) -> Outcome:
    trials, real = [], witness_check.compare_weights_and_outputs

    def watched(*arguments: object) -> object:
        trials.append(real(*arguments))
        return trials[-1]

    recipe = {"checkpoint": checkpoint, "verify": {"witness": "required"}, **recipe}
    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.object(witness_check, "compare_weights_and_outputs", watched),
    ):
        try:
            checks = weightship.run(recipe | {"output": f"{output}/release"}).checks
            is_published, words = True, next(c.detail for c in checks if c.name == "witness")
        except weightship.Error as error:
            is_published, words = False, " ".join(str(error).splitlines()[:2])
    if not trials:
        raise SystemExit(f"{case} did not reach the witness: {words}")
    weights, outputs = (
        max((finding.share for finding in findings), default=math.nan)
        for findings in (trials[-1].weights, trials[-1].outputs)
    )
    return Outcome(case, is_honest, is_published, weights, outputs, words)


def honest_lora(case: str, model: transformers.PreTrainedModel, root: Path) -> Iterator[Outcome]:
    """A random LoRA on every layer, run in float32, in bfloat16 and under autocast."""
    for name in ("float32", "bfloat16", "autocast"):
        dtype = torch.bfloat16 if name == "bfloat16" else torch.float32
        folder = Path(tempfile.mkdtemp(dir=root))
        model.save_pretrained(folder / "base")
        torch.manual_seed(0)
        base = type(model).from_pretrained(folder / "base", dtype=dtype)
        live = families.adapt_everything(base).train()
        live.save_pretrained(folder / "adapter", save_embedding_layers=False)
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast"):
            weightship.record_witness(live, None, folder / "adapter")
        serving = {"dtype": "float32" if name == "float32" else "bfloat16"}
        yield release(f"{case}, {name}", folder / "adapter", serving=serving)
        shutil.rmtree(folder)


def tiny(root: Path) -> Iterator[Outcome]:
    for model_type in TINY.split():
        yield from honest_lora(model_type, architectures.tiny_model(model_type), root)


def pretrained(root: Path) -> Iterator[Outcome]:
    for name, kind in PRETRAINED.items():
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
        yield from honest_lora(name, model, root)


def train(root: Path, method: str) -> None:
    """In bfloat16 with a Trainer, as people do. Leaves root/base and root/run/checkpoint-N."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    transformers.AutoModelForCausalLM.from_pretrained(SMOL).save_pretrained(root / "base")
    tokenizer.save_pretrained(root / "base")
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = {"quantization_config": four_bits, "device_map": "cpu"} if method == "qlora" else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "base", **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", use_dora=method == "dora"
    )
    chat = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": ANSWER}]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    arguments = transformers.TrainingArguments(
        root / "run",
        max_steps=STEPS,
        save_steps=STEPS - 1,
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        bf16=True,
        use_cpu=True,
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(base, lora),
        arguments,
        train_dataset=[{"input_ids": ids, "labels": ids}] * STEPS,
        processing_class=tokenizer,
        callbacks=[weightship.WitnessCallback()],
    )
    with contextlib.redirect_stdout(None):
        trainer.train()

    started = time.perf_counter()
    path = weightship.record_witness(trainer.model, tokenizer, root / "timed")
    recorded = time.perf_counter()
    with torch.no_grad():
        trainer.model.eval()(input_ids=torch.arange(64)[None])
    seconds, passes = recorded - started, (recorded - started) / (time.perf_counter() - recorded)
    print(
        f"{method}: a witness of {path.stat().st_size / 1e6:.2f} MB in {seconds:.1f} s, or "
        f"{passes:.1f} forward passes of 64 tokens",
        file=sys.stderr,
    )


def trained(root: Path, method: str) -> Iterator[Outcome]:
    train(root, method)
    last, before = (root / f"run/checkpoint-{step}" for step in (STEPS, STEPS - 1))
    yield release(f"{method}, honest", last)
    if method == "qlora":
        yield release(f"{method}, into the stored base", last, lora={"merge_into": "stored"})
    shutil.copy(last / "witness.safetensors", before)
    yield release(f"{method}, one step earlier", before, is_honest=False)
    (root / "base").rename(root / "true base")
    for fault in (
        FAULTS
        if method == "lora"
        else (base_1_percent_off, alpha_10_percent_off, one_row_of_a_merged_weight)
    ):
        base = shutil.copytree(root / "true base", root / "base")
        adapter = shutil.copytree(last, root / "adapter")
        fault(base, adapter)
        yield release(f"{method}, {fault.__name__.replace('_', ' ')}", adapter, is_honest=False)
        for folder in (base, adapter):
            shutil.rmtree(folder)


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Case | Result | Weights | Outputs | What it says |\n|---|---|--:|--:|---|")
    outcomes = []
    for part in sys.argv[1:] or ("tiny", "pretrained", "lora", "dora", "qlora"):
        with tempfile.TemporaryDirectory() as folder:
            sweep = {"tiny": tiny, "pretrained": pretrained}.get(part)
            for outcome in sweep(Path(folder)) if sweep else trained(Path(folder), part):
                outcomes.append(outcome)
                print(outcome, flush=True)
    wrong = [each for each in outcomes if each.is_published != each.is_honest]
    print(f"\n{len(outcomes)} releases, {len(wrong)} judged wrongly.")
    for kind in ("weights", "outputs"):
        shares = [(getattr(each, kind), each.case, each.is_honest) for each in outcomes]
        honest = max(((s, case) for s, case, is_honest in shares if is_honest), default=None)
        faulty = min(
            ((s, c) for s, c, is_honest in shares if not is_honest and s > 1), default=None
        )
        print(f"{kind}: the worst honest case is {honest}, the mildest fault {faulty}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
