"""The evaluation gate: scores a new release and a baseline on the same held-out data.

The baseline is the release in service, or else the base model. The result is an `Evaluation`. That
record, and the rules by which it holds a release back, are in `release.evaluation`. Start reading
at `gate.judge`.

- `gate`: chooses the baseline, reuses or takes the scores, and stores the verdict.
- `eval_set`: opens a recipe's `evaluate`, and makes the digests under which scores are reused.
- `candidates`: the models that can be scored, and where each one lies.
- `dataset_scoring`: loads a model for a built-in metric. `metrics` holds those metrics.
- `command`: takes scores from the user's own program.
- `paired_comparison`: the difference between two models' scores, with its confidence interval.
- `best_release`: finds the best release that has been live, from which regression is measured.
- `variables`: keeps the values of the recipe's `${NAME}` variables out of messages and records.
"""
