"""`verify --server` against vLLM: right servers, wrong ones, and other servers' dialects."""

import re
import shutil

import pytest
import task_models
import tiny
import torch
import transformers
import vllm_server
from families.vocabularies import TEMPLATES

from tests.checks.server import kit
from tests.targets.gguf import kit as gguf

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]

TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


def serving(folder, dtype="bfloat16", *options):
    return vllm_server.serving(folder, "--dtype", dtype, *options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    vllm_server.require()
    return kit.save_talker(tmp_path_factory.mktemp("talker") / "base", "<think>the bread")


@pytest.fixture(scope="module")
def releases(base):
    """Two light fine-tunes, which went live one after the other."""
    folder, made = base.parent, []
    live = {"name": "chat", "output": folder / "live/{id}", "latest": folder / "live/latest"}
    for seed, exports in enumerate(({}, {"compressed": True})):
        tiny.save_adapter(folder / f"adapter-{seed}", base, size=0.03, seed=seed)
        made.append(tiny.release(folder / f"adapter-{seed}", **live, **exports))
    return made


@pytest.fixture(scope="module")
def url(releases):
    with serving(releases[1].path, "bfloat16", *TOOLS) as address:
        yield address


def test_the_release_passes_every_test(releases, url):
    names = ("prompts", "tool prompts", "answers", "stops", "is not its base")
    before = f"is not the release before, {releases[0].id}"
    assert kit.verify(releases[1], url) == (0, dict.fromkeys((*names, before), "passed"))


def test_its_own_fp8_folder_passes(releases):
    with serving(releases[1].path / "fp8") as url:
        status, findings = kit.verify(releases[1], url)
    assert (status, findings["tool prompts"]) == (0, "not run")  # vLLM has no parser for them.


def test_a_copy_still_knows_the_release_before(releases, tmp_path):
    copy = shutil.copytree(releases[1].path, tmp_path / "model")
    with serving(releases[0].path) as url:
        status, findings = kit.verify(copy, url)
    assert (status, findings[f"is not the release before, {releases[0].id}"]) == (1, "failed")


def test_the_base_fails_though_it_opens_with_the_same_certain_token(base, releases, tmp_path):
    merged = releases[0].path
    whole = tiny.release(merged, tmp_path / "whole", base=base)
    with serving(base) as url:
        for release in (releases[1], whole):
            status, findings = kit.verify(release, url)
            assert (status, findings["is not its base"]) == (1, "failed")


def test_another_model_that_opens_with_the_same_token_fails(url, tmp_path):
    other = tiny.release(kit.save_talker(tmp_path / "other", "<think>the ferry"), tmp_path / "out")
    status, findings = kit.verify(other, url)
    assert (status, findings["prompts"], findings["answers"]) == (1, "passed", "failed")


def dropping_system_prompts(path, body):
    if "messages" in body:
        body["messages"] = [each for each in body["messages"] if each["role"] != "system"]


def dropping_tools(path, body):
    body.pop("tools", None)


def ignoring_eos(path, body):
    if "max_tokens" in body:
        body["ignore_eos"] = True


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (dropping_system_prompts, "prompts"),
        (dropping_tools, "tool prompts"),
        (ignoring_eos, "stops"),
    ],
)
def test_the_right_weights_in_a_wrong_server_fail(releases, url, edit, finding):
    with kit.gateway(url, edit) as wrong:
        status, findings = kit.verify(releases[1], wrong)
    assert (status, [name for name in findings if findings[name] == "failed"]) == (1, [finding])


def test_another_prompt_of_the_same_length_fails(tmp_path):
    def rewording(path, body):
        for message in body.get("messages", ())[:1]:
            message["content"] = message["content"].replace("Be helpful.", "Be helpful!")

    release = tiny.release(gguf.save_model(tmp_path / "base", head_dim=16), tmp_path / "out")
    with serving(release.path, "float32", "--max-model-len", "512") as url:
        assert kit.verify(release, url)[0] == 0
        with kit.gateway(url, rewording) as wrong:
            status, findings = kit.verify(release, wrong)
    assert (status, findings["prompts"], findings["chat template"]) == (1, "passed", "failed")


