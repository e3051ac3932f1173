"""Exports GGUF files and an Ollama Modelfile, and checks them in llama.cpp and in Ollama.

Start at `target.py`. The saved model is converted to an F16 file, whose answers are compared with
the saved model's. Every other file is then checked against the F16 file, tensor by tensor.

What depends on the model's task is a `Kind` (`kind.py`): `chat.py` is for models that generate,
`embedding.py` for embedders and `ranking.py` for rerankers. The last two share
`sentence_models.py`, and are proven on raw text by `sentence_checks.py`.

Before writing:

- `installation.py` finds llama.cpp and Ollama, which `setting_up.py` builds and installs.
- `dry_run.py` converts and loads the model without its weights, and refuses it if either fails.

Writing:

- `converter.py` runs llama.cpp's converter, with the entries of `metadata.py`.
  `streaming.py` makes it write a tile at a time.
- `converter_folder.py` gives it the model's files in the form that it expects, and
  `corrections.py` mends what it gets wrong for some families.
- `vocabulary.py` completes the tokenizer that it writes, with `pre_tokenizers.py` and `unigram.py`.
- `quantising.py` makes the quantised files, by `slabs.py`, `ggml.py` and `headers.py`.
- `jinja_template.py` makes llama-server give a chat template the variables that transformers does,
  and `stripping_markers.py` makes the template drop the blanks that the tokenizer would.
- `context.py` caps the context where llama.cpp would lose an attention window or LongRoPE.
- `modelfile.py` writes the Modelfile, with the chat template that `go_template.py` rewrites.
  It is left out if `ollama_answers.py` finds that Ollama answers unlike llama.cpp
  (`next_tokens.py`).

Checking:

- `first_layers.py` cuts a large file down for Ollama, and `ollama_needs.py` holds a release if
  Ollama cannot run all the same.
- `ties.py` compares each further file with the F16 file.
- `unreached_weights.py` compares its embeddings and experts with the saved ones.
- `file_checks.py` checks each file's logits, window, stops and range, through `libllama.py`.
  `observer.py` looks for overflows while that runs, and `expert_choices.py` gives it the saved
  model's experts.
- `prompts.py` and `ollama.py` check the prompts that llama-server and Ollama build.
  `servers.py` starts both, and `stand_in.py` gives them tiny weights.

Pictures:

- `projector.py` decides whether a model gets a projector file, by `vision_families.py`. If it gets
  none, `../towers.py` refuses a trained tower. `newer_builds.py` keeps the file from the builds
  that would misread it.
- `projector_weights.py` ties the file to the saved tower. `pictures.py` shows llama-server a
  picture, whose tokens `libmtmd.py` reveals, and `ollama_pictures.py` shows it to Ollama.
- `sounds.py` plays llama-server a sound. It shares `media_replies.py` with the pictures.
"""
