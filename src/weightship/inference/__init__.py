"""Runs the models that the checks and the gate compare, with weights that can stay on disk.

transformers and PEFT do the computing. Start at `building`, which loads a model from lazy tensors.

- `on_disk`: weights that are read only when an operation needs them, so that memory stays flat.
  `tiles` multiplies by them, and `pieces` streams single experts and 8-bit weights.
- `layers`: reports how far a pass has come, or stops it after the first layers.
- `passes`: runs several forward passes side by side, and defines `PreparedWork`.
- `clients`: loads a model as its users do, by `pipeline` or sentence-transformers.
- `measures`: the distances between two models' outputs.
- `overflow`: finds the module in which a model's values stop being finite.
- `chat`: turns conversations into token ids. `decoding`: gives a decoder's logits for such ids.
  Neither imports torch until a model runs.
"""
