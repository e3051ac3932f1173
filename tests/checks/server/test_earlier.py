"""Releases of version 0.2.0 are judged on the three positions that they hold."""

import json
import shutil

import pytest
import torch
import transformers
import vllm_server

from tests.checks.server import kit
from tests.compatibility import stored_home
from weightship.release.answers import Answers
from weightship.release.evidence import SAVED

LIVE, BEFORE, SURE = "82d5259974306fb6", "397d11a1d3cfb130", "9e037ba81881d332"


def test_stored_answers_are_written_back_as_they_were_read():
    stored = json.loads(stored_home.ANSWERS.read_text())["show"][SURE]["answers"]
    answers = Answers.model_validate(stored)
    assert list(answers.questions[0].probabilities[SAVED]) == stored["questions"][0]["odds"][SAVED]
    assert json.dumps(answers.model_dump(mode="json")) == json.dumps(stored)


def with_wide_heads(folder, copy, edit=lambda model: None):
    """The same function in heads of 16, which is the narrowest that vLLM takes.

    Each half of a head of 4 goes to every fourth place, where the rotation has the same frequency.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if "self_attn" in name:
            rows = tensor.T if "o_proj" in name else tensor
            wide = torch.zeros(4 * len(rows), rows.shape[1])
            wide[::4] = rows * (2 if "q_proj" in name else 1)
            tensors[name] = wide.T if "o_proj" in name else wide
    model.config.head_dim = 16
    model = type(model)(model.config)
    model.load_state_dict(tensors)
    with torch.no_grad():
        edit(model)
    model.save_pretrained(copy)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(copy)
    return copy


def sharpened(factor):
    return lambda model: model.model.norm.weight.mul_(factor)


@pytest.mark.slow
@pytest.mark.xdist_group("vllm")
class TestInVllm:
    @pytest.fixture
    def chat(self, tmp_path):
        stored_home.unpack(tmp_path / "home")
        return tmp_path / "home/releases/chat"

    def verdicts(self, served, dtype, *releases):
        with vllm_server.serving(served, "--dtype", dtype) as url:
            return [kit.verify(release, url)[0] for release in releases]

    def test_the_right_server_passes_and_a_stale_one_fails(self, chat, tmp_path):
        served = with_wide_heads(chat / LIVE, tmp_path / "served")
        copy = shutil.copytree(chat / LIVE, tmp_path / "apart/copy")
        assert self.verdicts(served, "float32", chat / "latest", copy, chat / BEFORE) == [0, 0, 1]
        # The copy holds nothing on the release before, which only an exact match rules out.
        served = with_wide_heads(chat / LIVE, tmp_path / "slightly off", sharpened(1.02))
        assert self.verdicts(served, "bfloat16", chat / "latest", copy) == [0, 4]

    def test_another_model_that_is_sure_of_the_same_tokens_does_not_pass(self, chat, tmp_path):
        for each in chat.iterdir():
            if each.name != SURE and not each.is_symlink() and each.is_dir():
                shutil.rmtree(each)
        served = with_wide_heads(chat / SURE, tmp_path / "served", sharpened(1.3))
        with vllm_server.serving(served, "--dtype", "float32") as url:
            assert kit.verify(chat / SURE, url)[1]["answers"] == "cannot tell"
