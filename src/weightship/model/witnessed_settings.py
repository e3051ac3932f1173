# FORWARD
# ruff: noqa
from weightship.model.witnessed import TRAINED_GENERATION_KEYS
from weightship.model.witnessed import DEFAULT_PROBLEM_TYPE as USUAL_PROBLEM
from weightship.model.witnessed import eos_of_tokenizer
from weightship.model.witnessed import generation_settings as generation_of
from weightship.model.witnessed import settings_affecting_text as in_effect
from weightship.model.witnessed import is_saved_by_training
from weightship.model.witnessed import token_ids
from weightship.model.witnessed import witnessed_text_config
