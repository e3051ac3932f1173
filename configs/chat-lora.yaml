# yaml-language-server: $schema=../docs/recipe.schema.json
# The newest LoRA that a Trainer saved, merged into the base that it names, every night.
checkpoint: ../runs/chat/checkpoint-*
lora:
  merge: true
verify:
  prompts:
    - Summarise this ticket in one sentence.
output: ../releases/{name}/{step}-{id}
latest: ../releases/{name}/latest
keep: 5
schedule: "0 3 * * *"
