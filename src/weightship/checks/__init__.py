"""Proves that a release behaves like what was trained. Start reading at `behaviour`.

The *source* is the checkpoint with its base and adapters, unmerged. The *release* is read back from
the files that were written. A check that fails raises CheckFailed, and nothing is published.

Each check, and what it compares with what:

- `tokenization`: the released tokenizer, loaded as a user would load it, with the source's.
- `load_parity`: the settings that weightship read, and slices of the released tensors that no merge
  changes, with those that transformers and PEFT load from the input files.
- `per_module`: each merged layer with PEFT's unmerged layer, on one-hot inputs. The bound is one
  rounding, which makes this the tight check of a merge.
- `end_to_end`: the release's logits with the source's. The bounds are loose, and catch faults of
  config and wiring.
- `new_tokens`: the release can embed the tokens that the recipe adds, which the source cannot.
- `task_answers`: the release's answers to its task's examples with the source's, from raw input and
  through the call that users make. Targets compare an export's answers with it too.
- `witness`: the release with a record of the model that was in the trainer's memory. Only this
  check can see a checkpoint that was saved wrong.
- `float16_pass`: a release that is served in float16 must give finite outputs in that dtype.
- `logits` and `float16`, which targets call: an export with the saved model. `held_out_sample`
  draws the text for that.
- `server`, for `verify --server`: a running server with the answers that the release records.

The reference must not pass through the code under test. If both sides came from weightship's plan,
a fault in reading the checkpoint would be in both, and they would agree. So:

- `reference_load` starts again from the input files, and has transformers and PEFT load them. PEFT
  runs the adapters unmerged, so weightship's merge has no part in the expected values.
- `reference_merge` builds the reference for an average, TIES or DARE out of PEFT's own layers and
  functions.
- `independent_reader` finds the tensors in safetensors files with huggingface_hub's parser. (A
  `.bin` is read by weightship, since `torch.load` cannot say where a tensor lies.)

The check's report states two further limits where they apply. What the libraries cannot do alone,
such as dequantising, is done by weightship on top of the files. And where they cannot load the
checkpoint at all, the reference is the plan's source, and `load_parity` is reported as not run.

`while_writing` runs the behaviour check beside the writer. `loaded_models` holds what each check is
given, `probed_part` which part of a model takes the probes, and `rounding` what a float type
explains.
"""
