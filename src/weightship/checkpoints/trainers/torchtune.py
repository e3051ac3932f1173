"""torchtune: `epoch_N/` holds the merged model and, beside it, the adapter that went into it."""

import re

from weightship.checkpoints.files.ignored import COPY
from weightship.checkpoints.trainers.trainer import Trainer

# The adapter again, under torchtune's own names and with q and k in another order.
_OWN_ADAPTER = "adapter_model.pt"

TRAINER = Trainer(
    name="torchtune", ignored_files={COPY: re.escape(_OWN_ADAPTER)}, merged_marker=_OWN_ADAPTER
)
