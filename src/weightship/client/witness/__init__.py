"""Records what the model in a trainer's memory is, so that a release can be proven against it.

A witness is a small file beside a checkpoint. It holds samples and sums of the weights, the model's
outputs on fixed probes, and its settings. It is measured on the model in memory and not on the
checkpoint, which makes it independent of how a checkpoint is read. This package runs in the
trainer's environment, under transformers 4.57 or 5.

Start at `record_witness` in recording.py; callback.py calls it from a Trainer.

    file.py         the file's format
    safeguards.py   keeps the recording from changing or hanging the training
    wrappers.py     sees through FSDP, torch.compile and quantisation

checks/witness/ measures a release with the same code that measured the trained model:

    weights.py      lists the weights, with each adapter's update apart
    sketch.py       sums up every row of a weight
    probes.py       makes the inputs that the model is run on
    passes.py       runs the model on them, and samples its outputs
    settings.py     reads the config, the processor and the tokenizer
    seeds.py        gives noise and indices that are the same on every machine
"""
