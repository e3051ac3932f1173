"""The gate's built-in scores, one for each of the models' tasks.

Start at `metric.Metric`, which describes what the gate needs of a score. A `ModelTask` names one.

- `loss`, `accuracy`, `image_accuracy`, `entity_f1`, `ranking`, `wer`: the metrics.
- `cells`, `labels`: read a record's lists and files, and find the class that a label means.
- `batching`: groups sequences for their forward passes.
- `paired_comparison`: the difference between two models' scores, with its confidence interval.

Runs that only reuse stored scores import these descriptions too, so a metric imports torch only
inside the functions that run a model.
"""
