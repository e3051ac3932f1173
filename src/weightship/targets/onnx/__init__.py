"""Exports a float32 ONNX graph, and checks it in onnxruntime.

- `target.py` decides whether the model is a text decoder. Start there.
- `decoders.py` builds and runs a text decoder with onnxruntime-genai.
- `encoders.py` traces any other model from PyTorch. It imports torch and transformers.
- `runtime.py` imports onnxruntime for both, and is light enough for `target.py` to import.
"""
