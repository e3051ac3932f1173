# yaml-language-server: $schema=../docs/recipe.schema.json
# A speech-token model, from a trainer's .pt beside its tokenizer and training_config.json.
checkpoint: ../runs/tts/checkpoint_*.pt
vocab:
  add_tokens:
    [<breathe>, <burp>, <chew>, <clear_throat>, <cough>, <cry>, <gasp>, <grunt>, <hiccup>,
     <laugh>, <moan>, <pant>, <scream>, <sigh>, <sing>, <slurp>, <sneeze>, <sniff>, <snort>,
     <whistle>, <yawn>]
  pad_to_multiple: 64
  eos_token: "<|speech_end|>"
output: ../releases/{name}/{id}
latest: ../releases/{name}/latest
