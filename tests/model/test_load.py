"""A checkpoint and its base load as the model that was trained, or are refused with a reason."""

import json
import os
import socket

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightship
from weightship import tasks

EVERY_LINEAR = [*tiny.PROJECTIONS, "lm_head"]


def lora_settings(**changes):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": [], "bias": "none"}
    return settings | {"task_type": "CAUSAL_LM"} | changes


def grown(base):
    model, tokenizer = tiny.load(base), tiny.tokenizer()
    tokenizer.add_tokens(["<|s_0|>", "<|s_1|>", "<|s_2|>"])
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


@pytest.mark.parametrize("shard", ["5GB", "20KB"])
def test_safetensors_folder_is_carried_byte_for_byte(shard, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", max_shard_size=shard)
    tiny.release(base, out)
    source = {n: t for path in base.glob("*.safetensors") for n, t in load_file(path).items()}
    released = load_file(out / "model.safetensors")
    assert source.keys() == released.keys()
    assert all(torch.equal(source[name], released[name]) for name in source)
    assert (
        tiny.read_json(base / "config.json").items() <= tiny.read_json(out / "config.json").items()
    )
    for name in ("generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("sharded", [False, True])
def test_bin_folder(sharded, base, out):
    model = tiny.load(base)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    expected = tiny.llama()
    (base / "model.safetensors").unlink()
    files = {n: f"part{i % 2}.bin" if sharded else "pytorch_model.bin" for i, n in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, base / file)
    if sharded:
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    tiny.release(base, out)
    tiny.assert_same_logits(out, expected)
    assert not list(out.glob("*.bin*"))


@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer_folder_loses_its_training_state(with_lora, base, tmp_path, out):
    model = tiny.adapt(tiny.load(base), task_type="CAUSAL_LM") if with_lora else tiny.load(base)
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS]
    transformers.Trainer(
        model, arguments, train_dataset=data, processing_class=tiny.tokenizer()
    ).train()
    release = tiny.release(tmp_path / "run/checkpoint-2", out)
    tiny.assert_same_logits(out, model.eval())
    assert release.manifest.origin.step == 2
    assert set(release.manifest.files) == {
        "chat_template.jinja", "config.json", "generation_config.json", "model.safetensors",
        "tensors.parquet", "tokenizer.json", "tokenizer_config.json", "README.md",
    }  # fmt: skip


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod.", "net.", "model."])
def test_pt_is_resized_to_its_tokenizer(prefix, base, tmp_path, out):
    model, tokenizer = grown(base)
    file = tiny.save_trainer_file(
        tmp_path / "run", model, base, trained_tokenizer=tokenizer, prefix=prefix
    )
    (tmp_path / "run" / "notes.txt").write_text("not part of the model")
    tiny.release(file, out)
    tiny.assert_same_logits(out, model)
    assert tiny.read_json(out / "config.json")["vocab_size"] == 263
    assert (out / "training_config.json").exists()
    assert not (out / "notes.txt").exists()


def test_pt_is_released_in_its_precision(base, tmp_path, out):
    tiny.release(
        tiny.save_trainer_file(tmp_path / "run", tiny.load(base), base, precision="bf16"), out
    )
    assert {t.dtype for t in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    assert tiny.read_json(out / "config.json")["dtype"] == "bfloat16"


@pytest.mark.parametrize("bias", ["none", "all"])
def test_pt_with_lora_on_every_linear_unties_the_head(bias, tmp_path, out):
    model = tiny.llama(tie_word_embeddings=True, attention_bias=True)
    base = tiny.save_base(tmp_path / "base", model)
    model, tokenizer = grown(base)
    live = tiny.adapt(model, target_modules=EVERY_LINEAR, bias=bias)
    file = tiny.save_trainer_file(
        tmp_path / "run", live, base, lora=lora_settings(bias=bias), trained_tokenizer=tokenizer
    )
    tiny.release(file, out)
    tiny.assert_same_logits(out, live)
    assert tiny.read_json(out / "config.json")["tie_word_embeddings"] is False

    tiny.release(file, tmp_path / "unmerged", lora={"merge": False}, vocab={"add_tokens": ["<x>"]})
    stock = tiny.load(base)
    stock.resize_token_embeddings(264)
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "unmerged")
    torch.testing.assert_close(tiny.logits(stock)[..., :263], tiny.logits(live))


def test_adapter_path_rules_over_training_config(base, tmp_path, out):
    live = tiny.adapt(tiny.load(base), lora_alpha=32, use_dora=True, modules_to_save=["norm"])
    live.save_pretrained(tmp_path / "start")
    lora = lora_settings(adapter_path=str(tmp_path / "start"))
    tiny.release(tiny.save_trainer_file(tmp_path / "run", live, base, lora=lora), out)
    tiny.assert_same_logits(out, live)


def test_unmerged_adapter_whose_base_weights_were_trained_too(base, tmp_path, refused):
    live = tiny.adapt(tiny.load(base))
    live.model.model.norm.weight.data = live.model.model.norm.weight.data + 0.1
    file = tiny.save_trainer_file(tmp_path / "run", live, base, lora=lora_settings())
    refused(file, "model.norm.weight", "lora.merge: true", lora={"merge": False})


@pytest.mark.parametrize("serving", ["keep", "float16"])
def test_unmerged_adapter_trained_in_a_narrower_dtype(serving, base, tmp_path, out):
    live = tiny.adapt(tiny.load(base).bfloat16())
    file = tiny.save_trainer_file(tmp_path / "run", live, base, lora=lora_settings())
    release = tiny.release(file, out, lora={"merge": False}, serving={"dtype": serving})
    assert {c.status for c in release.checks if "behaviour" in c.name} == {"passed"}


@pytest.mark.parametrize("fill", [False, True])
def test_trained_weights_with_no_place_in_the_base(fill, base, tmp_path, refused):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    torch.save(classifier.state_dict(), tmp_path / "classifier.pt")
    torch.save(tiny.llama(num_hidden_layers=3).state_dict(), tmp_path / "deeper.pt")
    wrapper = torch.nn.ModuleDict({"net": tiny.llama(), "own_head": torch.nn.Linear(32, 2)})
    torch.save(wrapper.state_dict(), tmp_path / "wrapper.pt")
    for name, word in [
        ("classifier", "score.weight"),
        ("deeper", "layers.2."),
        ("wrapper", "own_head"),
    ]:
        refused(tmp_path / f"{name}.pt", word, base=base, fill_missing_from_base=fill)


def test_trainable_tensors_alone_keep_their_tie(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(tie_word_embeddings=True))
    live = tiny.adapt(tiny.load(base))
    embedding = live.get_input_embeddings().weight.requires_grad_()
    embedding.data = embedding.data + 0.05 * torch.randn_like(embedding)
    torch.save({n: p for n, p in live.named_parameters() if p.requires_grad}, tmp_path / "part.pt")
    tiny.release(tmp_path / "part.pt", out, base=base, lora={"alpha": 8})
    tiny.assert_same_logits(out, live)


def test_filling_gaps_does_not_round_what_was_trained(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))
    torch.save({"model.norm.weight": torch.full([32], 1.001)}, tmp_path / "norm.pt")
    recipe = {"base": base, "fill_missing_from_base": True}
    tiny.release(tmp_path / "norm.pt", out, serving={"dtype": "float32"}, **recipe)
    assert load_file(out / "model.safetensors")["model.norm.weight"].equal(torch.full([32], 1.001))
    narrow = tiny.release(tmp_path / "norm.pt", tmp_path / "narrow", **recipe).path
    assert load_file(narrow / "model.safetensors")["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("whole", [True, False])
def test_alpha_is_never_guessed(whole, base, live, tmp_path, out, refused):
    state = {n: t for n, t in live.state_dict().items() if whole or "lora_" in n}
    torch.save(state, tmp_path / "state.pt")
    refused(tmp_path / "state.pt", "lora.alpha", base=base)
    tiny.release(tmp_path / "state.pt", out, base=base, lora={"alpha": 8})
    tiny.assert_same_logits(out, live)


def test_two_models_under_prefixes_need_a_choice(base, tmp_path, out, refused):
    models = {"student": tiny.llama(seed=1), "teacher": tiny.llama(seed=2)}
    torch.save({"state_dict": torch.nn.ModuleDict(models).state_dict()}, tmp_path / "both.ckpt")
    refused(tmp_path / "both.ckpt", "state_key", "student", "teacher", base=base)
    release = tiny.release(tmp_path / "both.ckpt", out, base=base, state_key="teacher")
    tiny.assert_same_logits(out, models["teacher"])
    assert release.manifest.origin.state_key == "teacher"


def test_tied_head_is_written_once_and_a_diverged_one_unties(tmp_path):
    model = tiny.llama(tie_word_embeddings=True)
    base = tiny.save_base(tmp_path / "base", model)
    save_file({n: t.clone() for n, t in model.state_dict().items()}, tmp_path / "both.safetensors")
    tiny.release(tmp_path / "both.safetensors", tmp_path / "once", base=base)
    assert "lm_head.weight" not in load_file(tmp_path / "once/model.safetensors")

    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    torch.save(model.state_dict(), tmp_path / "apart.pt")
    tiny.release(tmp_path / "apart.pt", tmp_path / "apart", base=base)
    tiny.assert_same_logits(tmp_path / "apart", model)
    assert tiny.read_json(tmp_path / "apart/config.json")["tie_word_embeddings"] is False


def test_missing_tensors_are_an_error_unless_filled(base, tmp_path, out, refused):
    model = tiny.load(base)
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    torch.save({n: t for n, t in model.state_dict().items() if "mlp" not in n}, tmp_path / "p.pt")
    refused(tmp_path / "p.pt", "layers.0.mlp.up_proj.weight", "fill_missing_from_base", base=base)
    tiny.release(tmp_path / "p.pt", out, base=base, fill_missing_from_base=True)
    tiny.assert_same_logits(out, model)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: {n: x for n, x in t.items() if n != "lm_head.weight"}, ["lm_head.weight"]),
        (lambda t: t | {"model.norm.weight": torch.ones(16)}, ["model.norm.weight", "[16]"]),
        (lambda t: t | {"model.norm.weight": torch.ones(0)}, ["model.norm.weight", "ZeRO-3"]),
        (lambda t: t | {"model.norm.weight": torch.full([32], torch.nan)}, ["norm.weight", "NaN"]),
        (lambda t: t | {"model.norm.weight": torch.full([32], -torch.inf)}, ["infinity"]),
        (lambda t: t | {"model.norm.weight": torch.ones(32, dtype=torch.int8)}, ["int8"]),
    ],
)
def test_bad_tensor_is_named(edit, words, base, refused):
    tiny.edit_tensors(base / "model.safetensors", edit)
    refused(base, base, *words)


