"""Exports a float32 ONNX graph, and proves it on the model's task in onnxruntime.

`target.py` decides what is refused, and whether the model is a text decoder. Start there.

- `usage.py` has the card's code, from raw input to final answer. The checks run that same code.
- `runtime.py` imports onnxruntime.

A text decoder is built by onnxruntime-genai:

- `decoders.py` writes its folder, and `decoder_checks.py` proves it.
- `builder.py` runs that library's builder, and rehearses it before any weight is written.
- `mending.py` mends the builder's faults, and `gemma4.py` adds the parts of Gemma 4 that it lacks.

Any other model answers in one pass, and is traced from PyTorch:

- `traceable.py` wraps the model, with the inputs that its tokenizer or processor gives.
- `tracing.py` writes the graph, and `cutting.py` adds the nodes that cut a long text.
- `preprocessors.py` ships the tokenizer, and runs it or a processor on samples.
- `graph_checks.py` proves the folder, with what `graph_runs.py` finds in a worker process.
"""
