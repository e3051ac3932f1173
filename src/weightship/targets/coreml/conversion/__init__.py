"""Converts a Hugging Face CTC model into a Core ML bundle that takes raw audio.

The bundle has a preprocessor and an encoder. Their shapes are fixed, so each has a function for
every window, which is a length that audio is padded to.

- `convert.py` plans the conversion and starts a worker process. Start there. It is the only module
  here that needs no torch.
- `building.py` traces the model, and writes the bundle.
- `speech_model.py` loads the saved model. `wav2vec2.py` and `parakeet.py` each adapt a family of
  models to padded audio, with the masks of `masking.py`.
- `agreement.py` compares the written packages with transformers.
"""
