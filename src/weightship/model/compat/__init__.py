"""Edits a planned release so that other readers than transformers 5 load the same model.

Those readers are transformers 4, and runtimes such as vLLM, llama.cpp and Ollama. No edit changes
what transformers 5 computes. Where a model cannot be expressed for a reader, a remark says so.
Start at `plan_compatible_tokenizer` and `plan_compatible_model`, which a run calls in that order.

The modules:
    tokenizer.py: The tokenizer's files and settings.
    model.py: Calls the edits of the model, which are:
    head.py: The tie between the head and the embeddings.
    tensor_names.py: The names under which the model's family is published.
    draft_layers.py: The layers for multi-token prediction, and their count in the config.
    config.py: The older keys of config.json, above all those of RoPE.
"""