def test_one_fresh_replica_does_not_speak_for_a_stale_one(base, releases, monkeypatch, tmp_path):
    monkeypatch.setattr("weightship.checks.server.probes._MOST_WORK", 0)  # As for a large model.
    release = tiny.release(base.with_name("adapter-1"), tmp_path / "out")
    named = ("--served-model-name", "chat")
    with serving(release.path, "float32", *named) as new, serving(base, "float32", *named) as old:
        for first, second, status in ((new, new, 0), (new, old, 4), (old, new, 4)):
            with kit.gateway(first, others=[second]) as both:
                assert kit.verify(release, both)[0] == status


def test_logits_are_not_taken_for_log_probabilities(tmp_path):
    one, other = (gguf.save_model(tmp_path / f"{n}", head_dim=n) for n in (16, 32))
    release = tiny.release(one, tmp_path / "out")
    with serving(
        other, "float32", "--max-model-len", "512", "--logprobs-mode", "raw_logits"
    ) as url:
        status, findings = kit.verify(release, url)
    assert (status, findings["answers"]) == (4, "cannot tell")


def test_a_template_that_writes_a_call_as_it_is_given_passes(tmp_path):
    """Mistral's do, and vLLM puts the arguments before the name."""
    template = (TEMPLATES / "mistral_nemo.jinja").read_text()
    tokenizer = gguf.bpe(template=template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(re.findall(r"\[/?[A-Z_]{4,}\]", template), special_tokens=True)
    settings = {"head_dim": 16, "max_position_embeddings": 2048, "initializer_range": 0.2}
    base = gguf.save_model(tmp_path / "base", "llama", tokenizer, torch.float32, **settings)
    release = tiny.release(base, tmp_path / "out")
    with serving(release.path, "float32", *TOOLS) as url:
        status, findings = kit.verify(release, url)
    assert (status, findings["tool prompts"]) == (0, "passed")


def test_a_release_that_changes_only_its_settings_is_not_proven_by_its_weights(
    releases, url, tmp_path
):
    live = {"name": "chat", "output": tmp_path / "{id}", "latest": tmp_path / "latest"}
    checkpoint = shutil.copytree(releases[1].path, tmp_path / "checkpoint", ignore=only_the_model)
    first = tiny.release(checkpoint, **live)
    cooler = tiny.release(checkpoint, **live, generation={"do_sample": True, "temperature": 0.2})
    status, findings = kit.verify(cooler, url)
    assert (status, findings[f"is not the release before, {first.id}"]) == (4, "cannot tell")

    (checkpoint / "chat_template.jinja").write_text(f"Be kind.{kit.TEMPLATE}")
    kinder = tiny.release(checkpoint, **live)
    assert kit.verify(kinder, url)[1]["prompts"] == "failed"
    with serving(kinder.path) as fresh:
        assert kit.verify(kinder, fresh)[0] == 0


def only_the_model(folder, names):
    return [
        name for name in names if not name.startswith(("model", "config", "tok", "chat", "gen"))
    ]


def like_tgi(path, body):
    """It gives five log-probabilities at most, by text, and scores no prompt."""
    body.pop("return_tokens_as_token_ids", None), body.pop("prompt_logprobs", None)
    return 422 if max(body.get("top_logprobs", 0), body.get("logprobs", 0)) > 5 else None


def with_chats_only(path, body):
    return 404 if path not in ("/v1/models", "/v1/chat/completions") else None


def with_plain_chats_only(path, body):
    known = {"model", "messages", "temperature", "max_tokens", "logprobs", "top_logprobs"}
    return with_chats_only(path, body) or (400 if body.keys() - known else None)


@pytest.mark.parametrize("edit", [like_tgi, with_chats_only, with_plain_chats_only])
def test_a_server_with_a_narrower_api_is_still_judged(releases, url, edit):
    with kit.gateway(url, edit) as narrow:
        assert kit.verify(releases[1], narrow)[0] == 0
        assert kit.verify(releases[0], narrow)[0] == 1


def test_a_penalty_from_the_models_files_is_switched_off(releases):
    """SGLang applies it before it reports log-probabilities, as vLLM can be told to."""
    penalty = ("--override-generation-config", '{"repetition_penalty": 1.5}')
    mode = ("--logprobs-mode", "processed_logprobs")

    def scoring_no_prompt(path, body):
        body.pop("prompt_logprobs", None)

    def with_the_penalty(path, body):
        body.pop("prompt_logprobs", None), body.pop("repetition_penalty", None)

    with serving(releases[1].path, "float32", *penalty, *mode) as url:
        for edit, is_right in ((scoring_no_prompt, True), (with_the_penalty, False)):
            with kit.gateway(url, edit) as address:
                assert (kit.verify(releases[1], address)[0] == 0) == is_right


def test_a_release_before_that_records_nothing_is_run(base, releases, tmp_path):
    live = {"name": "chat", "output": tmp_path / "{id}", "latest": tmp_path / "latest"}
    first = tiny.release(base.with_name("adapter-0"), **live, verify={"behaviour": False})
    second = tiny.release(releases[1].path, **live)
    assert first.manifest.evidence is None and second.promoted
    with serving(first.path) as url:
        status, findings = kit.verify(second, url)
    assert (status, findings[f"is not the release before, {first.id}"]) == (1, "failed")


def test_a_model_without_a_chat_template(base, tmp_path):
    plain = shutil.copytree(base, tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    tiny.save_adapter(tmp_path / "adapter", plain, size=0.03)
    release = tiny.release(tmp_path / "adapter", tmp_path / "out")
    for folder, status in ((release.path, 0), (plain, 1)):
        with serving(folder) as url:
            assert kit.verify(release, url)[0] == status


def test_a_fine_tune_of_the_vision_tower_alone(tmp_path):
    base = task_models.save_vision_chat(tmp_path / "base", heads=2)
    live = tiny.load(base, transformers.AutoModelForImageTextToText)
    tiny.adapt(live, size=0.3, target_modules=r".*vision_tower.*fc1").save_pretrained(
        tmp_path / "a"
    )
    release = tiny.release(tmp_path / "a", tmp_path / "out")
    with serving(release.path, "bfloat16", "--max-model-len", "256") as url:
        status, findings = kit.verify(release, url)
    assert (status, findings["answers about a picture"]) == (0, "passed")
    untuned = tiny.release(base, tmp_path / "untuned", verify={"behaviour": False})
    with serving(untuned.path, "bfloat16", "--max-model-len", "256") as url:
        status, findings = kit.verify(release, url)
    assert (status, findings["answers"], findings["is not its base"]) == (1, "passed", "failed")


def nudged(folder, copy):
    shutil.copytree(folder, copy)
    torch.manual_seed(0)

    def nudge(tensors):
        for tensor in (each for each in tensors.values() if each.ndim == 2):
            tensor += 0.01 * torch.randn_like(tensor)

    tiny.edit_tensors(copy / "model.safetensors", nudge)
    return copy


@pytest.mark.parametrize("save", [task_models.save_embedder, task_models.save_reranker])
def test_an_embedder_or_a_reranker_is_told_from_the_one_before(save, tmp_path):
    first = save(tmp_path / "first")
    tiny.edit_json(first / "config.json", num_attention_heads=2)  # vLLM's heads are 16 or wider.
    live = {"name": "search", "output": tmp_path / "live/{id}", "latest": tmp_path / "live/latest"}
    old, new = (tiny.release(each, **live) for each in (first, nudged(first, tmp_path / "second")))
    before = f"is not the release before, {old.id}"
    for release, status, verdict in ((new, 0, "passed"), (old, 1, "failed")):
        with serving(release.path, "bfloat16", "--max-model-len", "64") as url:
            found, findings = kit.verify(new, url)
        assert (found, findings[before]) == (status, verdict)
