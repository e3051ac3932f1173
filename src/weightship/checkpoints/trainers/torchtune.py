"""torchtune: `epoch_N/` holds the merged model and, beside it, the adapter that went into it."""

from weightship.storage.folders import Folder

# The adapter again, under torchtune's own names and with q and k in another order.
OWN_ADAPTER = "adapter_model.pt"


def has_saved(folder: Folder) -> bool:
    return OWN_ADAPTER in folder.files
