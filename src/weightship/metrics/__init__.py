"""The gate's built-in scores, one for each kind of model.

Start at `metric.Metric`, which describes what the gate needs of a score. `loss`, `accuracy` and
`wer` each define one as `METRIC`, which a `ModelTask` names. `batching` groups sequences for their
forward passes, and `paired_comparison` gives the difference between two models' scores, with its
confidence interval.

Runs that only reuse stored scores import these descriptions too, so a metric imports torch only
inside the functions that run a model.
"""
