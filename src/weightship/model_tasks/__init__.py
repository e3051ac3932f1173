"""What a model is for, such as ranking texts: decided once, for the checks, targets, gate and card.

Start at `task.ModelTask`, which describes one task. It has nothing to do with Prefect's tasks.
Each module here that has a `TASK` adds one, and `registry` finds them all and picks a model's own.

- `text_generation`, `image_text_to_text`: chat, with the conversations of `chats`. `reply_ends`
  checks that such a model stops.
- `feature_extraction`, `text_ranking`: the models of sentence-transformers.
- `text_classification`, `token_classification`, `image_classification`, `speech_recognition`: the
  models that transformers' `pipeline` runs.
- `examples`: the texts, pictures and sound that the tasks share.
- `reading`: reads a dataset of any task for `stats`, through the tasks' metrics.

A run that is up to date imports these modules too, so they import torch and other heavy libraries
only inside their functions.
"""
