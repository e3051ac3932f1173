"""The commands that look at models and datasets and release nothing: inspect, diff, stats, init.

Start at `jobs`, which runs `inspect`, `diff` and `stats` for the command line and the flows alike.
Each job first builds the dictionary that `--json` prints, and then lays that out as a report.

- `tensor_listing`: what `inspect` finds in a checkpoint or a GGUF file.
- `checkpoint_diff`: what `diff` finds. `auxiliary_files` compares the files beside the weights, and
  `release_records` what two releases recorded.
- `model_reports`: lays out the results of `inspect` and `diff` as sections.
- `value_statistics` (torch), `plots` (matplotlib), `dataframes` (pandas): imported only when
  `--values`, `--plot` or the Python API needs them.
- `first_recipe`: drafts a recipe for `init`.
"""
