"""The gate's built-in scores, one for each kind of model.

Start at `metric.Metric`, which describes what the gate needs of a score. `loss`, `accuracy` and
`wer` each define one as `METRIC`, and `registry.METRICS` lists them. `batching` groups sequences
for their forward passes.

Runs that only reuse stored scores import these descriptions too, so a metric imports torch only
inside the functions that run a model.
"""
