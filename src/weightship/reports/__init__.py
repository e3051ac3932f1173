"""What people are told about releases, runs and datasets. Nothing here imports torch or Prefect.

Start at `sections`: a report is made of `Section`s, which render for a terminal and as Markdown for
Prefect. The commands and the flows only print or attach the result.

- `facts`: what every report says of a release, such as its headline and its chain of proof.
- `release`: the sections on one release, and the reports of `show` and `list`.
- `runs`: the reports of a run, a promotion and a failure.
- `page`: a release as an HTML page with charts, from the template page.html.
- `dataset`: the sections on a dataset's statistics.
- `output_files`: writes the files that `--out`, `--plot` and `--html` name.
"""
