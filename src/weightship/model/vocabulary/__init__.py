"""A model's tokenizer, its special tokens and its chat template, and adding tokens to a model.

Start at extension.py, which applies the recipe's `vocab` section.

The modules:
    extension.py: Adds tokens and their rows, and sets the EOS, the padding and the template.
    tokenizer.py: Loads a tokenizer, and edits its files.
    special_tokens.py: The EOS and padding ids in the model's configs.
    chat_template.py: Finds and sets the chat templates, and refuses one that would hang a server.
    turn_ends.py: Makes the token with which a template ends a reply a stop token.
"""
