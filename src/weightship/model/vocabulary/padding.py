# FORWARD
# ruff: noqa
from weightship.model.vocabulary.special_tokens import PAD_ID
from weightship.model.vocabulary.special_tokens import check_padding_is_carried
from weightship.model.vocabulary.special_tokens import is_decoder_classifier as scores_by_padding
