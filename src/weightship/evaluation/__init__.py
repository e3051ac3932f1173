"""The evaluation gate: scores a new release and a baseline on the same held-out data.

The baseline is the release in service, or else the base model. The result is an `Evaluation`. That
record, and the rules by which it holds a release back, are in `release.evaluation`. Start reading
at `gate.judge`.

- `gate`: chooses the baseline, reuses or takes the scores, and stores the verdict.
- `eval_set`: opens a recipe's `evaluate`, and makes the digests under which scores are reused.
- `candidates`: the models that can be scored, and where each one lies.
- `base_model`: finds the base, in the run's inputs or in the checkpoint's card.
- `metric_choice`: finds the built-in metric for a model, a dataset or a stored score.
- `dataset_scoring`: loads a model, and has that metric score it.
- `command`: takes scores from the user's own program.
- `best_release`: finds the best release that has been live, from which regression is measured.
"""