def test_overflow_in_float16_names_a_wider_dtype(base, refused):
    tiny.edit_tensors(
        base / "model.safetensors", lambda t: t["model.norm.weight"].fill_(1e6) is None
    )
    refused(base, "model.norm.weight", "bfloat16", serving={"dtype": "float16"})


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\0", "surplus"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    ],
)
def test_damaged_shard_is_named(damage, word, tmp_path, refused):
    base = tiny.save_base(tmp_path / "base", max_shard_size="40KB")
    shard = sorted(base.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes()))
    refused(base, shard, word)


@pytest.mark.parametrize(
    ("name", "key"),
    [("generation_config.json", "pad_token_id"), ("tokenizer_config.json", "model_max_length")],
)
def test_number_written_as_text_is_named(name, key, tmp_path, out):
    base = tiny.save_base(tmp_path / "base")
    tiny.edit_json(base / name, **{key: "1"})
    with pytest.raises(weightship.InputError, match=name):
        tiny.release(base, out)


def test_config_that_claims_endless_layers(base, refused):
    tiny.edit_json(base / "config.json", num_hidden_layers=2**64)
    refused(base, "num_hidden_layers", "the limit is 2,000")


def test_index_that_points_outside(tmp_path, refused):
    base = tiny.save_base(tmp_path / "base", max_shard_size="40KB")
    tiny.edit_json(base / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    refused(base, "model.safetensors.index.json", "outside")


def test_stale_single_file_beside_shards_is_refused(base, refused):
    tiny.llama(seed=3).save_pretrained(base.parent / "sharded", max_shard_size="40KB")
    for path in (base.parent / "sharded").glob("model*"):
        path.rename(base / path.name)
    refused(base, "stale")


def test_everything_else_is_carried_or_dropped(base, out):
    extras = {
        "mtp.proj.weight": torch.ones(2, 2).bfloat16(),
        "model.steps": torch.tensor(3),
        "model.causal_mask": torch.full((2, 2), -torch.inf),
    }
    tiny.edit_tensors(base / "model.safetensors", lambda tensors: tensors | extras)
    tiny.edit_json(base / "config.json", auto_map={"AutoModel": "own.Model"}, rope_theta=5e5)
    (base / "generation_config.json").write_text(
        '{"temperature": 0.6, "do_sample": false, "eos_token_id": 2}'
    )
    (base / "own.py").write_text("raise SystemExit('ran')")
    kept = ["LICENSE", "preprocessor_config.json", "additional_chat_templates/é ü.jinja"]
    dropped = [
        "extra/notes.json",
        "consolidated.safetensors",
        "onnx/model.onnx",
        "onnx/c.json",
        "rng_state.pth",
        ".env",
    ]
    for name in kept + dropped:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    tiny.release(base, out)
    for name in [*kept, "own.py", "generation_config.json"]:
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert not any((out / name).exists() for name in dropped)
    released = load_file(out / "model.safetensors")
    assert all(released[n].dtype == t.dtype and released[n].equal(t) for n, t in extras.items())


CUSTOM_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_custom_code_runs_only_when_trusted(adapter, base, live, tmp_path, out, refused):
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    tiny.edit_json(
        base / "config.json", model_type="own", auto_map=auto_map, architectures=["OwnForCausalLM"]
    )
    refused(adapter, "own.py", "incomplete")
    (base / "own.py").write_text(CUSTOM_CODE.format(marker=str(tmp_path / "ran")))
    refused(adapter, "trust_remote_code")
    assert not (tmp_path / "ran").exists()
    tiny.release(adapter, out, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    released = tiny.llama()
    released.load_state_dict(load_file(out / "model.safetensors"))
    torch.testing.assert_close(tiny.logits(released), tiny.logits(live), atol=2e-4, rtol=0)


def test_pickled_code_never_runs(base, tmp_path, out):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": tiny.llama().state_dict(), "config": Payload()}, tmp_path / "model.pt")
    tiny.release(tmp_path / "model.pt", out, base=base, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, adapter, base, live, out):
    for path in [*base.glob("*.json"), adapter / "adapter_config.json"]:
        path.write_text("\n" + path.read_text(), encoding=encoding, newline="\r\n")
    tiny.release(adapter, out)
    tiny.assert_same_logits(out, live)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("</s>") == [2]


def test_linked_read_only_inputs_in_odd_paths(adapter, base, live, tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles [v1]"
    folder.mkdir()
    for path in base.iterdir():
        path.chmod(0o444)
        (folder / path.name).symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    release = tiny.release(adapter, "~/sortie été/{name}", base="~/mes modèles [v1]")
    assert release.path == tmp_path / "sortie été/release"
    assert not any(path.is_symlink() for path in release.path.iterdir())
    tiny.assert_same_logits(release.path, live)


def run_disturbed(checkpoint, out, **before):
    """Each keyword names a task, and gives what to do just before it."""

    def reach(task):
        before.get(task, lambda: None)()

    plan = tasks.load_checkpoint(checkpoint)
    with tasks.staging(out) as staged:
        reach("save_serving")
        staged = tasks.verify_hashes(tasks.save_serving(plan, staged))
        reach("verify_behaviour")
        staged = tasks.verify_behaviour(plan, staged)
        reach("publish")
        return tasks.publish(staged)


def test_inputs_deleted_mid_run_do_no_harm(adapter, base, live, out):
    def rotate():
        for path in [*adapter.iterdir(), *base.iterdir()]:
            path.unlink()

    run_disturbed(adapter, out, save_serving=rotate)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("before", ["save_serving", "verify_behaviour", "publish"])
@pytest.mark.parametrize("in_place", [True, False])
def test_input_rewritten_mid_run_fails_by_name(before, in_place, adapter, base, out):
    path = base / "model.safetensors"

    def rewrite():
        content = path.read_bytes()
        if not in_place:
            path.unlink()
        path.write_bytes(content[:-4000] + bytes(4000))

    with pytest.raises(weightship.InputError, match=f"{path} was rewritten"):
        run_disturbed(adapter, out, **{before: rewrite})
    assert not out.parent.exists()


def hub_run(endpoint, tmp_path):
    (tmp_path / "r.yaml").write_text("checkpoint: some-org/some-model@v2\noutput: out\n")
    environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf")}
    result = tiny.cli("run", tmp_path / "r.yaml", "--direct", env=environment)
    assert result.returncode == 2
    assert "some-org/some-model@v2" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
    return result.stderr


def test_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot be reached" in hub_run(
            f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path
        )


def test_gated_hub_model(tmp_path):
    import http.server
    import threading

    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert "HF_TOKEN" in hub_run(f"http://127.0.0.1:{server.server_port}", tmp_path)
        finally:
            server.shutdown()


def test_changes_go_from_the_weights_to_the_settings_and_end_with_the_dtype(base, tmp_path):
    adapter, (model, tokenizer) = tmp_path / "adapter", grown(base)
    tokenizer.eos_token = "<|speech_end|>"
    tokenizer.save_pretrained(adapter)
    tiny.adapt(model).save_pretrained(adapter, save_embedding_layers=True)
    idle = {"base_model.model.model.gone.lora_B.weight": torch.zeros(8, 4)}
    tiny.edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors | idle)
    (adapter / "args.json").write_text('{"rope_scaling": {"type": "linear", "factor": 4.0}}')
    tiny.edit_json(base / "config.json", architectures=["FSDPLlamaForCausalLM"])
    plan = tasks.load_checkpoint(adapter, dtype="float16", generation={"temperature": 0.5})
    assert [change.done for change in plan.changes] == [
        "Set the architecture to LlamaForCausalLM, which FSDP had renamed.",
        "Left out 1 module that never ran, such as `model.gone`.",
        "Set RoPE as in the trainer's `args.json`.",
        "Set vocab_size to the trained 263.",
        "Generation also stops at `<|speech_end|>`, the trained tokenizer's EOS.",
        "Set the recipe's generation: `temperature`.",
        "Converted 21 tensors to float16.",
    ]
