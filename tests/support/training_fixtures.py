import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama with its tokenizer."""
    import tiny

    folder = tmp_path_factory.mktemp("model")
    tiny.save_base(folder)
    return folder


@pytest.fixture
def train(model):
    """Trains a LoRA on `model` for four steps, with a real Trainer."""

    def run(callback, output_dir, *other_callbacks, **arguments):
        import peft
        import transformers

        transformers.set_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        examples = [{"input_ids": [5, 6, 7, n], "labels": [5, 6, 7, n]} for n in range(8, 16)]
        settings = {"max_steps": 4, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
        trainer = transformers.Trainer(
            peft.get_peft_model(base, lora),
            transformers.TrainingArguments(
                str(output_dir), use_cpu=True, disable_tqdm=True, **settings | arguments
            ),
            train_dataset=examples,
            eval_dataset=examples,
            callbacks=[callback, *other_callbacks],
        )
        trainer.train()
        return trainer

    return run
