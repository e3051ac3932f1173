# FORWARD
# ruff: noqa
from weightship.client.witness.settings import encode_text as encoded
from weightship.client.witness.settings import render_probe_chat as rendered_chat
from weightship.client.witness.settings import vocabulary_digest
