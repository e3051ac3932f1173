"""Every row of every tensor counts, and rounding does not."""

import re

import architectures
import families
import pytest
import tiny
import torch

import weightship
from tests.checks.witness.witnessing import proven, refusal, save, witnessed_adapter

EMBEDDING = "model.embed_tokens.weight"
# With so many rows, several share each group of the sketch, as in a model of billions of weights.
MANY = 150_000


def edit(folder, name, change, file="model.safetensors"):
    def apply(tensors):
        change(tensors[name])

    tiny.edit_tensors(folder / file, apply)


def names_row(message, name, row):
    found = re.search(rf"{name}: differs in row (\d+)(?: to row (\d+))?", message)
    return found and int(found[1]) <= row <= int(found[2] or found[1])


@pytest.mark.parametrize(
    "recipe",
    [{}, {"lora": {"merge": False}}, {"vocab": {"add_tokens": "<sigh>"}}, {"average": 2}],
    ids=["merged", "unmerged", "with a new token", "averaged"],
)
def test_a_special_tokens_row_that_was_set_in_memory_and_not_saved_is_stopped(recipe, tmp_path):
    base = tiny.llama(torch.bfloat16, vocab_size=MANY, hidden_size=16)
    live = witnessed_adapter(tmp_path, torch.bfloat16, base)
    save(live, tmp_path / "run/checkpoint-1")
    newest = save(live, tmp_path / "run/checkpoint-2")
    proven(newest, **recipe)

    rows = live.get_input_embeddings().weight.data
    rows[3] = rows.mean(0)
    save(live, newest)
    message = refusal(newest, **recipe)
    assert names_row(message, EMBEDDING, 3)
    assert "not saved with the adapter" in message


def test_the_last_tokens_row_counts_beside_a_spare_one_that_the_recipe_takes(tmp_path):
    tokenizer, last = tiny.tokenizer(), tiny.VOCABULARY
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    checkpoint = save(tiny.llama(vocab_size=MANY, hidden_size=16), tmp_path / "run", tokenizer)
    tokenizer.save_pretrained(checkpoint)
    vocab = {"add_tokens": "<sigh>"}
    proven(checkpoint, vocab=vocab)
    edit(checkpoint, EMBEDDING, lambda rows: rows[last].mul_(1.01))
    assert names_row(refusal(checkpoint, vocab=vocab), EMBEDDING, last)


def swap_two_rows(rows):
    rows[[200, 201]] = rows[[201, 200]]


def swap_two_elements(rows):
    rows[200, [3, 4]] = rows[200, [4, 3]]


def negate_one_element(rows):
    rows[200, 5] *= -1


@pytest.mark.parametrize("damage", [swap_two_rows, swap_two_elements, negate_one_element])
def test_small_damage_to_a_saved_model_is_stopped(damage, tmp_path):
    model = tiny.llama(torch.bfloat16, vocab_size=MANY, hidden_size=16)
    checkpoint = save(model, tmp_path / "checkpoint")
    edit(checkpoint, EMBEDDING, damage)
    assert names_row(refusal(checkpoint), EMBEDDING, 200)


def test_a_row_of_a_merged_weight_stands_out_from_its_rounding(tmp_path):
    base = tiny.llama(intermediate_size=4000)
    witnessed_adapter(tmp_path, torch.bfloat16, base)  # Rounded in loading, and in the merge.
    name, serving = "model.layers.1.mlp.up_proj.weight", {"dtype": "bfloat16"}
    proven(tmp_path / "adapter", serving=serving)
    edit(tmp_path / "base", name, lambda rows: rows[1234].mul_(1.1))
    assert names_row(refusal(tmp_path / "adapter", serving=serving), name, 1234)


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
def test_a_transposed_weight_and_a_bias_that_grows_along_its_columns(model_type, tmp_path):
    built = architectures.tiny_model(model_type, vocab_size=tiny.VOCABULARY).bfloat16()
    tiny.save_base(tmp_path / "base", built)
    live = families.adapt_everything(type(built).from_pretrained(tmp_path / "base"))
    adapter, vocab = save(live, tmp_path / "adapter"), {"add_tokens": "<sigh>"}
    proven(adapter, vocab=vocab)
    proven(adapter, lora={"merge": False})
    name = next(n for n in built.state_dict() if n.endswith(("mlp.c_fc.weight", "fc1.weight")))
    edit(tmp_path / "base", name, lambda weight: weight[20, 21].add_(0.1))
    assert f"{name}: differs in row" in refusal(adapter, vocab=vocab)


def mixture():
    sizes = {"vocab_size": tiny.VOCABULARY, "num_local_experts": 64}
    return architectures.tiny_model("mixtral", **sizes).bfloat16()


@pytest.mark.parametrize("expert", [5, 22, 63])
def test_one_expert_of_64_that_is_noise_is_stopped(expert, tmp_path):
    checkpoint = tiny.save_base(tmp_path / "checkpoint", model := mixture())
    name = f"model.layers.1.block_sparse_moe.experts.{expert}.w2.weight"
    edit(checkpoint, name, lambda weight: weight.normal_(std=0.02))
    weightship.record_witness(model, tiny.tokenizer(), checkpoint)
    assert re.search("layers.1.mlp.experts.down_proj: (differs|is unrelated)", refusal(checkpoint))


def test_one_experts_update_that_was_lost_is_stopped(tmp_path):
    tiny.save_base(tmp_path / "base", built := mixture())
    live = families.adapt_everything(type(built).from_pretrained(tmp_path / "base"))
    adapter = save(live, tmp_path / "adapter")
    proven(adapter)
    name = "base_model.model.model.layers.1.mlp.experts.lora_A.weight"
    edit(adapter, name, lambda rows: rows[2 * 22 : 2 * 23].zero_(), "adapter_model.safetensors")
    weightship.record_witness(live, tiny.tokenizer(), adapter)
    assert "differs in matrix 22" in refusal(adapter)


@pytest.mark.parametrize("released", ["keep", "bfloat16", "float16"])
@pytest.mark.parametrize("is_fine_in_memory", [True, False])
def test_a_few_rows_of_finer_precision_may_be_rounded(is_fine_in_memory, released, tmp_path):
    """No sample shows that these were rounded, nor that tiny values are lost in float16."""
    model = tiny.llama(torch.bfloat16, vocab_size=4000).float()
    rows = model.get_input_embeddings().weight.data
    rows[3000:3004] = rows.mean(0)
    rows[3100] *= 2.0**-60
    tiny.save_base(tmp_path / "base", model)
    dtype = torch.float32 if is_fine_in_memory else torch.bfloat16
    live = tiny.adapt(type(model).from_pretrained(tmp_path / "base", dtype=dtype))
    proven(save(live, tmp_path / "adapter"), serving={"dtype": released})


def test_a_weight_whose_squares_overflow_float32_gets_a_cause(tmp_path):
    model, norm = tiny.llama(), "model.norm.weight"
    model.get_parameter(norm).data.fill_(1e25)
    checkpoint = save(model, tmp_path / "run")
    edit(checkpoint, norm, lambda weight: weight.fill_(1))
    assert f"{norm}: is unrelated" in refusal(checkpoint)
