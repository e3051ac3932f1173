"""Exports a Core ML bundle for CTC speech recognition, and checks it without needing a Mac.

A bundle is a folder of .mlpackage models with a vocabulary and a config. Start at `target.py`,
which makes one in either of two ways:

- `derivation_plan.py` and `derivation.py` derive it from an existing hybrid bundle, which has a TDT
  decoder beside its CTC head, by removing outputs from the encoder.
- `conversion/` converts the saved Hugging Face model.

Both use:

- `package.py` and `graph.py`, which read an .mlpackage and the ML Program in it.
- `evaluator.py` and `ops.py`, which run a program with NumPy, and `apple_runtime.py`, which runs it
  with Core ML itself on a Mac.
- `ctc.py`, which checks a vocabulary against the graph's CTC head.
- `bundle.py` and `toolkit.py`, which write a bundle's files and import coremltools. They are light
  enough to import anywhere.
"""
